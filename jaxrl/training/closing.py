"""Ending members: their last writes, their `run.json` and their sinks."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxrl.errors import TrainingError
from jaxrl.messages import warn
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.training.member import Member
from jaxrl.training.signals import Signals


def release_concluded(dispatchers: Mapping[Member, Dispatcher], released: set[Member]) -> None:
    """Let members that are done show it, while the others train on."""
    for member, dispatcher in dispatchers.items():
        if member.concluded and member not in released:
            released.add(member)
            if member.diverged:  # It saves nothing, and saving is what updates `run.json`.
                member.close()
            dispatcher.finish(member.status)


def close_members(
    members: Sequence[Member],
    dispatchers: Mapping[Member, Dispatcher],
    writers: Iterable[Callable[[], None]],
    signals: Signals,
) -> None:
    """Each of `writers` waits for a thread that writes to the members' folders."""
    for finish in writers:
        try:
            finish()
        except TrainingError as error:
            for member in members:
                member.fail(error)
    for member in members:
        # One that finished before the others has recorded that, with its own time.
        if member.status != "finished" or len(members) == 1:
            member.close()

    def stop_waiting() -> None:
        for member, dispatcher in dispatchers.items():
            dispatcher.finish(member.status, hurry=True)

    signals.on_first = stop_waiting
    hurry = signals.received is not None
    for member, dispatcher in dispatchers.items():
        dispatcher.finish(member.status, hurry)
    for member, dispatcher in dispatchers.items():
        for loss in dispatcher.close(member.status, hurry, member.position.steps):
            warn(loss)

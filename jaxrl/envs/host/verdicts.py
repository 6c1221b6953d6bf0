"""What follows from the probe: a refusal, a warning, or where the copies must run."""

from typing import NamedTuple

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.host.probe import Probe
from jaxrl.support.errors import InputError

SHARES_STATE = "Copies of the environment that are in one process disturb each other."
LOST_IN_WORKER = (
    "The environment's {} is not the same in a worker process, as happens if this one has changed "
    "its module or its class. Make such a change in the function or constructor that makes it."
)
TWINS = (
    "The environment's chance, or its order of episodes, does not follow its seed, so all "
    "observers play the same. Draw from self.np_random, after super().reset(seed=seed)."
)


class Placement(NamedTuple):
    workers: int | None
    """None if any number will do."""
    is_exclusive: bool = False
    """Each copy needs a process to itself."""
    warning: str | None = None


def place(probe: Probe, asked: int | None, observers: int, groups: int) -> Placement:
    """For `groups` sets of `observers` copies. `asked` is `env.workers`."""
    is_alone = groups == 1 and (asked or 0) >= observers
    may_meet = not is_alone and observers * groups > 1

    def meanwhile() -> object:
        return may_meet and (probe.shares_state, probe.shared_by_resets), probe.carries

    lost = asked != 0 and probe.lost_in_worker(meanwhile)
    is_exclusive = may_meet and probe.shares_state
    names = probe.shared_by_resets if may_meet else []
    if is_exclusive and asked is not None and asked < observers:
        raise InputError(f"env.workers: {SHARES_STATE} Leave it out, and each gets a process.")
    if lost:
        problem = LOST_IN_WORKER.format(lost)
        if is_exclusive or names:
            raise InputError(f"{problem} Its copies share state, so each needs a worker.")
        if asked is not None:
            raise InputError(f"env.workers: {problem} Or set env.workers to 0.")
        return Placement(0, warning=f"{problem} For now, it is stepped in this process.")
    if names and not is_exclusive:
        # It may be only a log, so the user's own choice of workers stands.
        shared = f"The environment's reset clears {names[0]}, which all copies in a process share."
        if asked is None:
            return Placement(observers, True, f"{shared} So each gets a process of its own.")
        return Placement(asked, warning=f"{shared} If play reads it, leave env.workers out.")
    if not is_exclusive:
        return Placement(asked)
    warning = f"{SHARES_STATE} So each gets a process of its own." if asked is None else None
    return Placement(observers, True, warning)


def refuse_ignored_limit(probe: Probe, config: EnvConfig) -> None:
    is_asked = config.params.get("max_episode_steps") not in (None, -1)
    if not (is_asked or config.time_limit) or not (own := probe.own_limit()):
        return
    reason = f"the environment's own code truncates its episodes after {own:,} steps"
    if is_asked:
        raise InputError(f"env.params.max_episode_steps has no effect: {reason}.")
    raise InputError(f"env.time_limit has no effect: {reason}. Set it to that, or to less.")

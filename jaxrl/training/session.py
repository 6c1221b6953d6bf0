"""Training runs that share a program, from claiming their folders to closing their sinks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrl.core.agent import Agent
from jaxrl.core.effects import check_reads
from jaxrl.core.reads import Stage
from jaxrl.core.state import State
from jaxrl.core.step import Recording
from jaxrl.drivers.checks import check_compiled_memory, check_trainable, out_of_memory_message
from jaxrl.drivers.cluster.leader import Leader, LeadingDriver, leader_for
from jaxrl.drivers.driver import Program
from jaxrl.drivers.layout import Layout, choose_devices, study_layout
from jaxrl.drivers.programs import agent_for, program_for
from jaxrl.policy.evaluation import check_filmable, film
from jaxrl.policy.trained import Trained
from jaxrl.runs.checkpoints import Saver
from jaxrl.runs.folder import racing_to_start
from jaxrl.support.errors import TrainingError
from jaxrl.support.messages import say, warn
from jaxrl.support.signals import Abandoned, Signals
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.telemetry.monitor import Monitor, describe_devices
from jaxrl.telemetry.nvml import unused_gpu_warning
from jaxrl.training.loop import Loop
from jaxrl.training.member import Member
from jaxrl.training.notices import budget_warning, reading_line, reading_warnings
from jaxrl.training.plan import Plan
from jaxrl.training.resuming import ResumePoint, dispatcher_for, open_member, unfinished
from jaxrl.training.watching import Profiler, Stopwatch


@dataclass(frozen=True)
class Listener:
    """How the caller of `train` hears from it. By default, lines go to the console."""

    announce: Callable[[str], None] = say
    warn: Callable[[str], None] = warn
    before_opening: Callable[[], None] = lambda: None
    """Called once nothing more can be refused, and before anything is written."""
    on_progress: Callable[[Sequence[Member]], None] = lambda members: None
    """Called after each chunk. It may set a member's `stop_requested`."""
    on_end: Callable[[Sequence[Member]], None] = lambda members: None
    """Called last, however training ended."""


@dataclass
class TrainingResult:
    members: list[Member]
    """The runs that trained. A run's own failure is in its `error`."""
    signals: Signals
    """Call its `raise_if_received` once the ending has been reported."""
    closing_lines: list[str]
    """Where the time went, and how the devices were used."""
    error: Exception | None = None
    """What stopped all the runs, after their folders were opened."""


def train(
    plans: Sequence[Plan],
    listener: Listener,
    *,
    agent: Agent | None = None,
    stopwatch: Stopwatch | None = None,
) -> TrainingResult:
    """Train runs that share a program, leaving out those that have finished.

    `agent` spares building the first plan's again. A `stopwatch` that is running already adds its
    time to the runs' start-up. An error is raised only if some run has no folder to record it in.
    """
    stopwatch = stopwatch or Stopwatch()
    agent = agent or agent_for(plans[0].config, plans[0].objects)
    session = Session(agent, plans, stopwatch, plans[0].resume, plans[0].profile)
    session.announce, session.warn = listener.announce, listener.warn
    session.on_progress, session.before_opening = listener.on_progress, listener.before_opening
    failure = None
    try:
        session.train()
    except Exception as error:
        if len(session.members) < len(plans):
            raise
        failure = error
    finally:
        listener.on_end(session.members)
    return TrainingResult(session.members, session.signals, session.closing_lines, failure)


@dataclass
class Session:
    """After `train`, `members` are the runs that trained, however they ended."""

    agent: Agent
    plans: Sequence[Plan]
    stopwatch: Stopwatch
    resume: bool = False
    profile: bool = False
    announce: Callable[[str], None] = say
    warn: Callable[[str], None] = warn
    on_progress: Callable[[Sequence[Member]], None] = lambda members: None
    before_opening: Callable[[], None] = lambda: None
    """Called once nothing more can be refused, and before anything is written."""
    signals: Signals = field(default_factory=Signals, init=False)
    members: list[Member] = field(default_factory=list, init=False)
    closing_lines: list[str] = field(default_factory=list, init=False)
    _dispatchers: dict[Member, Dispatcher] = field(default_factory=dict, init=False)
    _leader: Leader | None = field(default=None, init=False)

    def train(self) -> None:
        """A member's own failure is left in its `error`; what stops them all is raised."""
        callbacks, config = self.plans[0].callbacks, self.agent.config
        # Callbacks see all of `info`, and the logs only the entries that the config names.
        shown = tuple(self.agent.env.info_shapes) if callbacks else ()
        info = tuple(dict.fromkeys(shown + config.logging.info))
        self._leader = leader_for(config, callbacks.want_transitions)
        # Our state has NaNs and infinities that mean "none yet". Harmful ones are reported anyway.
        with ExitStack() as cleanup, jax.debug_nans(False), jax.debug_infs(False):
            work = unfinished(self.plans, self.agent, self.resume, self.announce, cleanup)
            if not work:
                return
            plans = [plan for plan, _ in work]
            layout = self._checked_layout(plans)
            with self.stopwatch.during("compiling"):
                program = program_for(
                    self.agent, layout, Recording(callbacks.want_transitions, info)
                )
                notices = [line for each in work for line in _notices(self.agent, *each)]
                work = [(plan, at and at.fitted(program.member_shapes)) for plan, at in work]
                compiling = program.executables.compile()
                check_compiled_memory(self.agent, layout, program.executables)
            self.before_opening()
            cleanup.enter_context(self.signals)
            monitor, saver = self._monitor(plans[0], layout), Saver()
            try:
                if self._leader is not None:
                    self._leader.prepare([config, *(plan.config for plan in plans)], info)
                budgets = [budget_warning(self.agent, p.config) for p, old in work if old is None]
                while work:  # Letting go of each, as its state may hold a large buffer.
                    self._open(*work.pop(0), layout, cleanup)
                self.announce(_headline(self.agent, layout))
                for line in dict.fromkeys([reading_line(self.agent), *notices]):
                    self.announce(line)
                for line in filter(None, dict.fromkeys(reading_warnings(self.agent) + budgets)):
                    self.warn(line)
                if advice := unused_gpu_warning(layout.local_devices):
                    self.warn(advice)
                monitor.start()
                if self._wait_for(compiling):
                    self._run(program, monitor, saver, cleanup)
            except Exception as error:
                for member in self.members:
                    if not member.concluded:
                        member.fail(error)
                raise
            finally:
                with self.stopwatch.during("waiting on logging"):
                    writers = monitor.stop, saver.close
                    close_members(self.members, self._dispatchers, writers, self.signals)
                self.closing_lines = describe_devices(monitor.summary(), self.stopwatch.seconds)

    def _checked_layout(self, plans: Sequence[Plan]) -> Layout:
        config = plans[0].config
        arrange = Layout if plans[0].group is None else study_layout
        layout = arrange(choose_devices(config.devices), len(plans), config.num_observers)
        check_trainable(self.agent, layout)
        if any(plan.config.evaluation.gif for plan in plans):
            check_filmable(self.agent)
        return layout

    def _monitor(self, plan: Plan, layout: Layout) -> Monitor:
        samples = SystemLog(self.members, self.stopwatch)

        def hear(news: dict[str, Any]) -> None:
            samples.write_remote(news["samples"])
            if news["signal"] and not self.signals.received:
                self.signals.note(news["signal"])

        if self._leader is not None:
            self._leader.on_news = hear
        prefix = "" if self._leader is None else "node/0/"
        config, devices = plan.config.monitor, layout.local_devices
        return Monitor(config, devices, samples.stamp, samples.write, prefix)

    def _open(
        self, plan: Plan, earlier: ResumePoint | None, layout: Layout, cleanup: ExitStack
    ) -> None:
        if earlier is not None and plan.group is None:  # A study speaks once for all its runs.
            for line in earlier.notices(plan.config):
                self.announce(line)
        if plan.source is not None:
            self.announce(plan.source.notice)
        with racing_to_start(plan.run_dir, self.resume):
            member = open_member(plan, self.agent, earlier, layout, self.stopwatch, cleanup)
        self.members.append(member)
        self._dispatchers[member] = dispatcher_for(member, resumed=earlier is not None)
        self._dispatchers[member].start()

    def _wait_for(self, compiling: Sequence[Future[Any]]) -> bool:
        """False if a signal came first."""
        with self.stopwatch.during("compiling"):
            while wait(compiling, timeout=0.05).not_done:
                if self.signals.received:
                    break
        return not self.signals.received

    def _run(self, program: Program, monitor: Monitor, saver: Saver, cleanup: ExitStack) -> None:
        driver: Any = program.driver([member.config for member in self.members])
        cleanup.callback(driver.close)
        if leader := self._leader:
            driver = LeadingDriver(driver, leader)
        profiler = Profiler(self.members[0].folder.path) if self.profile else None
        if profiler:
            cleanup.callback(profiler.close)
        released: set[Member] = set()

        def after_chunk() -> None:
            release_concluded(self._dispatchers, released)
            self.on_progress(self.members)

        def explain(error: Exception) -> Exception:
            if not isinstance(error, jax.errors.JaxRuntimeError):
                return error
            if "RESOURCE_EXHAUSTED" in str(error):
                found = TrainingError(out_of_memory_message(self.agent))
            elif leader is not None:
                found = leader.lost(error)
            else:
                return error
            found.__cause__ = error
            return found

        parts = (monitor, saver, self.signals, self.stopwatch, after_chunk, self._film, explain)
        try:
            with self.stopwatch.during("training"):
                Loop(self.agent, driver, self.members, *parts, profiler).run()
        except jax.errors.JaxRuntimeError as error:
            raise explain(error)  # noqa: B904 (It has its cause.)

    def _film(self, member: Member, state: State) -> None:
        if member.config.evaluation.gif:
            numbers, steps = self.agent.hyperparameters(member.config), member.position.steps
            trained = Trained(
                self.agent, state.for_acting(numbers), steps, member.evaluations.selection
            )
            with self.stopwatch.during("evaluating"), suppress(Abandoned):
                try:
                    frames = np.stack(list(film(trained)))
                except Exception as error:  # A picture is not worth the last checkpoint.
                    warn(f"evaluation.gif: {error}")
                else:
                    member.journal.logbook.add_image("eval/episode", steps, frames)


def _notices(agent: Agent, plan: Plan, earlier: ResumePoint | None) -> list[str]:
    """About keys that do not apply. One that is the user's mistake is refused."""
    first: Stage = (
        "update" if earlier and earlier.checkpoint else "start" if plan.source else "init"
    )
    return [*plan.notices, *check_reads(plan.config, agent, first)]


def _headline(agent: Agent, layout: Layout) -> str:
    kinds = Counter(device.device_kind for device in layout.devices)
    devices = ", ".join(
        kind if count == 1 else f"{count} x {kind}" for kind, count in kinds.items()
    )
    config = agent.config
    return (
        f"Training {config.algorithm.name} on {config.env.id} with {config.num_observers:,} "
        f"observers. Device: {devices}."
    )


def release_concluded(dispatchers: Mapping[Member, Dispatcher], released: set[Member]) -> None:
    """Close the sinks of members that are done, while the others train on."""
    for member, dispatcher in dispatchers.items():
        if member.concluded and member not in released:
            released.add(member)
            if member.error and not member.position.updates:  # It may have saved nothing.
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


Row = dict[str, Any]


class SystemLog:
    """Gives each member the monitor's samples, on its own axes of time and steps."""

    def __init__(self, members: Sequence[Member], stopwatch: Stopwatch) -> None:
        self._members, self._stopwatch = members, stopwatch

    def stamp(self) -> Row:
        steps = [member.position.steps for member in self._members]
        return {"time": self._stopwatch.now(), "step": sum(steps), "steps": steps}

    def write(self, rows: list[Row]) -> None:
        for index, member in enumerate(self._members):
            if not member.concluded:
                member.journal.logbook.add_system(
                    [
                        {key: value for key, value in row.items() if key != "steps"}
                        | {"time": round(member.time(row["time"]), 6), "step": row["steps"][index]}
                        for row in rows
                    ]
                )

    def write_remote(self, rows: list[Row]) -> None:
        """Another process's rows, whose times count from now."""
        if rows:
            now = self.stamp()
            self.write([row | now | {"time": max(now["time"] + row["time"], 0)} for row in rows])

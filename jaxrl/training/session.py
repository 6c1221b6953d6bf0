"""`train`: runs that share a program, from checking their plans to closing their sinks.

Whatever can be refused is refused before anything is written. The folders and sinks are then
opened while the program compiles.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent, Stage
from jaxrl.core.idle_keys import check_reads
from jaxrl.core.team import Team
from jaxrl.core.update import Recording
from jaxrl.drivers.checks import check_compiled_memory, check_trainable
from jaxrl.drivers.cluster.driver import node_prefix, on_every_process, refuse_unsupported
from jaxrl.drivers.driver import Program
from jaxrl.drivers.layout import Layout, choose_devices, study_layout
from jaxrl.drivers.programs import agent_for, program_for
from jaxrl.envs.encoding import describe_carried, describe_encoding, describe_inputs, guesses
from jaxrl.policy.evaluation import check_filmable
from jaxrl.runs.writer import Writers
from jaxrl.support.errors import TrainingError
from jaxrl.support.messages import say, warn
from jaxrl.support.signals import Signals
from jaxrl.telemetry.nvml import unused_gpu_warning
from jaxrl.training.baseline import Baselines
from jaxrl.training.loop import Loop
from jaxrl.training.member import Member
from jaxrl.training.plan import Callbacks, Plan
from jaxrl.training.resuming import Start, find_start, open_folder
from jaxrl.training.watching import Profiler, Stopwatch

_FEWEST_UPDATES = 10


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
    # Our state has NaNs and infinities that mean "none yet". Harmful ones are reported anyway.
    with Writers(stopwatch.now) as writers, jax.debug_nans(False), jax.debug_infs(False):
        session, failure = _Session(agent, listener, stopwatch, writers), None
        try:
            session.train(plans)
        except Exception as error:
            if len(session.members) < len(plans):
                raise
            failure = error
        finally:
            listener.on_end(session.members)
    closing_lines = writers.describe_devices(stopwatch.seconds)
    return TrainingResult(session.members, session.signals, closing_lines, failure)


class _Session:
    """The stages of one call of `train`."""

    def __init__(
        self, agent: Agent, listener: Listener, stopwatch: Stopwatch, writers: Writers
    ) -> None:
        self._agent, self._listener = agent, listener
        self._stopwatch, self._writers = stopwatch, writers
        self.signals = Signals()
        self.members: list[Member] = []
        self._baselines = Baselines(agent, self.signals)

    def train(self, plans: Sequence[Plan]) -> None:
        agent, listener = self._agent, self._listener
        recording = _recording(agent, plans[0].callbacks)
        refuse_unsupported(agent.config, recording)
        starts = [
            x for plan in plans if (x := find_start(plan, agent, self._writers, listener.announce))
        ]
        if not starts:
            return
        layout = _checked_layout(agent, [start.plan for start in starts])
        for start in starts:
            self._baselines.check(start.plan.config)
        with self._stopwatch.during("compiling"):
            program, notices = self._trace(starts, layout, recording)
            compiling = program.executables.compile()
            check_compiled_memory(agent, layout, program.executables)
        listener.before_opening()
        with self.signals, ExitStack() as cleanup:
            try:
                self._open(starts, layout, notices)
                if self._wait_for(compiling):
                    self._run(program, cleanup)
            except Exception as error:
                for member in self.members:
                    if not member.concluded:
                        member.fail(error)
                raise
            finally:
                with self._stopwatch.during("waiting on logging"):
                    self._close()

    def _trace(
        self, starts: Sequence[Start], layout: Layout, recording: Recording
    ) -> tuple[Program, list[str]]:
        """The program, and notices of the keys that it does not read."""
        agent, configs = self._agent, [start.plan.config for start in starts]
        program = program_for(agent, layout, recording)
        notices = [line for start in starts for line in _key_notices(agent, start)]
        for start in starts:
            start.read_state(program.member_shapes)
        on_samples = self._writers.add_remote_samples
        return on_every_process(
            program, agent, recording, configs, self.signals, on_samples
        ), notices

    def _open(self, starts: list[Start], layout: Layout, notices: Sequence[str]) -> None:
        """Make a member of each start, and say what is about to train. It empties `starts`."""
        agent, listener, writers = self._agent, self._listener, self._writers
        budgets = [_budget_warning(agent, x.plan.config) for x in starts if x.earlier is None]
        while starts:
            start = starts.pop(0)  # Its state may hold large storage, which must not be kept.
            if start.earlier and start.plan.group is None:  # A study speaks once for all its runs.
                for line in start.earlier.notices(start.plan.config):
                    listener.announce(line)
            if start.source is not None:
                listener.announce(start.source.notice)
            folder = open_folder(start, agent, layout, writers)
            self.members.append(Member(start, agent, folder, writers, self._stopwatch))
        for line in dict.fromkeys([_headline(agent, layout), _reading_line(agent), *notices]):
            listener.announce(line)
        warnings = [*reading_warnings(agent), *budgets, unused_gpu_warning(layout.local_devices)]
        for line in filter(None, dict.fromkeys(warnings)):
            listener.warn(line)
        writers.start_monitor(self.members[0].config.monitor, layout.local_devices, node_prefix())

    def _wait_for(self, compiling: Sequence[Future[Any]]) -> bool:
        """False if a signal came first."""
        with self._stopwatch.during("compiling"):
            while wait(compiling, timeout=0.05).not_done:
                if self.signals.received:
                    break
        return not self.signals.received

    def _run(self, program: Program, cleanup: ExitStack) -> None:
        members = self.members
        driver = program.driver([member.config for member in members])
        cleanup.callback(driver.close)
        profiler = Profiler(members[0].folder.path) if members[0].plan.profile else None
        if profiler:
            cleanup.callback(profiler.close)
        loop = Loop(
            self._agent,
            driver,
            members,
            self._writers,
            self.signals,
            self._stopwatch,
            self._listener.on_progress,
            self._baselines,
            profiler,
        )
        with self._stopwatch.during("training"):
            loop.run()

    def _close(self) -> None:
        members, writers = self.members, self._writers
        try:
            writers.stop()
        except TrainingError as error:
            for member in members:
                member.fail(error)
        for member in members:
            # One that finished before the others has recorded that, with its own time.
            if member.status != "finished" or len(members) == 1:
                member.close()
        for member in members:
            member.writer.finish(member.status)
        self.signals.on_first = writers.hurry
        if self.signals.received:
            writers.hurry()
        writers.close_sinks()


def _recording(agent: Agent, callbacks: Callbacks) -> Recording:
    """Callbacks see all of `info`, and the logs only the entries that the config names."""
    shown = tuple(agent.env.info_shapes) if callbacks else ()
    return Recording(callbacks.want_transitions, shown)


def _checked_layout(agent: Agent, plans: Sequence[Plan]) -> Layout:
    config = plans[0].config
    arrange = Layout if plans[0].group is None else study_layout
    layout = arrange(choose_devices(config.devices), len(plans), config.num_observers)
    check_trainable(agent, layout)
    if any(plan.config.evaluation.gif for plan in plans):
        check_filmable(agent)
    return layout


def _key_notices(agent: Agent, start: Start) -> list[str]:
    """About keys that do not apply. One that is the user's mistake is refused."""
    first: Stage = "update" if start.checkpoint else "start" if start.source else "init"
    return [*start.notices, *check_reads(start.plan.config, agent, first)]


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


def _reading_line(agent: Agent) -> str:
    convolves = agent.config.network.kind == "cnn"
    normalizes, has_critic = (
        agent.config.normalize.observations,
        "network.critic_inputs" in agent.used,
    )
    if isinstance(agent, Team):
        line = agent.lineup.describe(convolves, normalizes, has_critic)
        if agent.is_contest and agent.config.evaluation.episodes:
            line += f" It learns by self-play, and is scored against {agent.opponent_name}."
    else:
        line = describe_encoding(agent.env.spaces, convolves, normalizes)
        line += describe_inputs(agent.task.groups, has_critic)
    line += describe_carried(agent.env) * (not agent.plays_whole_episodes)
    models = ["Each observer has a model of its own."] * bool(agent.config.env.randomize_model)
    return " ".join([line, *agent.env.variation.describe(), *models])


def reading_warnings(agent: Agent) -> list[str]:
    config = agent.config
    # A stored encoding was chosen earlier, and the parameters depend on it.
    is_new = config.encoding.is_new and not config.encoding.scales
    doubts = guesses(agent.env, config.env, config.network.kind == "cnn") if is_new else ()
    return [*agent.env.warnings, *doubts]


def _budget_warning(agent: Agent, config: Config) -> str | None:
    each = agent.ticks * config.num_observers
    updates = -(-config.total_steps // each)
    waits = config.imitate.warm_up_updates if config.imitate.policy else 0
    if updates <= waits and not agent.plays_whole_episodes:
        return (
            f"total_steps={config.total_steps} ends within imitate.warm_up_updates, so the copy "
            "will stay as it is. Raise the first, or lower the second."
        )
    if updates >= _FEWEST_UPDATES:
        return None
    count, keys = f"only {updates} update{'s' * (updates > 1)} of {each:,} steps", "num_observers"
    if agent.plays_whole_episodes:
        count += f" if episodes last their limit of {agent.ticks:,}"
    else:
        keys += " or algorithm.rollout_steps"
    return (
        f"total_steps={config.total_steps} makes {count}, which is too few to learn much. "
        f"Raise it, or lower {keys}."
    )

"""Training runs that share a program, from claiming their folders to closing their sinks."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrl.engine.agent import Agent
from jaxrl.engine.checks import check_trainable
from jaxrl.engine.layout import Layout, choose_devices, study_layout
from jaxrl.engine.program import Program
from jaxrl.engine.state import State
from jaxrl.errors import TrainingError
from jaxrl.messages import say, warn
from jaxrl.runs.filming import check_filmable, film
from jaxrl.runs.trained import Trained
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.telemetry.monitor import Monitor
from jaxrl.telemetry.summary import describe_devices
from jaxrl.training.loop import Loop
from jaxrl.training.member import Member
from jaxrl.training.opening import open_member, unfinished
from jaxrl.training.plan import Plan
from jaxrl.training.profiling import Profiler
from jaxrl.training.programs import program_for, runner_for
from jaxrl.training.resuming import Earlier
from jaxrl.training.saver import Saver
from jaxrl.training.signals import Signals
from jaxrl.training.stopwatch import Stopwatch
from jaxrl.trees import take


@dataclass
class Session:
    """After `train`, `members` are the runs that trained, however they ended."""

    agent: Agent
    plans: Sequence[Plan]
    stopwatch: Stopwatch
    resume: bool = False
    profile: bool = False
    announce: Callable[[str], None] = say
    on_progress: Callable[[Sequence[Member]], None] = lambda members: None
    signals: Signals = field(default_factory=Signals, init=False)
    members: list[Member] = field(default_factory=list, init=False)
    closing_lines: list[str] = field(default_factory=list, init=False)

    def train(self) -> None:
        """A member's own failure is left in its `error`; what stops them all is raised."""
        with ExitStack() as cleanup:
            work = unfinished(self.plans, self.agent, self.resume, self.announce, cleanup)
            if not work:
                return
            config = work[0][0].config
            arrange = Layout if self.plans[0].group is None else study_layout
            layout = arrange(choose_devices(config.devices), len(work), config.num_observers)
            check_trainable(self.agent, layout)
            if config.evaluation.gif:
                check_filmable(self.agent)
            with self.stopwatch.during("compiling"):
                program = program_for(self.agent, layout, work[0][0].callbacks)
                compiling = program.compile()
            cleanup.enter_context(self.signals)
            monitor = Monitor(
                config.monitor, layout.local_devices, self._stamp, self._write_samples
            )
            cleanup.callback(monitor.stop)
            dispatchers = [self._open(plan, earlier, layout, cleanup) for plan, earlier in work]
            saver = Saver()
            try:
                for dispatcher in dispatchers:
                    dispatcher.start()
                self.announce(_headline(self.agent, layout))
                monitor.start()
                with self.stopwatch.during("compiling"):
                    while wait(compiling, timeout=0.05).not_done:
                        if self.signals.received:
                            return
                self._run(program, monitor, saver, cleanup)
            except BaseException as error:
                for member in self.members:
                    if isinstance(error, Exception) and not member.concluded:
                        member.error = member.error or error
                raise
            finally:
                self._close(monitor, saver, dispatchers)

    def _open(
        self, plan: Plan, earlier: Earlier | None, layout: Layout, cleanup: ExitStack
    ) -> Dispatcher:
        if earlier is not None and plan.group is None:  # A study speaks once for all its runs.
            for line in earlier.notices(plan.config):
                self.announce(line)
        member = open_member(plan, earlier, layout.devices, self.stopwatch, cleanup)
        self.members.append(member)
        return member.dispatcher(resumed=earlier is not None)

    def _run(self, program: Program, monitor: Monitor, saver: Saver, cleanup: ExitStack) -> None:
        runner = runner_for(program, [member.config for member in self.members])
        cleanup.callback(runner.close)
        profiler = Profiler(self.members[0].folder.path) if self.profile else None
        if profiler:
            cleanup.callback(profiler.close)

        def after_chunk() -> None:
            self.on_progress(self.members)
            if profiler:
                profiler.after_chunk()

        self.stopwatch.switch("training")
        parts = (monitor, saver, self.signals, self.stopwatch, after_chunk, self._film)
        try:
            Loop(runner, self.members, *parts).run()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise TrainingError("The device ran out of memory. Lower num_observers.") from error

    def _film(self, member: Member, state: State) -> None:
        if member.config.evaluation.gif:
            settings, steps = take(self.agent.settings([member.config]), 0), member.position.steps
            trained = Trained(self.agent, state.learner.params, state.normalizers, settings, steps)
            with self.stopwatch.during("evaluating"):
                frames = np.stack(list(film(trained)))
                member.journal.logbook.add_image("eval/episode", steps, frames)

    def _close(self, monitor: Monitor, saver: Saver, dispatchers: list[Dispatcher]) -> None:
        self.stopwatch.switch("waiting on logging")
        for finish in (monitor.stop, saver.close):
            try:
                finish()
            except TrainingError as error:
                for member in self.members:
                    member.error = member.error or error
        hurry = self.signals.received is not None
        for member, dispatcher in zip(self.members, dispatchers, strict=True):
            member.close()
            dispatcher.finish(member.status, hurry)

        def stop_waiting() -> None:
            for dispatcher in dispatchers:
                dispatcher.finish("interrupted", hurry=True)

        self.signals.on_first = stop_waiting
        for member, dispatcher in zip(self.members, dispatchers, strict=True):
            for loss in dispatcher.close(member.status, hurry):
                warn(loss)
        self.stopwatch.switch("start-up")
        self.closing_lines = describe_devices(monitor.summary(), self.stopwatch.seconds)

    def _stamp(self) -> dict[str, Any]:
        steps = [member.position.steps for member in self.members]
        return {"time": self.stopwatch.now(), "step": sum(steps), "steps": steps}

    def _write_samples(self, rows: list[dict[str, Any]]) -> None:
        """Every member gets the machine's samples, on its own axes."""
        for index, member in enumerate(self.members):
            member.journal.logbook.add_system(
                [
                    {key: value for key, value in row.items() if key != "steps"}
                    | {"time": round(member.time(row["time"]), 6), "step": row["steps"][index]}
                    for row in rows
                ]
            )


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

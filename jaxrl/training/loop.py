"""The host loop: keep the device one chunk ahead, and stop it only when the state is needed."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrl import trees
from jaxrl.engine import counter
from jaxrl.engine.chunk import Orders, Report
from jaxrl.engine.runner import Runner
from jaxrl.errors import TrainingError
from jaxrl.telemetry.monitor import Monitor
from jaxrl.training.member import Member
from jaxrl.training.saver import Saver
from jaxrl.training.signals import Signals
from jaxrl.training.stopwatch import Stopwatch

CHUNK_SECONDS = 0.15
"""Two chunks are in flight when Ctrl-C comes, and it must be obeyed within a second."""


@dataclass
class Loop:
    runner: Runner
    members: Sequence[Member]
    monitor: Monitor
    saver: Saver
    signals: Signals
    stopwatch: Stopwatch
    after_chunk: Callable[[], None]
    before_last_save: Callable[[Member, Any], None]
    _chunk_steps: int = field(default=1, init=False)
    _saved: float = field(default=0.0, init=False)
    _device_free: float = field(default=0.0, init=False)

    def run(self) -> None:
        self._start()
        self._saved = self.stopwatch.now()
        while self._active:
            self._run_chunks()
            heard = self.signals.received is not None
            self._at_rest()
            if self.signals.received:
                if not heard:  # It may have come too late to have every member saved.
                    self._at_rest()
                return

    @property
    def _active(self) -> list[Member]:
        return [member for member in self.members if not member.concluded]

    @property
    def _timed_save_due(self) -> bool:
        period = self.members[0].config.checkpoint.every_seconds
        return period is not None and self.stopwatch.now() - self._saved >= period

    def _start(self) -> None:
        self.runner.start()
        fresh = self.runner.snapshot()
        states = [m.starting_state(trees.take(fresh, i)) for i, m in enumerate(self.members)]
        if any(member.position.updates for member in self.members):
            self.runner.restore(jax.tree.map(lambda *leaves: np.stack(leaves), *states))

    def _run_chunks(self) -> None:
        self._device_free = self.stopwatch.now()
        report = self._dispatch()
        while report is not None:
            ahead = None if not self.runner.runs_ahead or self._needs_rest() else self._dispatch()
            self._absorb(report, ahead)
            report = ahead

    def _needs_rest(self) -> bool:
        active = self._active
        return (
            self.signals.received is not None
            or self._timed_save_due
            or any(member.is_over for member in active)
            or all(member.position.steps >= member.pause_at for member in active)
        )

    def _dispatch(self) -> Report | None:
        steps: Any = np.full(len(self.members), self._chunk_steps, np.int32)
        pause_at: Any = counter.to_words([member.pause_at for member in self.members])
        with self._environment_may_break():
            return self.runner.chunk(Orders(steps, pause_at))
        return None

    @contextmanager
    def _environment_may_break(self) -> Iterator[None]:
        """That fails the members, but their state is still sound, and is saved."""
        try:
            yield
        except TrainingError as error:
            for member in self._active:
                member.fail(error)

    def _absorb(self, report: Report, ahead: Report | None) -> None:
        report = jax.device_get(report)
        taken, began, received = _most_steps(report), self._device_free, self.stopwatch.now()
        ended = received
        if ahead is not None and _is_ready(ahead):  # The host came late, and the time is of both.
            ended = began + (received - began) * taken / max(taken + _most_steps(ahead), 1)
        self._device_free = ended
        for index, member in enumerate(self.members):
            if not member.concluded:
                member.absorb(trees.take(report, index), self.runner.program.agent, began, ended)
            if member.take_interruption():
                self.signals.note(signal.SIGINT)
        self.monitor.check()
        self.saver.check()
        self.after_chunk()
        if ahead is None or _is_ready(ahead):
            self.stopwatch.move(self.stopwatch.now() - received, to="waiting on logging")
        if taken:
            # Short at first, so that a callback that stops training is soon obeyed.
            growth = 2 if any(member.plan.callbacks for member in self.members) else 8
            paced = taken * min(growth, CHUNK_SECONDS / max(ended - began, 1e-6))
            self._chunk_steps = int(min(max(paced, 1), 2**30))

    def _at_rest(self) -> None:
        active = self._active
        due = np.array([member in active and member.evaluation_due for member in self.members])
        if due.any() and not self.signals.received:
            scores = None
            with self._environment_may_break(), self.stopwatch.during("evaluating"):
                scores = self.runner.evaluate(due)
            if scores is not None:
                for index in np.flatnonzero(due).tolist():
                    self.members[index].add_evaluation(trees.take(scores, index))

        saves_all = self.signals.received is not None or self._timed_save_due
        saving = [member for member in active if saves_all or member.save_due]
        if not saving:
            return
        state = self.runner.snapshot()
        states = {m: trees.take(state, i) for i, m in enumerate(self.members) if m in saving}
        for member in saving:
            if member.is_over and not member.error and not self.signals.received:
                self.before_last_save(member, states[member])
        if self.signals.received or all(member.is_over for member in active):
            self.monitor.stop()
        else:
            self.monitor.flush()
        for member in saving:
            member.save(states[member], self.saver)
        if saves_all:
            self._saved = self.stopwatch.now()


def _most_steps(report: Report) -> int:
    return int(np.asarray(report.steps).sum(axis=1).max())


def _is_ready(report: Report) -> bool:
    updates: Any = report.updates
    return isinstance(updates, np.ndarray) or updates.is_ready()

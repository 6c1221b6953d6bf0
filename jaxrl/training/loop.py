"""The host loop: keep the device one chunk ahead, and stop it only when the state is needed."""

import math
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrl import trees
from jaxrl.core.agent import Agent
from jaxrl.core.state import to_words
from jaxrl.drivers.chunk import Limits, Report
from jaxrl.drivers.driver import Driver
from jaxrl.errors import TrainingError
from jaxrl.messages import warn
from jaxrl.runs.checkpoints import Saver
from jaxrl.signals import Abandoned, Signals
from jaxrl.telemetry.monitor import Monitor
from jaxrl.training.member import Member
from jaxrl.training.timing import Stopwatch

CHUNK_SECONDS = 0.15
"""Two chunks are in flight when Ctrl-C comes, and it must be obeyed within a second."""
_SECONDS_PER_MEMBER = 0.05
"""Each member costs the host a few milliseconds in each chunk, however short the chunk is."""
_MOST_CHUNK_SECONDS = 5.0
_FORECAST_SECONDS = 3.0
_SHARE_FOR_SAVING = 0.04
"""Training waits while a replay buffer is written, so a large one is saved less often."""

Chunk = Future[list[Report]]


@dataclass
class Loop:
    agent: Agent
    driver: Driver
    members: Sequence[Member]
    monitor: Monitor
    saver: Saver
    signals: Signals
    stopwatch: Stopwatch
    after_chunk: Callable[[], None]
    before_last_save: Callable[[Member, Any], None]
    _chunk_steps: int = field(default=1, init=False)
    _next_save: float = field(default=0.0, init=False)
    _next_forecast: float = field(default=0.0, init=False)
    _device_free: float = field(default=0.0, init=False)

    def run(self) -> None:
        self._start()
        self._schedule_save(last_took=0)
        self._next_forecast = self.stopwatch.now() + _FORECAST_SECONDS
        while self._active:
            self._run_chunks()
            heard = self.signals.received is not None
            self._evaluate_and_save()
            if self.signals.received:
                if not heard:  # The signal came meanwhile, so some members may be unsaved.
                    self._evaluate_and_save()
                return

    @property
    def _active(self) -> list[Member]:
        return [member for member in self.members if not member.concluded]

    @property
    def _timed_save_due(self) -> bool:
        return self.stopwatch.now() >= self._next_save

    @property
    def _chunk_seconds(self) -> float:
        others = len(self._active) - 1
        return min(CHUNK_SECONDS + others * _SECONDS_PER_MEMBER, _MOST_CHUNK_SECONDS)

    def _schedule_save(self, last_took: float) -> None:
        period = self.members[0].config.checkpoint.every_seconds or math.inf
        shortest = last_took / _SHARE_FOR_SAVING if self.agent.has_buffer else 0
        self._next_save = self.stopwatch.now() + max(period, shortest)

    def _start(self) -> None:
        self.driver.start()
        fresh = self.driver.snapshot()
        states = [member.starting_state(fresh.pop(0), self.agent) for member in self.members]
        if any(member.position.updates or member.plan.source for member in self.members):
            self.driver.restore(states)

    def _run_chunks(self) -> None:
        self._device_free = self.stopwatch.now()
        if not self.driver.runs_ahead:
            self._absorb(lambda: self.driver.chunk(self._limits()), None)
            return
        # On a GPU a call returns only when its loops have run, so a thread makes the calls, and
        # starts each chunk while this one logs the last.
        with _calling_thread() as submit:
            chunk: Chunk | None = submit(self.driver.chunk, self._limits())
            while chunk:
                ahead = None if self._must_pause() else submit(self.driver.chunk, self._limits())
                self._absorb(chunk.result, ahead)
                chunk = ahead

    def _must_pause(self) -> bool:
        # Members with buffers that share a call cannot go on while one of them waits.
        active, enough = self._active, any if self.agent.has_buffer else all
        return (
            self.signals.received is not None
            or self._timed_save_due
            or any(member.is_over for member in active)
            or enough(member.position.steps >= member.pause_at for member in active)
        )

    def _limits(self) -> Limits:
        steps: Any = np.full(len(self.members), self._chunk_steps, np.int32)
        return Limits(steps, to_words([member.pause_at for member in self.members]))

    @contextmanager
    def _failing_members_on_error(self) -> Iterator[None]:
        """An environment that raises fails the members. Their state is sound, and is saved."""
        try:
            yield
        except Abandoned:
            pass
        except TrainingError as error:
            for member in self._active:
                member.fail(error)

    def _absorb(self, result: Callable[[], list[Report]], ahead: Chunk | None) -> None:
        reports = []
        with self._failing_members_on_error():
            reports = jax.device_get(result())
        if not reports:
            return
        taken, began, received = _most_steps(reports), self._device_free, self.stopwatch.now()
        ended = received
        if ahead and _is_ready(ahead):
            # The next chunk is done too, so the time since `began` is shared out by steps.
            ended = began + (received - began) * taken / max(taken + _most_steps(ahead.result()), 1)
        self._device_free = ended
        by_member = [report for part in reports for report in trees.unstack(part)]
        for member, report in zip(self.members, by_member, strict=True):
            if not member.concluded:
                member.absorb(report, self.agent, began, ended)
            if member.take_interruption():
                self.signals.note(signal.SIGINT)
        self.monitor.check()
        self.saver.check()
        self._forecast_disk()
        self.after_chunk()
        if ahead is None or _is_ready(ahead):
            self.stopwatch.move(self.stopwatch.now() - received, to="waiting on logging")
        if taken:
            # Short at first, so that a callback that stops training is soon obeyed.
            growth = 2 if any(member.plan.callbacks for member in self.members) else 8
            paced = taken * min(growth, self._chunk_seconds / max(ended - began, 1e-6))
            self._chunk_steps = int(min(max(paced, 1), 2**30))

    def _forecast_disk(self) -> None:
        """Warn once if the episode logs will outgrow the disk at their present pace."""
        if self.stopwatch.now() < self._next_forecast:
            return
        self._next_forecast = self.stopwatch.now() + _FORECAST_SECONDS
        needed = sum(member.episode_bytes_to_come() for member in self._active)
        path = self.members[0].folder.path
        with suppress(OSError):
            if needed > (free := shutil.disk_usage(path).free):
                self._next_forecast = math.inf
                warn(
                    f"At this pace, episodes.csv needs {needed / 1e9:,.1f} GB more to reach "
                    f"total_steps, and the disk of {path} has {free / 1e9:,.1f} GB free. Lower "
                    "logging.episode_share, which may also change when resuming."
                )

    def _evaluate_and_save(self) -> None:
        active = self._active
        due = np.array([member in active and member.evaluation_due for member in self.members])
        if due.any() and not self.signals.received:
            scores = None
            with self._failing_members_on_error(), self.stopwatch.during("evaluating"):
                scores = self.driver.evaluate(due)
            if scores is not None:
                for index in np.flatnonzero(due).tolist():
                    self.members[index].add_evaluation(trees.take(scores, index))

        saves_all = self.signals.received is not None or self._timed_save_due
        saving = [member for member in active if saves_all or member.save_due]
        if not saving:
            return
        began = self.stopwatch.now()
        states = dict(zip(self.members, self.driver.snapshot(), strict=True))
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
            self._schedule_save(last_took=self.stopwatch.now() - began)


def _most_steps(reports: list[Report]) -> int:
    return max(int(np.asarray(report.steps).sum(axis=1).max()) for report in reports)


def _is_ready(chunk: Any) -> bool:
    if not chunk.done() or chunk.exception():
        return False
    return all(report.updates.is_ready() for report in chunk.result())


@contextmanager
def _calling_thread() -> Iterator[Callable[..., Chunk]]:
    def call(function: Callable[[Limits], Any], limits: Limits) -> Any:
        with jax.debug_nans(False), jax.debug_infs(False):  # Each thread has its own settings.
            return function(limits)

    pool, waits = ThreadPoolExecutor(1, thread_name_prefix="jaxrl-xla"), True
    try:
        yield lambda *arguments: pool.submit(call, *arguments)
    except KeyboardInterrupt:
        waits = False
        raise
    finally:
        pool.shutdown(waits)

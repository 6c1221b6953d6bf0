"""The host loop: keep the device one chunk ahead, and stop it only when the state is needed."""

import math
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxrl.core.agent import Agent
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import from_words, to_words
from jaxrl.drivers.checks import out_of_memory_message
from jaxrl.drivers.chunk import ChunkResult, Limits
from jaxrl.drivers.driver import Driver, Play
from jaxrl.drivers.threads import Threads
from jaxrl.numerics import trees
from jaxrl.runs.writer import Writers
from jaxrl.support.errors import TrainingError
from jaxrl.support.messages import warn
from jaxrl.support.signals import Abandoned, Signals
from jaxrl.training.baseline import Baselines
from jaxrl.training.evaluations import Scored
from jaxrl.training.member import Member
from jaxrl.training.watching import Profiler, Stopwatch

CHUNK_SECONDS = 0.15
"""Two chunks are in flight when Ctrl-C comes, and it must be obeyed within a second."""
_SECONDS_PER_MEMBER = 0.05
"""Each member costs the host a few milliseconds in each chunk, however short the chunk is."""
_MOST_CHUNK_SECONDS = 5.0
_FORECAST_SECONDS = 3.0
_SHARE_FOR_SAVING = 0.04
"""Training waits while storage is written, so the larger it is, the less often it is saved."""

Chunk = Future[list[ChunkResult]]


@dataclass
class Loop:
    """Runs the driver's chunks, and gives each member its results, evaluations and saves."""

    agent: Agent
    driver: Driver
    members: Sequence[Member]
    writers: Writers
    signals: Signals
    stopwatch: Stopwatch
    on_progress: Callable[[Sequence[Member]], None]
    baselines: Baselines
    profiler: Profiler | None = None
    _active: list[Member] = field(init=False)
    """The members that are not concluded."""
    _to_release: list[Member] = field(default_factory=list, init=False)
    _chunk_steps: int = field(default=1, init=False)
    _next_save: float = field(default=0.0, init=False)
    _next_forecast: float = field(default=0.0, init=False)
    _device_free: float = field(default=0.0, init=False)

    def run(self) -> None:
        """Until every member is concluded, or a signal has come and all are saved."""
        self._active = list(self.members)
        try:
            self._start()
            while self._active:
                self._run_chunks()
                if self.profiler:
                    self.profiler.between_chunks()
                was_signalled = self.signals.received is not None
                self._evaluate_and_save()
                if self.signals.received:
                    if not was_signalled:  # It came meanwhile, so some members may be unsaved.
                        self._evaluate_and_save()
                    return
        except jax.errors.JaxRuntimeError as error:
            raise self._explained(error)  # noqa: B904 (It has its cause.)

    @property
    def _timed_save_due(self) -> bool:
        return self.stopwatch.now() >= self._next_save

    @property
    def _chunk_seconds(self) -> float:
        others = len(self._active) - 1
        left = min((member.seconds_left for member in self._active), default=0)
        most = min(max(left / 3, CHUNK_SECONDS), _MOST_CHUNK_SECONDS)
        return min(CHUNK_SECONDS + others * _SECONDS_PER_MEMBER, most)

    def _schedule_save(self, last_took: float) -> None:
        period = self.members[0].config.checkpoint.every_seconds or math.inf
        shortest = last_took / _SHARE_FOR_SAVING if self.agent.has_storage else 0
        self._next_save = self.stopwatch.now() + max(period, shortest)

    def _start(self) -> None:
        self.driver.start()
        fresh = self.driver.snapshot()
        states = [member.starting_state(fresh.pop(0)) for member in self.members]
        if not all(member.starts_afresh for member in self.members):
            for member, lost in zip(self.members, self.driver.restore(states) or (), strict=False):
                member.drop_episodes(lost)
        self._schedule_save(last_took=0)
        self._next_forecast = self.stopwatch.now() + _FORECAST_SECONDS

    def _run_chunks(self) -> None:
        self._device_free = self.stopwatch.now()
        if not self.driver.runs_ahead:
            before = self.driver.simulator_seconds
            self._absorb(lambda: self.driver.chunk(self._limits()), None)
            if seconds := self.driver.simulator_seconds - before:
                self.stopwatch.move(seconds, to="simulating")
            return
        # On a GPU a call returns only when its loops have run, so a thread makes the calls, and
        # starts each chunk while this one logs the last.
        with _calling_thread() as submit:
            chunk: Chunk | None = submit(self.driver.chunk, self._limits())
            while chunk:
                ahead = None if self._must_pause() else submit(self.driver.chunk, self._limits())
                chunk = ahead if self._absorb(chunk.result, ahead) else None

    def _must_pause(self) -> bool:
        # Members with storage that share a call cannot go on while one of them waits.
        active, enough = self._active, any if self.agent.has_storage else all
        return (
            self.signals.received is not None
            or self._timed_save_due
            or (self.profiler is not None and self.profiler.is_due_after_next)
            or any(member.is_over or member.seconds_left <= 0 for member in active)
            or enough(member.position.steps >= member.pause_at for member in active)
        )

    def _limits(self) -> Limits:
        steps: Any = np.full(len(self.members), self._chunk_steps, np.int32)
        return Limits(steps, to_words([member.pause_at for member in self.members]))

    @contextmanager
    def _failing_members_on_error(self) -> Iterator[None]:
        """Whatever goes wrong fails the members. Their state is sound, and is saved."""
        try:
            yield
        except Abandoned:
            pass
        except Exception as error:
            if not self._active:
                raise
            for member in self._active:
                member.fail(self._explained(error))

    def _explained(self, error: Exception) -> Exception:
        """Says what to change, if a device ran out of memory."""
        if not (
            isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
        ):
            return error
        explained = TrainingError(out_of_memory_message(self.agent))
        explained.__cause__ = error
        return explained

    def _absorb(self, fetch: Callable[[], list[ChunkResult]], ahead: Chunk | None) -> bool:
        """False if the chunk raised, and so the one ahead of it does not count either."""
        results = []
        with self._failing_members_on_error():
            try:
                results = jax.device_get(fetch())
            except Exception as error:
                if not isinstance(error, TrainingError):  # That one leaves the states as they are.
                    wait([ahead] if ahead else [])
                    self.driver.go_back([member.position.updates for member in self.members])
                raise
        if not results:
            return False
        if self.profiler:
            self.profiler.chunks += 1
        steps, began, received = _most_steps(results), self._device_free, self.stopwatch.now()
        ended = received
        if ahead and _is_ready(ahead):
            # The next chunk is done too, so the time since `began` is shared out by steps.
            ended = began + (received - began) * steps / max(steps + _most_steps(ahead.result()), 1)
        self._device_free = ended
        self._log(results, began, ended)
        if ahead is None or _is_ready(ahead):
            self.stopwatch.move(self.stopwatch.now() - received, to="waiting on logging")
        if steps:
            # Short at first, so that a callback that stops training is soon obeyed.
            growth = 2 if any(member.plan.callbacks for member in self.members) else 8
            paced = steps * min(growth, self._chunk_seconds / max(ended - began, 1e-6))
            self._chunk_steps = int(min(max(paced, 1), 2**30))
        return True

    def _log(self, results: list[ChunkResult], began: float, ended: float) -> None:
        by_member = [result for part in results for result in trees.unstack(part)]
        for member, result in zip(self.members, by_member, strict=True):
            if not member.concluded:
                member.absorb(result, began, ended)
            if member.take_interruption():
                self.signals.note(signal.SIGINT)
        with self._failing_members_on_error():
            self.writers.check()
            self._forecast_disk()
            while self._to_release:
                self._to_release.pop().release()
            self.on_progress(self.members)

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
        for member in active:
            member.end_if_late()
        due = {each: each.evaluations.training_mean for each in active if each.evaluation_due}
        for member, scored in self._evaluate(due).items():
            with self.stopwatch.during("evaluating"):
                baseline = self.baselines.score(member.config, member.position.updates)
            member.add_evaluation(scored, baseline)
        saves_all = self.signals.received is not None or self._timed_save_due
        saving = [member for member in active if saves_all or member.save_due]
        if not saving:
            return
        began = self.stopwatch.now()
        states = dict(zip(self.members, self.driver.snapshot(), strict=True))
        doubtful = {x: float(states[x].peak.score) for x in saving if x.wants_peak(states[x])}
        for member, scored in self._evaluate(doubtful, peak=True).items():
            member.evaluations.add_peak(scored, from_words(states[member].peak.policy.steps))
        for member in saving:
            if member.is_over and not member.error and not self.signals.received:
                member.film(states[member])
        with self._failing_members_on_error():
            is_last = bool(self.signals.received) or all(member.is_over for member in active)
            self.writers.flush_samples(is_last)
        for member in saving:
            try:
                member.save(states[member])
            except TrainingError as error:  # The others may yet be saved.
                member.fail(error)
        self._active = [member for member in active if not member.concluded]
        self._to_release += [member for member in saving if member.concluded]
        if saves_all:
            self._schedule_save(last_took=self.stopwatch.now() - began)

    def _evaluate(self, due: dict[Member, float], peak: bool = False) -> dict[Member, Scored]:
        """`due` has the return that each policy had in training, where its actions were sampled."""

        def play(orders: dict[Member, Play]) -> dict[Member, Scores]:
            column = np.array([orders.get(each, Play.NOT) for each in self.members], np.int32)
            scores: Any = self.driver.evaluate(column, peak) if orders else None
            own = {each: trees.take(scores, self.members.index(each)) for each in orders}
            return {each: self.agent.judged(x) for each, x in own.items()}

        if due and not self.signals.received:
            with self._failing_members_on_error(), self.stopwatch.during("evaluating"):
                samples = [each for each in due if each.config.evaluation.greedy is False]
                first = play({x: Play.SAMPLED if x in samples else Play.GREEDY for x in due})
                doubted = (x for x in due if x.evaluations.doubts_greedy(first[x], due[x]))
                second = play(dict.fromkeys(doubted, Play.SAMPLED))
                return {x: x.evaluations.choose(first[x], second.get(x)) for x in due}
        return {}


def _most_steps(results: list[ChunkResult]) -> int:
    return max(int(np.asarray(result.steps).sum(axis=1).max()) for result in results)


def _is_ready(chunk: Any) -> bool:
    if not chunk.done() or chunk.exception():
        return False
    return all(result.updates.is_ready() for result in chunk.result())


@contextmanager
def _calling_thread() -> Iterator[Callable[..., Chunk]]:
    thread, waits = Threads(1), True
    try:
        yield thread.submit
    except KeyboardInterrupt:
        waits = False
        raise
    finally:
        thread.close(waits)

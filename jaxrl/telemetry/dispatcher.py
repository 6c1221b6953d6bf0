"""From a run folder's logs to its sinks.

The `Dispatcher` gives each sink a `SinkWorker`, whose thread reads the logs through a `Cursor` at
the sink's own pace. It also decides how long to wait for them at the end.
"""

from __future__ import annotations

import math
import os
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from jaxrl.support.messages import say, warn
from jaxrl.support.redaction import scrubbed_error
from jaxrl.telemetry.logbook import (
    EPISODES,
    LOGS,
    MEDIA,
    METRICS,
    SYSTEM,
    EpisodeReader,
    Logbook,
    LogReader,
)
from jaxrl.telemetry.sink import (
    Dashboard,
    Episodes,
    Histogram,
    Image,
    LiveSink,
    Metrics,
    Record,
    RunInfo,
    Sink,
    SystemSample,
    node_of,
)
from jaxrl.telemetry.sinks.registry import sink_name, sync_command

_BACKLOG_PATIENCES = 3  # A backlog may take this many times a sink's `patience_seconds`.
_HURRY_SECONDS = 0.4
_HURRY_CLOSING_SECONDS = 0.15
_CLOSING_SECONDS = 3.0
_QUIET_SECONDS = 3.0  # A longer wait is announced.
_POLL_SECONDS = 0.4
_ROW_NAMES = {METRICS: "metrics row", SYSTEM: "system sample", MEDIA: "media record"}

_JSON_LOGS = (METRICS, SYSTEM, MEDIA)
_CRC_KEYS = {log: f"{log} crc" for log in _JSON_LOGS}
BOOKMARK_KEYS = (*_JSON_LOGS, *_CRC_KEYS.values())
"""A bookmark has each log's count of lines, and the checksum of the last of them."""
# A run starts with this many seconds' worth of episodes in reserve, so that short runs stay
# whole. A window may draw only a share of what is left, so the series thins gradually.
_RESERVE_SECONDS = 40
_RESERVE_SHARE = 32
_LINES_AT_ONCE = 4_096
# A tapered series is whole up to this many points, and gains a fixed number each time that its
# length doubles. It would reach 100,000 points at a length of 4e10.
_UNTAPERED_POINTS = 40_000
_POINTS_PER_DOUBLING = 3_000


class Dispatcher:
    """Each sink follows the logbook on its own thread, so none can hold up training.

    To close many dispatchers at once, call `finish` on each and then `close` on each.
    """

    def __init__(
        self,
        sinks: Sequence[Sink],
        info: RunInfo,
        logbook: Logbook,
        stored_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`stored_options` is the run's `logging` block, if that is not in `info.config`."""
        self._info = info
        self._logbook = logbook
        self._workers = [
            SinkWorker(
                sink,
                info,
                logbook.lengths,
                logbook.initial_lengths,
                lambda: logbook.preview,
                logbook.folder,
                stored_options,
            )
            for sink in sinks
        ]
        self._finished_at: float | None = None
        self._hurried_at: float | None = None

    def start(self) -> None:
        self._logbook.on_write = self._warn_of_slow_sinks
        for worker in self._workers:
            if isinstance(worker.sink, Dashboard):
                with suppress(Exception):  # `open` will fail in the same way, and report it.
                    worker.sink.preload()
            worker.thread.start()

    def hurry(self) -> None:
        """Shorten the wait in `close` to half a second, even if it has begun."""
        if self._hurried_at is None:
            self._hurried_at = time.monotonic()

    def finish(self, status: str) -> None:
        """Tell the sinks to finish, and return."""
        if self._finished_at is None:
            self._finished_at = time.monotonic()
            for worker in self._workers:
                worker.finish(status)

    def close(self, status: str, reached: int | None = None) -> list[str]:
        """Wait for the sinks, and return a sentence for each one that missed something.

        `reached` is the step at which the run ended.
        """
        self.finish(status)
        try:
            for worker in self._workers:
                self._wait_for_backlog(worker)
        finally:
            for worker in self._workers:
                worker.abandon()
        for worker in self._workers:
            self._wait_for_closing(worker)
        workers = self._workers
        if self._hurried_at is not None and reached == self._info.start_step:
            # Interrupted during start-up, so there is nothing new to miss. A sink that had begun
            # to replay the earlier steps may have lost those, though.
            workers = [each for each in workers if each.error or (each.has_records and reached)]
        return [report for each in workers if (report := describe_loss(each))]

    def _warn_of_slow_sinks(self) -> None:
        for worker in self._workers:
            since, patience = worker.behind_since, worker.sink.patience_seconds
            if since is not None and time.monotonic() - since > patience:
                worker.warn_once(f"is hung or slow: it is more than {patience:g} s behind")

    def _wait_for_backlog(self, worker: SinkWorker) -> None:
        patience, announced = worker.sink.patience_seconds, False
        limit = _BACKLOG_PATIENCES * patience
        while worker.thread.is_alive():
            now = time.monotonic()
            waited = now - (self._finished_at or now)
            if self._hurried_at is not None and now > self._hurried_at + _HURRY_SECONDS:
                break
            if _is_hung(worker):
                worker.warn_once(f"is hung: one call has lasted more than {patience:g} s")
                break
            if waited > limit:
                worker.warn_once(f"is slow: it did not catch up within {limit:g} s")
                break
            if waited > _QUIET_SECONDS and not announced:
                say(f"Waiting up to {limit:g} s for sink {worker.name}.")
                announced = True
            worker.thread.join(0.05)  # Returns the moment that the thread ends.
        worker.abandon()

    def _wait_for_closing(self, worker: SinkWorker) -> None:
        patience = worker.sink.patience_seconds
        while worker.thread.is_alive() and not _is_hung(worker):
            deadline = (self._finished_at or 0) + _BACKLOG_PATIENCES * patience + _CLOSING_SECONDS
            if self._hurried_at is not None:
                deadline = min(deadline, self._hurried_at + _HURRY_SECONDS + _HURRY_CLOSING_SECONDS)
            if (left := deadline - time.monotonic()) <= 0:
                return
            worker.thread.join(min(left, 0.05))


def _is_hung(worker: SinkWorker) -> bool:
    started = worker.call_started
    return started is not None and time.monotonic() - started > worker.sink.patience_seconds


def describe_loss(worker: SinkWorker) -> str | None:
    """A sentence on what a sink missed and how to send it, if it missed anything."""
    loss = "may lack its last records"
    with suppress(OSError):
        if missed := worker.missed():
            loss = f"missed {', '.join(missed)}"
        elif worker.closed and not worker.error:
            return None
    cause = "failed" if worker.error else "did not finish in time"
    # A class that only the running script defines has no name that the command could import.
    is_named = "__main__:" not in worker.name and "<locals>" not in worker.name
    target = worker.name if is_named else "my_module:" + type(worker.sink).__name__
    command = sync_command(worker.folder, target, worker.stored_options)
    return f"Sink {worker.name} {cause} and {loss}. To send the run: {command}"


class SinkWorker:
    """The thread that feeds one sink from the run folder, at the sink's own pace.

    `lengths` returns the size of each log now, and `initial_lengths` are those at start-up.
    """

    def __init__(
        self,
        sink: Sink,
        info: RunInfo,
        lengths: Callable[[], Mapping[str, int]],
        initial_lengths: Mapping[str, int],
        preview: Callable[[], Metrics | None] = lambda: None,
        folder: os.PathLike[str] | None = None,
        stored_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.sink = sink
        self.folder = folder or info.path
        """It follows a run that is moved."""
        self.stored_options = stored_options or info.config.get("logging") or {}
        self.name = sink_name(sink)
        self.thread = threading.Thread(target=self._run, name=f"sink {self.name}", daemon=True)
        self.call_started: float | None = None
        self.behind_since: float | None = None
        self.error: str | None = None
        self.has_records = self.closed = False
        self._info = info
        self._lengths = lengths
        self._preview = preview
        self._initial_lengths = (
            initial_lengths if info.resumed or isinstance(sink, Dashboard) else {}
        )
        self._delivered = {log: self._initial_lengths.get(log, 0) * info.resumed for log in LOGS}
        self._status = "failed"
        self._ending = threading.Event()
        self._abandoned = False
        self._warning = threading.Lock()

    def finish(self, status: str) -> None:
        """Ask the thread to deliver what is left and close the sink."""
        self._status = status
        self._ending.set()

    def abandon(self) -> None:
        """Deliver nothing more. The sink is still closed if its present call returns."""
        self._abandoned = True

    def warn_once(self, trouble: str) -> None:
        if self._warning.acquire(blocking=False):
            warn(f"Sink {self.name} {trouble}. The run folder and other sinks are not affected.")

    def missed(self) -> list[str]:
        """Phrases for what has not reached the sink."""
        lengths, delivered, phrases = self._lengths(), self._delivered, []
        for log, noun in _ROW_NAMES.items():
            blocks = LogReader(Path(self.folder, log)).blocks(delivered[log], lengths[log])
            if count := sum(block.count(b"\n") for block in blocks):
                phrases.append(f"{count:,} {noun}{'s' * (count > 1)}")
        rate = self.sink.episodes_per_second
        if rate is None or (rate and delivered[METRICS] < lengths[METRICS]):
            episodes = LogReader(Path(self.folder, EPISODES))
            if line := episodes.line_after(max(0, delivered[EPISODES] - 1), lengths[EPISODES])[1]:
                phrases.append(f"the episodes from step {int(line.partition(b',')[0]):,} on")
        return phrases

    def _run(self) -> None:
        self.behind_since = time.monotonic()
        if not self._attempt(lambda: self._call(self.sink.open, self._info)):
            return
        self._attempt(self._follow)
        self._ending.wait()
        self.closed = self._attempt(lambda: self._call(self.sink.close, self._status))

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except BaseException as error:  # Even sys.exit() in a sink ends only that sink.
            self.error = self.error or scrubbed_error(error)
            self.warn_once(f"failed ({self.error})")
            return False
        finally:
            self.behind_since = None
        return True

    def _follow(self) -> None:
        sink = self.sink
        place = self.folder, sink.episodes_per_second, self._initial_lengths
        if isinstance(sink, Dashboard):
            cursor = Cursor(*place, self._call(sink.load_bookmark), sink.note, sink.tapers)
        else:
            cursor = Cursor(*place)
        while not self._abandoned:
            is_last = self._ending.is_set()
            recent = self._preview()  # Read first, so that no unread row is older than it.
            lengths = self._lengths()
            self.behind_since = time.monotonic()
            while cursor.is_behind(lengths) and not self._abandoned:
                self._deliver_batch(cursor, lengths)
            self.behind_since = None
            if is_last:
                return
            if recent is not None and isinstance(sink, LiveSink):
                self._call(sink.preview, recent)
            self._ending.wait(_POLL_SECONDS)

    def _deliver_batch(self, cursor: Cursor, lengths: Mapping[str, int]) -> None:
        # A dashboard buffers, so its records count as delivered only once they are flushed.
        if not isinstance(self.sink, Dashboard):
            self._delivered = cursor.offsets
        written = False
        for record in cursor.advance(lengths):
            if self._abandoned:
                break
            written = self.has_records = True
            self._call(self.sink.write, record)
        if written:
            self._call(self.sink.flush)
        if isinstance(self.sink, Dashboard):
            if written:
                self._call(self.sink.save_bookmark, dict(cursor.bookmark))
            self._delivered = dict(cursor.offsets)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.call_started = time.monotonic()
        try:
            return method(*arguments)
        finally:
            self.call_started = None


class Cursor:
    """Yields each record once, and moves past it only when asked for the next.

    Records within `initial_lengths` are from before a resume, and are skipped. If the sink has a
    bookmark, `received`, only those of them that it covers are skipped. `on_skip` is shown the
    skipped records, except episodes. With `tapers`, long series of episodes and samples thin out.

    A sink may ask for thinned episodes. Each logging window then gets a quota from its row in
    `metrics.jsonl`, so the choice depends on the run folder alone, and a replay agrees with what
    was sent live. The episodes that are left out are never parsed.
    """

    def __init__(
        self,
        path: PathLike[str],
        episodes_per_second: float | None,
        initial_lengths: Mapping[str, int],
        received: Mapping[str, int] | None = None,
        on_skip: Callable[[Record], object] = lambda record: None,
        tapers: bool = False,
    ) -> None:
        self.offsets = dict.fromkeys(LOGS, 0)
        self.bookmark = dict.fromkeys(BOOKMARK_KEYS, 0)
        self._path = path
        self._logs = {log: LogReader(path, log) for log in _JSON_LOGS}
        self._episodes = EpisodeReader(path, EPISODES)
        self._initial_lengths = initial_lengths
        self._received = received
        self._on_skip = on_skip
        self._skipping = set(_JSON_LOGS) if received else set()
        self._tapers = tapers
        self._series_lengths: Counter[str] = Counter()
        self._every_episode = episodes_per_second is None
        self._quota = EpisodeQuota(episodes_per_second) if episodes_per_second else None
        passed = initial_lengths.get(EPISODES, 0) if self._every_episode else 0
        self.offsets[EPISODES] = max(self._episodes.header_length, passed)

    def is_behind(self, lengths: Mapping[str, int]) -> bool:
        logs = LOGS if self._every_episode else _JSON_LOGS
        return any(self.offsets[log] < lengths[log] for log in logs)

    def advance(self, lengths: Mapping[str, int]) -> Iterator[Record]:
        """The records in the next block of each log, short of `lengths`."""
        if self._every_episode and self.offsets[EPISODES] < lengths[EPISODES]:
            block = self._episodes.block(self.offsets[EPISODES], lengths[EPISODES])
            yield self._episodes.parse(block)
            self.offsets[EPISODES] += len(block)
        for log in _JSON_LOGS:
            for row, is_new in self._rows(log, lengths):
                if is_new:
                    self._skipping.discard(log)
                    if self._skipping:  # A new series must not take the key of one sent earlier.
                        break
                if log == METRICS:
                    yield from self._thinned_window(row, is_new, lengths[EPISODES])
                if (record := self._record(log, row)) is None:
                    continue
                if is_new:
                    yield record
                else:
                    self._on_skip(record)
            if self.offsets[log] >= lengths[log]:
                self._skipping.discard(log)

    def _rows(self, log: str, lengths: Mapping[str, int]) -> Iterator[tuple[dict[str, Any], bool]]:
        if self.offsets[log] >= lengths[log]:
            return
        for line in self._logs[log].block(self.offsets[log], lengths[log]).splitlines(True):
            number, crc = self.bookmark[log] + 1, zlib.crc32(line)
            is_since_start = self.offsets[log] >= self._initial_lengths.get(log, 0)
            yield from_json(line), is_since_start or self._is_missing(log, number, crc)
            self.offsets[log] += len(line)
            self.bookmark[log], self.bookmark[_CRC_KEYS[log]] = number, crc

    def _record(self, log: str, row: dict[str, Any]) -> Record | None:
        if log == METRICS:
            return Metrics(row.pop("step"), row.pop("time"), _with_nans(row))
        if log == SYSTEM:
            sample = SystemSample(row.pop("step"), row.pop("time"), _with_nans(row))
            return sample if self._taper(f"node/{node_of(row)}", 1) else None
        if row["kind"] == "histogram":
            edges, counts = np.array(row["edges"]), np.array(row["counts"])
            return Histogram(row["step"], row["name"], edges, counts)
        if row["kind"] == "image":
            file = Path(self._path, "media", Path(row["file"]).name)
            # In a run from someone else, a link could send one of the user's own files.
            if file.is_file() and not file.is_symlink():
                return Image(int(row["step"]), row["name"], file)
        return None

    def _taper(self, series: str, points: int) -> int:
        """How many of a series' next `points` are shown."""
        if not self._tapers:
            return points
        before = self._series_lengths[series]
        self._series_lengths[series] += points
        return _tapered_length(before + points) - _tapered_length(before)

    def _is_missing(self, log: str, number: int, crc: int) -> bool:
        if self._received is None:
            return False
        last = self._received.get(log, 0)
        # An interrupted run ends with part of a window, which a resume replaces with the whole.
        return number > last or (number == last and crc != self._received.get(_CRC_KEYS[log]))

    def _thinned_window(self, row: dict[str, Any], is_new: bool, length: int) -> Iterator[Episodes]:
        log, start, count = (
            self._episodes,
            self.offsets[EPISODES],
            row.get("episode/kept", row.get("episode/count")),
        )
        if not self._quota or not count or start >= length:
            return
        shown = self._taper(EPISODES, self._quota.grant(int(count), row["time"]))
        if is_new and shown >= count:
            yield from self._whole_window(row["step"], length)
            return
        end = end_of_window(log, start, length, row["step"])
        if is_new and shown and end > start:
            yield from map(log.parse, spread_lines(log, start, end, count, shown))
        self.offsets[EPISODES] = end

    def _whole_window(self, step: int, length: int) -> Iterator[Episodes]:
        while (start := self.offsets[EPISODES]) < length:
            episodes, end = self._episodes.up_to_step(step, start, length)
            if end == start:
                return
            yield episodes
            self.offsets[EPISODES] = end


def _tapered_length(points: int) -> int:
    if points <= _UNTAPERED_POINTS:
        return points
    return _UNTAPERED_POINTS + int(_POINTS_PER_DOUBLING * math.log2(points / _UNTAPERED_POINTS))


def _with_nans(row: dict[str, Any]) -> dict[str, float]:
    return {key: math.nan if value is None else value for key, value in row.items()}


class EpisodeQuota:
    """How many episodes each window may show: those that its seconds earn, plus some reserve."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._reserve = _RESERVE_SECONDS * per_second
        self._fraction = 0.5
        self._time = 0.0

    def grant(self, count: int, time: float) -> int:
        due = min(count, self._per_second * max(0, time - self._time))
        earned, self._fraction = divmod(self._fraction + due, 1)
        drawn = min(count - earned, self._reserve / _RESERVE_SHARE) // 1
        self._reserve -= drawn
        self._time = time
        return int(earned + drawn)


def end_of_window(episodes: LogReader, start: int, end: int, step: int) -> int:
    """The offset of the first line in `start:end` whose episode ended after `step`."""

    def is_past(offset: int) -> bool:
        line = episodes.line_after(offset, end)[1]
        return not line or int(line[: line.index(b",")]) > step

    # An exponential search: the end is usually close, in the block that is already read.
    low = high = start - 1
    stride = 1024
    while not is_past(high):
        low, high, stride = high + 1, min(high + stride, end - 1), stride * 4
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_past(middle) else (middle + 1, high)
    return episodes.line_after(low, end)[0]


def spread_lines(
    episodes: LogReader, start: int, end: int, count: int, shown: int
) -> Iterator[bytes]:
    """Of the `count` lines in `start:end`, up to `shown` at even distances, in blocks."""
    lines: list[bytes] = []
    latest = -1
    for index in range(shown):
        # Take the middle of each stretch: a window begins with its update's shortest episodes.
        share = (index + 0.5) / shown - 1 / count
        position, line = episodes.line_after(start - 1 + max(0, int((end - start) * share)), end)
        if line and position > latest:
            lines.append(line)
            latest = position
        if len(lines) == _LINES_AT_ONCE:
            yield b"".join(lines)
            lines.clear()
    if lines:
        yield b"".join(lines)

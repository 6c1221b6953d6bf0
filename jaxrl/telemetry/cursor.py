"""Reading a run folder's logs as the records that a sink has not had yet.

A sink may ask for thinned episodes. Each logging window then gets a quota from its row in
`metrics.jsonl`, so the choice depends on the run folder alone, and a replay agrees with what was
sent live. The episodes that are left out are never parsed.
"""

import csv
import math
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from jaxrl.telemetry.logbook import (
    EPISODE_COLUMNS,
    EPISODES,
    LOGS,
    MEDIA,
    METRICS,
    SYSTEM,
    LogReader,
)
from jaxrl.telemetry.sink import Episodes, Histogram, Image, Metrics, Record, SystemSample
from jaxrl.telemetry.sinks.dashboard import node_of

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


class Cursor:
    """Yields each record once, and moves past it only when asked for the next.

    Records within `initial_lengths` are from before a resume, and are skipped. If the sink has a
    bookmark, `received`, only those of them that it covers are skipped. `on_skip` is shown the
    skipped records, except episodes. With `tapers`, long series of episodes and samples thin out.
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
                if log == METRICS:
                    yield from self._thinned_window(row, is_new, lengths[EPISODES])
                if (record := self._record(log, row)) is None:
                    continue
                if is_new:
                    yield record
                else:
                    self._on_skip(record)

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
            return Metrics(row.pop("step"), row.pop("time"), _numbers(row))
        if log == SYSTEM:
            sample = SystemSample(row.pop("step"), row.pop("time"), _numbers(row))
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


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {key: math.nan if value is None else value for key, value in row.items()}


class EpisodeReader(LogReader):
    def __init__(self, *parts: PathLike[str] | str) -> None:
        super().__init__(*parts)
        with self.path.open("rb") as file:
            header = file.readline()
        self.header_length = len(header)
        names = next(csv.reader([header.decode()]))
        self.row_type = np.dtype([(name, EPISODE_COLUMNS.get(name, np.float32)) for name in names])
        self._parsed = Episodes({})
        self._edges = [0]
        """The offsets between which the lines of `_parsed` lie."""

    def parse(self, block: bytes) -> Episodes:
        rows = np.loadtxt(block.decode().splitlines(), self.row_type, delimiter=",", ndmin=1)
        return Episodes({name: rows[name].copy() for name in self.row_type.names or ()})

    def up_to_step(self, step: int, start: int, end: int) -> tuple[Episodes, int]:
        """The first episodes in `start:end` that ended by `step`, and the offset after them.

        A window may hold only a line or two, so a whole block is parsed and kept for the next.
        """
        if not self._edges[0] <= start < self._edges[-1]:
            block = self.block(start, end)
            self._parsed = self.parse(block)
            self._edges = list(accumulate(map(len, block.splitlines(True)), initial=start))
        columns, first = self._parsed.columns, bisect_right(self._edges, start) - 1
        stop = first + int(columns["step"][first:].searchsorted(step, "right"))
        episodes = Episodes({name: column[first:stop] for name, column in columns.items()})
        return episodes, self._edges[stop]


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

"""One sink's place in a run folder's logs, and the records that lie beyond it."""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from jaxrl.telemetry.episode_log import EpisodeLog
from jaxrl.telemetry.logs import EPISODES, LOGS, MEDIA, METRICS, SYSTEM, Log
from jaxrl.telemetry.records import Episodes, Histogram, Image, Metrics, Record, SystemSample
from jaxrl.telemetry.thinning import Budget, end_of_window, spread_lines

_JSON_LOGS = (METRICS, SYSTEM, MEDIA)
_CRC_KEYS = {log: f"{log} crc" for log in _JSON_LOGS}
BOOKMARK_KEYS = (*_JSON_LOGS, *_CRC_KEYS.values())
"""A bookmark has each log's count of lines, and the checksum of the last of them."""


class Cursor:
    """Yields each record once, and moves past it only when asked for the next.

    What lies within the lengths `earlier` is passed over: all of it, or only what the bookmark
    `held` covers.
    """

    def __init__(
        self,
        path: Path,
        episodes_per_second: float | None,
        earlier: Mapping[str, int],
        held: Mapping[str, int] | None = None,
    ) -> None:
        self.offsets = dict.fromkeys(LOGS, 0)
        self.bookmark = dict.fromkeys(BOOKMARK_KEYS, 0)
        self._path = path
        self._logs = {log: Log(path / log) for log in _JSON_LOGS}
        self._episodes = EpisodeLog(path / EPISODES)
        self._earlier = earlier
        self._held = held
        self._every_episode = episodes_per_second is None
        self._budget = Budget(episodes_per_second) if episodes_per_second else None
        passed = earlier.get(EPISODES, 0) if self._every_episode else 0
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
        for row, is_new in self._rows(METRICS, lengths):
            yield from self._thinned_window(row, is_new, lengths[EPISODES])
            if is_new:
                yield Metrics(row.pop("step"), row.pop("time"), _numbers(row))
        for row, is_new in self._rows(SYSTEM, lengths):
            if is_new:
                yield SystemSample(row.pop("step"), row.pop("time"), _numbers(row))
        for row, is_new in self._rows(MEDIA, lengths):
            if is_new and row["kind"] == "histogram":
                edges, counts = np.array(row["edges"]), np.array(row["counts"])
                yield Histogram(row["step"], row["name"], edges, counts)
            elif is_new and row["kind"] == "image":
                file = self._path / "media" / Path(row["file"]).name
                # In a run from someone else, a link could send one of the user's own files.
                if file.is_file() and not file.is_symlink():
                    yield Image(row["step"], row["name"], file)

    def _rows(self, log: str, lengths: Mapping[str, int]) -> Iterator[tuple[dict[str, Any], bool]]:
        if self.offsets[log] >= lengths[log]:
            return
        for line in self._logs[log].block(self.offsets[log], lengths[log]).splitlines(True):
            number, crc = self.bookmark[log] + 1, zlib.crc32(line)
            is_new = self.offsets[log] >= self._earlier.get(log, 0) or self._lacks(log, number, crc)
            if is_new or log == METRICS:  # Old windows still move the place among the episodes.
                yield from_json(line), is_new
            self.offsets[log] += len(line)
            self.bookmark[log], self.bookmark[_CRC_KEYS[log]] = number, crc

    def _lacks(self, log: str, number: int, crc: int) -> bool:
        if self._held is None:
            return False
        last = self._held.get(log, 0)
        # An interrupted run ends with part of a window, which a resume replaces with the whole.
        return number > last or (number == last and crc != self._held.get(_CRC_KEYS[log]))

    def _thinned_window(self, row: dict[str, Any], is_new: bool, length: int) -> Iterator[Episodes]:
        log, start, count = self._episodes, self.offsets[EPISODES], row.get("episode/count")
        if not self._budget or not count or start >= length:
            return
        shown = self._budget.grant(int(count), row["time"])
        if is_new and shown >= count:
            yield from self._whole_window(row["step"], length)
            return
        end = end_of_window(log, start, length, row["step"])
        if is_new and shown and end > start:
            yield from map(log.parse, spread_lines(log, start, end, count, shown))
        self.offsets[EPISODES] = end

    def _whole_window(self, step: int, length: int) -> Iterator[Episodes]:
        while (start := self.offsets[EPISODES]) < length:
            episodes, end = self._episodes.through(step, start, length)
            if end == start:
                return
            yield episodes
            self.offsets[EPISODES] = end


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {key: math.nan if value is None else value for key, value in row.items()}

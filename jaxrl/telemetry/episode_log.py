"""Reading `episodes.csv` as records."""

import csv
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

from jaxrl.telemetry.logs import EPISODE_COLUMNS, Log
from jaxrl.telemetry.records import Episodes


class EpisodeLog(Log):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            header = file.readline()
        self.header_length = len(header)
        names = next(csv.reader([header.decode()]))
        self._row_type = np.dtype([(name, EPISODE_COLUMNS.get(name, np.float32)) for name in names])
        self._parsed = Episodes({})
        self._edges = [0]
        """The offsets between which the lines of `_parsed` lie."""

    def parse(self, block: bytes) -> Episodes:
        rows = np.loadtxt(block.decode().splitlines(), self._row_type, delimiter=",", ndmin=1)
        return Episodes({name: rows[name].copy() for name in self._row_type.names or ()})

    def through(self, step: int, start: int, end: int) -> tuple[Episodes, int]:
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

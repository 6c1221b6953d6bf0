"""Logging windows: summing updates and episodes into the rows of `metrics.jsonl`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxrl.training.decoding import Happened

Row = dict[str, Any]
Extras = Mapping[int, Sequence[Mapping[str, float]]]
"""The metrics that callbacks returned, by the update's place in its chunk."""


class Ended(NamedTuple):
    """Statistics of the episodes that some updates ended."""

    episodes: int
    mean: float
    squares: float
    lowest: float
    highest: float
    totals: dict[str, float]


class Span(NamedTuple):
    """Those updates of one chunk that share a window."""

    updates: range
    closes_window: bool
    totals: dict[str, float]
    ended: Ended | None


@dataclass
class Window:
    """The open window. Its fields are plain, so that a checkpoint can hold it."""

    start_step: int = 0
    start_time: float = 0.0
    episodes: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the returns' squared distances from their mean."""
    lowest: float = math.inf
    highest: float = -math.inf
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The total and the count of each metric that is averaged."""
    latest: dict[str, float] = field(default_factory=dict)

    def add(self, span: Span, extras: Extras) -> None:
        self._add_totals(span.totals, len(span.updates))
        if (ended := span.ended) is not None:
            share, shift = ended.episodes / (self.episodes + ended.episodes), ended.mean - self.mean
            self.squares += ended.squares + shift**2 * self.episodes * share
            self.mean += shift * share
            self.episodes += ended.episodes
            self.lowest = min(self.lowest, ended.lowest)
            self.highest = max(self.highest, ended.highest)
            self._add_totals(ended.totals, ended.episodes)
        for update in span.updates if extras else ():
            for metrics in extras.get(update, ()):
                self._add_totals(metrics, 1)

    def row(self, step: int, update: int, time: float) -> Row:
        values = {name: total / count for name, (total, count) in self.sums.items()} | self.latest
        if self.episodes:
            values |= {
                "episode/return_mean": self.mean,
                "episode/return_min": self.lowest,
                "episode/return_max": self.highest,
                "episode/return_std": math.sqrt(self.squares / self.episodes),
            }
        if time > self.start_time:
            values["speed/steps_per_second"] = (step - self.start_step) / (time - self.start_time)
        return axes(step, update, time) | {"episode/count": self.episodes} | rounded(values)

    def _add_totals(self, totals: Mapping[str, float], count: int) -> None:
        for name, total in totals.items():
            so_far, counted = self.sums.get(name, (0.0, 0))
            self.sums[name] = so_far + total, counted + count


def axes(step: int, update: int, time: float) -> Row:
    return {"step": step, "update": update, "time": round(time, 6)}


def rounded(values: Mapping[str, float]) -> Row:
    """Ten digits hold any float32, and hide the order in which chunks were summed."""
    return {name: float(f"{value:.10g}") for name, value in sorted(values.items())}


def spans(happened: Happened, every: int) -> list[Span]:
    """Cut a chunk after each update that is the first to reach a multiple of `every`.

    A chunk of a short run has hundreds of spans, so NumPy sums them all at once.
    """
    closes = np.diff(np.append(happened.before.steps, happened.steps) // every) > 0
    edges = np.r_[0, np.flatnonzero(closes[:-1]) + 1, len(closes)]
    names = [f"train/{name}" for name in happened.metric_names]
    totals = np.add.reduceat(happened.metrics, edges[:-1], dtype=np.float64).tolist()
    ended = _ended(happened.episodes, happened.episode_edges[edges])
    return [
        Span(
            range(start, stop),
            bool(closes[stop - 1]),
            dict(zip(names, totals[index], strict=True)),
            ended.get(index),
        )
        for index, (start, stop) in enumerate(pairwise(edges.tolist()))
    ]


def _ended(
    columns: Mapping[str, np.ndarray], edges: Int[np.ndarray, " span+1"]
) -> dict[int, Ended]:
    """By the index of each span that ended any episode."""
    filled = np.flatnonzero(np.diff(edges))
    starts, counts = edges[filled], np.diff(edges)[filled]
    returns = columns["return"].astype(np.float64)
    means = np.add.reduceat(returns, starts) / counts
    squares = np.add.reduceat(np.square(returns - means.repeat(counts)), starts)
    extremes = np.minimum.reduceat(returns, starts), np.maximum.reduceat(returns, starts)
    totals = {
        f"episode/{name}_mean": np.add.reduceat(column, starts, dtype=np.float64).tolist()
        for name, column in columns.items()
        if name == "length" or name.startswith("info/")
    }
    rows = (dict(zip(totals, row, strict=True)) for row in zip(*totals.values(), strict=True))
    statistics = (column.tolist() for column in (counts, means, squares, *extremes))
    return dict(zip(filled.tolist(), map(Ended, *statistics, rows), strict=True))

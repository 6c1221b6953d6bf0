"""Logging windows: summing updates and episodes into the rows of `metrics.jsonl`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.training.decoding import Happened

Row = dict[str, Any]
Extras = Mapping[int, Sequence[Mapping[str, float]]]
"""The metrics that callbacks returned, by the update's place in its chunk."""

_HISTOGRAM_SAMPLE = 4096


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
    sums: dict[str, list[float]] = field(default_factory=dict)
    """The total and the count of each metric that is averaged."""
    latest: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, total: float, count: int) -> None:
        sums = self.sums.setdefault(name, [0.0, 0])
        sums[0] += total
        sums[1] += count

    def add_returns(self, returns: Float[np.ndarray, " episode"]) -> None:
        returns = returns.astype(np.float64)
        count, mean = len(returns), float(returns.sum()) / len(returns)
        share, shift = count / (self.episodes + count), mean - self.mean
        self.squares += float(np.square(returns - mean).sum()) + shift**2 * self.episodes * share
        self.mean += shift * share
        self.episodes += count
        self.lowest = min(self.lowest, float(returns.min()))
        self.highest = max(self.highest, float(returns.max()))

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


def axes(step: int, update: int, time: float) -> Row:
    return {"step": step, "update": update, "time": round(time, 6)}


def rounded(values: Mapping[str, float]) -> Row:
    """Ten digits hold any float32, and hide the order in which chunks were summed."""
    return {name: float(f"{value:.10g}") for name, value in sorted(values.items())}


def closes(happened: Happened, every: int) -> list[int]:
    """The updates, by place in the chunk, that are the first to reach a multiple of `every`."""
    multiples = np.append(happened.before.steps, happened.steps) // every
    return np.flatnonzero(np.diff(multiples)).tolist()


def spans(happened: Happened, every: int) -> Iterator[tuple[range, bool]]:
    """Cut a chunk's updates into runs that share a window, and say whether each closes it."""
    start = 0
    for last in closes(happened, every):
        yield range(start, last + 1), True
        start = last + 1
    if start < len(happened.steps):
        yield range(start, len(happened.steps)), False


def add_updates(window: Window, happened: Happened, updates: range, extras: Extras) -> None:
    totals = happened.metrics[updates.start : updates.stop].sum(axis=0, dtype=np.float64)
    for name, total in zip(happened.metric_names, totals.tolist(), strict=True):
        window.add(f"train/{name}", total, len(updates))
    first, end = happened.episode_edges[[updates.start, updates.stop]].tolist()
    if end > first:
        window.add_returns(happened.episodes["return"][first:end])
        for name, column in happened.episodes.items():
            if name == "length" or name.startswith("info/"):
                total = float(column[first:end].sum(dtype=np.float64))
                window.add(f"episode/{name}_mean", total, end - first)
    for update in updates if extras else ():
        for metrics in extras.get(update, ()):
            for name, value in metrics.items():
                window.add(name, value, 1)


@dataclass
class ReturnSample:
    """Evenly spaced returns since the last histogram, in bounded memory."""

    values: list[float] = field(default_factory=list)
    stride: int = 1
    seen: int = 0

    def add(self, returns: Float[np.ndarray, " episode"]) -> None:
        while (self.seen + len(returns)) > _HISTOGRAM_SAMPLE * self.stride:
            self.values, self.stride = self.values[::2], self.stride * 2
        self.values += returns[-self.seen % self.stride :: self.stride].tolist()
        self.seen += len(returns)

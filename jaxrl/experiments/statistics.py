"""Statistics across seeds. The first axis of every input is the seed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)
_BLOCK = 1_000_000  # Draws held in memory at once.

Statistic = Callable[[Float[np.ndarray, "seed ..."]], Float[np.ndarray, "..."]]


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. One seed gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def mean(scores: Float[np.ndarray, "seed ..."]) -> Float[np.ndarray, "..."]:
    return np.mean(scores, axis=0)


def interquartile_mean(scores: Float[np.ndarray, "seed ..."]) -> Float[np.ndarray, "..."]:
    """The mean without the lowest and the highest quarter, each rounded down to whole seeds."""
    cut = len(scores) // 4
    return np.sort(scores, axis=0)[cut : len(scores) - cut].mean(axis=0)


def estimate(scores: Sequence[float], statistic: Statistic = mean) -> Estimate:
    """Apply `statistic`, with a percentile bootstrap interval. The scores' order has no effect."""
    if not len(scores):
        raise ValueError("An estimate needs at least one score.")
    ordered = np.sort(np.asarray(scores, np.float64))
    value = float(statistic(ordered))
    if len(ordered) == 1:
        return Estimate(value)
    replicas = np.concatenate([statistic(ordered[picks.T]) for picks in _resamples(len(ordered))])
    low, high = np.percentile(replicas, _PERCENTILES)
    return Estimate(value, float(low), float(high))


def mean_band(curves: Float[np.ndarray, "seed point"]) -> Float[np.ndarray, "2 point"]:
    """The 95% percentile bootstrap interval of the mean at each point, resampling whole curves."""
    seeds = len(curves)
    replicas = []
    for picks in _resamples(seeds, RESAMPLES // 5):  # Finer than a plot can show.
        # Counting the picks makes the resampled means one matrix product.
        slots = picks + seeds * np.arange(len(picks))[:, None]
        counts = np.bincount(slots.ravel(), minlength=picks.size).reshape(picks.shape)
        replicas.append((counts / seeds) @ curves)
    return np.percentile(np.concatenate(replicas), _PERCENTILES, axis=0)


def median_steps_to_solve(solved_at: Sequence[int | None]) -> float | None:
    """The median over all seeds, an unsolved one counting as slower than any solved one.

    None unless more than half solved. Leaving the unsolved out would reward unreliable settings.
    """
    median = float(np.median([np.inf if steps is None else float(steps) for steps in solved_at]))
    return median if np.isfinite(median) else None


def _resamples(seeds: int, count: int = RESAMPLES) -> Iterator[Int[np.ndarray, "resample seed"]]:
    generator = np.random.default_rng(0)  # The same runs always give the same report.
    block = max(_BLOCK // seeds, 1)
    for done in range(0, count, block):
        yield generator.integers(seeds, size=(min(block, count - done), seeds))

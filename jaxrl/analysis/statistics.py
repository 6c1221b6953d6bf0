"""Statistics across seeds, with 95% intervals that hold from two seeds up.

Nothing is resampled: a bootstrap of a few seeds never leaves their range, so it runs too narrow.
`scripts/interval_coverage.py` measures how often each interval holds the true value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

_TAIL = 0.025

Scores = Sequence[float] | Float[np.ndarray, " seed"]


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. One seed gives no interval, and neither do tied seeds."""

    value: float
    low: float | None = None
    high: float | None = None
    tied: bool = False
    """The seeds have no spread to judge by, and an interval of no width would claim certainty."""


def mean(scores: Scores) -> Estimate:
    """The mean, with Student's t interval."""
    ordered = _ordered(scores)
    if ordered[0] == ordered[-1]:
        return Estimate(float(ordered[0]), tied=len(ordered) > 1)
    low, high = mean_band(ordered[:, None])[:, 0]
    return Estimate(float(ordered.mean()), float(low), float(high))


def mean_band(curves: Float[np.ndarray, "seed point"]) -> Float[np.ndarray, "2 point"]:
    """Student's t interval of the mean at each point. It needs two seeds."""
    seeds, centre = len(curves), curves.mean(axis=0)
    margin = _student(seeds - 1) * curves.std(axis=0, ddof=1) / math.sqrt(seeds)
    return np.stack([centre - margin, centre + margin])


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean without the lowest and the highest quarter, each rounded down to whole seeds.

    The interval is for the mean of the middle half of all possible seeds. It is Tukey and
    McLaughlin's, a t interval from the spread of clipped scores, but clips fewer than they do.
    """
    ordered = _ordered(scores)
    seeds, cut = len(ordered), len(ordered) // 4
    if not cut:
        return mean(ordered)
    kept = ordered[cut:-cut]
    value, clip = float(kept.mean()), int(seeds * _share_to_clip(seeds, errors=1))
    clipped = ordered.clip(ordered[clip], ordered[-1 - clip])
    if clipped[0] == clipped[-1]:
        return Estimate(value, tied=True)
    margin = _student(seeds - 1) * float(clipped.std(ddof=1)) * math.sqrt(seeds) / len(kept)
    return Estimate(value, value - margin, value + margin)


def aggregate_iqm(tasks: Sequence[Scores]) -> Estimate:
    """The interquartile mean of all tasks' scores together, each task weighing the same.

    With as many seeds in each task, the value is rliable's `aggregate_iqm`. The interval is
    stratified: the tasks are fixed, so only the spread within each of them counts.
    """
    ordered = [_ordered(scores) for scores in tasks]
    seeds = np.array([len(scores) for scores in ordered])
    pooled, task = np.concatenate(ordered), np.repeat(np.arange(len(seeds)), seeds)
    weights, order = 1 / (len(seeds) * seeds[task]), np.argsort(pooled)
    ranked, edges = pooled[order], np.append(0, weights[order].cumsum())

    def trimmed_mean(share: float) -> float:
        return float(np.average(ranked, weights=np.diff(edges.clip(share, 1 - share))))

    value = trimmed_mean(len(pooled) // 4 / len(pooled))
    if seeds.min() == 1:
        return Estimate(value)
    # Two errors, as all of a task's few seeds may fall to one side and hide that task's spread.
    share = _share_to_clip(1 / (weights**2).sum(), errors=2)
    inside = ranked[(edges[1:] > share) & (edges[:-1] < 1 - share)]
    clipped = pooled.clip(inside[0], inside[-1])
    clipped -= clipped[seeds.cumsum() - 1][task]  # So that ties give a variance of exactly 0.
    deviations = clipped - (np.bincount(task, clipped) / seeds)[task]
    variances = np.bincount(task, deviations**2) / (seeds * (seeds - 1))
    if not variances.any():
        return Estimate(value, tied=True)
    # Welch's degrees of freedom come out far too high when the noisiest task's few seeds happen
    # to agree. The cap keeps the coverage above 93% even then.
    shares = variances / variances.sum()
    freedom = min(1 / (shares**2 / (seeds - 1)).sum(), 2 * seeds.min() - 3)
    margin = _student(freedom) * math.sqrt(variances.sum()) / len(seeds) / 0.5
    # Rounding the quarters to whole runs shifts the value when tasks' scores lie far apart.
    centre = trimmed_mean(0.25)
    return Estimate(value, min(centre - margin, value), max(centre + margin, value))


def probability_of_improvement(ours: Sequence[Scores], theirs: Sequence[Scores]) -> Estimate:
    """The chance that a seed of ours beats one of theirs, a tie counting half, averaged over tasks.

    The value is rliable's. Whatever the scores' distribution, it varies no more than the share
    of wins in separate duels, one for each seed and task. The interval is Clopper and Pearson's
    for that many duels, so it has a width even when we win them all.
    """
    from scipy.special import betaincinv

    signs = [
        np.sign(np.subtract.outer(_ordered(one), _ordered(other)))
        for one, other in zip(ours, theirs, strict=True)
    ]
    value = (1 + float(np.mean([each.mean() for each in signs]))) / 2
    seeds = min(min(each.shape) for each in signs)
    if seeds == 1:
        return Estimate(value)
    wins, losses = value * seeds * len(signs), (1 - value) * seeds * len(signs)
    low = float(betaincinv(wins, losses + 1, _TAIL)) if wins else 0.0
    high = float(betaincinv(wins + 1, losses, 1 - _TAIL)) if losses else 1.0
    return Estimate(value, low, high)


def unseen_share(seeds: int) -> float:
    """The share of all seeds that may score otherwise when this many tied, at 95% confidence."""
    return 1 - 0.05 ** (1 / seeds)


def median_steps_to_solve(solved_at: Sequence[int | None]) -> float | None:
    """The median over all seeds, an unsolved one counting as slower than any solved one.

    None unless more than half solved. Leaving the unsolved out would reward unreliable settings.
    """
    median = float(np.median([np.inf if steps is None else float(steps) for steps in solved_at]))
    return median if np.isfinite(median) else None


def _ordered(scores: Scores) -> Float[np.ndarray, " seed"]:
    """Sorted, so that the order of the seeds cannot change how a sum rounds."""
    if not len(scores):
        raise ValueError("An estimate needs at least one score.")
    return np.sort(np.asarray(scores, np.float64))


def _student(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - _TAIL))


def _share_to_clip(scores: float, errors: int) -> float:
    """A quarter, less some standard errors of the share of scores below the true quartile.

    Clipping a whole quarter would ignore a second peak that the sample happens to be short of.
    """
    return max(0.25 - errors * math.sqrt(0.25 * 0.75 / scores), 0)

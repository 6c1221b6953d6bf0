"""Print how often the reports' 95% intervals hold the true value, by seeded simulation.

    python scripts/interval_coverage.py

Tied seeds get no interval, but these scores never tie, so every trial counts.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float
from scipy import special, stats

from jaxrl.analysis import statistics

Values = Float[np.ndarray, "..."]
Quantiles = Callable[[Values], Values]
"""A distribution of scores, as the function from a rank between 0 and 1 to the score."""

SEEDS = (2, 3, 5, 10, 20, 30)
_RANKS = (np.arange(100_000) + 0.5) / 100_000  # Their scores stand for all possible seeds.


def skewed(ranks: Values) -> Values:
    return np.exp(special.ndtri(ranks))


def two_peaked(ranks: Values) -> Values:
    """Three seeds in ten fail, and score 20 standard deviations below the rest."""
    fails = ranks < 0.3
    within_peak = np.where(fails, ranks / 0.3, (ranks - 0.3) / 0.7)
    return special.ndtri(within_peak) / 10 - 2 * fails


SHAPES = {"normal": special.ndtri, "skewed": skewed, "two-peaked": two_peaked}


def scaled(shape: Quantiles, centres: Sequence[float], scales: Sequence[float]) -> list[Quantiles]:
    """A task for each centre and scale."""
    return [
        lambda ranks, centre=centre, scale=scale: centre + scale * shape(ranks)
        for centre, scale in zip(centres, scales, strict=True)
    ]


def true_iqm(tasks: Sequence[Quantiles]) -> float:
    return stats.trim_mean([task(_RANKS) for task in tasks], 0.25, axis=None)


def true_improvement(ours: Sequence[Quantiles], theirs: Sequence[Quantiles]) -> float:
    beaten = [np.searchsorted(b(_RANKS), a(_RANKS)) for a, b in zip(ours, theirs, strict=True)]
    return np.mean(beaten) / len(_RANKS)


def coverage(
    estimate: Callable[..., statistics.Estimate],
    truth: float,
    groups: Sequence[Sequence[Quantiles]],
    seeds: int | Sequence[int],
    trials: int,
) -> float:
    """`estimate` gets each group's scores, by task. `seeds` may differ from task to task."""
    generator = np.random.default_rng(seeds)
    counts = np.broadcast_to(seeds, len(groups[0]))
    drawn = [
        [task(generator.random((trials, n))) for task, n in zip(tasks, counts, strict=True)]
        for tasks in groups
    ]
    found = (estimate(*([task[i] for task in group] for group in drawn)) for i in range(trials))
    return sum(each.low <= truth <= each.high for each in found) / trials


def of_mean(task: Quantiles) -> Callable[..., float]:
    return partial(coverage, lambda x: statistics.mean(x[0]), task(_RANKS).mean(), [[task]])


def of_iqm(task: Quantiles) -> Callable[..., float]:
    truth = true_iqm([task])
    return partial(coverage, lambda x: statistics.interquartile_mean(x[0]), truth, [[task]])


def of_aggregate(tasks: Sequence[Quantiles]) -> Callable[..., float]:
    return partial(coverage, statistics.aggregate_iqm, true_iqm(tasks), [tasks])


def of_improvement(ours: Sequence[Quantiles], theirs: Sequence[Quantiles]) -> Callable[..., float]:
    truth = true_improvement(ours, theirs)
    return partial(coverage, statistics.probability_of_improvement, truth, [ours, theirs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=10_000, help="for each cell of the table")
    trials = parser.parse_args().trials

    def suites(shape: Quantiles, lead: float = 0) -> list[list[Quantiles]]:
        return [
            scaled(shape, np.linspace(0, 3, count) + lead, np.geomspace(0.5, 2, count))
            for count in (2, 5, 26)
        ]

    rows = {
        "Mean, and a curve's band": lambda shape: [of_mean(shape)],
        "IQM": lambda shape: [of_iqm(shape)],
        "Aggregate IQM": lambda shape: list(map(of_aggregate, suites(shape))),
        "Probability of improvement": lambda shape: list(
            map(of_improvement, suites(shape, lead=0.5), suites(shape))
        ),
    }
    print(f"| Interval | Scores | {' | '.join(f'{seeds} seeds' for seeds in SEEDS)} |")
    print("|---|---|" + "--:|" * len(SEEDS))
    for interval, cases_of in rows.items():
        for name, shape in SHAPES.items():
            cases = cases_of(shape)
            cells = [f"{100 * min(case(seeds, trials) for case in cases):.1f}" for seeds in SEEDS]
            print(f"| {interval} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from jaxrl.analysis import statistics
from jaxrl.analysis.statistics import Estimate
from scripts import interval_coverage as simulation

SEEDS = range(2, 31)
NORMAL = special.ndtri


def normal_tasks(centres, scales):
    return simulation.scaled(NORMAL, centres, scales)


def short_of_93(coverage, trials, seeds=SEEDS):
    return {count: share for count in seeds if (share := coverage(count, trials)) < 0.93}


def test_the_simulations_true_values_are_the_closed_forms():
    quartile = NORMAL(0.75)
    middle_half = np.exp(0.5) * (special.ndtr(quartile - 1) - special.ndtr(-quartile - 1)) / 0.5
    assert simulation.true_iqm([simulation.skewed]) == pytest.approx(middle_half, abs=1e-4)
    chance = simulation.true_improvement(normal_tasks([5], [3]), normal_tasks([0], [4]))
    assert chance == pytest.approx(special.ndtr(1), abs=1e-4)


def test_the_simulation_catches_an_interval_that_spans_only_the_scores():
    def span(tasks):
        return Estimate(0, min(tasks[0]), max(tasks[0]))

    assert simulation.coverage(span, 0, [[NORMAL]], 3, 2000) == pytest.approx(0.75, abs=0.03)


@pytest.mark.slow
def test_the_interval_of_the_mean_covers():
    assert short_of_93(simulation.of_mean(NORMAL), 2000) == {}


def test_a_band_covers_and_is_no_wider_than_it_must_be():
    truth = np.linspace(0, 500, 10_000)
    for seeds in SEEDS:
        curves = np.random.default_rng(seeds).normal(truth, 1 + truth / 5, (seeds, len(truth)))
        low, high = statistics.mean_band(curves)
        assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.95, abs=0.01)


@pytest.mark.slow
def test_the_interval_of_the_iqm_covers():
    assert short_of_93(simulation.of_iqm(NORMAL), 1500) == {}


def test_the_interval_of_the_iqm_allows_for_a_second_peak():
    assert simulation.of_iqm(simulation.two_peaked)(8, 1000) > 0.9


@pytest.mark.parametrize(
    ("centres", "scales"),
    [
        pytest.param([0, 0], [1, 1], id="two alike"),
        pytest.param([0, 0.1, 1], [1e-3] * 3, id="three far apart"),
        pytest.param([0, 1, 2, 3, 4], [0.1, 0.1, 0.1, 0.1, 8], id="one noisy of five"),
        pytest.param(np.linspace(0, 3, 26), np.geomspace(0.1, 2, 26), id="many"),
    ],
)
def test_the_interval_of_the_aggregate_iqm_covers(centres, scales):
    assert short_of_93(simulation.of_aggregate(normal_tasks(centres, scales)), 200) == {}


@pytest.mark.slow
def test_the_aggregate_iqm_covers_when_one_middling_task_of_many_makes_all_the_noise():
    tasks = normal_tasks([-9] * 6 + [0] * 9 + [9] * 6, [0.1] * 10 + [2] + [0.1] * 10)
    assert short_of_93(simulation.of_aggregate(tasks), 3000, [2, 3, 4]) == {}


@pytest.mark.parametrize(
    ("leads", "scale"),
    [
        pytest.param([0, 0], 1, id="two, level"),
        pytest.param([0.3, 0.3], 0.01, id="two, and only they vary"),
        pytest.param([2.5] * 3, 1, id="three, nearly sure"),
        pytest.param(np.linspace(-1, 2, 12), 1, id="many"),
    ],
)
def test_the_interval_of_the_probability_of_improvement_covers(leads, scale):
    ours = normal_tasks(leads, [scale] * len(leads))
    coverage = simulation.of_improvement(ours, [NORMAL] * len(leads))
    assert short_of_93(coverage, 400 if scale < 1 else 100) == {}


def test_intervals_cover_when_tasks_have_unequal_seeds():
    ours, seeds = normal_tasks([0, 4, 9], [3, 1, 1]), [(2, 30, 30), (30, 2, 30), (3, 10, 5)]
    assert short_of_93(simulation.of_aggregate(ours), 1000, seeds) == {}
    assert short_of_93(simulation.of_improvement(ours, [NORMAL] * 3), 1000, seeds) == {}


def test_with_many_seeds_the_iqms_intervals_are_little_wider_than_the_values_vary():
    scores = np.random.default_rng(0).normal([[0], [1], [2]], 1, (300, 3, 200))
    for found in (
        [statistics.aggregate_iqm(tasks) for tasks in scores],
        [statistics.interquartile_mean(tasks[0]) for tasks in scores],
    ):
        needed = 2 * 1.96 * np.std([each.value for each in found])
        assert 0.95 < np.mean([each.high - each.low for each in found]) / needed < 1.3


def test_the_mean_has_scipys_t_interval():
    scores = [3, 1, 4, 1, 5]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    found = statistics.mean(scores)
    assert (found.value, found.low, found.high) == pytest.approx((2.8, *expected))


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    expected = stats.trim_mean(scores, 0.25)
    assert statistics.interquartile_mean(scores).value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("tasks", "seeds"), list(product([2, 3, 7], [1, 2, 5])))
def test_aggregates_follow_rliables_definitions(tasks, seeds):
    generator = np.random.default_rng(tasks * seeds)
    ours, theirs = (generator.integers(6, size=(tasks, count)) for count in (seeds, 4))
    found = statistics.aggregate_iqm(ours).value
    assert found == pytest.approx(stats.trim_mean(ours, 0.25, axis=None))
    wins = stats.mannwhitneyu(ours, theirs, axis=1).statistic / (seeds * 4)
    assert statistics.probability_of_improvement(ours, theirs).value == pytest.approx(wins.mean())


def test_a_task_with_more_seeds_weighs_no_more():
    few, many = [0, 1], [5, 6, 7, 8, 9, 20]
    expected = stats.trim_mean(few * 3 + many, 0.25)
    assert statistics.aggregate_iqm([few, many]).value == pytest.approx(expected)


def test_winning_every_duel_is_no_certainty():
    found = statistics.probability_of_improvement([[5, 6, 7]] * 2, [[1, 2, 3]] * 2)
    exact = stats.binomtest(6, 6).proportion_ci()
    assert (found.value, found.low, found.high) == pytest.approx((1, *exact))


def test_the_order_of_seeds_does_not_move_an_interval():
    scores = np.random.default_rng(0).normal(size=12)
    assert statistics.mean(scores) == statistics.mean(scores[::-1])


@pytest.mark.parametrize(
    "estimate",
    [statistics.mean, statistics.interquartile_mean, lambda x: statistics.aggregate_iqm([x, x])],
)
def test_too_few_or_equal_scores_give_no_interval(estimate):
    assert estimate([7]) == Estimate(7)
    for seeds in (2, 3, 7):
        assert estimate([0.1] * seeds) == Estimate(pytest.approx(0.1), tied=True)
    with pytest.raises(ValueError, match="at least one"):
        estimate([])


def test_the_share_that_tied_seeds_may_hide_is_the_exact_binomial_bound():
    bound = stats.binomtest(0, 5, alternative="less").proportion_ci().high
    assert statistics.unseen_share(5) == pytest.approx(bound)


@pytest.mark.parametrize(
    ("solved_at", "expected"),
    [
        ([10, 30, 20], 20),
        ([10, 30, None], 30),
        ([10, 20, 40, None], 30),
        ([10, 20, None, None], None),
        ([None], None),
        ([2**40], 2**40),
    ],
)
def test_unsolved_seeds_count_against_steps_to_solve(solved_at, expected):
    assert statistics.median_steps_to_solve(solved_at) == expected

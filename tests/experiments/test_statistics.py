import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxrl.experiments import statistics
from jaxrl.experiments.statistics import Estimate, estimate, interquartile_mean


def scipy_interval(scores, statistic, **options):
    generator = np.random.default_rng(1)
    result = stats.bootstrap(
        (scores,), statistic, method="percentile", random_state=generator, **options
    )
    return np.array(result.confidence_interval)


def trimmed(scores, axis):
    return stats.trim_mean(scores, 0.25, axis=axis)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    expected = stats.trim_mean(scores, 0.25)
    assert interquartile_mean(np.array(scores)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seeds", [8, 25, 256])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(statistics.mean, np.mean), (interquartile_mean, trimmed)]
)
def test_intervals_agree_with_scipys_bootstrap(seeds, ours, theirs):
    scores = np.random.default_rng(seeds).gamma(2, 100, seeds)
    low, high = scipy_interval(scores, theirs)
    result = estimate(scores, ours)
    assert result.value == pytest.approx(theirs(scores, axis=0))
    # A 90% interval would be off by 8% of the width at each end.
    assert [result.low, result.high] == pytest.approx([low, high], abs=0.04 * (high - low))


def test_a_band_agrees_with_scipy_at_each_point():
    curves = np.random.default_rng(0).normal([0, 50, 900], [1, 10, 200], (20, 3))
    expected = scipy_interval(curves, np.mean, axis=0)
    error = np.abs(statistics.mean_band(curves) - expected) / (expected[1] - expected[0])
    assert error.max() < 0.05


def test_the_order_of_seeds_does_not_move_an_interval():
    scores = np.random.default_rng(0).normal(size=12)
    assert estimate(scores) == estimate(scores[::-1])


def test_too_few_or_equal_scores():
    assert estimate([7]) == Estimate(7, None, None)
    assert estimate([500] * 5) == Estimate(500, 500, 500)
    with pytest.raises(ValueError, match="at least one"):
        estimate([])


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

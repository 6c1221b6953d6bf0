import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl.numerics.packing import unpack
from tests.algorithms.batches import episodes, make_algorithm, table, update

# With gamma 0.5 the returns are 3, 4, 4; then 10; then 2, 2.
BATCH = episodes([1, 2, 4], [10], [1, 2])
RETURNS = np.array([3, 4, 4, 10, 2, 2])


def advantages(batch, params=None, **keys):
    algorithm = make_algorithm(batch.valid.shape[1], gamma=0.5, **keys)
    found = jax.jit(algorithm._with_advantages)(params, batch).advantage
    return np.array(found).T[batch.valid.T]


def gradient(params, batch, **keys):
    """After one step, Adam's first moment is a tenth of the gradient."""
    learner, metrics = update(
        make_algorithm(batch.valid.shape[1], gamma=0.5, **keys), params, batch
    )
    return jax.tree.map(lambda moment: 10 * moment, unpack(learner._optimizer.mu)), metrics


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("none", RETURNS),
        ("standardize", (RETURNS - RETURNS.mean()) / RETURNS.std(ddof=1)),
        ("leave_one_out", RETURNS - np.array([10 + 2, 0 + 2, 0 + 0, 3 + 2, 3 + 10, 4 + 0]) / 2),
    ],
)
def test_baselines(baseline, expected):
    assert_allclose(advantages(BATCH, baseline=baseline), expected, 1e-5)


def test_leave_one_out_subtracts_nothing_from_a_lone_observer():
    assert_allclose(advantages(episodes([1, 2, 4])), [3, 4, 4])


def test_the_value_baseline_bootstraps_a_time_limit():
    batch = episodes(
        [1, 2],
        value=[[3.0], [1.0]],
        terminated=[[False], [False]],
        truncated=[[False], [True]],
    )
    assert_allclose(
        advantages(batch, table([0, 0], value=10), baseline="value"), [1 + 1 + 2.5 - 3, 2 + 5 - 1]
    )


@pytest.mark.parametrize(
    ("reduction", "divisor"), [("sum", 1), ("mean_over_observers", 3), ("mean_over_steps", 6)]
)
def test_reductions(reduction, divisor):
    found, metrics = gradient(table([0, 0]), BATCH, baseline="none", reduction=reduction)
    total = RETURNS.sum() / divisor
    assert_allclose(found["policy_head"]["bias"], [-total / 2, total / 2], 1e-5)
    assert_allclose(metrics["loss"], np.log(2) * total, 1e-5)


def test_the_entropy_bonus_pulls_towards_uniform():
    chances = np.array([0.8, 0.2])
    entropy = -chances @ np.log(chances)
    found, metrics = gradient(table(np.log(chances)), episodes([0]), entropy_weight=0.1)
    assert_allclose(metrics["entropy"], entropy, 1e-5)
    assert_allclose(found["policy_head"]["bias"], 0.1 * chances * (np.log(chances) + entropy), 1e-4)


def test_values_that_equal_their_targets_have_no_error():
    values = np.array([[1, 2, 3]], "f4")
    batch = episodes([1], [2], [3], observation=values[..., None])
    _, metrics = gradient(table([0, 0], value=1), batch, baseline="value")
    assert (metrics["value_loss"], metrics["explained_variance"]) == (0, 1)


@pytest.mark.parametrize("rewards", [[[5]], [[0.1], [0.1], [0.1]]])
def test_returns_with_no_spread_leave_the_parameters_as_they_were(rewards):
    algorithm = make_algorithm(len(rewards), baseline="standardize", max_grad_norm=1)
    learner, _ = update(algorithm, table([1, 2]), episodes(*rewards))
    assert learner.params["policy_head"]["bias"].tolist() == [1, 2]

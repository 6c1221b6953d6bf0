import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl import Batch
from jaxrl.algorithms.parts.advantages import explained_variance
from jaxrl.algorithms.parts.gradients import mean_gradient
from jaxrl.numerics.batch import DeviceAxis
from tests.algorithms.batches import context, episodes

ROWS = 23


def squared_error(weight, steps):
    return {"loss": (weight * steps.advantage - steps.target) ** 2}


@pytest.mark.parametrize(
    ("block", "observers"), [(1, 4), (5, 4), (22, 4), (23, 4), (5, 64), (22, 64)]
)
def test_blocks_give_the_plain_gradient(block, observers):
    given = context(block, num_observers=observers)

    @jax.jit
    def compute(steps):
        return mean_gradient(squared_error, np.float32(2), steps, given)

    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, ROWS))
    for used in range(1, ROWS + 1):
        valid = (np.arange(ROWS) < used) & (np.arange(ROWS) % 4 != 1)
        gradient, metrics = compute(Batch(valid=valid, advantage=x, target=y))
        errors = (2 * x - y)[valid]
        assert_allclose(gradient, np.mean(2 * errors * x[valid]), 1e-4)
        assert_allclose(metrics["loss"], np.mean(errors**2), 1e-4)


def test_blocks_past_the_last_real_step_are_never_computed():
    @jax.jit
    def compute(used):
        x = np.where(np.arange(ROWS) < 10, 1, np.nan).astype("f4")
        steps = Batch(valid=np.arange(ROWS) < used, advantage=x, target=np.zeros(ROWS, "f4"))
        return mean_gradient(squared_error, 2.0, steps, context(5))[0]

    assert compute(7) == 4
    assert np.isnan(compute(11))


def test_sequences_are_cut_short_only_after_their_last_real_step():
    def running_error(weight, steps):
        errors = weight * steps.advantage.cumsum(axis=0) - steps.target
        return {"loss": errors**2, "rows": np.float32(len(errors))}

    compute = jax.jit(lambda steps: mean_gradient(running_error, np.float32(2), steps, context()))
    x, y = np.random.default_rng(0).normal(size=(2, 720, 2))
    for longest, rows in {3: 20, 20: 20, 21: 120, 120: 120, 121: 720, 720: 720}.items():
        valid = np.arange(720)[:, None] < [2, longest]
        gradient, metrics = compute(Batch(valid=valid, advantage=x, target=y, memory=x))
        sums = x.cumsum(axis=0)
        assert_allclose(gradient, (2 * (2 * sums - y) * sums)[valid].mean(), 1e-4)
        assert metrics["rows"] == rows


@pytest.mark.parametrize(
    ("values", "targets", "expected"),
    [([5, 5, 5], [1, 2, 3], 0), ([3, 2, 1], [1, 2, 3], -3), ([1, 2, 3], [4, 4, 4], 0)],
)
def test_explained_variance(values, targets, expected):
    batch = episodes(
        [0], [0], [0], value=np.array([values], "f4"), target=np.array([targets], "f4")
    )
    assert jax.jit(explained_variance, static_argnums=1)(batch, DeviceAxis()) == pytest.approx(
        expected
    )

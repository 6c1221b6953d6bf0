import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxrl.algorithms.parts.optimizer import Optimizer, OwnOptimizer, clipped, scheduled
from jaxrl.config.algorithms import ReinforceConfig
from tests.algorithms.batches import learner_of


@pytest.mark.parametrize(("limit", "expected"), [(1, [0.6, 0.8]), (6, [3, 4]), (None, [3, 4])])
def test_clipping_is_by_the_norm_of_all_parameters_together(limit, expected):
    gradient, norm = clipped([np.float32(3), np.float32(4)], limit)
    assert_allclose([*gradient, norm], [*expected, 5], 1e-6)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 0]), ("cosine", [1, 0.75, 0])],
)
def test_schedules(schedule, shares):
    rates = [scheduled(0.1, schedule, progress) for progress in (0, 1 / 3, 1)]
    assert_allclose(rates, 0.1 * np.array(shares), atol=1e-7)


def test_descent_is_optaxs_clipped_adam():
    config = ReinforceConfig(learning_rate=0.1, max_grad_norm=1, adam_epsilon=0.01)
    reference = optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1, eps=0.01))
    params = {"weights": np.ones(3, "f4")}
    learner, moments = learner_of(params), reference.init(params)
    ours = jax.jit(
        lambda learner, gradient: Optimizer(config, OwnOptimizer(), 0.0).descend(learner, gradient)[
            0
        ]
    )
    theirs = jax.jit(reference.update)
    for weights in np.array([[0, 0, 0], [3, 4, 0], [0.1, -0.2, 0.3], [-9, 0, 1]], "f4"):
        learner = ours(learner, {"weights": weights})
        change, moments = theirs({"weights": weights}, moments)
        params = optax.apply_updates(params, change)
        assert_allclose(learner.params["weights"], params["weights"], 1e-5)

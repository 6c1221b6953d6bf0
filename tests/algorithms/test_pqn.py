import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl.networks.distributions import Categorical
from tests.algorithms.batches import episodes, make_algorithm, table, update


@pytest.mark.parametrize(("progress", "epsilon"), [(0, 1), (0.25, 0.6), (0.5, 0.2), (0.9, 0.2)])
def test_exploration_falls_and_keeps_to_allowed_actions(progress, epsilon):
    pqn = make_algorithm(name="pqn", epsilon_end=0.2, epsilon_fraction=0.5)
    q_values = Categorical.masked(np.array([[-3.0, 9, -1]]), np.array([[True, False, True]]))
    chances = np.exp(pqn.behaviour(q_values, progress).logits)
    assert_allclose(chances, [[epsilon / 2, 0, 1 - epsilon / 2]], 1e-5)


def test_targets_are_pengs_q_lambda():
    pqn = make_algorithm(name="pqn", gamma=0.5, q_lambda=0.25, epochs=1, minibatches=1)
    best = np.full((3, 1), 4, "f4")
    _, metrics = update(pqn, table([1, 4]), episodes([1, 2, 8], value=best, next_value=best))
    targets = [8]
    for reward in (2, 1):
        targets.append(reward + 0.5 * (0.75 * 4 + 0.25 * targets[-1]))
    assert_allclose(metrics["loss"], np.mean((np.array(targets) - 1) ** 2) / 2, 1e-5)
    assert metrics["q_value"] == 1

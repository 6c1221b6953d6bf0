import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl.envs.actions import Discrete
from tests.algorithms.batches import episodes, make_algorithm, table, update


@pytest.mark.parametrize(("progress", "epsilon"), [(0, 1), (0.25, 0.6), (0.5, 0.2), (0.9, 0.2)])
def test_exploration_falls_and_keeps_to_allowed_actions(progress, epsilon):
    pqn = make_algorithm(progress=progress, name="pqn", epsilon_end=0.2, epsilon_fraction=0.5)
    q_values, mask = np.array([[-3.0, 9, -1]] * 3), np.array([[True, False, True]] * 3)
    policy = Discrete(3).epsilon_greedy(q_values, mask, pqn.epsilon())
    assert_allclose(np.exp(policy.log_prob(np.arange(3))), [epsilon / 2, 0, 1 - epsilon / 2], 1e-5)
    assert policy.mode().tolist() == [2, 2, 2]


def test_targets_are_pengs_q_lambda():
    pqn = make_algorithm(name="pqn", gamma=0.5, q_lambda=0.25, epochs=1, minibatches=1)
    _, metrics = update(pqn, table([1, 4]), episodes([1, 2, 8]))
    targets = [8]
    for reward in (2, 1):
        targets.append(reward + 0.5 * (0.75 * 4 + 0.25 * targets[-1]))
    assert_allclose(metrics["loss"], np.mean((np.array(targets) - 1) ** 2) / 2, 1e-5)
    assert metrics["q_value"] == 1

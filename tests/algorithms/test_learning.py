"""Training on problems whose values are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl.core.state import Status
from jaxrl.envs.spaces import View
from tests.core.harness import Training, make_program
from tests.tiny_envs import Aim, Fork, Recall

ALLOWED = np.array([[True, True, False]] * 2)
BOTH_PLACES = View({"place": np.eye(2, dtype="f4"), "action_mask": ALLOWED}, ALLOWED)


def on_fork(algorithm, **keys):
    algorithm = {"gamma": 0.8, "learning_rate": 0.05, "schedule": "linear"} | algorithm
    keys |= {"total_steps": 150_000, "num_observers": 32, "algorithm": algorithm}
    training = Training(make_program(keys, Fork(), transitions=True)).until()
    assert training.state.progress.status == Status.RUNNING, "Masks leave gradients finite."
    assert set(np.unique(training.transitions("action"))) == {0, 1}, "Action 2 is forbidden."
    return training.outputs(BOTH_PLACES)


@pytest.mark.parametrize(
    "algorithm",
    [{"baseline": "value", "entropy_weight": 0.01}, {"name": "ppo", "epochs": 2}],
    ids=["reinforce", "ppo"],
)
def test_policy_gradients_find_the_values_beyond_the_time_limit(algorithm):
    outputs = on_fork(algorithm | {"rollout_steps": 4})
    assert_allclose(outputs.value, [4, 5], atol=0.15)
    assert np.exp(outputs.policy.log_prob(np.zeros(2, int)))[0] > 0.9


def test_pqn_finds_the_values_beyond_the_time_limit():
    q_values = on_fork({"name": "pqn", "rollout_steps": 4}).policy
    assert_allclose([q_values[0, 0], q_values[0, 1], q_values[1, 0]], [4, 2, 5], atol=0.15)


def test_a_time_limit_taken_as_the_end_changes_the_best_action():
    outputs = on_fork({"baseline": "value"}, **{"env.time_limit_is_terminal": True})
    assert outputs.policy.mode()[0] == 1
    assert outputs.value[0] == pytest.approx(2, abs=0.15)


@pytest.mark.slow
def test_a_gru_learns_what_no_policy_without_memory_can():
    keys = {
        "total_steps": 40_000,
        "algorithm": {"name": "ppo", "rollout_steps": 8, "minibatches": 2, "learning_rate": 0.01},
        "network": {"kind": "gru", "memory": 8, "shared": True},
    }
    training = Training(make_program(keys, Recall())).until()
    assert np.mean(training.episodes("total_reward", observer=0)[-200:]) > 0.8


def test_continuous_actions_are_clipped_for_the_environment_only_and_learn_in_bfloat16():
    keys = {
        "total_steps": 60_000,
        "num_observers": 256,
        "algorithm": {"learning_rate": 0.05, "schedule": "linear"},
        "env.time_limit": 1,
        "network": {"hidden": [8], "dtype": "bfloat16", "initial_std": 2, "unscaled_means": True},
    }
    training = Training(make_program(keys, Aim(), transitions=True)).until()
    actions, log_probs = (
        training.transitions("action")[0, :, 0],
        training.transitions("log_prob")[0],
    )
    clipped = np.abs(actions) == 2
    assert np.abs(actions).max() == 2
    # The first policy is N(0, 2) or very near, and a clipped draw was further out than the bound.
    density = -((actions / 2) ** 2) / 2 - np.log(2 * np.sqrt(2 * np.pi))
    assert_allclose(log_probs[~clipped], density[~clipped], atol=0.03)
    assert np.mean(log_probs[clipped] - density[clipped]) < -0.3
    policy = training.outputs(View(np.zeros(1, "i4"))).policy
    assert policy.mean.dtype == np.float32
    assert policy.mean[0, 0] == pytest.approx(1, abs=0.15)
    assert np.exp(policy.log_std[0, 0]) < 0.5

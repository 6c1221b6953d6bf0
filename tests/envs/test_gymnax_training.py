"""Every gymnax environment fits the core. scripts/train_every_env.py really trains them all."""

import gymnax
import jax
import numpy as np
import pytest

from jaxrl.core.state import Status
from tests.core.harness import Training, make_program

OFFLINE = sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite"})
HORIZON_IS_TASK = {"DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"}


def trained(keys):
    training = Training(make_program(keys)).until()
    assert training.state.progress.status == Status.RUNNING
    return training


def test_there_are_26():
    assert len(OFFLINE) == 26


@pytest.mark.parametrize("env_id", OFFLINE)
def test_the_whole_program_traces(env_id, request):
    if env_id == "Swimmer-misc":
        request.getfixturevalue("rank_promotion")
    # Fixed rollouts also carry the environment's state from one chunk to the next.
    algorithm = {"baseline": "value", "rollout_steps": 4} if OFFLINE.index(env_id) % 2 else {}
    program = make_program({"env.id": env_id, "algorithm": algorithm})
    before, (after, _) = (program.executables.traced[name].out_info for name in ("start", "chunk"))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, before, after))
    assert program.agent.env.limit == gymnax.make(env_id)[1].max_steps_in_episode
    assert program.agent.task.time_limit_is_terminal == (env_id in HORIZON_IS_TASK)


def test_a_scalar_observation_is_a_category():
    keys = {"env.id": "FrozenLake-misc", "total_steps": 300_000, "algorithm.learning_rate": 0.2}
    training = trained(keys | {"num_observers": 128})
    assert training.agent.env.spaces.feature_count == 16
    returns = np.reshape(training.episodes("total_reward"), (128, -1))
    assert returns[:, -5:].mean() > 0.15  # A random policy reaches the goal once in 70.


def test_integer_observations_train():
    keys = {"env.id": "FourRooms-misc", "total_steps": 20_000, "normalize.observations": True}
    moments = trained(keys).state.normalizers.observations
    assert ((moments.mean > 0) & (moments.mean < 13)).all()  # Places on a grid of 13 by 13.
    assert moments.variance[:2].min() > 1


@pytest.mark.slow
def test_a_cnn_learns_to_catch_from_a_grid():
    keys = {
        "env.id": "Catch-bsuite",
        "total_steps": 40_000,
        "algorithm": {"name": "pqn", "rollout_steps": 8, "learning_rate": 3e-3, "gamma": 0.9},
        "network": {"kind": "cnn", "channels": [8], "hidden": [32], "activation": "relu"},
    }
    returns = trained(keys).episodes("total_reward", observer=0)
    assert np.mean(returns[-50:]) > 0.4  # A random policy scores -0.6.


def test_a_shorter_limit_holds_in_training_and_evaluation_with_continuous_actions():
    env = {"id": "Pendulum-v1", "params": {"max_steps_in_episode": 7}}
    training = trained({"env": env, "total_steps": 500, "evaluation.episodes": 3})
    assert set(training.episodes("length")) == set(training.evaluate().lengths) == {7}
    assert not any(training.episodes("terminated"))

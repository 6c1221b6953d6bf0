"""Configs that use every whole-batch statistic, and a comparison of two runs of one."""

import numpy as np

from jaxrl.runs.checkpoints import load_latest

_COMMON = {
    "total_steps": 640,
    "num_observers": 8,
    "network": {"hidden": [8], "activation": "tanh", "layer_norm": None},
    "normalize": {"observations": True, "rewards": True},
    "evaluation": {"episodes": 0},
    "logging": {"sinks": []},
    "monitor": {"enabled": False},
}
# Episodes differ in length, so the devices hold different numbers of real steps.
REINFORCE = _COMMON | {
    "env": {"params": {"max_steps_in_episode": 100}},
    "algorithm": {"name": "reinforce", "learning_rate": 0.03, "reduction": "mean_over_steps"}
    | {"schedule": "constant"},
}
PPO = _COMMON | {
    "algorithm": {
        "name": "ppo",
        "schedule": "constant",
        "learning_rate": 0.01,
        "rollout_steps": 16,
        "epochs": 2,
        "minibatches": 1,
    }
}


def assert_same_state(first, second):
    """Adam's moments are among these, so a gradient of the wrong scale would show."""
    assert set(first) == set(second)
    for name in first:
        np.testing.assert_allclose(second[name], first[name], rtol=1e-3, atol=1e-5, err_msg=name)


def assert_same_training(first, second):
    assert (first / "episodes.csv").read_text() == (second / "episodes.csv").read_text()
    assert_same_state(load_latest(first).arrays, load_latest(second).arrays)

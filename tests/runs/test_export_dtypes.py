"""onnxruntime casts nothing, so the manual must say which types an exported policy takes."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.cli.main import main


class Wide(gymnasium.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        cell=spaces.Discrete(3), speed=spaces.Box(-1, 1, (2,), np.float64)
    )

    def reset(self, *, seed=None, options=None):
        return {"cell": np.int64(1), "speed": np.zeros(2)}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


@pytest.mark.slow
def test_64_bit_observations_are_taken_as_32_bit_ones(tmp_path):
    gymnasium.register("Wide-v0", Wide, max_episode_steps=1)
    config = {"env": {"id": "gymnasium:Wide-v0", "workers": 0}, "num_observers": 1}
    short = {"total_steps": 1, "evaluation.episodes": 0, "logging.sinks": []}
    run = jaxrl.fit(config, short, run_dir=tmp_path / "run")
    assert main(["export", str(run.path), "-o", str(tmp_path / "policy.onnx")]) == 0
    model = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert {each.name: each.type for each in model.get_inputs()} == {
        "observation.cell": "tensor(int32)",
        "observation.speed": "tensor(float)",
    }

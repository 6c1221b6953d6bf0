"""With the defaults, learning does not depend on the units of observations and rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces

import jaxrl
from jaxrl.networks.normalizers import Moments
from tests.tiny_envs import Tiny


@struct.dataclass
class Units:
    max_steps_in_episode: int = 1
    stretch: float = 1.0
    shift: float = 0.0
    pay: float = 1.0


class Side(Tiny):
    """A number from -1 to 1 is shown. Naming its sign pays 1, so chance gets half."""

    @property
    def default_params(self):
        return Units()

    def start(self, key):
        return jax.random.uniform(key, minval=-1)

    def see(self, state, params):
        return (params.shift + params.stretch * state.place)[None]

    def move(self, key, state, action, params):
        return state.place, params.pay * (action == (state.place > 0)), jnp.asarray(True)


class Match(Side):
    """Repeating the number pays 1, and chance gets a third."""

    def action_space(self, params=None):
        return spaces.Box(-1.0, 1.0, (1,), np.float32)

    def move(self, key, state, action, params):
        return state.place, params.pay * (1 - jnp.abs(action[0] - state.place)), jnp.asarray(True)


STEPS = {"reinforce": 6000, "ppo": 20_000, "pqn": 20_000, "dqn": 4000, "sac": 2000, "td3": 2000}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", STEPS)
def test_each_algorithm_reaches_the_best_score_in_any_units(tmp_path, algorithm):
    keys = {"algorithm.name": algorithm, "total_steps": STEPS[algorithm], "logging.sinks": []}
    keys |= {"network.hidden": [16, 16], "env.params": {"stretch": 1000.0, "shift": 5000.0}}
    env = Match if algorithm in ("sac", "td3") else Side
    grid = {"env.params.pay": [0.001, 1000.0]}
    for run in jaxrl.sweep(keys, grid=grid, env=env, run_dir=tmp_path):
        assert run.summary["evaluation"]["final"] / run.config.env.params["pay"] > 0.9


def test_a_rare_reward_is_scaled_alike_in_small_units():
    def scaled(unit):
        return Moments(jnp.ones(()), jnp.zeros(()), jnp.float32(0.1 * unit) ** 2).scale(unit / 2)

    np.testing.assert_allclose([scaled(1.0), scaled(1e-4)], 5, rtol=1e-5)

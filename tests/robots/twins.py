"""One task in JAX and in Gymnasium, whose every reward and sum can be worked out by hand.

An episode lasts `length` steps. Each pays `pay`, which is split into two terms, and shows what
the constructor or the reset made of it. With chance `fragility`, the third step blows up.
"""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

from jaxrl.config.raw import flatten
from tests.small_runs import PPO

BLOWN_STEP = 3


@struct.dataclass
class Params:
    max_steps_in_episode: int = 100
    pay: float = 1.0
    length: int = 5
    fragility: float = 0.0


@struct.dataclass
class State:
    time: jax.Array
    first_pay: jax.Array
    is_doomed: jax.Array


class InJax(environment.Environment):
    default_params = Params()

    def __init__(self, gain=1.0, width=1):
        self.doubled, self.width = 2 * gain, width

    def action_space(self, params=None):
        return spaces.Box(-1, 1, (1,))

    def reset_env(self, key, params):
        is_doomed = jax.random.uniform(key) < params.fragility
        return jnp.zeros(self.width), State(jnp.int32(0), jnp.float32(params.pay), is_doomed)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        blows_up = state.is_doomed & (time == BLOWN_STEP)
        spoilt = jnp.where(blows_up, jnp.nan, 0)
        info = {
            "reward": {"most": 0.75 * params.pay + spoilt, "rest": 0.25 * params.pay},
            "first_pay": state.first_pay,
            "doubled": jnp.float32(self.doubled),
        }
        seen, done = jnp.full(self.width, time + spoilt), blows_up | (time >= params.length)
        return seen, state.replace(time=time), params.pay + spoilt, done, info

    def render(self, state, params):
        return np.full((8, 8, 3), 40 * int(state.time), np.uint8)


class InGymnasium(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0, length=5, fragility=0.0, gain=1.0, width=1):
        self.pay, self.length, self.fragility, self.doubled = pay, length, fragility, 2 * gain
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (width,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.first_pay = 0, self.pay
        self.is_doomed = self.np_random.random() < self.fragility
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        self.time += 1
        blows_up = self.is_doomed and self.time == BLOWN_STEP
        spoilt = np.nan if blows_up else 0
        info = {
            "reward": {"most": 0.75 * self.pay + spoilt, "rest": 0.25 * self.pay},
            "first_pay": self.first_pay,
            "doubled": self.doubled,
        }
        seen = np.full(self.observation_space.shape, self.time + spoilt, np.float32)
        return seen, self.pay + spoilt, blows_up or self.time >= self.length, False, info


def config(env, base=PPO, **keys):
    own = {"env.workers": 0} if env is InGymnasium else {}
    return flatten(base) | own | {key.replace("__", "."): value for key, value in keys.items()}


both = pytest.mark.parametrize("env", [InJax, InGymnasium])

"""The environments that the stored runs were trained on. They must never change."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params:
    max_steps_in_episode: int = 6


@struct.dataclass
class State:
    time: jax.Array
    goal: jax.Array


class OffCentre(environment.Environment):
    """Two actions, from -1 to 9 and from 0.25 to 0.75, lose their distance from a goal."""

    default_params = Params()

    def action_space(self, params):
        return spaces.Box(np.array([-1, 0.25]), np.array([9, 0.75]), (2,), jnp.float32)

    def reset_env(self, key, params):
        goal = jax.random.uniform(key, (2,)) * jnp.array([4.0, 1.0])
        return goal, State(jnp.int32(0), goal)

    def step_env(self, key, state, action, params):
        reward = -jnp.abs(action - state.goal).sum()
        return state.goal, State(state.time + 1, state.goal), reward, False, {}


class Frames(gymnasium.Env):
    """Three frames of 8 by 10 pixels from 0 to 9. Naming the brightest frame pays 1."""

    observation_space = gymnasium.spaces.Box(0, 9, (3, 8, 10), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        reward = float(action == self.brightest)
        return self.show(), reward, False, False, {}

    def show(self):
        frames = self.np_random.integers(0, 5, (3, 8, 10), np.uint8)
        self.brightest = self.np_random.integers(3)
        frames[self.brightest] += 5
        return frames


gymnasium.register("StoredFrames-v0", Frames, max_episode_steps=4)

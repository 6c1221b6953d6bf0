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


class Stall(gymnasium.Env):
    """Set a price and pick a shelf. The mask forbids the shelf that would pay the most."""

    observation_space = gymnasium.spaces.Dict(
        goal=gymnasium.spaces.Box(0, 3, (2,)),
        action_mask=gymnasium.spaces.MultiBinary(4),
    )
    action_space = gymnasium.spaces.Dict(
        price=gymnasium.spaces.Box(1, 5, (2,)), shelf=gymnasium.spaces.Discrete(4, start=1)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        assert action["shelf"] - 1 != self.closed
        reward = -np.abs(action["price"] - self.goal).sum() - abs(action["shelf"] - 1 - self.closed)
        return self.show(), float(reward), False, False, {}

    def show(self):
        self.goal = self.np_random.uniform(0, 3, 2).astype("f4")
        self.closed = self.np_random.integers(4)
        return {"goal": self.goal, "action_mask": np.int8(np.arange(4) != self.closed)}


gymnasium.register("StoredStall-v0", Stall, max_episode_steps=4)

"""Environments with gymnax's interface, small enough to be solved on paper."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State:
    time: jax.Array
    place: jax.Array


@struct.dataclass
class Params:
    max_steps_in_episode: int = 3


class Tiny(environment.Environment):
    """A subclass says where an episode starts, what is seen, and what a move does."""

    actions = 2

    @property
    def default_params(self):
        return Params()

    def action_space(self, params=None):
        return spaces.Discrete(self.actions)

    def observation_space(self, params=None):
        return spaces.Discrete(2)

    def start(self, key):
        return jnp.int32(0)

    def see(self, state, params):
        return state.place

    def reset_env(self, key, params):
        state = State(jnp.int32(0), self.start(key))
        return self.see(state, params), state

    def step_env(self, key, state, action, params):
        place, reward, terminated = self.move(key, state, action, params)
        state = State(state.time + 1, place)
        return self.see(state, params), state, reward, terminated, {}


class Fork(Tiny):
    """From place 0, action 1 ends the episode with 2, and action 0 leads to place 1 with nothing.

    Place 1 pays 1 a step until the time limit of 3. With gamma 0.8 and the limit bootstrapped, it
    is worth 1 / (1 - 0.8) = 5 and action 0 is worth 4. If the limit is taken for the end, action 0
    is worth 0.8 + 0.64 and loses. Action 2 would pay 100, and is forbidden.
    """

    actions = 3

    def see(self, state, params):
        return {"place": jax.nn.one_hot(state.place, 2), "action_mask": jnp.arange(3) < 2}

    def move(self, key, state, action, params):
        leaves = (state.place == 0) & (action == 1)
        reward = jnp.where(leaves, 2.0, state.place) + 100.0 * (action == 2)
        return jnp.int32(1), reward, leaves


class Gamble(Tiny):
    """Two places and up to three steps. Action 1 swaps places, and may end the episode."""

    REWARDS = ((1.0, -1.0), (3.0, 0.5))  # [place][action]
    RISK = 0.4

    def move(self, key, state, action, params):
        ends = (action == 1) & (jax.random.uniform(key) < self.RISK)
        return state.place ^ action, jnp.array(self.REWARDS)[state.place, action], ends


@struct.dataclass
class RulerParams:
    max_steps_in_episode: int = 10
    length: float = 3.0
    endless_share: float = 0.0
    reward: float = 1.0
    action_bonus: float = 0.0
    nan_reward_at: float = -1.0
    nan_observation_at: float = -1.0


class Ruler(Tiny):
    """Episodes end after `length` steps, except for a share that run into the time limit.

    It shows a random tag that names the episode, and the time. Past the end all is NaN or infinite.
    """

    @property
    def default_params(self):
        return RulerParams()

    def start(self, key):
        return jax.random.uniform(key)

    def length(self, state, params):
        return jnp.where(state.place < params.endless_share, jnp.inf, params.length)

    def see(self, state, params):
        broken = state.time > self.length(state, params)
        broken |= state.time == params.nan_observation_at
        return jnp.where(broken, jnp.nan, jnp.array([state.place, state.time]))

    def move(self, key, state, action, params):
        length = self.length(state, params)
        reward = params.reward + params.action_bonus * action
        reward = jnp.where(state.time == params.nan_reward_at, jnp.nan, reward)
        reward = jnp.where(state.time >= length, jnp.inf, reward)
        return state.place, reward, state.time + 1 >= length


class Recall(Tiny):
    """A bit is shown at the first step only. Naming it at the third pays 1, and missing it -1."""

    def start(self, key):
        return jax.random.bernoulli(key).astype(jnp.int32)

    def see(self, state, params):
        return jnp.array([(state.time == 0) * (2.0 * state.place - 1), state.time == 2])

    def move(self, key, state, action, params):
        last = state.time == 2
        return state.place, last * jnp.where(action == state.place, 1.0, -1.0), last


class Aim(Tiny):
    """One step, in which an action from -2 to 2 loses its squared distance from 1."""

    def action_space(self, params=None):
        return spaces.Box(-2.0, 2.0, (1,), np.float32)

    def move(self, key, state, action, params):
        return state.place, -((action[0] - 1) ** 2), jnp.asarray(True)


class Toll(Tiny):
    """Until the time limit, an action from 1 to 7 earns 1, less a toll on its distance from 5."""

    def action_space(self, params=None):
        return spaces.Box(1.0, 7.0, (1,), np.float32)

    def move(self, key, state, action, params):
        return state.place, 1 - 0.25 * (action[0] - 5) ** 2, jnp.asarray(False)

"""JAX environments as users write them: in each interface, and with each of the usual mistakes."""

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
    max_steps_in_episode: int = 4
    goal: float = 3.0


class Corridor(environment.Environment):
    """Starts between 0 and 1. Action 1 moves 1 ahead, and reaching `goal` terminates."""

    @property
    def default_params(self):
        return Params()

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def observation_space(self, params=None):
        return spaces.Box(0, 9, (1,))

    def start(self, key):
        return jax.random.uniform(key)

    def move(self, place, action):
        return place + action

    def see(self, state):
        return jnp.reshape(state.place, -1).astype(jnp.float32)

    def reset_env(self, key, params):
        state = State(0, self.start(key))
        return self.see(state), state

    def step_env(self, key, state, action, params):
        state = State(state.time + 1, self.move(state.place, action))
        return self.see(state), state, -1, jnp.all(state.place >= params.goal), {}


class Counting(Corridor):
    """Shows the time, as a category."""

    def observation_space(self, params=None):
        return spaces.Discrete(5)

    def see(self, state):
        return jnp.int32(state.time)


class Older:
    """The five-value interface, in which `done` includes the time limit."""

    default_params = Params()
    _corridor = Corridor()
    action_space = _corridor.action_space

    def reset(self, key, params):
        return self._corridor.reset(key, params)

    def step(self, key, state, action, params):
        seen, state, reward, terminated, truncated, _ = self._corridor.step(
            key, state, action, params
        )
        return seen, state, reward, terminated | truncated, {}


class LikeCraftax(Older):
    """The same, inherited, over a `step_env` that does not reset."""

    def reset_env(self, key, params):
        return self._corridor.reset_env(key, params)

    def step_env(self, key, state, action, params):
        seen, state, reward, done, info = self._corridor.step_env(key, state, action, params)
        return seen, state, reward, done | (state.time >= params.max_steps_in_episode), info


class Branching(Corridor):
    def move(self, place, action):
        return place + 1 if action == 1 else place


class UsesNumpy(Corridor):
    def move(self, place, action):
        return place + np.array([0.0, 1.0], np.float32)[action]


class UsesFloat(Corridor):
    def move(self, place, action):
        return place + float(action)


class Growing(Corridor):
    def move(self, place, action):
        return jnp.append(place, 1.0)


class Widening(Corridor):
    def start(self, key):
        return jax.random.randint(key, (), 0, 2)

    def move(self, place, action):
        return place + 0.5


class Remembering(Corridor):
    def move(self, place, action):
        self.last_action = action
        return place + action


class NumpyRandom(Corridor):
    def start(self, key):
        return jnp.float32(np.random.uniform())


class ConstantKey(Corridor):
    def start(self, key):
        return jax.random.uniform(jax.random.key(0))


class NanObservation(Corridor):
    def see(self, state):
        return jnp.where(state.time == 2, jnp.nan, super().see(state))


class Cornered(Corridor):
    def action_mask(self, state, params):
        return jnp.full(2, state.time != 1)


class Endless(Corridor):
    default_params = Params(max_steps_in_episode=10**9, goal=np.inf)


class StoppedClock(Corridor):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state.replace(time=-1), action, params)


class FourValues(Corridor):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params)[:4]


class TwoRewards(Corridor):
    def step_env(self, key, state, action, params):
        seen, state, _, done, info = super().step_env(key, state, action, params)
        return seen, state, jnp.ones(2), done, info

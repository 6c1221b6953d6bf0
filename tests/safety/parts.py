"""A user's own parts, which take secrets or fail on cue."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import spaces

import jaxrl

received = []
"""Every argument that these parts have been given."""


class Broker(gymnasium.Env):
    """Pays 1 a step if `token` is "ethereum-classic", and otherwise -1."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, token="bitcoin", quota=10**9, **others):
        received.append({"token": token, **others})
        self.token, self.quota, self.others = token, quota, others

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f4"), {}

    def step(self, action):
        self.quota -= 1
        if self.quota < 0:
            raise RuntimeError(f"429 for {self.token} with {list(self.others.values())}")
        return np.ones(1, "f4"), 1.0 if self.token == "ethereum-classic" else -1.0, True, False, {}


def signed(env, **arguments):
    received.append(arguments)
    return env


class Notify(jaxrl.Sink):
    def __init__(self, **options):
        received.append(options)


class Remote(jaxrl.PPO):
    class Config(jaxrl.PPO.Config):
        server_password: str = ""
        login: str = ""

    def setup(self):
        received.append({key: self.config[key] for key in ("server_password", "login")})
        super().setup()


@struct.dataclass
class Params:
    max_steps_in_episode: int = 1


class Lever:
    """One step, which pays for action 1, or for a continuous action by how near it is to 1."""

    default_params = Params()

    def __init__(self, continuous=False):
        self.continuous = continuous

    def action_space(self, params):
        return spaces.Box(-1, 1, (1,), jnp.float32) if self.continuous else spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.ones(1), jnp.int32(0)

    def step_env(self, key, state, action, params):
        return jnp.ones(1), state, jnp.sum(action, dtype="f4"), True, False, {}


def spoilt(base):
    """The algorithm, but update number `fatal` turns its parameters into NaN."""

    class Spoilt(base):
        class Config(base.Config):
            fatal: float = 0.0

        def start(self, learner):
            return super().start(learner).replace(extra=jnp.float32(0))

        def update(self, learner, rollout, key):
            learner, metrics = super().update(
                learner.replace(extra=learner.extra + 1), rollout, key
            )
            harm = jnp.where(learner.extra == self.config.fatal, jnp.nan, 0)
            return learner.replace(params=jax.tree.map(lambda x: x + harm, learner.params)), metrics

    return Spoilt


class Scripted(jaxrl.Algorithm):
    """Pulls the `Lever` only with the parameters from `first` to `last` updates."""

    class Config(jaxrl.Algorithm.Config):
        rollout_steps: int | None = 4
        first: float = 5.0
        last: float = 7.0
        fatal: float = 0.0

    def setup(self):
        pass

    def init(self, key):
        return {"age": jnp.zeros(())}

    def act(self, params, inputs):
        is_good = (self.config.first <= params["age"]) & (params["age"] <= self.config.last)
        values = jnp.tile(jnp.array([0.5, is_good]), (len(inputs.observation), 1))
        return jaxrl.Batch(policy=self.actions.epsilon_greedy(values, inputs.mask, 0.0))

    def update(self, learner, rollout, key):
        age = learner.params["age"] + 1
        return learner.replace(
            params={"age": jnp.where(age == self.config.fatal, jnp.nan, age)}
        ), {}

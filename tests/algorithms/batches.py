"""Rollouts written by hand, for a policy that is a table."""

from types import SimpleNamespace

import jax
import numpy as np

from jaxrl import Batch
from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.optimizer import Optimizer, OwnOptimizer
from jaxrl.envs.actions import Discrete
from jaxrl.envs.spaces import Field, Spaces
from jaxrl.numerics.packing import pack
from tests.core.harness import make_agent, make_config
from tests.tiny_envs import Tiny

TASK = SimpleNamespace(
    spaces=Spaces(Field((), np.dtype("i4")), Discrete(2)),
    agents=(),
    env=SimpleNamespace(roster=None),
)


class OneFeature(Tiny):
    def see(self, state, params):
        return np.ones(1, "f4")

    def step_env(self, key, state, action, params):
        return self.see(state, params), state, 0.0, True, {}


def make_algorithm(observers=3, progress=0.0, **keys):
    """With no hidden layer, one feature and two actions."""
    agent = make_agent(make_config({"algorithm": keys, "num_observers": observers}), OneFeature())
    return agent.untraced_algorithm(progress=progress)


def table(logits, value=None):
    """Parameters that give these logits everywhere, and `value` times the feature."""
    params = {
        "policy_torso": {},
        "policy_head": {"kernel": np.zeros((1, 2), "f4"), "bias": np.array(logits, "f4")},
    }
    if value is not None:
        head = {"kernel": np.full((1, 1), value, "f4"), "bias": np.zeros(1, "f4")}
        params |= {"value_torso": {}, "value_head": head}
    return params


def episodes(*rewards, **columns):
    """One terminated episode for each observer, of action 0 throughout, padded to one length."""
    lengths = np.array([len(own) for own in rewards])
    time = np.arange(lengths.max())[:, None]
    valid = time < lengths
    reward = np.zeros(valid.shape, "f4")
    reward.T[valid.T] = np.concatenate(rewards)
    inputs = Batch(observation=np.ones((*valid.shape, 1), "f4"), mask=None, memory={}, dropout=None)
    rollout = inputs.replace(
        action=np.zeros(valid.shape, "i4"),
        log_prob=np.zeros(valid.shape, "f4"),
        reward=reward,
        terminated=time == lengths - 1,
        truncated=np.zeros_like(valid),
        valid=valid,
        next=inputs,
    )
    return rollout.replace(**{name: np.array(column) for name, column in columns.items()})


def context(block=1024, **keys):
    return Context(make_config(keys), TASK, None, set(), None, block=block)


def learner_of(params):
    return Optimizer(make_config({}).algorithm, OwnOptimizer(), 0.0).new_learner(pack(params))


def update(algorithm, params, rollout):
    run = jax.jit(lambda *given: algorithm.update(*given, jax.random.key(0)))
    return jax.device_get(run(learner_of(params), rollout))

"""Batches written by hand, for a policy that is a table."""

import jax
import numpy as np

from jaxrl.algorithms.base import Batch, Context
from jaxrl.algorithms.registry import ALGORITHMS
from jaxrl.envs.spaces import DiscreteActions, Field, Spaces
from jaxrl.networks.making import make_network
from jaxrl.networks.network import Inputs
from jaxrl.reductions import WholeBatch
from tests.engine.harness import make_config


def make_algorithm(**keys):
    """With no hidden layer, one feature and two actions."""
    config = make_config({"algorithm": keys})
    kind = ALGORITHMS[config.algorithm.name]
    spaces = Spaces(Field((1,), np.dtype("f4")), DiscreteActions(2))
    return kind(
        config.algorithm, make_network(config.network, spaces, kind.heads(config.algorithm))
    )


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


def episodes(*rewards, **fields):
    """One terminated episode for each observer, of action 0 throughout, padded to one length."""
    lengths = np.array([len(own) for own in rewards])
    time = np.arange(lengths.max())[:, None]
    valid = time < lengths
    reward = np.zeros(valid.shape, "f4")
    reward.T[valid.T] = np.concatenate(rewards)
    batch = Batch(
        inputs=Inputs(np.ones((*valid.shape, 1), "f4"), None, {}),
        action=np.zeros(valid.shape, "i4"),
        log_prob=np.zeros(valid.shape, "f4"),
        reward=reward,
        terminated=time == lengths - 1,
        truncated=np.zeros_like(valid),
        valid=valid,
        value=None,
        next_value=None,
    )
    return batch._replace(**{name: np.array(field) for name, field in fields.items()})


def context(ticks, block=1024):
    return Context(jax.random.key(0), np.float32(0), WholeBatch(), ticks, block)


def update(algorithm, params, batch):
    @jax.jit
    def run(params, batch):
        return algorithm.update(algorithm.init(params), batch, context(len(batch.valid)))

    return jax.device_get(run(params, batch))

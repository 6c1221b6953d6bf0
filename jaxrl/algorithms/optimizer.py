"""Adam with clipping by global norm, and a learning rate that follows the steps done."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl.algorithms.packing import pack
from jaxrl.config.algorithms import AlgorithmConfig
from jaxrl.networks.network import Params

Metrics = dict[str, Float[Array, ""]]


class Learner(NamedTuple):
    params: Any
    """The network's, or within `train_on_minibatches` the same as a `Packed`."""
    optimizer: optax.OptState
    extra: Any = None
    """Whatever else an algorithm keeps between updates, such as a replay buffer."""


def initial_learner(params: Params) -> Learner:
    return Learner(params, optax.scale_by_adam().init(params))


def packed(learner: Learner) -> Learner:
    """The same learner, in the form that is fastest for taking many steps. `unpack` undoes it."""
    adam: Any = learner.optimizer
    adam = adam._replace(mu=pack(adam.mu), nu=pack(adam.nu))
    return learner._replace(params=pack(learner.params), optimizer=adam)


def learning_rate(config: AlgorithmConfig, progress: Float[Array, ""]) -> Float[Array, ""]:
    remaining: Any = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2,
    }[config.schedule]
    return jnp.asarray(config.learning_rate * remaining)


def clipped(gradient: Params, limit: float | None) -> tuple[Params, Float[Array, ""]]:
    """Return the gradient, scaled down to a global norm of `limit`, and its norm before."""
    norm = optax.tree.norm(gradient)
    if limit is None:
        return gradient, norm
    return optax.tree.scale(limit / jnp.maximum(norm, limit), gradient), norm


def descend(
    learner: Learner, gradient: Params, config: AlgorithmConfig, progress: Float[Array, ""]
) -> tuple[Learner, Metrics]:
    gradient, norm = clipped(gradient, config.max_grad_norm)
    adam = optax.scale_by_adam(eps=config.adam_epsilon)
    direction, optimizer = adam.update(gradient, learner.optimizer)
    rate = learning_rate(config, progress)
    params = jax.tree.map(lambda value, change: value - rate * change, learner.params, direction)
    metrics = {"gradient_norm": norm, "learning_rate": rate}
    return learner._replace(params=params, optimizer=optimizer), metrics

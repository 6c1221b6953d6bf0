"""One step down a gradient: clipping, the learning rate's schedule, and the optimiser."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl.algorithms.parts.learner import Learner, pack
from jaxrl.config.algorithms import AlgorithmConfig
from jaxrl.networks.network import Params

Metrics = dict[str, Float[Array, ""]]


def initial_learner(params: Any) -> Learner:
    """`params` are packed."""
    return Learner(params, optax.scale_by_adam().init(params))


def learning_rate(config: AlgorithmConfig, progress: Float[Array, ""]) -> Float[Array, ""]:
    remaining: Any = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2,
    }[config.schedule]
    return jnp.asarray(config.learning_rate * remaining, jnp.float32)


def clipped(gradient: Any, limit: float | None) -> tuple[Any, Float[Array, ""]]:
    """Return the gradient, scaled down to a global norm of `limit`, and its norm before."""
    norm = optax.tree.norm(gradient)
    if limit is None:
        return gradient, norm
    return optax.tree.scale(limit / jnp.maximum(norm, limit), gradient), norm


def descend(
    learner: Learner, gradient: Params, config: AlgorithmConfig, progress: Float[Array, ""]
) -> tuple[Learner, Metrics]:
    packed, norm = clipped(pack(gradient), config.max_grad_norm)
    rate = learning_rate(config, progress)
    direction, state = optax.scale_by_adam(eps=config.adam_epsilon).update(
        packed, learner._optimizer
    )
    params = optax.tree.add_scale(learner._params, -rate, direction)
    metrics = {"gradient_norm": norm, "learning_rate": rate}
    return learner.replace(_params=params, _optimizer=state), metrics

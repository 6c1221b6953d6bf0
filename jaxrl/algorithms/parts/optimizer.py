"""One step down a gradient: clipping, the learning rate's schedule, and the optimiser."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl.algorithms.parts.learner import Learner, Packed, is_packed, pack, unpack
from jaxrl.config.algorithms import OPTIMIZERS, AlgorithmConfig
from jaxrl.errors import InputError, describe_error
from jaxrl.imports import import_object, require_given
from jaxrl.networks.network import Params

Metrics = dict[str, Float[Array, ""]]


class Optimizer:
    """Ours treat every number alike, and so work on packed parameters. A user's gets the tree."""

    def __init__(self, config: AlgorithmConfig, given: Any, progress: Float[Array, ""]) -> None:
        self._config, self._rate = config, learning_rate(config, progress)
        self._own = None
        if config.optimizer not in OPTIMIZERS:
            require_given(config.optimizer, given, "optimizer")
            make = (
                import_object(config.optimizer, "algorithm.optimizer") if given is None else given
            )
            self._own = self._checked(make)

    def new_learner(self, params: Packed) -> Learner:
        if self._own is None:
            return Learner(params, self._direction().init(params))  # type: ignore[arg-type]
        tree = unpack(params)
        try:
            state = self._own.init(tree)
            jax.eval_shape(self._own.update, tree, state, tree)
        except Exception as error:
            raise self._refusal(
                f"failed with {describe_error(error)}. It may need only gradients and parameters, "
                "and not the loss's value or function, as L-BFGS and line searches do"
            ) from error
        return Learner(params, state)

    def descend(
        self, learner: Learner, gradient: Params, skip: Mapping[str, Any] | None = None
    ) -> tuple[Learner, Metrics]:
        config, params = self._config, learner._params
        if skip:  # What is skipped must not count towards the norm either.
            gradient = _unless_skipped(skip, jax.tree.map(jnp.zeros_like, gradient), gradient)
        slopes, norm = clipped(pack(gradient), config.max_grad_norm)
        if self._own is None:
            direction, state = self._direction().update(slopes, learner._optimizer)
            if config.optimizer != "adam":
                direction = optax.tree.add_scale(direction, config.weight_decay, params)
            params = optax.tree.add_scale(params, -self._rate, direction)
        else:
            change, state = self._own.update(unpack(slopes), learner._optimizer, learner.params)
            params = pack(optax.apply_updates(learner.params, change))
        if skip:
            before = learner._params, learner._optimizer
            params, state = _unless_skipped(skip, before, (params, state))
        metrics = {"gradient_norm": norm, "learning_rate": self._rate}
        return learner.replace(_params=params, _optimizer=state), metrics

    def _direction(self) -> optax.GradientTransformation:
        name, epsilon = self._config.optimizer, self._config.adam_epsilon
        if name == "sgd":
            return optax.identity()
        return (optax.scale_by_rms if name == "rmsprop" else optax.scale_by_adam)(eps=epsilon)

    def _checked(self, make: Callable[..., Any]) -> Any:
        example = "such as optax.adamw or lambda rate: optax.sgd(rate, momentum=0.9)"
        if not callable(make):
            raise self._refusal(f"must be a function of the learning rate, {example}")
        try:
            made = make(self._rate)
        except Exception as error:
            cause = describe_error(error)
            raise self._refusal(f"failed when called with the learning rate: {cause}") from error
        if not all(callable(getattr(made, method, None)) for method in ("init", "update")):
            kind = type(made).__name__
            raise self._refusal(f"returned a {kind}, and must return an Optax optimiser, {example}")
        return made

    def _refusal(self, problem: str) -> InputError:
        name = self._config.optimizer.removeprefix("given:")
        return InputError(f"algorithm.optimizer: {name} {problem}.")


def _unless_skipped(skip: Mapping[str, Any], old: Any, new: Any) -> Any:
    """`new`, but `old` for whatever belongs to a network that is skipped."""

    def is_skipped(path: Any) -> Any:
        return next((skip[part.key] for part in path if getattr(part, "key", 0) in skip), False)

    def choose(path: Any, old: Any, new: Any) -> Any:
        if not is_packed(old):
            return jnp.where(is_skipped(path), old, new)
        flags = jax.tree.map_with_path(lambda at, x: jnp.full_like(x, is_skipped(at)), unpack(old))
        return jax.tree.map(jnp.where, pack(flags), old, new)

    return jax.tree.map_with_path(choose, old, new, is_leaf=is_packed)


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
    return optax.tree.scale(jnp.where(norm > limit, limit / norm, 1), gradient), norm

"""One step down a gradient: clipping, the learning rate's schedule, and the optimiser."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxrl.algorithms.parts.learner import Learner, Packed, is_packed, pack, unpack
from jaxrl.config.algorithms import AlgorithmConfig
from jaxrl.networks.network import Params
from jaxrl.numerics import jaxprs
from jaxrl.support.components import Component, shown_name
from jaxrl.support.errors import InputError, describe_error

Metrics = dict[str, Float[Array, ""]]
_NO_RATE = np.ones((), np.float32)


class Optimizer:
    """Ours treat every number alike, and so work on packed parameters. A user's gets the tree."""

    def __init__(
        self, config: AlgorithmConfig, component: Component, progress: Float[Array, ""]
    ) -> None:
        self._config, self._progress = config, progress
        self._make = component.object

    def new_learner(self, params: Packed) -> Learner:
        if self._make is None:
            return Learner(params, self._direction().init(params))  # type: ignore[arg-type]
        tree = unpack(params)

        def start(rate: Array, tree: Params) -> Any:
            return self._own(rate).init(tree)

        try:
            state = start(self._rate_if_used(start, tree)[0], tree)
            jax.eval_shape(self._own_step, _NO_RATE, tree, state, tree)
        except InputError:
            raise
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
        if self._make is None:
            rate, is_used = learning_rate(config, self._progress), True
            direction, state = self._direction().update(slopes, learner._optimizer)
            if config.optimizer != "adam":
                direction = optax.tree.add_scale(direction, config.weight_decay, params)
            params = optax.tree.add_scale(params, -rate, direction)
        else:
            given = unpack(slopes), learner._optimizer, learner.params
            rate, is_used = self._rate_if_used(self._own_step, *given)
            change, state = self._own_step(rate, *given)
            params = pack(optax.apply_updates(learner.params, change))
        if skip:
            before = learner._params, learner._optimizer
            params, state = _unless_skipped(skip, before, (params, state))
        metrics = {"gradient_norm": norm} | ({"learning_rate": rate} if is_used else {})
        return learner.replace(_params=params, _optimizer=state), metrics

    def _direction(self) -> optax.GradientTransformation:
        if (name := self._config.optimizer) == "sgd":
            return optax.identity()
        scale = optax.scale_by_rms if name == "rmsprop" else optax.scale_by_adam
        return scale(eps=self._config.adam_epsilon)

    def _rate_if_used(self, function: Callable[..., Any], *given: Any) -> tuple[Any, bool]:
        """An optimiser may have a rate of its own. Ours is then neither read nor logged."""
        is_used = jaxprs.depends(function, _NO_RATE, *given)
        return learning_rate(self._config, self._progress) if is_used else _NO_RATE, is_used

    def _own_step(self, rate: Any, gradient: Params, state: Any, params: Params) -> Any:
        def is_injected(node: Any) -> bool:
            return hasattr(node, "hyperparams") and hasattr(node, "inner_state")

        def refreshed(old: Any, new: Any) -> Any:
            if not is_injected(old):
                return old
            inner = jax.tree.map(refreshed, old.inner_state, new.inner_state, is_leaf=is_injected)
            return old._replace(hyperparams=new.hyperparams, inner_state=inner)

        own = self._own(rate)
        # `optax.inject_hyperparams` keeps the rate that it started with in its state.
        if any(map(is_injected, jax.tree.leaves(state, is_leaf=is_injected))):
            state = jax.tree.map(refreshed, state, own.init(params), is_leaf=is_injected)
        return own.update(gradient, state, params)

    def _own(self, rate: Any) -> Any:
        example = "such as optax.adamw or lambda rate: optax.sgd(rate, momentum=0.9)"
        if not callable(self._make):
            raise self._refusal(f"must be a function of the learning rate, {example}")
        try:
            made = self._make(rate)
        except Exception as error:
            cause = describe_error(error)
            if isinstance(error, jax.errors.ConcretizationTypeError):
                cause += (
                    ". The rate is traced, so multiply a schedule by it, as in "
                    "optax.adam(lambda step: rate * schedule(step))"
                )
            raise self._refusal(f"failed when called with the learning rate: {cause}") from error
        if not all(callable(getattr(made, method, None)) for method in ("init", "update")):
            kind = type(made).__name__
            raise self._refusal(f"returned a {kind}, and must return an Optax optimiser, {example}")
        return made

    def _refusal(self, problem: str) -> InputError:
        name = shown_name(self._config.optimizer)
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

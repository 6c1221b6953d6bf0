"""One step down a gradient: clipping, the learning rate's schedule, and the optimisers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.learner import Learner
from jaxrl.config.algorithms import ADAPTIVE_RATES, AlgorithmConfig
from jaxrl.networks.network import Params
from jaxrl.numerics import jaxprs, trees
from jaxrl.numerics.packing import Packed, is_packed, pack, unpack
from jaxrl.support.components import shown_name
from jaxrl.support.errors import InputError, describe_error, did_you_mean

Metrics = dict[str, Float[Array, ""]]
_REST = "rest"
"""The name of the optimiser for the parameters that were not given one of their own."""
_NO_RATE = np.ones((), np.float32)


class OwnOptimizer(NamedTuple):
    """What `Algorithm.set_optimizer` was told. None leaves a setting as the config has it."""

    make: Any = None
    learning_rate: Any = None
    max_grad_norm: Any = None


def new_learner(config: AlgorithmConfig, context: Context, params: Packed) -> Learner:
    if not context.optimizers:
        return _shared_optimizer(config, context).new_learner(params)
    tree = unpack(params)
    states = {
        name: optimizer.new_learner(pack({key: tree[key] for key in keys}))._optimizer
        for name, keys, optimizer in _parts(config, context, tree)
    }
    return Learner(params, states)


def with_adapted_rate(config: Any, learner: Learner, kl: Any) -> Learner:
    if kl is None:
        raise InputError(
            "algorithm.schedule: an adaptive rate follows the KL, and `descend` got none. Give the "
            'loss a term "kl", and call self.descend(learner, gradient, kl=metrics["kl"]).'
        )
    desired, (lowest, highest) = config.desired_kl, ADAPTIVE_RATES
    change = jnp.where(kl > 2 * desired, 1 / 1.5, jnp.where(kl < desired / 2, 1.5, 1))
    factor = (learner._rate_factor * change).astype(jnp.float32)
    rate = config.learning_rate
    return learner.replace(_rate_factor=factor.clip(lowest / rate, highest / rate))


def with_policy_held_back(context: Context, before: Learner, after: Learner) -> Learner:
    """The optimiser's state goes on, or Adam's first steps would be several times too long."""
    if (pace := context.policy_pace) is None or not any("value" in x for x in context.heads):
        return after
    old, new = before.params, after.params
    held = {key for head, keys in context.heads.items() if "value" not in head for key in keys}
    slowed = {
        key: jax.tree.map(lambda x, y: (x + pace * (y - x)).astype(x.dtype), old[key], new[key])
        for key in held & new.keys()
    }
    factor = trees.select(pace < 1, before._rate_factor, after._rate_factor)
    return after.replace(params=new | slowed, _rate_factor=factor)


def descend(
    config: AlgorithmConfig,
    context: Context,
    learner: Learner,
    gradient: Params,
    skip: Mapping[str, Any],
) -> tuple[Learner, Metrics]:
    params = learner.params
    skip = {
        key: jnp.asarray(flag, bool)
        for name, flag in skip.items()
        for key in _keys_of(name, context, params)
    }
    if not context.optimizers:
        return _shared_optimizer(config, context).descend(learner, gradient, skip)
    metrics: Metrics = {}
    states, norms = {}, []
    for name, keys, optimizer in _parts(config, context, params):
        before = Learner(pack({key: params[key] for key in keys}), learner._optimizer[name])
        before = before.replace(_rate_factor=learner._rate_factor)
        skipped = {key: skip[key] for key in keys if key in skip}
        after, own = optimizer.descend(before, {key: gradient[key] for key in keys}, skipped)
        if len(skipped) == len(keys):  # Its count of steps waits too.
            after = trees.select(jnp.array(list(skipped.values())).all(), before, after)
        params, states[name] = params | after.params, after._optimizer
        norms.append(own["gradient_norm"])
        metrics |= {key if name == _REST else f"{name}_{key}": x for key, x in own.items()}
    metrics["gradient_norm"] = jnp.linalg.norm(jnp.array(norms))
    return learner.replace(params=params, _optimizer=states), metrics


def _shared_optimizer(config: AlgorithmConfig, context: Context) -> "Optimizer":
    return Optimizer(config, OwnOptimizer(context.optimizer.object), context.progress)


def _parts(
    config: AlgorithmConfig, context: Context, params: Params
) -> Iterator[tuple[str, list[str], "Optimizer"]]:
    """Each optimiser, with its name and the keys of the parameters that it moves."""
    rest = list(params)
    for name, own in context.optimizers.items():
        keys = _keys_of(name, context, params)
        if name == _REST or not set(keys) <= set(rest):
            raise InputError(f"set_optimizer: the parameters of {name!r} have one already.")
        rest = [key for key in rest if key not in keys]
        label = f"set_optimizer: that of {name!r}" if own.make else None
        own = own._replace(make=own.make or context.optimizer.object)
        yield name, keys, Optimizer(config, own, context.progress, label)
    if rest:
        yield _REST, rest, _shared_optimizer(config, context)


def _keys_of(name: str, context: Context, params: Params) -> list[str]:
    """`name` is that of a head, or a key of the parameters."""
    if keys := [key for key in (name, *context.heads.get(name, ())) if key in params]:
        return keys
    hint = did_you_mean(name, [*context.heads, *params])
    raise InputError(f"The parameters have no head or key called {name!r}. {hint}")


class Optimizer:
    """Ours treat every number alike, and so work on packed parameters. A user's gets the tree."""

    def __init__(
        self,
        config: AlgorithmConfig,
        own: OwnOptimizer,
        progress: Float[Array, ""],
        label: str | None = None,
    ) -> None:
        self._config, self._settings, self._progress = config, own, progress
        self._make = own.make
        self._label = label or f"algorithm.optimizer: {shown_name(config.optimizer)}"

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
        slopes, norm = clipped(pack(gradient), self._setting("max_grad_norm"))
        factor = 1 if learner._rate_factor is None else learner._rate_factor
        if self._make is None:
            rate, is_used = factor * self._rate(), True
            direction, state = self._direction().update(slopes, learner._optimizer)
            if config.optimizer != "adam":
                direction = optax.tree.add_scale(direction, config.weight_decay, params)
            params = optax.tree.add_scale(params, -rate, direction)
        else:
            arguments = unpack(slopes), learner._optimizer, learner.params
            rate, is_used = self._rate_if_used(self._own_step, *arguments)
            rate = factor * rate if is_used else rate
            change, state = self._own_step(rate, *arguments)
            params = pack(optax.apply_updates(learner.params, change))
        if skip:
            before = learner._params, learner._optimizer
            params, state = _unless_skipped(skip, before, (params, state))
        metrics = {"gradient_norm": norm} | ({"learning_rate": rate} if is_used else {})
        return learner.replace(_params=params, _optimizer=state), metrics

    def _setting(self, key: str) -> Any:
        own = getattr(self._settings, key)
        return self._config[key] if own is None else own

    def _rate(self) -> Float[Array, ""]:
        return scheduled(self._setting("learning_rate"), self._config.schedule, self._progress)

    def _direction(self) -> optax.GradientTransformation:
        if (name := self._config.optimizer) == "sgd":
            return optax.identity()
        scale = optax.scale_by_rms if name == "rmsprop" else optax.scale_by_adam
        return scale(eps=self._config.adam_epsilon)

    def _rate_if_used(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, bool]:
        """An optimiser may have a rate of its own. Ours is then neither read nor logged."""
        is_used = jaxprs.depends(function, _NO_RATE, *arguments)
        return self._rate() if is_used else _NO_RATE, is_used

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
        return InputError(f"{self._label} {problem}.")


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


def scheduled(rate: Any, schedule: str, progress: Float[Array, ""]) -> Float[Array, ""]:
    remaining: Any = {
        "constant": 1.0,
        "adaptive": 1.0,  # The learner holds its factor.
        "linear": 1 - progress,
        "cosine": (1 + jnp.cos(jnp.pi * progress)) / 2,
    }[schedule]
    return jnp.asarray(rate * remaining, jnp.float32)


def clipped(gradient: Any, limit: float | None) -> tuple[Any, Float[Array, ""]]:
    """Return the gradient, scaled down to a global norm of `limit`, and its norm before."""
    norm = optax.tree.norm(gradient)
    if limit is None:
        return gradient, norm
    return optax.tree.scale(jnp.where(norm > limit, limit / norm, 1), gradient), norm

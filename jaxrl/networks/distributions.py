"""Action distributions. Sampling takes ready-made noise, which rollouts draw in bulk."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

# Finite, so that a forbidden action's 0 * log(0) is 0 in the entropy and in its gradient.
FORBIDDEN = -1e30
# Up to this many, each action is a column of its own. That compiles to kernels that are
# vectorised over the batch, where a reduction along so short an axis is several times slower.
_FEW_ACTIONS = 16


class Categorical(NamedTuple):
    logits: Float[Array, "*batch action"]

    @classmethod
    def masked(
        cls, logits: Float[Array, "*batch action"], mask: Bool[Array, "*batch action"] | None
    ) -> "Categorical":
        return cls(logits if mask is None else jnp.where(mask, logits, FORBIDDEN))

    def sample(self, noise: Float[Array, "*batch 1"]) -> Int[Array, "*batch"]:
        """Invert the cumulative distribution: one random number, however many actions."""
        if self.logits.shape[-1] > _FEW_ACTIONS:
            weights = jax.nn.softmax(self.logits)
            # A parallel sum may rise even at a weight of zero, by rounding.
            sums = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), 0)
            beyond = sums > noise[..., :1] * sums.max(axis=-1, keepdims=True)
            return jnp.argmax(beyond, axis=-1).astype(jnp.int32)
        *earlier, total = itertools.accumulate(map(jnp.exp, self._shifted_columns()))
        passed = (partial <= noise[..., 0] * total for partial in earlier)
        return sum(passed, jnp.zeros(total.shape, jnp.int32))

    def mode(self) -> Int[Array, "*batch"]:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        if self.logits.shape[-1] > _FEW_ACTIONS:
            return pick(jax.nn.log_softmax(self.logits), action)
        columns = enumerate(self._log_prob_columns())
        return _total(jnp.where(action == index, column, 0) for index, column in columns)

    def entropy(self) -> Float[Array, "*batch"]:
        if self.logits.shape[-1] > _FEW_ACTIONS:
            log_probs = jax.nn.log_softmax(self.logits)
            return -(jnp.exp(log_probs) * log_probs).sum(-1)
        return -_total(jnp.exp(column) * column for column in self._log_prob_columns())

    def _shifted_columns(self) -> list[Float[Array, "*batch"]]:
        columns = jnp.unstack(self.logits, axis=-1)
        top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, columns))
        return [column - top for column in columns]

    def _log_prob_columns(self) -> list[Float[Array, "*batch"]]:
        shifted = self._shifted_columns()
        log_total = jnp.log(_total(map(jnp.exp, shifted)))
        return [column - log_total for column in shifted]


class EpsilonGreedy(NamedTuple):
    """The best allowed action or, with chance `epsilon`, any allowed action."""

    q_values: Float[Array, "*batch action"]
    """`FORBIDDEN` where the action is."""
    epsilon: Float[Array, "*batch"]

    def q_value(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        return pick(self.q_values, action)

    def mode(self) -> Int[Array, "*batch"]:
        return Categorical(self.q_values).mode()

    def sample(self, noise: Float[Array, "*batch 1"]) -> Int[Array, "*batch"]:
        return self._mixture().sample(noise)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        return self._mixture().log_prob(action)

    def _mixture(self) -> Categorical:
        allowed, epsilon = self.q_values > FORBIDDEN, self.epsilon[..., None]
        best = jax.nn.one_hot(self.mode(), allowed.shape[-1], dtype=jnp.float32)
        chance = (1 - epsilon) * best + epsilon * allowed / allowed.sum(-1, keepdims=True)
        return Categorical.masked(jnp.log(chance), chance > 0)


class Gaussian(NamedTuple):
    mean: Float[Array, "*batch action"]
    log_std: Float[Array, "*batch action"]

    def sample(self, noise: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Float[Array, "*batch action"]:
        return self.mean

    def log_prob(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch"]:
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


class Product(NamedTuple):
    """Independent parts. An action is one row: each choice in turn, and then the real numbers."""

    choices: tuple[Categorical, ...]
    """Each has logits of shape [*batch, choice, action]."""
    reals: Gaussian | None

    def sample(self, noise: Float[Array, "*batch part"]) -> Array:
        *uniform, normal = self._split(noise)
        pairs = zip(self.choices, uniform, strict=True)
        chosen = [choice.sample(own[..., None]) for choice, own in pairs]
        return self._join(chosen, self.reals and self.reals.sample(normal))

    def mode(self) -> Array:
        return self._join(
            [choice.mode() for choice in self.choices], self.reals and self.reals.mean
        )

    def log_prob(self, action: Array) -> Float[Array, "*batch"]:
        *chosen, reals = self._split(action)
        pairs = zip(self.choices, chosen, strict=True)
        terms = [choice.log_prob(own.astype(jnp.int32)).sum(-1) for choice, own in pairs]
        return _total(terms + ([self.reals.log_prob(reals)] if self.reals else []))

    def entropy(self) -> Float[Array, "*batch"]:
        terms = [choice.entropy().sum(-1) for choice in self.choices]
        return _total(terms + ([self.reals.entropy()] if self.reals else []))

    def _split(self, row: Array) -> list[Array]:
        edges = itertools.accumulate(choice.logits.shape[-2] for choice in self.choices)
        return [row[..., start:end] for start, end in itertools.pairwise([0, *edges, None])]

    def _join(self, chosen: list[Array], reals: Array | None) -> Array:
        parts = chosen if reals is None else [*(own.astype(reals.dtype) for own in chosen), reals]
        return jnp.concatenate(parts, axis=-1)


class Distribution(Protocol):
    """A pytree whose arrays have a row for each observer."""

    def sample(self, noise: Array, /) -> Any: ...
    def mode(self) -> Any: ...
    def log_prob(self, action: Any, /) -> Float[Array, "*batch"]: ...


def pick(
    scores: Float[Array, "*batch action"], action: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Each action's score. A gather would make the gradient a scatter, which is slow."""
    return jnp.where(jax.nn.one_hot(action, scores.shape[-1], dtype=bool), scores, 0).sum(-1)


def _total(columns: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, columns)


Action = Float[Array, "*batch action"]


@dataclass(frozen=True)
class BoundedBox:
    """Get one from `actions.bounded_box`. Its distributions draw in the environment's units."""

    _centre: tuple[float, ...]
    _radius: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self._centre)

    def to_unit(self, action: Action) -> Action:
        """What the environment made of a draw, from -1 to 1."""
        return ((action - _like(action, self._centre)) / _like(action, self._radius)).clip(-1, 1)

    def squashed(self, mean: Action, log_std: Action) -> "Squashed":
        return Squashed(Gaussian(mean, log_std), self)

    def noisy(self, unit_action: Action, deviation: ArrayLike) -> Gaussian:
        log_std = jnp.log(deviation * _like(unit_action, self._radius))
        return Gaussian(self._from_unit(unit_action), jnp.broadcast_to(log_std, unit_action.shape))

    def uniform_while(self, condition: Bool[Array, ""], policy: Any) -> "WarmUp":
        rows = jax.tree.leaves(policy)[0].shape[:-1]
        return WarmUp(policy, jnp.broadcast_to(condition, rows), self)

    def _from_unit(self, unit: Action) -> Action:
        return _like(unit, self._centre) + _like(unit, self._radius) * unit

    @property
    def _log_scale(self) -> float:
        return sum(map(math.log, self._radius))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Squashed:
    """The tanh of a Gaussian, stretched to the bounds."""

    inner: Gaussian
    box: BoundedBox = field(metadata={"static": True})

    def unit_sample(self, noise: Action) -> tuple[Action, Float[Array, "*batch"]]:
        """A draw from -1 to 1, and its log-probability on that scale. Gradients pass through."""
        raw = self.inner.sample(noise)
        density = -0.5 * noise**2 - self.inner.log_std - 0.5 * math.log(2 * math.pi)
        return jnp.tanh(raw), (density - _log_slope(raw)).sum(-1)

    def sample(self, noise: Action) -> Action:
        return self.box._from_unit(jnp.tanh(self.inner.sample(noise)))

    def mode(self) -> Action:
        return self.box._from_unit(jnp.tanh(self.inner.mean))

    def log_prob(self, action: Action) -> Float[Array, "*batch"]:
        raw = jnp.arctanh(self.box.to_unit(action).clip(-1 + 1e-6, 1 - 1e-6))
        return self.inner.log_prob(raw) - _log_slope(raw).sum(-1) - self.box._log_scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WarmUp:
    """A policy that draws uniformly in some rows. Its mode stays the policy's own."""

    policy: Any
    is_uniform: Bool[Array, "*batch"]
    box: BoundedBox = field(metadata={"static": True})

    def sample(self, noise: Action) -> Action:
        uniform = self.box._from_unit(jax.lax.erf(noise / math.sqrt(2)))
        return jnp.where(self.is_uniform[..., None], uniform, self.policy.sample(noise))

    def mode(self) -> Action:
        return self.policy.mode()

    def log_prob(self, action: Action) -> Float[Array, "*batch"]:
        uniform = -self.box.size * math.log(2) - self.box._log_scale
        return jnp.where(self.is_uniform, uniform, self.policy.log_prob(action))


def _log_slope(raw: Action) -> Action:
    """log(1 - tanh(raw)^2), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))


def _like(action: Action, row: tuple[float, ...]) -> np.ndarray:
    return np.array(row, np.float32).reshape((1,) * (action.ndim - 1) + (-1,))

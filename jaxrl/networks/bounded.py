"""Policies over bounded continuous actions, worked out on a scale where the bounds are -1 and 1."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrl.networks.distributions import Gaussian

Action = Float[Array, "batch action"]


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

    def unit_sample(self, noise: Action) -> tuple[Action, Float[Array, " batch"]]:
        """A draw from -1 to 1, and its log-probability on that scale. Gradients pass through."""
        raw = self.inner.sample(noise)
        density = -0.5 * noise**2 - self.inner.log_std - 0.5 * math.log(2 * math.pi)
        return jnp.tanh(raw), (density - _log_slope(raw)).sum(-1)

    def sample(self, noise: Action) -> Action:
        return self.box._from_unit(jnp.tanh(self.inner.sample(noise)))

    def mode(self) -> Action:
        return self.box._from_unit(jnp.tanh(self.inner.mean))

    def log_prob(self, action: Action) -> Float[Array, " batch"]:
        raw = jnp.arctanh(self.box.to_unit(action).clip(-1 + 1e-6, 1 - 1e-6))
        return self.inner.log_prob(raw) - _log_slope(raw).sum(-1) - self.box._log_scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WarmUp:
    """A policy that draws uniformly in some rows. Its mode stays the policy's own."""

    policy: Any
    is_uniform: Bool[Array, " batch"]
    box: BoundedBox = field(metadata={"static": True})

    def sample(self, noise: Action) -> Action:
        uniform = self.box._from_unit(jax.lax.erf(noise / math.sqrt(2)))
        return jnp.where(self.is_uniform[..., None], uniform, self.policy.sample(noise))

    def mode(self) -> Action:
        return self.policy.mode()

    def log_prob(self, action: Action) -> Float[Array, " batch"]:
        uniform = -self.box.size * math.log(2) - self.box._log_scale
        return jnp.where(self.is_uniform, uniform, self.policy.log_prob(action))


def _log_slope(raw: Action) -> Action:
    """log(1 - tanh(raw)^2), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))


def _like(action: Action, row: tuple[float, ...]) -> np.ndarray:
    return np.array(row, np.float32).reshape((1,) * (action.ndim - 1) + (-1,))

"""Running statistics that standardise observations and scale rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxrl.numerics.batch import DeviceAxis
from jaxrl.numerics.sums import scan_ticks

LIMIT = 10.0
_TINY = 1e-8
_TINY_FOR_REWARDS = 1e-30  # Rare rewards in small units have a far smaller variance than `_TINY`.


class Moments(NamedTuple):
    """The mean and variance of everything seen so far."""

    seen: Float[Array, ""]
    mean: Float[Array, "*feature"]
    variance: Float[Array, "*feature"]

    @classmethod
    def initial(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros((), "f4"), jnp.zeros(shape, "f4"), jnp.ones(shape, "f4"))

    def including(
        self,
        values: Float[Array, "time observer *feature"],
        valid: Bool[Array, "time observer"],
        device_axis: DeviceAxis,
    ) -> "Moments":
        """Merge in a batch by Chan's formula."""
        count, mean, variance = device_axis.moments(values, valid)
        share = count / jnp.maximum(self.seen + count, 1)
        shift = mean - self.mean
        merged = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        return Moments(self.seen + count, self.mean + share * shift, merged)

    def standardize(self, values: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        leading = tuple(range(values.ndim - self.mean.ndim))
        centred = values - jnp.expand_dims(self.mean, leading)
        scale = jnp.expand_dims(jax.lax.rsqrt(self.variance + _TINY), leading)
        return jnp.clip(centred * scale, -LIMIT, LIMIT)

    def scale(self, values: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return jnp.clip(values * jax.lax.rsqrt(self.variance + _TINY_FOR_REWARDS), -LIMIT, LIMIT)


class Normalizers(NamedTuple):
    """Each is None where the config leaves it off."""

    observations: PyTree[Moments] | None = None
    returns: Moments | None = None

    def standardize(self, features: PyTree[Array]) -> PyTree[Array]:
        if self.observations is None:
            return features
        return jax.tree.map(lambda x, own: own.standardize(x), features, self.observations)

    def scale(self, rewards: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return rewards if self.returns is None else self.returns.scale(rewards)


def discounted_so_far(
    carried: Float[Array, " observer"],
    rewards: Float[Array, "time observer"],
    dones: Bool[Array, "time observer"],
    gamma: ArrayLike,
) -> tuple[Float[Array, " observer"], Float[Array, "time observer"]]:
    """The forward sum `gamma * earlier + reward`, whose deviation scales the rewards."""

    def add(earlier: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, done = step
        total = gamma * earlier + reward
        return jnp.where(done, 0, total), total

    return scan_ticks(add, carried, (rewards, dones))

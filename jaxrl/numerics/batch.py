"""Batches of steps, and their statistics however their observers are spread over devices."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.numerics.trees import Tree, select


class Batch(SimpleNamespace):
    """Named arrays, or trees of arrays, that share their leading axes. It is a pytree."""

    def replace(self, **columns: Any) -> Self:
        """A copy with these columns changed or added."""
        return type(self)(**vars(self) | columns)

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This batch has no {name!r}. It has {', '.join(vars(self))}.")


jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ([vars(batch)[name] for name in sorted(vars(batch))], tuple(sorted(vars(batch)))),
    lambda names, columns: Batch(**dict(zip(names, columns, strict=True))),
)


@dataclass(frozen=True)
class DeviceAxis:
    """The devices that the observers are split over. Its statistics are of all their steps."""

    name: str | None = None
    """Of the mesh axis. None if one device has every observer."""
    size: int = 1

    def index(self) -> Int[Array, ""]:
        return jnp.int32(0) if self.name is None else jax.lax.axis_index(self.name)

    def sum(self, local: Tree) -> Tree:
        """Sum each device's own total."""
        return local if self.name is None else jax.lax.psum(local, self.name)

    def max(self, values: Array, axis: tuple[int, ...] | None = None) -> Array:
        return values.max(axis) if self.name is None else jax.lax.pmax(values.max(axis), self.name)

    def moments(
        self, values: Float[Array, "*step_then_feature"], valid: Bool[Array, "*step"]
    ) -> tuple[Float[Array, ""], Float[Array, "*feature"], Float[Array, "*feature"]]:
        """Count, mean and variance over the real steps."""
        steps = tuple(range(valid.ndim))

        def total(terms: Array) -> Any:
            return self.sum(select(valid, terms, jnp.zeros_like(terms)).sum(steps))

        count = self.sum(valid.sum()).astype(jnp.float32)
        divisor = jnp.maximum(count, 1)
        mean = total(values) / divisor
        return count, mean, total((values - jnp.expand_dims(mean, steps)) ** 2) / divisor

    def standardize(
        self, values: Float[Array, "*step"], valid: Bool[Array, "*step"]
    ) -> Float[Array, "*step"]:
        """Subtract the mean and divide by the sample deviation. No spread gives zeros."""
        count, mean, variance = self.moments(values, valid)
        deviation = jnp.sqrt(variance * count / jnp.maximum(count - 1, 1))
        # Equal values differ from their rounded mean, and that residue is not a signal.
        spread = deviation > 1e-6 * jnp.abs(mean)
        return jnp.where(spread, (values - mean) / (deviation + 1e-8), 0)

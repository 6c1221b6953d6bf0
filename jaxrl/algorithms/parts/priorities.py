"""Drawing a buffer's rows in proportion to their priorities, with a sum tree for each observer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, UInt32

_BRANCHES = 16
"""A wide tree has few levels, and each level costs a few kernels."""
_LEAST = 1e-12
"""So that every step that is held can be drawn."""


class SumTree(NamedTuple):
    levels: tuple[Float[Array, "observer node"], ...]
    """The first has each row's priority, and each later one sums `_BRANCHES` of the one before."""
    highest: Float[Array, " observer"]
    """The highest priority so far, which is what new steps get."""

    @classmethod
    def empty(cls, observers: int, rows: int) -> "SumTree":
        widths = [rows + -rows % _BRANCHES]
        while (parents := widths[-1] // _BRANCHES) > 1:
            widths.append(parents + -parents % _BRANCHES)
        levels = tuple(jnp.zeros((observers, width), jnp.float32) for width in (*widths, 1))
        return cls(levels, jnp.ones(observers, jnp.float32))

    @property
    def total(self) -> Float[Array, ""]:
        return self.levels[-1].sum()

    def with_rows(
        self, observer: UInt32[Array, " step"], row: UInt32[Array, " step"], priority: Array
    ) -> "SumTree":
        """A row whose priority is NaN keeps the one that it has."""
        nowhere = len(self.highest)
        observer = jnp.where(jnp.isnan(priority), nowhere, observer)
        levels = [self.levels[0].at[observer, row].set(priority, mode="drop")]
        for level in self.levels[1:]:
            row //= _BRANCHES
            # Summing afresh, where adding the difference would let rounding errors build up.
            total = _children(levels[-1], observer, row).sum(axis=1)
            levels.append(level.at[observer, row].set(total, mode="drop"))
        return SumTree(tuple(levels), self.highest)

    def with_priorities(
        self, observer: UInt32[Array, " step"], row: UInt32[Array, " step"], priority: Array
    ) -> "SumTree":
        """For steps that are held. One that is not finite changes nothing."""
        priority = jnp.where(jnp.isfinite(priority), jnp.maximum(abs(priority), _LEAST), jnp.nan)
        highest = jnp.fmax(self.highest, jnp.nanmax(priority))
        return self.with_rows(observer, row, priority)._replace(highest=highest)

    def draw(
        self, key: Key[Array, ""], count: int
    ) -> tuple[UInt32[Array, " step"], UInt32[Array, " step"], Float[Array, " step"]]:
        """Each draw's observer and row, and its priority."""
        # A new number for each level, as one float32 could not tell a million rows apart.
        uniform = jax.random.uniform(key, (len(self.levels), count), jnp.float32)
        totals = self.levels[-1][:, 0]
        observer = choose(jnp.broadcast_to(totals, (count, len(totals))), uniform[0])
        row = jnp.zeros(count, jnp.uint32)
        for level, numbers in zip(self.levels[-2::-1], uniform[1:], strict=True):
            row = row * _BRANCHES + choose(_children(level, observer, row), numbers)
        return observer, row, self.levels[0][observer, row]

    def only(self, is_held: Any) -> "SumTree":
        """On the host: without the rows that are not held, which is an [observer, row] mask."""
        spare = self.levels[0].shape[1] - is_held.shape[1]
        levels: Any = [np.where(np.pad(is_held, ((0, 0), (0, spare))), self.levels[0], 0)]
        for level in self.levels[1:]:
            sums = levels[-1].reshape(len(level), -1, _BRANCHES).sum(axis=2)
            levels.append(np.pad(sums, ((0, 0), (0, level.shape[1] - sums.shape[1]))))
        return SumTree(tuple(levels), self.highest)


def choose(
    weights: Float[Array, "step choice"], uniform: Float[Array, " step"]
) -> UInt32[Array, " step"]:
    """In proportion to the weights. Whatever the rounding, never one whose weight is 0."""
    ends = jnp.cumsum(weights, axis=1)
    is_reached = (weights > 0) & (ends - weights <= uniform[:, None] * ends[:, -1:])
    choices = jnp.arange(weights.shape[1], dtype=jnp.uint32)[None]
    first = jnp.argmax(weights > 0, axis=1).astype(jnp.uint32)[:, None]
    return jnp.where(is_reached, choices, first).max(axis=1)


def _children(level: Array, observer: Array, parent: Array) -> Float[Array, "step branch"]:
    return level.reshape(len(level), -1, _BRANCHES).at[observer, parent].get(mode="clip")

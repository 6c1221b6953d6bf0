"""Several shuffled passes over one rollout."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Key

from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.gradients import flattened
from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.packing import Packed, pack, unpack
from jaxrl.numerics.streams import short_key
from jaxrl.support.errors import InputError

_ROUNDS = 6
_SMALLEST_SIDE = 8


class Minibatches:
    """Get one from `Algorithm.make_minibatches`."""

    def __init__(self, epochs: int, count: int, context: Context, has_memory: bool) -> None:
        self._epochs, self._count = epochs, count
        context.minibatches.append(self)
        rows = context.observers_here * (context.config.algorithm.rollout_steps or 1)
        what = "steps (num_observers * algorithm.rollout_steps)"
        if has_memory:
            rows = context.observers_here
            what = "observers, as a network with memory learns from whole sequences,"
        if rows % count:
            raise InputError(
                f"algorithm.minibatches: {count} must divide the {rows} {what} on each device."
            )

    def train(
        self,
        learn: Callable[[Learner, Batch], tuple[Learner, Metrics]],
        learner: Learner,
        rollout: Batch,
        key: Key[Array, ""],
        until: Callable[[Metrics], Bool[Array, ""]] | None = None,
    ) -> tuple[Learner, Metrics]:
        """Call `learn` on each minibatch of each epoch, and average its metrics.

        Once `until` is true of a minibatch's metrics, its step is dropped and training ends.
        The metric `epochs` then says how many passes were made.
        """
        steps, turns = flattened(rollout), self._epochs * self._count
        minibatch, each_turn = self._shuffle(steps, key)

        def take_turn(learner: Learner, turn: Any) -> tuple[Learner, Packed]:
            learner, metrics = learn(learner, minibatch(turn))
            return learner, pack({name: jnp.asarray(x, jnp.float32) for name, x in metrics.items()})

        if until is None:
            learner, metrics = jax.lax.scan(take_turn, learner, each_turn, turns)
            return learner, unpack(jax.tree.map(lambda rows: rows.mean(axis=0), metrics))
        take_turn = jax.jit(take_turn)  # Traced once, for its shapes and for the loop.

        def try_turn(loop: tuple[Array, Array, Learner, Packed]) -> Any:
            index, _, before, sums = loop
            after, metrics = take_turn(before, trees.row(each_turn, index))
            stop = until(unpack(metrics))
            sums = jax.tree.map(jnp.add, sums, metrics)
            return index + 1, stop, trees.select(stop, before, after), sums

        shapes = jax.eval_shape(lambda: take_turn(learner, trees.take(each_turn, 0)))[1]
        first = (jnp.int32(0), jnp.asarray(False), learner, jax.tree.map(jnp.zeros_like, shapes))
        tried, stopped, learner, sums = jax.lax.while_loop(
            lambda loop: (loop[0] < turns) & ~loop[1], try_turn, first
        )
        means = unpack(jax.tree.map(lambda total: total / tried, sums))
        return learner, means | {"epochs": (tried - stopped) / self._count}

    def _shuffle(self, steps: Batch, key: Key[Array, ""]) -> tuple[Callable[[Any], Batch], Any]:
        """A function that gives a minibatch, and its argument for each turn."""
        if self._count == 1:
            return lambda _: steps, None
        size, in_sequences = steps.valid.shape[-1], steps.valid.ndim > 1
        keys = jax.random.split(short_key(key), self._epochs)
        orders = jax.vmap(lambda key: shuffled(key, size))(keys)
        orders = orders.reshape(self._epochs * self._count, -1)

        def minibatch(rows: Int[Array, " row"]) -> Batch:
            return trees.gather(steps, (slice(None), rows) if in_sequences else rows)

        return minibatch, orders


def shuffled(key: Key[Array, ""], size: int) -> Int[Array, " size"]:
    """A random order of `range(size)` with no sort, which is slow on a CPU.

    The numbers are laid out as a grid, whose rows and columns are rotated in turn, each by its
    own random amount: a Feistel network. Sizes that make no fair grid are sorted after all.
    """
    height = max(side for side in range(1, math.isqrt(size) + 1) if size % side == 0)
    if height < _SMALLEST_SIDE:
        return jax.random.permutation(key, size)
    width = size // height
    bits = jax.random.bits(key, (_ROUNDS // 2, height + width), jnp.uint32)

    def rotate(places: tuple[Array, Array], bits: Array) -> tuple[tuple[Array, Array], None]:
        row, column = places
        column = _wrap(column + trees.gather(bits[:height] % width, row), width)
        row = _wrap(row + trees.gather(bits[height:] % height, column), height)
        return (row, column), None

    grid = jnp.indices((height, width), jnp.uint32).reshape(2, size)
    (row, column), _ = jax.lax.scan(rotate, (grid[0], grid[1]), bits)
    return (row * width + column).astype(jnp.int32)


def _wrap(place: Array, side: int) -> Array:
    return jnp.where(place >= side, place - side, place)

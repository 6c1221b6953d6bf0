"""Several shuffled passes over one batch."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key

from jaxrl import trees
from jaxrl.algorithms.base import Context
from jaxrl.algorithms.gradients import Samples
from jaxrl.algorithms.optimizer import Learner, Metrics, packed
from jaxrl.algorithms.packing import Packed, pack, unpack
from jaxrl.errors import InputError
from jaxrl.networks.network import Network

_ROUNDS = 6
_SMALLEST_SIDE = 8


def check_minibatches(network: Network, observers: int, ticks: int, minibatches: int) -> None:
    rows, what = observers * ticks, "steps (num_observers * algorithm.rollout_steps)"
    if network.recurrent:
        rows, what = observers, "observers, as a network with memory learns from whole sequences,"
    if rows % minibatches:
        raise InputError(
            f"algorithm.minibatches: {minibatches} must divide the {rows} {what} on each device."
        )


def train_on_minibatches(
    learn: Callable[[Learner, Samples], tuple[Learner, Metrics]],
    learner: Learner,
    samples: Samples,
    context: Context,
    *,
    epochs: int,
    minibatches: int,
) -> tuple[Learner, Metrics]:
    """Call `learn` on each minibatch of each epoch, and average its metrics.

    The learner that it gets is packed, which `mean_gradient` and `descend` allow for.
    """
    size, turns = trees.row_count(samples), epochs * minibatches
    leaves, structure = jax.tree.flatten(samples)
    orders = None
    if minibatches > 1:
        keys = jax.random.split(context.key, epochs)
        orders = jax.vmap(lambda key: shuffled(key, size))(keys).reshape(turns, -1)
    # Single numbers are gathered for every turn at once, which leaves the loop fewer kernels.
    columns = [
        _gather(leaf, orders) if orders is not None and leaf.size == size else None
        for leaf in leaves
    ]

    def take_turn(learner: Learner, turn: tuple[Any, list[Any]]) -> tuple[Learner, Packed]:
        rows, gathered = turn
        chosen = samples
        if rows is not None:
            pairs = zip(leaves, gathered, strict=True)
            parts = [_gather(leaf, rows) if column is None else column for leaf, column in pairs]
            chosen = jax.tree.unflatten(structure, parts)
        learner, metrics = learn(learner, chosen)
        return learner, pack(metrics)

    learner, metrics = jax.lax.scan(take_turn, packed(learner), (orders, columns), turns)
    return unpack((learner, jax.tree.map(lambda rows: rows.mean(axis=0), metrics)))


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
        column = _wrap(column + _gather(bits[:height] % width, row), width)
        row = _wrap(row + _gather(bits[height:] % height, column), height)
        return (row, column), None

    grid = jnp.indices((height, width), jnp.uint32).reshape(2, size)
    (row, column), _ = jax.lax.scan(rotate, (grid[0], grid[1]), bits)
    return (row * width + column).astype(jnp.int32)


def _wrap(place: Array, side: int) -> Array:
    return jnp.where(place >= side, place - side, place)


def _gather(values: Array, rows: Array) -> Array:
    return values.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

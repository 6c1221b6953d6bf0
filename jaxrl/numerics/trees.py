"""Small operations on pytrees of arrays that share their leading axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

Tree = TypeVar("Tree")


def select(condition: Bool[Array, "*leading"], chosen: Tree, otherwise: Tree) -> Tree:
    """`where` for each leaf, with `condition` matched to its leading axes."""

    def pick(first: Array, second: Array) -> Array:
        trailing = (1,) * (jnp.ndim(first) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), first, second)

    return jax.tree.map(pick, chosen, otherwise)


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def gather(tree: Tree, rows: Any) -> Tree:
    """`take` for traced indices that are known to be in range."""
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda leaf: leaf.at[rows].get(**options), tree)


def row(tree: Tree, index: Array) -> Tree:
    """`take` for a traced index that is known not to be negative."""
    return take(slice_rows(tree, index, 1), 0)


def put_row(buffers: Tree, index: Array, row: Tree) -> Tree:
    return put_rows(buffers, index, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row))


def put_rows(buffers: Tree, start: Array, rows: Tree) -> Tree:
    """Overwrite each leaf's rows from `start` on, in place when inside a loop."""

    def put(buffer: Array, leaf: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(
            buffer, leaf, start, 0, allow_negative_indices=False
        )

    return jax.tree.map(put, buffers, rows)


def zeros(rows: int, row: Tree) -> Tree:
    """Room for `rows` rows shaped like `row`."""
    return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), row)


def merge_leading_axes(tree: Tree) -> Tree:
    """Turn [time, observer, ...] into [time * observer, ...]."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def shapes_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def stack(members: Sequence[Tree]) -> Tree:
    """Join trees along a new first axis, on the host. A lone one is not copied."""
    if len(members) == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], members[0])
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(members))


def unstack(tree: Tree) -> list[Tree]:
    return [take(tree, index) for index in range(row_count(tree))]


def without_keys(tree: Tree) -> Tree:
    """Turn PRNG keys into plain integers, which NumPy and a checkpoint can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def with_keys(tree: Tree, like: Any) -> Tree:
    """Undo `without_keys`. `like` has the dtypes from before."""

    def wrap(leaf: Array, before: Any) -> Array:
        return jax.random.wrap_key_data(leaf, dtype=before.dtype) if is_key(before) else leaf

    return jax.tree.map(wrap, tree, like)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def row_count(tree: Any) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def byte_count(tree: Any) -> int:
    return sum(int(leaf.size) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(tree))


def all_finite(tree: Any) -> Bool[Array, ""]:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    # Zero times a NaN or an infinity is NaN, and a CPU sums floats faster than it joins flags.
    return jnp.isfinite(sum((leaf * 0).sum(dtype=jnp.float32) for leaf in floats))


def even_block(rows: int, largest: int) -> int:
    """The block size, up to `largest`, that covers `rows` with the least overlap."""
    return -(-rows // -(-rows // largest))


def fold_blocks(
    step: Callable[..., Tree], initial: Tree, tree: Any, size: int, used: Array | int
) -> Tree:
    """Repeat `carry = step(carry, block, start, unseen)` over at least the first `used` rows.

    Blocks have `size` rows, so the last may overlap the one before; `unseen` is false there.
    """

    def advance(index: Array, carry: Tree) -> Tree:
        start = jnp.minimum(index * size, row_count(tree) - size)
        unseen = start + jnp.arange(size) >= index * size
        return step(carry, slice_rows(tree, start, size), start, unseen)

    return jax.lax.fori_loop(0, -(-used // size), advance, initial)


def slice_rows(tree: Tree, start: Array, size: int) -> Tree:
    def rows(leaf: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(leaf, start, size, allow_negative_indices=False)

    return jax.tree.map(rows, tree)

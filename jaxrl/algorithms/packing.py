"""A pytree held as one array for each dtype.

Arithmetic on it is one kernel, where on the tree it is one for each leaf. With small networks,
starting a kernel costs as much as running it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, PyTree, Shaped


@struct.dataclass
class Packed:
    arrays: dict[str, Shaped[Array, "entry *shared"]]
    structure: Any = struct.field(pytree_node=False)
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False)
    """Each leaf's dtype, and its shape without the shared axes."""


def pack(tree: PyTree[Array], shared: tuple[int, ...] = ()) -> Packed:
    """Every leaf's shape ends in `shared`. Reduce those axes away before unpacking."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    kinds = tuple((leaf.dtype.name, leaf.shape[: leaf.ndim - len(shared)]) for leaf in leaves)
    arrays = {
        dtype: jnp.concatenate(
            [leaf.reshape(-1, *shared) for leaf in leaves if leaf.dtype == dtype]
        )
        for dtype in dict(kinds)
    }
    # The barrier keeps XLA from copying the concatenation into each kernel that reads it.
    return Packed(jax.lax.optimization_barrier(arrays), structure, kinds)


def unpack(tree: Any) -> Any:
    """Replace each `Packed` within `tree` by the tree that it holds."""

    def is_packed(node: Any) -> bool:
        return isinstance(node, Packed)

    return jax.tree.map(
        lambda node: _unpacked(node) if is_packed(node) else node, tree, is_leaf=is_packed
    )


def _unpacked(packed: Packed) -> PyTree[Array]:
    ends, leaves = dict.fromkeys(packed.arrays, 0), []
    for dtype, shape in packed.leaves:
        start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
        leaves.append(packed.arrays[dtype][start : ends[dtype]].reshape(shape))
    return packed.structure.unflatten(leaves)

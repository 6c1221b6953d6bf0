"""Holding a pytree as one array for each dtype, so that its many leaves cost few operations."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

_MOST_FUSED = 32
"""XLA compiles a kernel for each operand of a longer concatenation."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree held as one array for each dtype."""

    arrays: dict[str, Shaped[Array, "*batch entry"]]
    structure: Any = field(metadata={"static": True})
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    """Each leaf's dtype and shape."""

    @property
    def leading(self) -> int:
        return max((array.ndim - 1 for array in self.arrays.values()), default=0)


def pack(tree: PyTree[Array], leading: int = 0, barrier: bool = True) -> Packed:
    """The leaves share that many `leading` axes, which the packed arrays keep.

    The barrier keeps XLA from copying the concatenation into each kernel that reads it.
    """

    def flat(leaf: Array) -> Array:
        return leaf.reshape(*leaf.shape[:leading], math.prod(leaf.shape[leading:]))

    def joined(parts: list[Array]) -> Any:
        if on_host or not barrier:
            return (np if on_host else jnp).concatenate(parts, leading)
        while len(parts) > _MOST_FUSED:
            parts = [
                joined(parts[at : at + _MOST_FUSED]) for at in range(0, len(parts), _MOST_FUSED)
            ]
        return jax.lax.optimization_barrier(jax.lax.concatenate(parts, leading))

    leaves, structure = jax.tree.flatten(tree)
    kinds = tuple((leaf.dtype.name, leaf.shape[leading:]) for leaf in leaves)
    on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    arrays = {x: joined([flat(leaf) for leaf in leaves if leaf.dtype == x]) for x in dict(kinds)}
    return Packed(arrays, structure, kinds)


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def unpack(packed: Packed) -> PyTree[Array]:
    ends, leaves = dict.fromkeys(packed.arrays, 0), []
    for dtype, shape in packed.leaves:
        start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
        entries = packed.arrays[dtype][..., start : ends[dtype]]
        leaves.append(entries.reshape(entries.shape[:-1] + shape))
    return packed.structure.unflatten(leaves)


def unpacked(tree: Any) -> Any:
    """With every packed part of it unpacked."""
    return jax.tree.map(lambda x: unpack(x) if is_packed(x) else x, tree, is_leaf=is_packed)

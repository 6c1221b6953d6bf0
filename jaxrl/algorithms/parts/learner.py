"""All that an algorithm keeps from one update to the next.

The parameters are packed into one array, so that an optimiser's step is a few kernels rather than
a few for each layer. With small networks, starting a kernel costs as much as running it.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxrl.networks.network import Params


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A pytree held as one array for each dtype."""

    arrays: dict[str, Shaped[Array, "*batch entry"]]
    structure: Any = field(metadata={"static": True})
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    """Each leaf's dtype and shape."""


def pack(tree: PyTree[Array]) -> Packed:
    leaves, structure = jax.tree.flatten(tree)
    kinds = tuple((leaf.dtype.name, leaf.shape) for leaf in leaves)
    on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    join: Any = np.concatenate if on_host else jnp.concatenate
    arrays = {
        dtype: join([leaf.ravel() for leaf in leaves if leaf.dtype == dtype])
        for dtype in dict(kinds)
    }
    # The barrier keeps XLA from copying the concatenation into each kernel that reads it.
    return Packed(arrays if on_host else jax.lax.optimization_barrier(arrays), structure, kinds)


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def unpack(packed: Packed) -> PyTree[Array]:
    ends, leaves = dict.fromkeys(packed.arrays, 0), []
    for dtype, shape in packed.leaves:
        start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
        entries = packed.arrays[dtype][..., start : ends[dtype]]
        leaves.append(entries.reshape(entries.shape[:-1] + shape))
    return packed.structure.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Learner:
    _params: Packed
    _optimizer: Any
    extra: Any = None
    """Any other arrays. They must be the same on every device."""

    @property
    def params(self) -> Params:
        return unpack(self._params)

    def replace(self, **parts: Any) -> Self:
        if "params" in parts:
            parts["_params"] = pack(parts.pop("params"))
        return dataclasses.replace(self, **parts)

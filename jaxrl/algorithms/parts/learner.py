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
from jaxtyping import Array, ArrayLike, PyTree, Shaped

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


def unpacked(tree: Any) -> Any:
    """With every packed part of it unpacked."""
    return jax.tree.map(lambda x: unpack(x) if is_packed(x) else x, tree, is_leaf=is_packed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Learner:
    _params: Packed
    _optimizer: Any
    extra: Any = None
    """Any other arrays. They must be the same on every device."""
    act_state: Any = None
    """Those that `act` reads, as `self.act_state`. They are handed over with the policy."""
    _target: Packed | None = None
    _storage: Any = None
    """The buffers' contents, of which each device holds its own observers' part."""
    gradient_steps: Any = None
    """With a replay buffer: how many batches have been sampled, the present one included."""
    _rate_factor: Any = None
    """What an adaptive schedule has multiplied the learning rate by."""
    _earlier: Any = None
    """In self-play, the earlier policies that are kept as opponents."""

    @property
    def params(self) -> Params:
        return unpacked(self._params)

    @property
    def target_params(self) -> Params:
        if self._target is None:
            raise AttributeError("The learner has no target_params. Give it some in `start`.")
        return unpack(self._target)

    def replace(self, **parts: Any) -> Self:
        for public, packed in (("params", "_params"), ("target_params", "_target")):
            if public in parts:
                parts[packed] = pack(parts.pop(public))
        return dataclasses.replace(self, **parts)

    def move_target(self, share: ArrayLike) -> Self:
        """Move the target parameters this share of the way to the parameters."""

        def move(target: Array, online: Array) -> Array:
            return ((1 - share) * target + share * online).astype(target.dtype)

        return self.replace(_target=jax.tree.map(move, self._target, self._params))

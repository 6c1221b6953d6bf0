"""All that an algorithm keeps from one update to the next.

The parameters are packed into one array, so that an optimiser's step is a few kernels rather than
a few for each layer. With small networks, starting a kernel costs as much as running it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import jax
from jaxtyping import Array, ArrayLike

from jaxrl.networks.network import Params
from jaxrl.numerics.packing import Packed, pack, unpack, unpacked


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

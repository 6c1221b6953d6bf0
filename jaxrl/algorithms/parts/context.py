"""What the core tells an algorithm and its parts about the run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl.config.schema import Config
from jaxrl.envs.inputs import Inputs
from jaxrl.envs.spaces import Spaces
from jaxrl.networks.normalizers import Normalizers
from jaxrl.networks.torsos import Torso
from jaxrl.numerics.batch import WholeBatch
from jaxrl.numerics.sums import counting_dtype
from jaxrl.support.components import Component


@dataclass(frozen=True)
class Context:
    config: Config
    spaces: Spaces
    inputs: Inputs
    torso: Callable[..., Torso]
    used: set[str]
    """The `network` keys that have had an effect on a network, beyond its torso."""
    optimizer: Component
    normalizers: Normalizers = field(default_factory=Normalizers)
    steps: Any = 0.0
    """Taken before this update, as a float."""
    progress: Any = 0.0
    whole: WholeBatch = field(default_factory=WholeBatch)
    block: int = 2**20
    """How many steps to send through a network at a time."""
    branches: bool = True
    """Whether a loop whose length depends on the data is cheap."""

    @property
    def observers_here(self) -> int:
        return self.config.num_observers // self.whole.shards

    @property
    def has_padding(self) -> bool:
        return self.config.algorithm.rollout_steps is None

    def rows_used(self, valid: Bool[Array, " step"]) -> Int[Array, ""] | int:
        """All rows from this one on are padding."""
        if not self.has_padding:
            return len(valid)
        rows = jnp.arange(len(valid), dtype=counting_dtype(len(valid)))
        return jnp.where(valid, rows, 0).max().astype("i4") + 1

"""What the core tells an algorithm and its parts about the run, and what they declare in turn."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl.algorithms.parts.features import Features, features_for
from jaxrl.config.schema import Config
from jaxrl.envs.task import Task
from jaxrl.networks.normalizers import Normalizers
from jaxrl.networks.torsos import Torso
from jaxrl.numerics.batch import Batch, DeviceAxis
from jaxrl.numerics.sums import counting_dtype
from jaxrl.support.components import Component


@dataclass(frozen=True)
class Context:
    config: Config
    task: Task
    torso: Callable[..., Torso]
    used: set[str]
    """The `network` keys that have had an effect on a network, beyond its torso."""
    optimizer: Component
    normalizers: Normalizers = field(default_factory=Normalizers)
    act_state: Any = None
    steps: Any = 0.0
    """Taken before this update, as a float."""
    progress: Any = 0.0
    policy_pace: Any = None
    """After imitation, the share of each optimiser step that the policy takes."""
    rollout: Any = None
    """As `update` gets it. The parts can thus tell which of its columns have been changed."""
    device_axis: DeviceAxis = field(default_factory=DeviceAxis)
    block: int = 2**20
    """How many steps to send through a network at a time."""
    branches: bool = True
    """Whether a loop whose length depends on the data is cheap."""

    # What `setup` declares.
    buffers: list[Any] = field(default_factory=list)
    minibatches: list[Any] = field(default_factory=list)
    requested_info: dict[str, float | None] = field(default_factory=dict)
    """Each entry, and what stands in where a step has none."""
    heads: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each head, the keys of the parameters that are its own."""
    optimizers: dict[str, Any] = field(default_factory=dict)

    @property
    def features(self) -> Features:
        return features_for(self.task, self.config)

    @property
    def agents(self) -> int:
        """How many share the policy."""
        return len(self.task.agents) or 1

    @property
    def observers(self) -> int:
        """To an algorithm, each of several agents is an observer."""
        return self.config.num_observers * self.agents

    @property
    def observers_here(self) -> int:
        return self.observers // self.device_axis.size

    @property
    def has_padding(self) -> bool:
        return self.config.algorithm.rollout_steps is None

    @property
    def is_largely_padding(self) -> bool:
        """In a game, a player has a step for only some of the ticks."""
        return self.has_padding or bool(self.task.env.roster and self.task.env.roster.takes_turns)

    def is_all_real(self, rollout: Batch) -> bool:
        """Whether every step is known to be `valid` before the program runs, but for blow-ups."""
        is_as_played = rollout.valid is self.rollout.valid
        return is_as_played and not (self.has_padding or self.task.env.has_gaps)

    def has_played_views(self, rollout: Batch) -> bool:
        """Whether its observations and masks are still those that were played."""

        def views(steps: Batch) -> list[Array]:
            return jax.tree.leaves([(x.observation, x.mask) for x in (steps, steps.next)])

        played = self.rollout
        return played is not None and all(map(operator.is_, views(rollout), views(played)))

    def rows_used(self, valid: Bool[Array, " step"]) -> Int[Array, ""] | int:
        """All rows from this one on are padding."""
        if not self.has_padding:
            return len(valid)
        rows = jnp.arange(len(valid), dtype=counting_dtype(len(valid)))
        return jnp.where(valid, rows, 0).max().astype("i4") + 1

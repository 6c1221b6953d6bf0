"""Choices that change speed but not what is computed, for each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from jaxrl.core.agent import Agent

LIGHT = 2**14
"""The most parameters of a network that counts as small."""
FEW_OBSERVERS = 16
"""With no more than these and a small network, no kernel is worth splitting between threads."""
_SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class Tuning:
    block: int
    """Steps that go through the network at a time when learning."""
    light_block: int
    """The same for a small network, in a batch that has no padding to skip."""
    block_features: int
    """The most inputs in a block, so that few images at a time are held as floats."""
    ticks_between_checks: int
    """How often a loop over whole episodes looks whether all have ended."""
    branches: bool
    """Branch around work that would change nothing, such as resets when no episode has ended."""
    reset_bytes: int
    """A rollout's resets are computed beforehand, all at once, if they fit in this."""
    joined_width: int
    """Columns of a rollout with up to this many numbers in a step are stored as one array."""
    vectorize_members: bool
    """Train a study's members side by side rather than in turn."""

    def block_for(self, agent: "Agent") -> int:
        is_light = agent.parameter_count <= LIGHT and not agent.plays_whole_episodes
        most = max(self.block_features // agent.task.spaces.feature_count, _SMALLEST_BLOCK)
        return min(self.light_block if is_light else self.block, most)

    def only_if(self, is_needed: Any, change: Callable[[Any], Any], value: Any) -> Any:
        """`change(value)`, which must equal `value` unless `is_needed`."""
        if self.branches:
            return jax.lax.cond(is_needed, change, lambda same: same, value)
        return change(value)


# On a CPU a branch is free and the cache is small, but XLA leaves a small product to one core.
CPU = Tuning(
    block=1024,
    light_block=4096,
    block_features=2**21,
    ticks_between_checks=10,
    branches=True,
    reset_bytes=0,
    joined_width=0,
    vectorize_members=False,
)

# On an accelerator each branch waits for the host, and only wide operations fill the device.
# The block merely bounds the memory that activations take.
ACCELERATOR = Tuning(
    block=2**20,
    light_block=2**20,
    block_features=2**28,
    ticks_between_checks=50,
    branches=False,
    reset_bytes=2**28,
    joined_width=32,
    vectorize_members=True,
)


def tuning_for(platform: str) -> Tuning:
    return CPU if platform == "cpu" else ACCELERATOR

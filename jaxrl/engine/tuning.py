"""Choices that change speed but not what is computed, for each kind of device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    block: int
    """Steps that go through the network at a time when learning."""
    ticks_between_checks: int
    """How often a loop over whole episodes looks whether all have ended."""
    skip_idle_resets: bool
    """Branch around the reset on ticks that end no episode."""
    vectorize_members: bool
    """Train a study's members side by side rather than in turn."""


# On a CPU a branch is free and the cache is small.
CPU = Tuning(block=1024, ticks_between_checks=1, skip_idle_resets=True, vectorize_members=False)

# On an accelerator each branch waits for the host, and only wide operations fill the device.
# The block merely bounds the memory that activations take.
ACCELERATOR = Tuning(
    block=2**20, ticks_between_checks=50, skip_idle_resets=False, vectorize_members=True
)


def tuning_for(platform: str) -> Tuning:
    return CPU if platform == "cpu" else ACCELERATOR

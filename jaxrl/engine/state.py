"""All that training carries from one update to the next, and the numbers that steer it."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, UInt32

from jaxrl.algorithms.optimizer import Learner
from jaxrl.engine import counter
from jaxrl.engine.stopping import Standing
from jaxrl.envs.spaces import Percept
from jaxrl.networks.normalizers import Moments


class Status(IntEnum):
    RUNNING = 0
    SOLVED = 1
    # The rest name the first thing in which a NaN or an infinity turned up.
    OBSERVATION = 2
    REWARD = 3
    LOSS = 4
    GRADIENT = 5
    PARAMETERS = 6


class Normalizers(NamedTuple):
    observations: PyTree[Moments] | None
    returns: Moments | None


class Progress(NamedTuple):
    steps: counter.Steps
    updates: Int[Array, ""]
    status: Int[Array, ""]
    standing: Standing


class Observers(NamedTuple):
    """Environments in mid-episode."""

    env_state: PyTree[Array]
    percept: Percept
    memory: PyTree[Array]
    length: Int[Array, " observer"]


class Tally(NamedTuple):
    """Sums over each observer's unfinished episode."""

    total_reward: Float[Array, " observer"]
    length: Int[Array, " observer"]
    discounted: Float[Array, " observer"]

    @classmethod
    def initial(cls, observers: int) -> "Tally":
        return cls(*(jnp.zeros(observers, dtype) for dtype in ("f4", "i4", "f4")))


class Unfinished(NamedTuple):
    observers: Observers | None
    """None if each update plays whole episodes, or the environments live on the host."""
    tally: Tally


class State(NamedTuple):
    learner: Learner
    normalizers: Normalizers
    progress: Progress
    unfinished: Unfinished
    """The only part that has an observer axis, and the only part private to a release."""


class Settings(NamedTuple):
    """The part of the config that is traced, so changing it compiles nothing."""

    seed: UInt32[Array, ""]
    total_steps: counter.Steps
    stop_at_return: Float[Array, ""]
    algorithm: dict[str, Any]
    env: dict[str, Any]

    def share_done(self, progress: Progress) -> Float[Array, ""]:
        return counter.to_float(progress.steps) / counter.to_float(self.total_steps)

"""All that training carries from one update to the next, and the numbers that steer it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.replay import rewound
from jaxrl.core.stopping import Peak, Snapshot, StopScore
from jaxrl.envs.spaces import View
from jaxrl.networks.normalizers import Normalizers

StepCount = UInt32[Array, "2"]
"""Two 32-bit words, high then low, since JAX has no 64-bit integers by default."""


def to_words(counts: Sequence[int]) -> Any:
    return np.array([divmod(count, 2**32) for count in counts], np.uint32)


def from_words(steps: Any) -> int:
    return int(steps[0]) << 32 | int(steps[1])


def add_steps(steps: StepCount, more: Int[Array, ""]) -> StepCount:
    low = steps[1] + more.astype(jnp.uint32)
    return jnp.stack([steps[0] + (low < steps[1]), low])


def is_below(steps: StepCount, limit: StepCount) -> Bool[Array, ""]:
    return (steps[0] < limit[0]) | ((steps[0] == limit[0]) & (steps[1] < limit[1]))


def to_float(steps: StepCount) -> Float[Array, ""]:
    high, low = jnp.unstack(jnp.asarray(steps, jnp.float32))
    return high * 2.0**32 + low


class Status(IntEnum):
    RUNNING = 0
    SOLVED = 1
    # The rest name the first thing in which a NaN or an infinity turned up.
    OBSERVATION = 2
    REWARD = 3
    LOSS = 4
    GRADIENT = 5
    PARAMETERS = 6
    CATEGORY = 7
    """No NaN, but an integer outside its Discrete space."""
    INFO = 8
    """An entry that the algorithm asked for is missing or NaN."""
    DEVICES = 9
    """A user's algorithm has left the devices with different learners."""


class Progress(NamedTuple):
    steps: StepCount
    updates: Int[Array, ""]
    status: Int[Array, ""]
    stop_score: StopScore
    stage: Int[Array, " param"] | None = None
    """With a curriculum: how many times each parameter that varies has moved."""


class Observers(NamedTuple):
    """Environments in mid-episode."""

    env_state: PyTree[Array]
    view: View
    memory: PyTree[Array]
    length: Int[Array, " observer"]
    params: dict[str, Any] | None = None
    """Those that were drawn for each observer's episode."""


class EpisodeSums(NamedTuple):
    """Sums over each observer's unfinished episode."""

    total_reward: Float[Array, " observer"]
    length: Int[Array, " observer"]
    discounted: Any
    """For scaling rewards: one number for each observer or, by policy, for each of its agents."""
    remainder: Float[Array, " observer"]
    """What rounding has left out of `total_reward`."""
    info: dict[str, tuple[Float[Array, " observer"], Float[Array, " observer"]]] | None = None
    """The sum of each entry in `logging.info_sum`, with its remainder."""
    stale: Bool[Array, " observer"] | None = None
    """The episode began in an earlier stage of the curriculum."""
    waiting: Any = None
    """With several agents: by policy, the steps that the last rollout left open."""

    @classmethod
    def initial(cls, observers: int, summed: Sequence[str] = ()) -> "EpisodeSums":
        total, length, remainder = (jnp.zeros(observers, dtype) for dtype in ("f4", "i4", "f4"))
        info = dict.fromkeys(summed, (total, remainder)) or None
        return cls(total, length, jnp.zeros(observers, "f4"), remainder, info)


class Unfinished(NamedTuple):
    observers: Observers | None
    """None if each update plays whole episodes, or the environments live on the host."""
    sums: EpisodeSums


class Hyperparameters(NamedTuple):
    """The part of the config that is traced, so that changing it compiles nothing."""

    seed: UInt32[Array, ""]
    total_steps: StepCount
    stop_at_return: Float[Array, ""]
    algorithm: dict[str, Any]
    env: dict[str, Any]


class PolicyState(NamedTuple):
    """All that acting depends on. It stays the same throughout a rollout."""

    params: Any
    normalizers: Normalizers
    steps: StepCount
    hyperparameters: Hyperparameters
    act_state: PyTree[Array] = None
    earlier: Any = None
    """In self-play, the earlier policy that some observers play against."""

    @classmethod
    def of(cls, snapshot: Snapshot, hyperparameters: Hyperparameters) -> "PolicyState":
        params, normalizers, steps, _, act_state = snapshot
        return cls(params, normalizers, steps, hyperparameters, act_state)


class State(NamedTuple):
    learner: Learner
    """Without its storage."""
    normalizers: Normalizers
    progress: Progress
    unfinished: Unfinished
    """Each device holds the part for its own observers."""
    peak: Peak
    storage: Any = None
    """Too large to copy, and no part of a policy. It is split over the devices by observer."""

    def snapshot(self) -> Snapshot:
        learner, (steps, updates, *_) = self.learner, self.progress
        return Snapshot(learner._params, self.normalizers, steps, updates, learner.act_state)

    def with_storage(self, storage: Any) -> "State":
        return self._replace(storage=storage)

    def with_storage_rewound(self) -> "State":
        """On the host: without what a failed update added."""
        return self._replace(storage=self.storage and rewound(self.storage))

    def with_learner(self, learner: Learner) -> "State":
        """`learner` is as an algorithm has it, with its storage inside."""
        return self._replace(learner=learner.replace(_storage=None), storage=learner._storage)

    def for_acting(self, hyperparameters: Hyperparameters) -> PolicyState:
        policy, earlier = PolicyState.of(self.snapshot(), hyperparameters), self.learner._earlier
        return policy._replace(earlier=earlier and earlier["playing"])

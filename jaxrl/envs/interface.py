"""The one interface that every suite of environments is adapted to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from jaxrl.envs.spaces import Percept, Spaces

Numbers = Mapping[str, Any]
"""Real-valued `env.params`, traced so that changing them compiles nothing."""


class Outcome(NamedTuple):
    state: PyTree[Array]
    percept: Percept
    """Where the step led: at an episode's end, its final observation."""
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    truncated: Bool[Array, ""]
    """Never set together with `terminated`."""
    info: dict[str, Any]


class Environment(ABC):
    """What is known about an environment, wherever it runs."""

    spaces: Spaces
    limit: int | None
    """No episode is longer than this."""
    info_shapes: dict[str, Any]
    numbers: Numbers
    horizon_is_task: bool = False
    """Nothing follows the time limit, so bootstrapping past it would invent value."""


class JaxEnvironment(Environment):
    """One observer as pure functions. The core vectorises them and starts new episodes."""

    @abstractmethod
    def reset(self, key: Key[Array, ""], numbers: Numbers) -> tuple[PyTree[Array], Percept]:
        """Return the state and the percept that an episode starts from."""

    @abstractmethod
    def step(
        self,
        key: Key[Array, ""],
        state: PyTree[Array],
        action: Array,
        length: Int[Array, ""],
        numbers: Numbers,
    ) -> Outcome:
        """Take the episode's step number `length`, counted from 1. Never reset."""


class HostEnvironment(Environment):
    """An environment that cannot be compiled. A tick gives a NumPy record for each observer.

    Its fields `reward`, `terminated`, `done` and `info` describe the step, and `next` is where
    that led. `now` is what to act on: `next`, or after `done` the start of another episode.
    """

    @abstractmethod
    def pool(self, observers: int, info: Sequence[str] = (), ticks_at_once: int = 1) -> Any:
        """Start the environments, recording these entries of `info`. The caller closes the pool.

        `ticks_at_once` is how many ticks the workers are expected to play for each message.
        """

    @abstractmethod
    def percept(self, column: np.ndarray) -> Percept:
        """Read the `now` or `next` field of records."""


def any_key() -> Key[Array, ""]:
    """A key of the kind that environments get, for tracing them."""
    return jax.random.key(0, impl="threefry2x32")


def shorter_limit(own: int | None, imposed: int | None) -> int | None:
    return min((limit for limit in (own, imposed) if limit is not None), default=None)

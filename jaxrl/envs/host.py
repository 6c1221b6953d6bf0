"""The interface to environments that cannot be compiled."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.envs.interface import Environment
from jaxrl.envs.spaces import Percept

if TYPE_CHECKING:
    from jaxrl.envs.gymnasium_pool import Pool


class HostEnvironment(Environment):
    """A tick gives a NumPy record for each observer, with these fields.

    `reward`, `terminated`, `done` and `info` describe its step, and `next` is where that led.
    `now` is what to act on: `next`, or after `done` the start of another episode.
    """

    @abstractmethod
    def pool(self, observers: int, info: Sequence[str] = (), stretch: int = 1) -> "Pool":
        """Start the environments, recording these entries of `info`. The caller closes it.

        `stretch` is how many ticks the workers are expected to play for each message.
        """

    @abstractmethod
    def percept(self, column: np.ndarray) -> Percept:
        """Read the `now` or `next` field of records."""

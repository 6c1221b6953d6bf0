"""The agents of an environment that has several. Nothing here imports JAX.

To the collectors, such an environment is an ordinary one. Its observation has each agent's own
under `AGENTS`, and its action and its mask are dicts by agent. Its reward is the agents' mean, and
`info` holds each one's own.
"""

from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from jaxrl.support.errors import InputError

AGENTS, TURNS, WORLD = "agents", "turns", "world_state"
"""The entries of the observation. Only a suite that has a global state gives `WORLD`."""


class Turn(IntEnum):
    """What an agent is to do about an observation. `TURNS` has one for each."""

    WAITS = 0
    """Its action does not count, and what it is paid belongs to its last one."""
    ACTS = 1
    TERMINATED = 2
    TRUNCATED = 3
    """It has left too, but its observation shows where it would have gone on from."""


class Roster(NamedTuple):
    ids: tuple[Hashable, ...]
    """As the environment has them."""
    takes_turns: bool = False
    classes: Mapping[str, str] = {}
    """The class that the suite puts each agent in, if it does."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.ids))


def agent_names(ids: Sequence[Hashable]) -> tuple[str, ...]:
    names = tuple(map(str, ids))
    if not names or len(set(names)) < len(names):
        raise InputError(f"The environment needs agents with different names, not {names!r:.80}.")
    return names

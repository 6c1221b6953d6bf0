"""Playing environments that live on the host, with one compiled call for each tick."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from jaxrl import trees
from jaxrl.engine.agent import Agent, Decision, Manner
from jaxrl.engine.evaluation import LONGEST_EPISODE, Scores, no_scores
from jaxrl.engine.rollout import draw_ticks
from jaxrl.engine.state import Normalizers, Settings
from jaxrl.envs.spaces import Percept
from jaxrl.networks.network import Params
from jaxrl.streams import Purpose, Stream

_TICKS_DRAWN = 128


class Stance(NamedTuple):
    """All that acting depends on, which stays on the device throughout a rollout."""

    params: Params
    normalizers: Normalizers
    settings: Settings
    share_done: Float[Array, ""]


class Cue(NamedTuple):
    """What the host sends for one tick. Every array adds to a call's cost, so most are None."""

    percept: Percept
    fresh: Bool[Array, "*time observer"] | None
    """An episode starts here, so memory is cleared."""
    noise: Float[Array, "*time observer noise"]
    dropout: UInt32[Array, "*time observer 1"] | None


def draw(agent: Agent, purpose: Purpose, observers: int, address: UInt32[Array, "4"]) -> Any:
    """Noise and dropout bits, from (seed, update, first tick, first observer) on."""
    seed, update, tick, observer = address
    ticks = tick + jnp.arange(_TICKS_DRAWN, dtype=jnp.uint32)
    indices = observer + jnp.arange(observers, dtype=jnp.uint32)
    draws = draw_ticks(agent, Stream(seed, purpose, update), ticks, indices)
    return draws.noise, draws.dropout


def decide(
    agent: Agent, manner: Manner, stance: Stance, memory: PyTree[Array], cue: Cue
) -> tuple[PyTree[Array], Decision]:
    """Return the memory that the decision was made with, and the decision."""
    if cue.fresh is not None:
        memory = trees.select(cue.fresh, agent.network.initial_memory(len(cue.fresh)), memory)
    return memory, agent.actor(*stance, manner)(cue.percept, memory, cue.noise, cue.dropout)


def act(
    agent: Agent, manner: Manner, stance: Stance, memory: PyTree[Array], cue: Cue
) -> tuple[Array, PyTree[Array]]:
    _, decision = decide(agent, manner, stance, memory, cue)
    return decision.action, decision.memory


def blank_memory(agent: Agent, observers: int) -> PyTree[np.ndarray]:
    """The right shapes, for a first tick that is about to clear them."""
    shapes = jax.eval_shape(lambda: agent.network.initial_memory(observers))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def episode_seeds(seed: int, purpose: Purpose, update: int, count: int) -> np.ndarray:
    return np.random.SeedSequence([seed, purpose, update]).generate_state(count) >> 1


@dataclass
class Seats:
    """A group of the pool's observers in mid-episode."""

    group: Hashable
    records: np.ndarray
    memory: PyTree[Any]


class Move(NamedTuple):
    action: np.ndarray
    dropout: np.ndarray | None
    records: np.ndarray


class Player:
    """`act` and `draw` are this module's functions, compiled."""

    def __init__(
        self, agent: Agent, pool: Any, act: Callable[..., Any], draw: Callable[..., Any]
    ) -> None:
        self._agent, self._pool, self._act, self._draw = agent, pool, act, draw
        self._blank = blank_memory(agent, pool.observers)

    def seat(self, group: Hashable, seeds: np.ndarray, **options: Any) -> Seats:
        return Seats(group, self._pool.start(group, seeds, **options), self._blank)

    def moves(
        self, stance: Stance, seats: Seats, seed: int, update: int, first_observer: int = 0
    ) -> Iterator[Move]:
        """Tick for as long as the caller reads, keeping `seats` up to date."""
        env: Any = self._agent.env
        recurrent, for_env = self._agent.network.recurrent, env.spaces.actions.for_env
        for first_tick in count(0, _TICKS_DRAWN):
            address = np.array([seed, update, first_tick, first_observer], np.uint32)
            noises, dropouts = jax.device_get(self._draw(address))
            for index, noise in enumerate(noises):
                fresh: Any = seats.records["done"] if recurrent else None
                dropout = None if dropouts is None else dropouts[index]
                cue = Cue(env.percept(seats.records["now"]), fresh, noise, dropout)
                action, seats.memory = self._act(stance, seats.memory, cue)
                action = np.array(action)
                seats.records = self._pool.step(seats.group, for_env(action))
                yield Move(action, dropout, seats.records)

    def evaluate(self, stance: Stance, seed: int, update: int, episodes: int) -> Scores:
        """Play as many at a time as there are observers, each to its end."""
        width = self._pool.observers
        total = -(-episodes // width) * width
        seeds = episode_seeds(seed, Purpose.EVALUATION, update, total)
        scores: Any = no_scores(total, self._agent.config.logging.info)
        for first in range(0, episodes, width):
            wave, playing = slice(first, first + width), min(width, episodes - first)
            seats = self.seat("evaluation", seeds[wave], restarts=False, playing=playing)
            alive = np.arange(width) < playing
            moves = self.moves(stance, seats, seed, update, first)
            for move in islice(moves, self._agent.env.limit or LONGEST_EPISODE):
                scores.returns[wave] += move.records["reward"]
                scores.lengths[wave] += alive
                for name, column in scores.info.items():
                    np.copyto(column[wave], move.records["info"][name], where=alive)
                alive &= ~move.records["done"]
                if not alive.any():
                    break
        return trees.take(scores, slice(episodes))

"""Playing environments that live on the host."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxrl import trees
from jaxrl.engine.agent import Agent, Manner
from jaxrl.engine.evaluation import LONGEST_EPISODE, Scores, no_scores
from jaxrl.engine.host_acting import TICKS_DRAWN, Cue, Stance, blank_memory, policy_for_workers
from jaxrl.envs.transcript import Transcript
from jaxrl.streams import Purpose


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
    """`act` and `draw` are those of `host_acting`, compiled; `act` in this `manner`."""

    def __init__(
        self,
        agent: Agent,
        manner: Manner,
        pool: Any,
        act: Callable[..., Any],
        draw: Callable[..., Any],
    ) -> None:
        self._agent, self._manner, self._pool = agent, manner, pool
        self._act, self._draw = act, draw
        self._blank = blank_memory(agent, pool.observers)
        self._policies: dict[int, Transcript | None] = {}

    def seat(self, group: Hashable, seeds: np.ndarray, **options: Any) -> Seats:
        return Seats(group, self._pool.start(group, seeds, **options), self._blank)

    def moves(
        self, stance: Stance, seats: Seats, ticks: int, seed: int, update: int, first: int = 0
    ) -> Iterator[Move]:
        """Tick, keeping `seats` up to date. Read them all, or until every episode has ended.

        `first` is the index of the first observer among those that share the random stream.
        """
        if not self._policies:
            self._policies = {
                size: policy_for_workers(self._agent, self._manner, stance, size)
                for size in self._pool.share_sizes
            }
        play = self._in_workers if all(self._policies.values()) else self._tick_by_tick
        for tick in range(0, ticks, TICKS_DRAWN):
            draws = jax.device_get(self._draw(np.array([seed, update, tick, first], np.uint32)))
            for move in play(stance, seats, *trees.take(draws, slice(ticks - tick))):
                seats.records = move.records
                yield move

    def _in_workers(self, stance: Stance, seats: Seats, noises: Any, _: None) -> Iterator[Move]:
        network = self._agent.network
        action = np.dtype(np.int32 if network.discrete else (np.float32, (network.noise_size,)))
        # Copies, since on a CPU a view would keep the arrays from being donated.
        fixed = [np.array(leaf) for leaf in jax.device_get(jax.tree.leaves(stance))]
        played = self._pool.play(seats.group, self._policies, fixed, noises, action)
        return (Move(actions, None, records) for actions, records in zip(*played, strict=True))

    def _tick_by_tick(
        self, stance: Stance, seats: Seats, noises: Any, dropouts: Any
    ) -> Iterator[Move]:
        env: Any = self._agent.env
        recurrent, for_env = self._agent.network.recurrent, env.spaces.actions.for_env
        for index, noise in enumerate(noises):
            fresh: Any = seats.records["done"] if recurrent else None
            dropout = None if dropouts is None else dropouts[index]
            cue = Cue(env.percept(seats.records["now"]), fresh, noise, dropout)
            action, seats.memory = self._act(stance, seats.memory, cue)
            action = np.array(action)
            yield Move(action, dropout, self._pool.step(seats.group, for_env(action)))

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
            limit = self._agent.env.limit or LONGEST_EPISODE
            for move in self.moves(stance, seats, limit, seed, update, first):
                scores.returns[wave] += move.records["reward"]
                scores.lengths[wave] += alive
                for name, column in scores.info.items():
                    np.copyto(column[wave], move.records["info"][name], where=alive)
                alive &= ~move.records["done"]
                if not alive.any():
                    break
        return trees.take(scores, slice(episodes))

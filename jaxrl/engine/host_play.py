"""Playing environments that live on the host."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from jaxrl import trees
from jaxrl.engine.agent import Agent, Decision, Manner
from jaxrl.engine.evaluation import LONGEST_EPISODE, Scores
from jaxrl.engine.rollout import draw_ticks
from jaxrl.engine.state import Normalizers, Settings
from jaxrl.engine.transcribing import transcribe
from jaxrl.envs.spaces import Percept
from jaxrl.envs.transcript import Transcript
from jaxrl.networks.network import Params
from jaxrl.streams import Purpose, Stream

_TICKS_DRAWN = 128
_MOST_WORK_FOR_NUMPY = 2**19
"""Parameters times observers. Beyond it, a compiled call and a message on each tick cost less."""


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


def policy_for_workers(
    agent: Agent, manner: Manner, stance: Stance, observers: int
) -> Transcript | None:
    """From a stance, percepts and noise to actions as drawn and as the environment takes them.

    None for a network that workers cannot run, or would run too slowly.
    """
    network, spaces = agent.network, agent.env.spaces
    work = network.parameter_count * agent.config.num_observers
    if network.recurrent or network.has_dropout or work > _MOST_WORK_FOR_NUMPY:
        return None

    def policy(stance: Stance, seen: tuple[Percept, Array]) -> tuple[Array, Array]:
        action, _ = act(agent, manner, stance, {}, Cue(seen[0], None, seen[1], None))
        return action, spaces.actions.for_env(action)

    noise = jax.ShapeDtypeStruct((observers, network.noise_size), np.float32)
    return transcribe(policy, stance, (spaces.percept_shapes(observers), noise))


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
    """`act` and `draw` are this module's functions, compiled; `act` in this `manner`."""

    def __init__(
        self,
        agent: Agent,
        manner: Manner,
        pool: Any,
        act: Callable[..., Any],
        draw: Callable[..., Any],
    ) -> None:
        self._agent, self._manner, self._pool, self._act, self._draw = (
            agent,
            manner,
            pool,
            act,
            draw,
        )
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
        for tick in range(0, ticks, _TICKS_DRAWN):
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
        returns: Any = np.zeros(total, np.float32)
        lengths: Any = np.zeros(total, np.int32)
        for first in range(0, episodes, width):
            wave, playing = slice(first, first + width), min(width, episodes - first)
            seats = self.seat("evaluation", seeds[wave], restarts=False, playing=playing)
            alive = np.arange(width) < playing
            limit = self._agent.env.limit or LONGEST_EPISODE
            for move in self.moves(stance, seats, limit, seed, update, first):
                returns[wave] += move.records["reward"]
                lengths[wave] += alive
                alive &= ~move.records["done"]
                if not alive.any():
                    break
        return Scores(returns[:episodes], lengths[:episodes])

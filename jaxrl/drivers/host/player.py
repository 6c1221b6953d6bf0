"""Playing environments that live on the host: in the workers with NumPy, or a tick at a time."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from jaxrl.core.agent import Actor, Agent, Selection
from jaxrl.core.evaluation import CUT_AT, LONGEST_EPISODE, Scores, whole_or_cut
from jaxrl.core.rollout import draw_ticks
from jaxrl.core.state import PolicyState
from jaxrl.drivers.host.to_numpy import to_numpy
from jaxrl.envs.spaces import View
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Purpose, Stream

_TICKS_DRAWN = 128
_MOST_WORK_FOR_NUMPY = 2**19
"""Parameters times observers. Beyond it, a compiled call and a message on each tick cost less."""


def episode_seeds(seed: int, purpose: Purpose, update: int, count: int) -> np.ndarray:
    return np.random.SeedSequence([seed, purpose, update]).generate_state(count) >> 1


def ticks_for_each_message(agent: Agent) -> int:
    """1 for a network that the workers cannot run, or would run too slowly."""
    small = agent.parameter_count * agent.config.num_observers <= _MOST_WORK_FOR_NUMPY
    suits = small and not (agent.recurrent or agent.has_dropout)
    return min(agent.ticks, _TICKS_DRAWN) if suits else 1


def decide(
    agent: Agent, actor: Actor, memory: Any, view: View, first: Any, noise: Any, dropout: Any
) -> tuple[Batch, Batch]:
    """One tick's inputs and decision. Memory is cleared where an episode has its `first` step."""
    if agent.recurrent:
        memory = trees.select(first, agent.initial_memory(len(first)), memory)
    inputs = agent.inputs(view, memory, dropout)
    return inputs, actor(inputs, noise)


def blank_memory(agent: Agent, observers: int) -> PyTree[np.ndarray]:
    """The right shapes, for a first tick that is about to clear them."""
    shapes = jax.eval_shape(lambda: agent.initial_memory(observers))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@dataclass
class ObserverGroup:
    """Some of the pool's observers, in mid-episode."""

    name: Hashable
    records: np.ndarray
    memory: PyTree[Any]
    playing: Any
    """Which are still in their only episode. None where episodes restart."""
    drawn: tuple[Any, Any] = (None, None)
    """The address of the latest noise and dropout bits, and those."""


class Tick(NamedTuple):
    action: Any
    dropout: np.ndarray | None
    records: Any


class Player:
    """Its functions compile when first called, so `act` never does if the workers act."""

    def __init__(self, agent: Agent, pool: Any, selection: Selection, purpose: Purpose) -> None:
        self._agent, self._pool, self._selection, self._purpose = agent, pool, selection, purpose
        self._compiled_act, self._compiled_draw = jax.jit(self._act), jax.jit(self._draw)
        self._blank = blank_memory(agent, pool.observers)
        self._policies: dict[int, Any] = {}
        # A call costs more than the drawing, so short rollouts are drawn several at a time.
        self._ticks = (
            min(agent.ticks, _TICKS_DRAWN) if purpose == Purpose.TRAINING else _TICKS_DRAWN
        )
        self._updates = _TICKS_DRAWN // self._ticks

    def start(
        self, name: Hashable, seeds: np.ndarray, restarts: bool, playing: int | None = None
    ) -> ObserverGroup:
        traced = self._purpose == Purpose.TRAINING
        records = self._pool.start(name, seeds, restarts=restarts, playing=playing, traced=traced)
        alive = None if restarts else np.arange(len(seeds)) < (playing or len(seeds))
        return ObserverGroup(name, records, self._blank, alive)

    def play(
        self,
        now: PolicyState,
        group: ObserverGroup,
        ticks: int,
        seed: int,
        update: int,
        first: int = 0,
    ) -> Iterator[Tick]:
        """Tick, keeping `group` up to date. It stops early once no observer is playing.

        `first` is the index of the first observer among those that share the random stream.
        """
        if not self._policies:
            self._policies = {size: self._in_numpy(now, size) for size in self._pool.share_sizes}
        in_workers = all(self._policies.values())
        if in_workers:
            # Copies, since on a CPU a view would keep the arrays from being donated.
            fixed = [np.array(leaf) for leaf in jax.device_get(jax.tree.leaves(now))]
        for start in range(0, ticks, self._ticks):
            ahead = update % self._updates
            if (address := (seed, update - ahead, start, first)) != group.drawn[0]:
                draws = self._compiled_draw(np.array(address, np.uint32))
                group.drawn = address, jax.device_get(draws)
            noises, dropouts = trees.take(group.drawn[1], (ahead, slice(ticks - start)))
            if in_workers:
                played = self._pool.play(group.name, self._policies, fixed, noises)
                some: Any = (Tick(action, None, records) for action, records in played)
            else:
                some = self._tick_by_tick(now, group, noises, dropouts)
            for tick in some:
                group.records = tick.records
                yield tick
                if group.playing is not None:
                    group.playing = group.playing & ~tick.records["done"]
                    if not group.playing.any():
                        return

    def evaluate(self, now: PolicyState, seed: int, update: int, episodes: int) -> Scores:
        """Play as many at a time as there are observers, each to its end."""
        width, limit = self._pool.observers, self._agent.env.limit or LONGEST_EPISODE
        seeds = episode_seeds(seed, Purpose.EVALUATION, update, -(-episodes // width) * width)
        waves = []
        self._pool.discard("evaluation")  # Its copies may keep something of earlier evaluations.
        for first in range(0, episodes, width):
            playing = min(width, episodes - first)
            own = seeds[first : first + width]
            group = self.start("evaluation", own, restarts=False, playing=playing)
            scores = starts = Scores.zeros(width, self._agent.config.logging.info)
            for tick, (*_, records) in enumerate(self.play(now, group, limit, seed, update, first)):
                scores = scores.add(group.playing, records["reward"], records["info"])
                starts = scores if tick < CUT_AT else starts
            if self._agent.env.limit is None:
                limit = CUT_AT if group.playing[:playing].all() else limit
                scores = whole_or_cut(scores, starts)
            waves.append(scores)
        return trees.take(trees.merge_leading_axes(trees.stack(waves)), slice(episodes))

    def _tick_by_tick(
        self, now: PolicyState, group: ObserverGroup, noises: Any, dropouts: Any
    ) -> Iterator[Tick]:
        env: Any = self._agent.env
        for index, noise in enumerate(noises):
            # Every array adds to a call's cost, so those that are not needed are None.
            first = group.records["done"] if self._agent.recurrent else None
            dropout = None if dropouts is None else dropouts[index]
            given = (env.view(group.records["now"]), first, noise, dropout)
            actions, group.memory = self._compiled_act(now, group.memory, *given)
            drawn, for_env = jax.tree.map(np.asarray, actions)
            yield Tick(drawn, dropout, self._pool.step(group.name, jax.tree.leaves(for_env)))

    def _act(self, now: PolicyState, *given: Any) -> tuple[Any, PyTree[Array]]:
        _, decision = decide(self._agent, self._agent.actor(now, self._selection), *given)
        return (decision.action, self._agent.actions.for_env(decision.action)), decision.memory

    def _draw(self, address: UInt32[Array, "4"]) -> Any:
        """Noise and dropout bits, as [update, time], from (seed, update, tick, observer) on."""
        seed, update, tick, observer = address
        ticks = tick + jnp.arange(self._ticks, dtype=jnp.uint32)
        indices = observer + jnp.arange(self._pool.observers, dtype=jnp.uint32)

        def draw(update: UInt32[Array, ""]) -> Any:
            draws = draw_ticks(self._agent, Stream(seed, self._purpose, update), ticks, indices)
            return draws.noise, draws.dropout

        return jax.vmap(draw)(update + jnp.arange(self._updates, dtype=jnp.uint32))

    def _in_numpy(self, now: PolicyState, observers: int) -> Any:
        if ticks_for_each_message(self._agent) == 1:
            return None
        noise = jax.ShapeDtypeStruct((observers, self._agent.actions.noise_size), np.float32)
        seen = (self._agent.env.spaces.view_shapes(observers), noise)
        return to_numpy(
            lambda now, seen: self._act(now, {}, seen[0], None, seen[1], None)[0], now, seen
        )


def evaluation_pool(agent: Agent, episodes: int) -> Any:
    """Workers of its own, so that it shares no process with training. The caller closes it."""
    env: Any = agent.env
    # Several copies would each play the first few of a series of episodes.
    observers = 1 if env.probe.carries else min(episodes, agent.config.num_observers)
    return env.pool(observers, agent.config.logging.info, ticks_for_each_message(agent))

"""Playing environments that live on the host.

An actor steps some observers, and the collector reduces their ticks to a rollout or to scores.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Integer, PyTree, UInt32

from jaxrl.core.agent import Actor, Agent
from jaxrl.core.blow_ups import marked
from jaxrl.core.collect import to_steps, until_done, zero_padding
from jaxrl.core.evaluate import Scores, score_in_waves
from jaxrl.envs.host.pool import Pool
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Purpose

_BYTES_AT_ONCE = 2**22


@dataclass
class ObserverGroup:
    """One set of a pool's observers, in mid-episode."""

    name: Hashable
    records: np.ndarray
    memory: PyTree[Any]
    playing: Any
    """Which are still in their only episode. None where episodes restart."""
    drawn: tuple[Any, Any] = (None, None)
    """The address of the latest noise and dropout bits, and those."""


class Address(NamedTuple):
    """Where the random numbers of some play begin."""

    seed: int
    update: int
    observer: int = 0


class Tick(NamedTuple):
    action: Any
    dropout: UInt32[np.ndarray, "observer 1"] | None
    records: Any


HostActor = Callable[[ObserverGroup, int, Address], Iterator[Tick]]
"""Steps a group for up to that many ticks."""


class HostCollector:
    def __init__(self, agent: Agent, pool: Pool) -> None:
        self.agent, self.pool = agent, pool
        self._blank_memory = blank_memory(agent, pool.observers)

    def start(
        self,
        name: Hashable,
        seeds: Integer[np.ndarray, " observer"],
        restarts: bool,
        playing: Bool[np.ndarray, " observer"] | None = None,
        traced: bool = False,
    ) -> ObserverGroup:
        records = self.pool.start(name, seeds, restarts=restarts, playing=playing, traced=traced)
        if not restarts and playing is None:
            playing = np.ones(len(seeds), bool)
        return ObserverGroup(name, records, self._blank_memory, playing)

    def play(
        self, actor: HostActor, group: ObserverGroup, ticks: int, address: Address
    ) -> Iterator[Tick]:
        """Keeps `group` up to date, and stops early once no observer is playing."""
        for tick in actor(group, ticks, address):
            group.records = tick.records
            yield tick
            if group.playing is not None:
                group.playing = group.playing & ~tick.records["done"]
                if not group.playing.any():
                    return

    def rollout(
        self,
        actor: HostActor,
        group: ObserverGroup,
        address: Address,
        shapes: Batch,
        on_records: Callable[[np.ndarray], None] | None = None,
    ) -> Batch:
        """One update's steps, but for the columns that `with_decisions` adds on the device."""
        before, rollout = group.records, None
        ticks = self.play(actor, group, self.agent.ticks, address)
        # Several ticks are written at a time, which is quicker, but no more than a few images.
        at_once, start = max(_BYTES_AT_ONCE // before.nbytes, 1), 0
        while some := list(islice(ticks, at_once)):
            actions, dropouts, records = zip(*some, strict=True)
            rows = _stacked((before, *records))
            if on_records:
                on_records(rows[1:])
            dropout = _stacked(dropouts) if self.agent.has_dropout else None
            steps = _to_batch(self.agent, rows[:-1], _stacked(actions), dropout, rows[1:])
            if len(some) == self.agent.ticks:
                return steps
            rollout = rollout or jax.tree.map(_aligned_zeros, shapes)
            for column, part in zip(*map(jax.tree.leaves, (rollout, steps)), strict=True):
                column[start : start + len(some)] = part
            before, start = records[-1], start + len(some)
        assert rollout is not None
        return rollout

    def scores(
        self, actor: HostActor, seed: int, update: int, episodes: int, in_turn: bool = False
    ) -> Scores:
        """Each observer plays one episode at a time to its end, so short ones are not favoured.

        With `in_turn`, the episodes are the same, and each starts once the last has ended.
        """
        env: Any = self.agent.env
        width = self.pool.observers
        seeds = episode_seeds(seed, Purpose.EVALUATION, update, -(-episodes // width) * width)
        at_once = 1 if in_turn else width
        self.pool.discard("evaluation")  # Its copies may keep something of earlier evaluations.

        def wave(episode: int, limit: int) -> Iterator[tuple[Any, ...]]:
            first = episode - episode % width
            indices = first + np.arange(width)
            playing = (episode <= indices) & (indices < min(episode + at_once, episodes))
            group = self.start("evaluation", seeds[indices], restarts=False, playing=playing)
            for *_, records in self.play(actor, group, limit, Address(seed, update, first)):
                done, reached = records["done"], env.view(records["next"]).observation
                reward = marked(records["reward"], done & ~records["terminated"], reached)
                yield group.playing, reward, done, records["info"]

        waves = (partial(wave, episode) for episode in range(0, episodes, at_once))
        return score_in_waves(waves, self.agent.env.limit, self.agent.logged_info)


def episode_seeds(seed: int, purpose: Purpose, update: int, count: int) -> np.ndarray:
    return np.random.SeedSequence([seed, purpose, update]).generate_state(count) >> 1


def blank_memory(agent: Agent, observers: int) -> PyTree[np.ndarray]:
    """The right shapes, for a first tick that is about to clear them."""
    shapes = jax.eval_shape(lambda: agent.initial_memory(observers))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def begins_episode(records: np.ndarray) -> Bool[np.ndarray, "*time observer"]:
    """Whether the step after these records is an episode's first."""
    return records["done"] | records["is_gap"]


def with_cleared_memory(agent: Agent, inputs: Batch, first: Bool[Array, " observer"]) -> Batch:
    if not agent.recurrent:
        return inputs
    return inputs.replace(
        memory=trees.select(first, agent.initial_memory(len(first)), inputs.memory)
    )


def rollout_shapes(agent: Agent, info: Sequence[str]) -> Batch:
    env: Any = agent.env
    leading = (agent.ticks, agent.config.num_observers)
    nothing = np.zeros((0, 0), env.recipe._replace(info=tuple(info)).record)
    dropout = np.zeros((0, 0, 1), np.uint32) if agent.has_dropout else None
    shapes = jax.tree.map(
        lambda column: jax.ShapeDtypeStruct((*leading, *column.shape[2:]), column.dtype),
        _to_batch(agent, nothing, None, dropout, nothing),
    )
    return shapes.replace(action=agent.actions.drawn_shapes(*leading))


def with_decisions(agent: Agent, actor: Actor, memory: PyTree[Array], rollout: Batch) -> Batch:
    """Add what the policy made of each step, from `memory` on, as a compiled rollout has it.

    Repeating the network's work on the device costs less than fetching it on every tick.
    """

    def decide(memory: PyTree[Array], step: Batch) -> Any:
        seen = {name: getattr(step, name) for name in ("observation", "mask", "dropout")}
        inputs = with_cleared_memory(agent, Batch(**seen, memory=memory), step.first)
        decision = actor(inputs, None)
        return decision.memory, (inputs.memory, decision)

    memories, decisions = jax.lax.scan(decide, memory, rollout)[1]
    reached = rollout.next.replace(memory=decisions.memory)
    steps = to_steps(rollout, decisions, memory=memories, next=reached)
    if agent.plays_whole_episodes:
        return zero_padding(steps.replace(valid=until_done(steps)))
    return steps


def _to_batch(
    agent: Agent, before: np.ndarray, action: Any, dropout: Any, after: np.ndarray
) -> Batch:
    """From the records before and after each tick, as [time, observer]."""
    env: Any = agent.env
    gaps = {"valid": ~after["is_gap"]} if env.has_gaps else {}
    return agent.inputs(env.view(before["now"]), None, dropout).replace(
        **gaps,
        first=begins_episode(before),
        action=action,
        reward=after["reward"],
        terminated=after["terminated"],
        truncated=after["done"] & ~after["terminated"],
        next=agent.inputs(env.view(after["next"]), None),
        info={name: after["info"][name] for name in after.dtype["info"].names or ()},
    )


def _stacked(rows: Sequence[np.ndarray]) -> Any:
    """Joining bytes is much faster than `np.stack` on records."""
    joined = b"".join([row.tobytes() for row in rows])
    return np.frombuffer(joined, rows[0].dtype).reshape(len(rows), *rows[0].shape)


def _aligned_zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """On a CPU, JAX uses a large array in place if it starts on a multiple of 64 bytes."""
    size = like.size * like.dtype.itemsize
    if size < _BYTES_AT_ONCE:
        return np.zeros(like.shape, like.dtype)
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(like.dtype).reshape(like.shape)

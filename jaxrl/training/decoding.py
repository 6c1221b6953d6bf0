"""From the padded buffers of a chunk's report to the updates and episodes that happened."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrl.algorithms.parts.learner import unpack
from jaxrl.core.agent import Agent
from jaxrl.drivers.chunk import ChunkResult


class Position(NamedTuple):
    steps: int
    updates: int
    episodes: Int[np.ndarray, " observer"]
    """How many each observer has finished."""


class ChunkLog(NamedTuple):
    """What one member did in one chunk."""

    before: Position
    after: Position
    steps: Int[np.ndarray, " update"]
    """The run's count after each update."""
    score: Float[np.ndarray, " update"]
    metrics: Float[np.ndarray, "update metric"]
    metric_names: tuple[str, ...]
    episodes: dict[str, np.ndarray]
    """The columns of `episodes.csv`, in order of finishing."""
    episode_info: dict[str, Any]
    episode_edges: Int[np.ndarray, " update+1"]
    """Update i ended the episodes from `episode_edges[i]` up to `episode_edges[i + 1]`."""
    transitions: dict[str, Any] | None


def decode(report: ChunkResult, before: Position, agent: Agent) -> ChunkLog:
    """`report` is one member's, on the host, with at least one update."""
    updates, observers = int(report.updates), len(before.episodes)
    edges = before.steps + np.cumsum(np.append(0, report.steps[:updates]), dtype=np.int64)

    count = np.asarray(report.episode_count)
    filled = np.flatnonzero(np.arange(count.max())[:, None] < count)

    def flat(log: Any) -> np.ndarray:
        return log.reshape(-1, *log.shape[2:])

    moment = flat(report.episode_update)[filled] * np.int64(agent.ticks)
    moment += flat(report.episodes.tick)[filled]
    in_order = filled[np.argsort(moment * observers + filled % observers)]
    slot, observer = np.divmod(in_order, observers)
    update = flat(report.episode_update)[in_order].astype(np.int64)
    ending = jax.tree.map(lambda log: flat(log)[in_order], report.episodes)

    if agent.plays_whole_episodes:
        # When an episode ends, each shorter one has given all its steps, and each longer one as
        # many steps as this one has.
        lengths = ending.length.reshape(updates, observers).astype(np.int64)
        into_update = (lengths.cumsum(axis=1) + lengths * np.arange(observers)[::-1]).ravel()
    elif ending.step is not None:
        into_update = ending.step
    else:
        into_update = (ending.tick + np.int64(1)) * observers
    episodes = {
        "step": edges[update] + into_update,
        "update": before.updates + 1 + update,
        "observer": observer,
        "episode": before.episodes[observer] + slot,
        "return": ending.total_reward,
        "length": ending.length,
        "terminated": ending.terminated,
        "truncated": ~ending.terminated,
    }
    metrics = unpack(report.metrics)
    return ChunkLog(
        before,
        Position(int(edges[-1]), before.updates + updates, before.episodes + count),
        edges[1:],
        np.asarray(report.score[:updates]),
        np.array([column[:updates] for column in metrics.values()]).reshape(-1, updates).T,
        tuple(metrics),
        episodes,
        ending.info,
        np.searchsorted(update, np.arange(updates + 1)),
        report.transitions,
    )

"""A chunk: several updates in one compiled loop, and the report that the host reads."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrl import trees
from jaxrl.engine import counter
from jaxrl.engine.state import State, Status
from jaxrl.engine.update import Endings, Summary, Transitions
from jaxrl.reductions import WholeBatch

MOST_UPDATES = 512
_EPISODE_SLOTS = 2**17
_TRANSITION_BYTES = 2**23


class Orders(NamedTuple):
    steps: Int[Array, ""]
    """Start no update once the chunk has taken this many steps..."""
    pause_at: counter.Steps
    """...or the run has taken this many."""


@struct.dataclass
class Table:
    values: Float[Array, "update metric"]
    names: tuple[str, ...] = struct.field(pytree_node=False)


class Report(NamedTuple):
    """Only the first `updates` rows, and an observer's first `episode_count` episodes, are set."""

    updates: Int[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, " update"]
    score: Float[Array, " update"]
    metrics: Table
    episode_count: Int[Array, " observer"]
    episode_update: Int[Array, "slot observer"]
    episodes: Endings
    transitions: Transitions | None


def run_chunk(
    update: Callable[[State], tuple[State, Summary]],
    state: State,
    orders: Orders,
    whole: WholeBatch,
    members: int,
) -> tuple[State, Report]:
    """Update until the orders, a solve, a non-finite value or a full report says to stop."""
    update = jax.jit(update)  # Traced once, for its shapes and for the loop.
    _, shapes = jax.eval_shape(update, state)
    empty = empty_report(shapes, state.progress.status, members, whole.shards)
    room = len(empty.episode_update) - len(shapes.ended)

    def goes_on(loop: tuple[State, Report]) -> Array:
        (_, _, progress, _), report = loop
        return (
            (progress.status == Status.RUNNING)
            & counter.below(progress.steps, orders.pause_at)
            & (report.steps.sum() < orders.steps)
            & (report.updates < len(report.steps))
            & (whole.max(report.episode_count) <= room)
        )

    def advance(loop: tuple[State, Report]) -> tuple[State, Report]:
        state, summary = update(loop[0])
        return state, add_update(loop[1], state, summary)

    return jax.lax.while_loop(goes_on, advance, (state, empty))


def empty_report(shapes: Summary, status: Array, members: int, shards: int) -> Report:
    rows, observers = shapes.ended.shape
    updates = MOST_UPDATES
    if shapes.transitions is not None:
        fitting = _TRANSITION_BYTES // (trees.byte_count(shapes.transitions) * members * shards)
        updates = min(max(fitting, 1), updates)
    # An update may end an episode in each of its rows, so that much room is always kept.
    spare = max(_EPISODE_SLOTS // (observers * shards * members), rows)
    slots = min(rows + spare, rows * updates)
    episodes = jax.tree.map(
        lambda leaf: jnp.zeros((slots, *leaf.shape[1:]), leaf.dtype), shapes.endings
    )
    names = tuple(sorted(shapes.metrics))
    return Report(
        updates=jnp.int32(0),
        status=status,
        steps=jnp.zeros(updates, jnp.int32),
        score=jnp.zeros(updates, jnp.float32),
        metrics=Table(jnp.zeros((updates, len(names)), jnp.float32), names),
        episode_count=jnp.zeros(observers, jnp.int32),
        episode_update=jnp.zeros((slots, observers), jnp.int32),
        episodes=episodes,
        transitions=trees.zeros(updates, shapes.transitions),
    )


def add_update(report: Report, state: State, summary: Summary) -> Report:
    """Append an update. One that met a non-finite value is left out, all but its status."""
    status, index = state.progress.status, report.updates
    sound = status <= Status.SOLVED
    ended = summary.ended & sound
    slot = report.episode_count[None] + jnp.cumsum(ended, axis=0, dtype=jnp.int32) - 1
    slot = jnp.where(ended, slot, len(report.episode_update))
    column = jnp.arange(ended.shape[1])[None]

    def append(log: Array, entries: Array) -> Array:
        return log.at[slot, column].set(entries, mode="drop", wrap_negative_indices=False)

    names = report.metrics.names
    metrics = Table(jnp.array([summary.metrics[name] for name in names], jnp.float32), names)
    return Report(
        updates=index + sound,
        status=status,
        steps=trees.put_row(report.steps, index, summary.steps),
        score=trees.put_row(report.score, index, state.progress.standing.score),
        metrics=trees.put_row(report.metrics, index, metrics),
        episode_count=report.episode_count + ended.sum(axis=0, dtype=jnp.int32),
        episode_update=append(report.episode_update, index),
        episodes=jax.tree.map(append, report.episodes, summary.endings),
        transitions=trees.put_row(report.transitions, index, summary.transitions),
    )

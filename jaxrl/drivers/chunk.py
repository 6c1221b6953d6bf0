"""A chunk: several updates in one compiled loop, and the result that the host reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl.core.state import Hyperparameters, Progress, State, Status, StepCount, is_below
from jaxrl.core.update import Core, Endings, Extras, UpdateResult
from jaxrl.numerics import trees
from jaxrl.numerics.batch import DeviceAxis
from jaxrl.numerics.packing import Packed, pack

MOST_UPDATES = 512
_EPISODE_SLOTS = 2**17
_TRANSITION_BYTES = 2**23


class Limits(NamedTuple):
    chunk_steps: Int[Array, ""]
    """Start no update once the chunk has taken this many steps."""
    pause_at: StepCount
    """Start no update once the run has taken this many. 0 says that it is over, and saved."""


_most: Any = np.int32(2**30), np.full(2, 2**32 - 1, np.uint32)
NO_LIMITS = Limits(*_most)


class ChunkResult(NamedTuple):
    """Only the first `updates` rows, and an observer's first `episode_count` episodes, are set."""

    updates: Int[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, " update"]
    score: Float[Array, " update"]
    metrics: Packed
    episode_count: Int[Array, " observer"]
    episode_update: Int[Array, "slot observer"]
    episodes: Endings
    transitions: dict[str, Any] | None
    invalid_categories: Int[Array, " part"] | None
    extras: Extras
    """With a row for each update."""


def run_chunk(
    core: Core,
    members: int,
    each: Callable[..., Any],
    state: State,
    hyperparameters: Hyperparameters,
    limits: Limits,
) -> tuple[State, ChunkResult]:
    """Update until `may_go_on` says to stop. `each` maps a function over the members given.

    The loop has one predicate for all of them. With one each, `vmap` would select between the
    old and the new value of everything in the loop, on every turn.
    """
    step = jax.jit(each(core.update))  # Traced once, for its shapes and for the loop.
    result = jax.eval_shape(step, state, hyperparameters)[1]

    def start(result: UpdateResult, status: Array) -> ChunkResult:
        return empty_result(result, status, members, core.device_axis.size)

    def going(state: State, chunk: ChunkResult) -> Array:
        def own(progress: Progress, chunk: ChunkResult, limits: Limits, ended: Array) -> Array:
            return may_go_on(progress, chunk, limits, len(ended), core.device_axis)

        return each(own)(state.progress, chunk, limits, jnp.zeros_like(result.ended))

    def advance(loop: tuple[State, ChunkResult, Array, State]) -> Any:
        before, chunk, active, earlier = loop
        state, result = step(before, hyperparameters)
        latest = _undoable(before)
        if active.size > 1:
            both = (state.with_storage(None), latest), (before.with_storage(None), earlier)
            kept, latest = trees.select(active, *both)
            state = kept.with_storage(state.storage)
        chunk = each(add_update)(chunk, state.progress, result, active)
        return state, chunk, going(state, chunk), latest

    def goes_on(active: Array) -> Array:
        if not core.agent.has_storage:
            return active.any()
        # Storage is too large to put back, so all wait for a member that has more to do later.
        is_over = ~limits.pause_at.any(axis=-1)
        return active.any() & (active | is_over).all()

    chunk = each(start)(jax.tree.map(jnp.zeros_like, result), state.progress.status)
    first = (state, chunk, going(state, chunk), _undoable(state))
    state, chunk, _, before = jax.lax.while_loop(lambda loop: goes_on(loop[2]), advance, first)
    # Only a member's last update can have failed, so once is enough.
    return each(keep_sound)(before, state), chunk


def keep_sound(before: State, after: State) -> State:
    """Undo an update that failed, but for its status. `replay.rewound` sees to the storage."""
    status = after.progress.status
    kept = trees.select(status <= Status.SOLVED, _undoable(after), _undoable(before))
    progress = kept.progress._replace(status=status)
    return kept._replace(progress=progress, peak=after.peak, storage=after.storage)


def _undoable(state: State) -> State:
    """A failed update leaves the peak alone, and storage is too large to keep twice."""
    nothing: Any = None
    return state._replace(peak=nothing, storage=None)


def may_go_on(
    progress: Progress, chunk: ChunkResult, limits: Limits, rows: int, device_axis: DeviceAxis
) -> Bool[Array, ""]:
    """An update may end `rows` episodes of one observer, so the result must have room for them."""
    return (
        (progress.status == Status.RUNNING)
        & is_below(progress.steps, limits.pause_at)
        & (chunk.steps.sum() < limits.chunk_steps)
        & (chunk.updates < len(chunk.steps))
        & (device_axis.max(chunk.episode_count) + rows <= len(chunk.episode_update))
    )


def empty_result(shapes: UpdateResult, status: Array, members: int, shards: int) -> ChunkResult:
    rows, observers = shapes.ended.shape
    updates = MOST_UPDATES
    if shapes.transitions is not None:
        fitting = _TRANSITION_BYTES // (trees.byte_count(shapes.transitions) * members * shards)
        updates = min(max(fitting, 1), updates)
    spare = max(_EPISODE_SLOTS // (observers * shards * members), rows)
    slots = min(rows + spare, rows * updates)
    episodes = jax.tree.map(
        lambda leaf: jnp.zeros((slots, *leaf.shape[1:]), leaf.dtype), shapes.endings
    )
    return ChunkResult(
        updates=jnp.int32(0),
        status=status,
        steps=jnp.zeros(updates, jnp.int32),
        score=jnp.zeros(updates, jnp.float32),
        metrics=trees.zeros(updates, jax.eval_shape(pack, shapes.metrics)),
        episode_count=jnp.zeros(observers, jnp.int32),
        episode_update=jnp.zeros((slots, observers), jnp.int32),
        episodes=episodes,
        transitions=trees.zeros(updates, shapes.transitions),
        invalid_categories=jax.tree.map(jnp.zeros_like, shapes.invalid_categories),
        extras=trees.zeros(updates, shapes.extras),
    )


def add_update(
    chunk: ChunkResult, progress: Progress, result: UpdateResult, active: Any
) -> ChunkResult:
    """Append an update. Of one that met a non-finite value, only the status is kept."""
    index, sound = chunk.updates, active & (progress.status <= Status.SOLVED)
    ended = result.ended & sound
    slot = chunk.episode_count[None] + jnp.cumsum(ended, axis=0, dtype=jnp.int32) - 1
    slot = jnp.where(ended, slot, len(chunk.episode_update))
    column = jnp.arange(ended.shape[1])[None]

    def append(log: Array, entries: Array) -> Array:
        return log.at[slot, column].set(entries, mode="drop", wrap_negative_indices=False)

    return ChunkResult(
        updates=index + sound,
        status=progress.status,
        steps=trees.put_row(chunk.steps, index, result.steps * sound),
        score=trees.put_row(chunk.score, index, progress.stop_score.score),
        metrics=trees.put_row(chunk.metrics, index, pack(result.metrics)),
        episode_count=chunk.episode_count + ended.sum(axis=0, dtype=jnp.int32),
        episode_update=append(chunk.episode_update, index),
        episodes=jax.tree.map(append, chunk.episodes, result.endings),
        transitions=trees.put_row(chunk.transitions, index, result.transitions),
        invalid_categories=trees.select(
            jnp.asarray(active), result.invalid_categories, chunk.invalid_categories
        ),
        extras=trees.put_row(chunk.extras, index, result.extras),
    )

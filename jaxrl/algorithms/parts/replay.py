"""A replay buffer on the device, updated in place.

Each observer has two rings. One holds its steps. The other holds its observations, each stored
once: a step points to the *frame* that it acted on, and led to the frame after that. An episode's
first step skips a frame, which keeps the last episode's final observation. So two steps belong to
one episode exactly when their frames are consecutive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key, PyTree, UInt32

from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.learner import Learner, Packed, pack, unpack
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.numerics.batch import Batch
from jaxrl.support.errors import InputError

_STEPS_FOR_EACH_SPARE_FRAME = 32
"""Final observations need frames too. With shorter episodes, the buffer holds fewer steps."""


class Rings(NamedTuple):
    """Counts run on from the start of training, and are wrapped only to index a ring."""

    steps: dict[str, PyTree[Array]]
    """`action`, `reward`, `terminated` and `frame`, as [observer, row]."""
    frames: dict[str, PyTree[Array]]
    """`observation` and `mask`, as [observer, row]."""
    added: UInt32[Array, " observer"]
    """How many steps have been added."""
    held: UInt32[Array, " observer"]
    """How many of the latest still have their frames."""
    newest_frame: UInt32[Array, " observer"]


class ReplayBuffer:
    """Get one from `Algorithm.make_buffer`."""

    def __init__(
        self,
        context: Context,
        gamma: Any,
        size: int,
        batch_size: int,
        n_step: int,
        learning_starts: int,
        gradient_steps: int | None,
    ) -> None:
        observers, ticks = context.config.num_observers, context.config.algorithm.rollout_steps
        if ticks is None:
            raise InputError("algorithm.rollout_steps: a replay buffer needs a number here.")
        if size < (least := observers * max(ticks, n_step)):
            raise InputError(
                f"algorithm.buffer_size: {size:,} is too small. It must hold a rollout and an "
                f"n-step window of every observer, which is {least:,} steps. Raise it, or lower "
                f"num_observers or algorithm.{'n_step' if n_step > ticks else 'rollout_steps'}."
            )
        if batch_size % context.whole.shards:
            raise InputError(
                f"algorithm.batch_size: {batch_size} cannot be shared equally by "
                f"{context.whole.shards} devices."
            )
        self._context, self._gamma, self._n_step = context, gamma, n_step
        self._size, self._batch_size = size, batch_size // context.whole.shards
        self._rows = size // observers
        spare = self._rows // _STEPS_FOR_EACH_SPARE_FRAME + 2
        self._frame_rows = max(self._rows + spare, 2 * ticks + 1)
        self._gradient_steps = gradient_steps or observers * ticks
        self._is_ready = context.steps + observers * ticks >= learning_starts
        self.warming_up: Bool[Array, ""] = context.steps < learning_starts
        """Fewer than `learning_starts` steps have been taken, so actions should be random."""

    def train(
        self,
        learn: Callable[[Learner, Batch, Key[Array, ""]], tuple[Learner, Metrics]],
        learner: Learner,
        rollout: Batch,
        key: Key[Array, ""],
    ) -> tuple[Learner, Metrics]:
        """Store the rollout, then call `learn` on one sampled batch for each gradient step.

        Its metrics are averaged. Until `learning_starts` they are NaN, which is not logged.
        """
        rings = self._add(learner._buffer, rollout)
        learner = learner.replace(_buffer=None)  # The loops below only read it.

        @jax.jit  # Traced once, for its shapes and for the loop.
        def take_step(learner: Learner, rings: Rings, key: Array) -> tuple[Learner, Packed]:
            sample_key, learn_key = jax.random.split(key)
            learner = learner.replace(gradient_steps=learner.gradient_steps + 1)
            learner, metrics = learn(learner, self._sample(rings, sample_key), learn_key)
            return learner, pack({name: jnp.float32(value) for name, value in metrics.items()})

        def take_steps(_: Any, loop: tuple[Learner, Packed]) -> tuple[Learner, Packed]:
            keys = jax.random.split(key, self._gradient_steps)
            learner, metrics = jax.lax.scan(lambda x, key: take_step(x, rings, key), loop[0], keys)
            return learner, jax.tree.map(lambda rows: rows.mean(axis=0), metrics)

        shapes = jax.eval_shape(take_step, learner, rings, key)[1]
        unmeasured = jax.tree.map(lambda like: jnp.full_like(like, jnp.nan), shapes)
        # A loop of no turn or one. Under `vmap`, a `cond` would copy the buffer.
        turns = jnp.int32(self._is_ready)
        learner, metrics = jax.lax.fori_loop(0, turns, take_steps, (learner, unmeasured))
        fill = rings.held.min() / self._rows
        return learner.replace(_buffer=rings), unpack(metrics) | {"buffer_fill": fill}

    def _empty(self) -> Rings:
        spaces, observers = self._context.spaces, self._context.observers_here
        rows = (observers, self._rows)
        steps = {"action": spaces.actions.drawn_shapes(*rows)}
        for name, dtype in {"reward": "f4", "terminated": "?", "frame": "u4"}.items():
            steps[name] = jax.ShapeDtypeStruct(rows, jnp.dtype(dtype))
        observation, mask = spaces.view_shapes(observers, self._frame_rows)
        frames = {
            "observation": observation,
            "mask": jax.eval_shape(spaces.actions.flat_mask, mask),
        }
        counts = (jnp.zeros(observers, jnp.uint32) for _ in range(3))
        return Rings(*jax.tree.map(jnp.zeros_like, (steps, frames)), *counts)

    def _add(self, rings: Rings, rollout: Batch) -> Rings:
        ticks, observers = rollout.raw_reward.shape
        time = jnp.arange(ticks, dtype=jnp.uint32)[:, None]
        observer = jnp.arange(observers, dtype=jnp.uint32)[None]

        def put(ring: Any, rows: Array, values: Any) -> Any:
            def put_leaf(leaf: Array, new: Array) -> Array:
                return leaf.at[observer, rows % leaf.shape[1]].set(
                    new.astype(leaf.dtype), mode="promise_in_bounds", unique_indices=True
                )

            return jax.tree.map(put_leaf, ring, values)

        def view(inputs: Batch) -> dict[str, Any]:
            return {"observation": inputs.observation, "mask": inputs.mask}

        frame = rings.newest_frame[None] + time + jnp.cumsum(rollout.first, 0, jnp.uint32)
        frames = put(put(rings.frames, frame + 1, view(rollout.next)), frame, view(rollout))
        new = {"action": rollout.action, "reward": rollout.raw_reward, "frame": frame}
        steps = put(rings.steps, rings.added[None] + time, new | {"terminated": rollout.terminated})

        # Up to two frames were overwritten for each tick, and with them the oldest steps.
        added, newest = rings.added + ticks, frame[-1] + 1
        held = jnp.minimum(rings.held + ticks, self._rows)
        oldest = jnp.arange(2 * ticks, dtype=jnp.uint32)[:, None]
        their_frames = _read(steps["frame"], observer, (added - held)[None] + oldest)
        lost = (oldest < held[None]) & (newest[None] - their_frames >= self._frame_rows)
        return Rings(steps, frames, added, held - lost.sum(0, jnp.uint32), newest)

    def _sample(self, rings: Rings, key: Key[Array, ""]) -> Batch:
        """Uniformly among the latest ticks that every observer still holds."""
        observers, (key, dropout_key) = len(rings.added), jax.random.split(key)
        count = jnp.int32(rings.held.min()) * observers
        drawn = jax.random.randint(key, (self._batch_size,), 0, count, jnp.int32).astype("u4")
        steps = self._windows(rings, drawn % observers, drawn // observers)
        return steps.replace(dropout=jax.random.bits(dropout_key, (self._batch_size, 1), "u4"))

    def _windows(
        self, rings: Rings, observer: UInt32[Array, " step"], age: UInt32[Array, " step"]
    ) -> Batch:
        """Up to `n_step` steps from each given one, within its episode. The newest has age 0."""
        ahead = jnp.arange(self._n_step, dtype=jnp.uint32)[:, None]
        row = rings.added[0] - 1 - age
        window = _read(rings.steps, observer[None], row[None] + ahead)
        frame = window["frame"][0]
        inside = (ahead <= age[None]) & (window["frame"] == frame[None] + ahead)
        length = inside.sum(0, jnp.uint32)
        terminated = (inside & window["terminated"]).any(0)
        weights: Float[Array, "n 1"] = jnp.float32(self._gamma) ** ahead.astype(jnp.float32)
        rewards = weights * self._context.normalizers.scale(window["reward"])
        last_weight = jnp.where(ahead + 1 == length[None], weights, 0).sum(0)

        def inputs(frame: Array) -> Batch:
            return Batch(**_read(rings.frames, observer, frame), memory={}, dropout=None)

        return inputs(frame).replace(
            action=_read(rings.steps["action"], observer, row),
            reward=jnp.where(inside, rewards, 0).sum(0),
            discount=jnp.where(terminated, 0, self._gamma * last_weight),
            terminated=terminated,
            next=inputs(frame + length),
            valid=jnp.ones(age.shape, bool),
        )


def _read(ring: Any, observer: Array, rows: Array) -> Any:
    return jax.tree.map(
        lambda leaf: leaf.at[observer, rows % leaf.shape[1]].get(mode="promise_in_bounds"), ring
    )


def rewound(rings: Rings, ticks: int) -> Rings:
    """On the host: the rings without their latest `ticks` steps, which met a NaN or an infinity."""

    def finite(leaf: Any) -> Any:
        is_spoilt = leaf.dtype.kind == "f" and not np.isfinite(leaf.sum())
        return np.nan_to_num(leaf, posinf=0, neginf=0) if is_spoilt else leaf

    added, frame = rings.added - ticks, rings.steps["frame"]
    latest = frame[np.arange(len(frame)), (added - 1) % frame.shape[1]]
    counts: Any = added, rings.held - ticks, np.where(added > 0, latest + 1, 0).astype(np.uint32)
    return Rings(*jax.tree.map(finite, rings[:2]), *counts)


def filled_part(rings: Rings) -> Rings:
    """For saving, on the host: rings that are under half full lose their empty rows."""

    def cut(ring: Any, used: int) -> Any:
        return jax.tree.map(lambda x: x[:, :used] if 2 * used < x.shape[1] else x, ring)

    frames = cut(rings.frames, int(rings.newest_frame.max()) + 1)
    return rings._replace(steps=cut(rings.steps, int(rings.added.max())), frames=frames)

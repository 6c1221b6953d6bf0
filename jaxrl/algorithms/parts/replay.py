"""A replay buffer on the device, updated in place.

Each observer has two rings. One holds its steps. The other holds its observations, each stored
once: a step points to the *frame* that it acted on, and led to the frame after that. A step that
does not follow on from the one before, such as an episode's first, skips a frame, which keeps the
earlier step's final observation. So two steps are neighbours exactly when their frames are.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key, PyTree, UInt32

from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.algorithms.parts.priorities import SumTree
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.packing import Packed, pack, unpack
from jaxrl.numerics.streams import call_with_key, short_key
from jaxrl.support.errors import InputError

_STEPS_FOR_EACH_SPARE_FRAME = 32
"""Final observations need frames too. With shorter episodes, the buffer holds fewer steps."""
_BLOWN = np.finfo(np.float32).min
"""The reward that marks a row as holding no step."""
_OUR_COLUMNS = {"observation", "mask", "memory", "dropout", "next", "action", "reward", "frame"}
_OUR_COLUMNS |= {"discount", "terminated", "valid", "place", "relative_probability"}


class Rings(NamedTuple):
    """Counts run on from the start of training, and are wrapped only to index a ring."""

    steps: dict[str, PyTree[Array]]
    """`action`, `reward`, `terminated`, `frame` and the algorithm's own, as [observer, row]."""
    frames: dict[str, PyTree[Array]]
    """`observation` and `mask`, as [observer, row]."""
    added: UInt32[Array, " observer"]
    """How many steps have been added."""
    held: UInt32[Array, " observer"]
    """How many of the latest still have their frames."""
    newest_frame: UInt32[Array, " observer"]
    left_out: Bool[Array, " observer"]
    """The latest step that was offered was not `valid`."""
    before: tuple[UInt32[Array, " observer"], Bool[Array, " observer"]]
    """`added` and `left_out` as the latest update began."""
    priorities: SumTree | None


Storage = tuple[Rings, ...]
"""The contents of an algorithm's buffers, in the order in which it made them."""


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
        columns: Mapping[str, Any],
        prioritized: bool,
    ) -> None:
        observers, ticks = context.observers, context.config.algorithm.rollout_steps
        devices = context.device_axis.size
        if ticks is None:
            raise InputError("algorithm.rollout_steps: a replay buffer needs a number here.")
        if size < (least := observers * max(ticks, n_step)):
            raise InputError(
                f"algorithm.buffer_size: {size:,} is too small. It must hold a rollout and an "
                f"n-step window of every observer, which is {least:,} steps. Raise it, or lower "
                f"num_observers or algorithm.{'n_step' if n_step > ticks else 'rollout_steps'}."
            )
        if batch_size % devices:
            raise InputError(
                f"algorithm.batch_size: {batch_size} cannot be shared equally by {devices} devices."
            )
        for name in sorted(columns.keys() & _OUR_COLUMNS):
            raise InputError(f"make_buffer: a batch has a {name!r} of its own. Rename the column.")
        self._context, self._gamma, self._n_step = context, gamma, n_step
        self._columns, self._prioritized = dict(columns), prioritized
        self._size, self._batch_size = size, batch_size // devices
        self._ticks, self._rows = ticks, size // observers
        spare = self._rows // _STEPS_FOR_EACH_SPARE_FRAME + 2
        self._frame_rows = max(self._rows + spare, 2 * ticks + 1)
        self._gradient_steps = gradient_steps or observers * ticks
        self._is_ready = context.steps + context.config.num_observers * ticks >= learning_starts
        self._is_training = False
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
        learner, key = self.add(learner, rollout), short_key(key)
        storage, is_even = learner._storage, self._context.is_all_real(rollout)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def take_step(learner: Learner, storage: Storage, key: Array) -> tuple[Learner, Packed]:
            sample_key, learn_key = jax.random.split(key)
            learner = _with_rings(learner, storage)
            learner = learner.replace(gradient_steps=learner.gradient_steps + 1)
            steps = self._sample(learner._storage[self._index], sample_key, is_even)
            learner, metrics = call_with_key(lambda key: learn(learner, steps, key), learn_key)
            packed = pack({name: jnp.float32(value) for name, value in metrics.items()})
            return _without_rings(learner), packed

        def take_steps(_: Any, loop: tuple[Learner, Packed]) -> tuple[Learner, Packed]:
            keys = jax.random.split(key, self._gradient_steps)
            learner, metrics = jax.lax.scan(
                lambda x, key: take_step(x, storage, key), loop[0], keys
            )
            return learner, jax.tree.map(lambda rows: rows.mean(axis=0), metrics)

        learner, self._is_training = _without_rings(learner), True
        shapes = jax.eval_shape(take_step, learner, storage, key)[1]
        unmeasured = jax.tree.map(lambda like: jnp.full_like(like, jnp.nan), shapes)
        # This loop runs once or not at all. Under `vmap`, a `cond` would copy the buffer.
        turns = jnp.int32(self._is_ready)
        learner, metrics = jax.lax.fori_loop(0, turns, take_steps, (learner, unmeasured))
        self._is_training, held = False, storage[self._index].held
        fill = (held.min() if is_even else held.mean()) / self._rows
        return _with_rings(learner, storage), unpack(metrics) | {"buffer_fill": fill}

    def add(self, learner: Learner, rollout: Batch) -> Learner:
        """Store the rollout's `valid` steps."""
        if any(buffer._is_training for buffer in self._context.buffers):
            raise InputError("A buffer cannot be added to inside `learn`. Do that in `update`.")
        if rollout.valid.shape != (shape := (self._ticks, self._context.observers_here)):
            raise InputError(
                f"A buffer takes steps shaped as a rollout, {list(shape)}, and these are "
                f"{list(rollout.valid.shape)}. To store only some, set `valid`."
            )
        rollout = rollout.replace(raw_reward=self._reward_to_store(rollout))
        if self._context.is_all_real(rollout) and not self._prioritized:
            # A blow-up keeps its row, since rings of one length are quicker to sample from.
            reward = jnp.where(rollout.valid, rollout.raw_reward, _BLOWN)
            rollout = rollout.replace(raw_reward=reward, valid=jnp.ones_like(rollout.valid))
        return self._put_back(learner, self._add(learner._storage[self._index], rollout))

    def sample(self, learner: Learner, key: Key[Array, ""]) -> Batch:
        """One batch. While the buffer is empty, none of its steps is `valid`."""
        return self._sample(learner._storage[self._index], key, is_even=False)

    def set_priorities(
        self, learner: Learner, steps: Batch, priorities: Float[Array, " step"]
    ) -> Learner:
        """Sampled steps are drawn again in proportion to the size of these."""
        rings = learner._storage[self._index]
        if rings.priorities is None:
            raise InputError("set_priorities needs a buffer that was made with prioritized=True.")
        if jnp.shape(priorities) != steps.valid.shape:
            raise InputError(
                f"set_priorities needs one number for each step, which is shape "
                f"{list(steps.valid.shape)}, and got shape {list(jnp.shape(priorities))}."
            )
        if self._index not in steps.place:
            raise InputError("set_priorities got steps that were sampled from another buffer.")
        observer, count = steps.place[self._index]
        # A step may have been overwritten since it was sampled.
        is_held = steps.valid & (rings.added[observer] - 1 - count < rings.held[observer])
        priorities = jnp.where(is_held, jnp.asarray(priorities, jnp.float32), jnp.nan)
        tree = rings.priorities.with_priorities(observer, count % self._rows, priorities)
        return self._put_back(learner, rings._replace(priorities=tree))

    @property
    def _index(self) -> int:
        if self not in self._context.buffers:
            raise InputError("make_buffer belongs in `setup`.")
        return self._context.buffers.index(self)

    def _put_back(self, learner: Learner, rings: Rings) -> Learner:
        storage, index = learner._storage, self._index
        return learner.replace(_storage=(*storage[:index], rings, *storage[index + 1 :]))

    def _reward_to_store(self, rollout: Batch) -> Float[Array, "time observer"]:
        """Rewards are stored raw, and scaled when sampled. An algorithm may change either."""
        played = self._context.rollout
        if rollout.reward is played.reward or rollout.raw_reward is not played.raw_reward:
            return rollout.raw_reward
        if self._context.normalizers.returns is not None:
            raise InputError(
                "With normalize.rewards, a buffer stores `raw_reward` and scales it when it is "
                "sampled, so a change to `reward` alone would be lost. Change `raw_reward`, or set "
                "normalize.rewards to false, which used to be the default."
            )
        return rollout.reward

    def _empty(self) -> Rings:
        spaces, observers = self._context.task.spaces, self._context.observers_here
        rows = (observers, self._rows)
        steps = {"action": spaces.actions.drawn_shapes(*rows)}
        for name, dtype in {"reward": "f4", "terminated": "?", "frame": "u4"}.items():
            steps[name] = jax.ShapeDtypeStruct(rows, jnp.dtype(dtype))
        for name, like in self._columns.items():
            like = jnp.zeros(like, jnp.float32) if isinstance(like, tuple) else like
            steps[name] = jax.tree.map(lambda x: jnp.broadcast_to(x, rows + jnp.shape(x)), like)
        view = spaces.view_shapes(observers, self._frame_rows)
        frames = {
            "observation": jax.eval_shape(self._context.features.carried, view.observation),
            "mask": jax.eval_shape(spaces.actions.flat_mask, view.mask),
        }
        steps, frames = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (steps, frames))
        return Rings(
            steps,
            frames,
            added=jnp.zeros(observers, "u4"),
            held=jnp.zeros(observers, "u4"),
            newest_frame=jnp.zeros(observers, "u4"),
            left_out=jnp.zeros(observers, bool),
            before=(jnp.zeros(observers, "u4"), jnp.zeros(observers, bool)),
            priorities=SumTree.empty(*rows) if self._prioritized else None,
        )

    def _add(self, rings: Rings, rollout: Batch) -> Rings:
        valid, (ticks, observers) = rollout.valid, rollout.valid.shape
        observer = jnp.arange(observers, dtype=jnp.uint32)[None]

        def put(ring: Any, rows: Array, values: Any) -> Any:
            def put_leaf(path: Any, leaf: Array, new: Array) -> Array:
                if new.shape[2:] != leaf.shape[2:]:
                    raise InputError(
                        f"The buffer's column {path[0].key!r} has shape {list(leaf.shape[2:])} "
                        f"for each step, and the rollout's has {list(new.shape[2:])}."
                    )
                if jnp.issubdtype(new.dtype, jnp.floating) and leaf.dtype.kind in "biu":
                    raise InputError(
                        f"The buffer's column {path[0].key!r} holds {leaf.dtype}, which would "
                        f"round the rollout's {new.dtype}. For floats, give a shape, such as ()."
                    )
                beyond = leaf.shape[1] + jnp.arange(ticks, dtype=jnp.uint32)[:, None]
                return leaf.at[observer, jnp.where(valid, rows % leaf.shape[1], beyond)].set(
                    new.astype(leaf.dtype), mode="drop", unique_indices=True
                )

            return jax.tree.map_with_path(put_leaf, ring, values)

        def frame_of(inputs: Batch) -> dict[str, Any]:
            return {"observation": inputs.observation, "mask": inputs.mask}

        # An algorithm may have changed, repeated or left out steps, so the frames must agree too.
        seen, reached = frame_of(rollout), frame_of(rollout.next)
        newest = _read(rings.frames, observer, rings.newest_frame[None])
        is_apart = rings.left_out[None] | _differ(newest, trees.take(seen, slice(1)))
        are_apart = ~valid[:-1]
        if not self._context.has_played_views(rollout):
            are_apart |= _differ(trees.take(reached, slice(-1)), trees.take(seen, slice(1, None)))
        is_apart = rollout.first | jnp.concatenate([is_apart, are_apart])
        counts, skips = (jnp.cumsum(x, 0, jnp.uint32) for x in (valid, valid & is_apart))
        row = rings.added[None] + counts - 1
        frame = rings.newest_frame[None] + counts - 1 + skips
        frames = put(put(rings.frames, frame + 1, reached), frame, seen)
        new = {name: getattr(rollout, name) for name in ("action", "terminated", *self._columns)}
        steps = put(rings.steps, row, new | {"reward": rollout.raw_reward, "frame": frame})

        # Up to two frames were overwritten for each tick, and with them the oldest steps.
        added, newest = row[-1] + 1, frame[-1] + 1
        held = jnp.minimum(rings.held + counts[-1], self._rows)
        age = jnp.arange(2 * ticks, dtype=jnp.uint32)[:, None]
        oldest = (added - held)[None] + age
        their_frames = _read(steps["frame"], observer, oldest)
        lost = (age < held[None]) & (newest[None] - their_frames >= self._frame_rows)

        if (tree := rings.priorities) is not None:
            highest = self._context.device_axis.max(tree.highest)
            rows = jnp.concatenate([oldest, row]) % self._rows
            changes = [jnp.where(lost, 0, jnp.nan), jnp.where(valid, highest, jnp.nan)]
            owners = jnp.broadcast_to(observer, rows.shape)
            tree = tree.with_rows(owners.ravel(), rows.ravel(), jnp.concatenate(changes).ravel())
        held -= lost.sum(0, jnp.uint32)
        return Rings(steps, frames, added, held, newest, ~valid[-1], rings.before, tree)

    def _sample(self, rings: Rings, key: Key[Array, ""], is_even: bool) -> Batch:
        """`is_even` says that every observer has just added a step on every tick."""
        size, (key, dropout_key) = self._batch_size, jax.random.split(key)
        devices, weight = self._context.device_axis, rings.held.sum(dtype=jnp.int32)
        valid, more = jnp.ones(size, bool), {}
        if (tree := rings.priorities) is not None:
            observer, row, priority = tree.draw(key, size)
            age = ((rings.added[observer] - 1) % self._rows + self._rows - row) % self._rows
            mean = devices.sum(tree.total) / devices.sum(weight)
            more["relative_probability"] = jnp.where(weight > 0, priority / mean, 1)
            weight = tree.total
        elif is_even:  # Among the latest ticks that every observer still holds, with no search.
            count = jnp.int32(rings.held.min()) * len(rings.held)
            drawn = jax.random.randint(key, (size,), 0, count, jnp.int32).astype("u4")
            age, observer = divmod(drawn, len(rings.held))
        else:
            ends = jnp.cumsum(rings.held, dtype=jnp.uint32)
            drawn = jax.random.randint(key, (size,), 0, weight, jnp.int32).astype("u4")
            observer = jnp.searchsorted(ends[:-1], drawn, side="right").astype("u4")
            age = ends[observer] - 1 - drawn
        if tree is not None or not is_even:
            # Every device draws as many, so one that holds less keeps only its share of them.
            chance = jax.random.uniform(jax.random.fold_in(dropout_key, size), (size,), jnp.float32)
            valid = chance * devices.max(weight) < weight
        dropout = jax.random.bits(dropout_key, (size, 1), "u4")
        steps = self._windows(rings, observer, age)
        return steps.replace(valid=valid & steps.valid, dropout=dropout, **more)

    def _windows(
        self, rings: Rings, observer: UInt32[Array, " step"], age: UInt32[Array, " step"]
    ) -> Batch:
        """Up to `n_step` steps from each given one, within its episode. The newest has age 0."""
        ahead = jnp.arange(self._n_step, dtype=jnp.uint32)[:, None]
        row = rings.added.at[observer].get(mode="promise_in_bounds") - 1 - age
        window = _read(rings.steps, observer[None], row[None] + ahead)
        frame = window["frame"][0]
        inside = (ahead <= age[None]) & (window["frame"] == frame[None] + ahead)
        ends = window["terminated"]  # An algorithm may have set one within an episode.
        inside &= jnp.cumsum(ends, 0, jnp.uint32) == ends
        is_real = window["reward"] != _BLOWN  # Such a row is always terminated.
        inside &= is_real | (ahead == 0)
        length = inside.sum(0, jnp.uint32)
        terminated = (inside & window["terminated"]).any(0)
        weights: Float[Array, "n 1"] = jnp.float32(self._gamma) ** ahead.astype(jnp.float32)
        rewards = weights * self._context.normalizers.scale(window["reward"])
        last_weight = jnp.where(ahead + 1 == length[None], weights, 0).sum(0)

        def inputs(frame: Array) -> Batch:
            return Batch(**_read(rings.frames, observer, frame), memory={}, dropout=None)

        return inputs(frame).replace(
            **_read(
                {name: rings.steps[name] for name in ("action", *self._columns)}, observer, row
            ),
            reward=jnp.where(inside & is_real, rewards, 0).sum(0),
            valid=is_real[0],
            discount=jnp.where(terminated, 0, self._gamma * last_weight),
            terminated=terminated,
            next=inputs(frame + length),
            place={self._index: (observer, row)},
        )


def _read(ring: Any, observer: Array, rows: Array) -> Any:
    return jax.tree.map(
        lambda leaf: leaf.at[observer, rows % leaf.shape[1]].get(mode="promise_in_bounds"), ring
    )


def _differ(stored: Any, offered: Any) -> Bool[Array, "time observer"]:
    def differs(old: Array, new: Array) -> Array:
        return (old != new.astype(old.dtype)).any(axis=tuple(range(2, old.ndim)))

    return jax.tree.reduce(jnp.logical_or, jax.tree.map(differs, stored, offered))


def _without_rings(learner: Learner) -> Learner:
    """Of the storage, the loops in `train` carry only the priorities. They just read the rest."""
    return learner.replace(_storage=tuple(rings.priorities for rings in learner._storage))


def _with_rings(learner: Learner, storage: Storage) -> Learner:
    pairs = zip(storage, learner._storage, strict=True)
    return learner.replace(_storage=tuple(x._replace(priorities=tree) for x, tree in pairs))


def marked(storage: Storage) -> Storage:
    """Call as an update begins, so that `rewound` can undo it."""
    return tuple(rings._replace(before=(rings.added, rings.left_out)) for rings in storage)


def rewound(storage: Storage) -> Storage:
    """On the host: without the steps of the latest update, which met a NaN or an infinity."""

    def finite(leaf: Any) -> Any:
        is_spoilt = leaf.dtype.kind == "f" and not np.isfinite(leaf.sum())
        return np.nan_to_num(leaf, posinf=0, neginf=0) if is_spoilt else leaf

    def rewind(rings: Any) -> Rings:
        (added, left_out), frame = rings.before, rings.steps["frame"]
        held, rows = rings.held - np.minimum(rings.added - added, rings.held), frame.shape[1]
        latest = frame[np.arange(len(frame)), (added - 1) % rows]
        age = (added.astype(np.int64)[:, None] - 1 - np.arange(rows)) % rows
        return rings._replace(
            steps=jax.tree.map(finite, rings.steps),
            frames=jax.tree.map(finite, rings.frames),
            added=added,
            held=held,
            newest_frame=np.where(held > 0, latest + 1, 0).astype(np.uint32),
            left_out=left_out,
            priorities=rings.priorities and rings.priorities.only(age < held[:, None]),
        )

    return tuple(map(rewind, storage))


def filled_part(rings: Rings) -> Rings:
    """For saving, on the host: rings that are under half full lose their empty rows."""

    def cut(ring: Any, used: int) -> Any:
        return jax.tree.map(lambda x: x[:, :used] if 2 * used < x.shape[1] else x, ring)

    frames = cut(rings.frames, int(rings.newest_frame.max()) + 1)
    return rings._replace(steps=cut(rings.steps, int(rings.added.max())), frames=frames)

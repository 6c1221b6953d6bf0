"""The anchors and actions that the trainer keeps, so that episodes outlive a worker's death."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree, UInt32

from jaxrl.envs.host.replay import LEAST_SPACING, Anchored, Replay

Stored = dict[str, np.ndarray]


class _Mark(NamedTuple):
    tick: int
    checks: UInt32[np.ndarray, " observer"]
    memory: PyTree[Any]


class Trail:
    """Each observer's anchors and the actions since, and where the latest updates began."""

    def __init__(
        self, replays: Sequence[Replay], action: np.dtype, update: int, memory: Any
    ) -> None:
        """`replays` lead to the present, which is tick 0 and the start of `update`."""
        self._seeds, self._size = [replay.seed for replay in replays], action.itemsize
        counts = [len(replay.actions) // self._size for replay in replays]
        self._anchors = [[(-n, replay.anchor)] for n, replay in zip(counts, replays, strict=True)]
        self._first_tick, self._tick = -max(counts), 0
        rows = np.zeros((max(counts), len(replays), self._size), np.uint8)
        for observer, (count, replay) in enumerate(zip(counts, replays, strict=True)):
            own = np.frombuffer(replay.actions, np.uint8).reshape(count, self._size)
            rows[len(rows) - count :, observer] = own
        self._actions = bytearray(rows.tobytes())
        checks = np.array([replay.check for replay in replays], np.uint32)
        self._marks = {update: _Mark(0, checks, memory)}

    def add(self, records: np.ndarray) -> None:
        """Ticks of every observer, as [time, observer]."""
        self._actions += records["action"].tobytes()
        self._tick += len(records)

    def mark(self, update: int, records: np.ndarray, memory: Any, new: Iterable[Anchored]) -> None:
        """`update` is about to begin."""
        for observer, tick, anchor in new:
            self._anchors[observer].append((tick, anchor))
        self._marks[update] = _Mark(self._tick, records["check"].copy(), memory)
        # A failed chunk goes back to its start, and an update that met a NaN to its own.
        if update - 2 > next(iter(self._marks)):
            del self._marks[update - 2]

    def forget_before(self, update: int) -> None:
        self._marks = {update: self._marks[update]}
        for anchors in self._anchors:
            del anchors[: _usable(anchors, self._marks[update].tick)]
        oldest = min(anchors[0][0] for anchors in self._anchors)
        del self._actions[: (oldest - self._first_tick) * len(self._seeds) * self._size]
        self._first_tick = oldest

    def stored(self, update: int) -> Stored:
        mark, replays = self._marks[update], []
        rows = np.frombuffer(self._actions, np.uint8).reshape(-1, len(self._seeds), self._size)
        for observer, anchors in enumerate(self._anchors):
            tick, anchor = anchors[_usable(anchors, mark.tick)]
            actions = rows[tick - self._first_tick : mark.tick - self._first_tick, observer]
            check = int(mark.checks[observer])
            replays.append(Replay(self._seeds[observer], anchor, actions.tobytes(), check))
        return to_stored(replays, mark.memory)


def _usable(anchors: list[tuple[int, bytes]], present: int) -> int:
    """The latest that has enough steps after it to show whether a replay is true."""
    return max(sum(tick <= present - LEAST_SPACING for tick, _ in anchors) - 1, 0)


def to_stored(replays: Sequence[Replay], memory: PyTree[Any]) -> Stored:
    seeds, anchors, actions, checks = zip(*replays, strict=True)
    stored = {"seeds": np.array(seeds, np.uint32), "checks": np.array(checks, np.uint32)}
    for name, parts in {"anchors": anchors, "actions": actions}.items():
        stored[name] = np.frombuffer(b"".join(parts), np.uint8)
        stored[f"{name}_ends"] = np.cumsum([len(part) for part in parts], dtype=np.int64)
    return stored | {f"memory_{i}": np.array(x) for i, x in enumerate(jax.tree.leaves(memory))}


def from_stored(
    stored: Mapping[str, np.ndarray], observers: int, blank_memory: PyTree[np.ndarray]
) -> tuple[list[Replay], PyTree[np.ndarray]] | None:
    """None if it does not fit."""

    def split(name: str) -> list[bytes]:
        ends: Int[np.ndarray, " observer"] = stored[f"{name}_ends"]
        return [part.tobytes() for part in np.split(stored[name], ends[:-1])]

    likes, structure = jax.tree.flatten(blank_memory)
    try:
        seeds, checks = stored["seeds"].tolist(), stored["checks"].tolist()
        columns = zip(seeds, split("anchors"), split("actions"), checks, strict=True)
        replays = [Replay(*row) for row in columns]
        # NumPy stores a dtype that it does not know, such as bfloat16, as raw bytes.
        memory = [stored[f"memory_{i}"].view(x.dtype).reshape(x.shape) for i, x in enumerate(likes)]
    except (LookupError, TypeError, ValueError):
        return None
    return (replays, jax.tree.unflatten(structure, memory)) if len(replays) == observers else None

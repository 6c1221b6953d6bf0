"""Recording how observers got where they are, so that a resumed run can replay their episodes.

A replay starts from an anchor, which is what one copy held at some moment, as JSON: its generators,
and the plain attributes that have changed since its first reset, such as a level or a place in a
data set. Nothing here imports JAX.
"""

import base64
import contextlib
import json
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.envs.host.objects import (
    MISSING,
    Path,
    Scope,
    attributes,
    follow,
    root,
    walk,
)
from jaxrl.envs.host.randomness import generator_states, set_generator_states
from jaxrl.envs.host.stepping import Copies, Recipe
from jaxrl.envs.host.varying import Varying

LEAST_SPACING = 256
"""Steps between anchors, and steps that a replay must match to be believed."""
_STEPS_FOR_EACH_ITEM = 10
"""A large anchor is taken less often, which keeps its cost to about a hundredth of the steps'."""
_MOST_ITEMS = 2000
"""The most that is saved of one attribute. An array counts one for each 64 bytes."""
_MOST_HOLDERS = 256
_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_COLLECTIONS = (np.ndarray, list, dict, set, deque)
# Gymnasium's own. They hold the time of day or entropy, which no two runs share.
_LEFT_OUT = ("episode_start_time", "time_queue", "_np_random_seed")


class Anchors:
    """Takes and restores the anchors of one copy. Make it just after that copy's first reset."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env, scope = env, Scope(env)

        def inside(thing: Any) -> Iterator[tuple[Path, Any]]:
            is_short = isinstance(thing, list | tuple | dict) and len(thing) <= _MOST_HOLDERS
            return scope.data(thing) if is_short or holds(thing) else iter(())

        def holds(thing: Any) -> bool:
            return isinstance(thing, gymnasium.Env) or scope.owns(type(thing))

        holders = ((path, thing) for path, thing in walk(env, inside) if holds(thing))
        if isinstance(env, Varying):  # What it wraps is made or seeded anew for each episode.
            holders = ((path, thing) for path, thing in holders if thing is env)
        self._first = {
            repr(path): (
                path,
                {n: (x, _Encoder().plain(x, True)) for n, x in attributes(thing).items()},
            )
            for path, thing in islice(holders, _MOST_HOLDERS)
        }

    def take(self) -> dict[str, Any]:
        layers, changed, items = root(self._env), [], 0
        unsaved = []
        for holder, (path, firsts) in self._first.items():
            for name, value in attributes(follow(layers, path)).items():
                first, first_plain = firsts.get(name, (MISSING, MISSING))
                is_same = value is first
                if is_same and type(value) in _AS_THEY_ARE:
                    continue
                encoder, is_known = _Encoder(), is_same and first_plain is MISSING
                plain = MISSING if is_known else encoder.plain(value, in_place=is_same)
                items += encoder.items
                unsaved += [name] * (plain is MISSING and isinstance(value, _COLLECTIONS))
                is_equal = is_same or (type(value) is type(first) and type(value) in _AS_THEY_ARE)
                if not (
                    plain is MISSING or name in _LEFT_OUT or (is_equal and plain == first_plain)
                ):
                    changed.append([holder, name, is_same, plain])
        generators = [_Encoder().plain(state) for state in generator_states(self._env)]
        generators = [None if plain is MISSING else plain for plain in generators]
        spacing = max(LEAST_SPACING, _STEPS_FOR_EACH_ITEM * items)
        anchor = {"changed": changed, "generators": generators, "spacing": spacing}
        anchor["unsaved"] = unsaved
        if ale := _emulator(self._env):
            anchor["emulator"] = base64.b64encode(ale.cloneState(True).serialize()).decode()
        return anchor

    def digests(self) -> dict[str, int]:
        """By name: a checksum of each array, and the length of each container."""
        holders = (follow(root(self._env), path) for path, _ in self._first.values())
        return {
            name: zlib.crc32(value.tobytes()) if isinstance(value, np.ndarray) else len(value)
            for holder in holders
            for name, value in attributes(holder).items()
            if isinstance(value, _COLLECTIONS) and name not in _LEFT_OUT
        }

    def put(self, anchor: dict[str, Any]) -> None:
        layers = root(self._env)
        for holder, name, in_place, plain in anchor["changed"]:
            thing, value = follow(layers, self._first[holder][0]), _decoded(plain)
            if name.startswith("__"):
                raise ValueError(f"{name} is no state")
            if not in_place:
                object.__setattr__(thing, name, value)
            elif isinstance(held := attributes(thing)[name], np.ndarray):
                held[...] = value
            else:
                held.clear()
                held.update(value) if isinstance(held, dict | set) else held.extend(value)
        set_generator_states(self._env, list(map(_decoded, anchor["generators"])))
        if ale := _emulator(self._env):
            ale.restoreState(type(ale.cloneState())(base64.b64decode(anchor["emulator"])))


def as_bytes(anchor: dict[str, Any]) -> bytes:
    return json.dumps(anchor, separators=(",", ":")).encode()


def unsaved_in(anchor: bytes) -> list[str]:
    """The arrays and containers that were too large for it, or held other objects."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return list(map(str, json.loads(anchor)["unsaved"]))
    return []


def _emulator(env: gymnasium.Env) -> Any:
    """Atari's keeps a generator of its own for sticky actions, which only a seed starts again."""
    ale = vars(env.unwrapped).get("ale")
    return ale if type(ale).__name__ == "ALEInterface" else None


class _Encoder:
    def __init__(self) -> None:
        self.items = 0

    def plain(self, value: Any, in_place: bool = False) -> Any:
        """As JSON can hold it. `MISSING` if it is too large, or holds other objects."""
        try:
            # A dict of another class, such as a defaultdict, can be filled again though not made.
            return self._encoded(value, dict if in_place and isinstance(value, dict) else None)
        except (TypeError, RecursionError):
            return MISSING

    def _encoded(self, value: Any, as_kind: type | None = None) -> Any:
        kind: type = as_kind or type(value)
        if kind in _AS_THEY_ARE:
            self._count(len(value) // 64 if kind is str else 0)
            return value
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcU":
            self._count(1 + value.nbytes // 64)
            shape = list(value.shape) if kind is np.ndarray else None
            return ["array", value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]
        if kind is dict:
            self._count(1 + 2 * len(value))
            return ["dict", [list(map(self._encoded, pair)) for pair in value.items()]]
        if _SEQUENCES.get(kind.__name__) is kind:
            self._count(1 + len(value))
            parts = list(map(self._encoded, value))
            parts = sorted(parts, key=repr) if kind is set else parts
            return [kind.__name__, parts, *([value.maxlen] if kind is deque else [])]
        raise TypeError

    def _count(self, items: int) -> None:
        if self.items + items > _MOST_ITEMS:
            raise TypeError
        self.items += items


def _decoded(plain: Any) -> Any:
    if not isinstance(plain, list):
        return plain
    kind, content, *more = plain
    if kind == "array":
        shape, text = more
        array = np.frombuffer(base64.b64decode(text), content)
        return array[0] if shape is None else array.reshape(shape).copy()
    if kind == "dict":
        return {_decoded(key): _decoded(value) for key, value in content}
    return _SEQUENCES[kind](map(_decoded, content), *more)


_LONGEST_REPLAY = 100_000
_MOST_ACTION_BYTES = 2**22
"""Beyond either, an observer's episode is anchored where it stands, so that no trail grows on."""


class Replay(NamedTuple):
    """How to bring a new copy to where an observer was."""

    seed: int
    """Of its first reset."""
    anchor: bytes = b""
    """Empty if the actions follow that reset."""
    actions: bytes = b""
    check: int = 0


Anchored = tuple[int, int, bytes]
"""An observer, the tick after which it was anchored, and the anchor."""


class TracedCopies(Copies):
    """A group that trains. It records what it takes to bring new copies to where these are."""

    def __init__(self, recipe: Recipe, size: int, envs: Sequence[gymnasium.Env] = ()) -> None:
        super().__init__(recipe, size, envs)
        self.anchored: list[Anchored] = []
        """Those that the trainer has yet to be sent."""
        self._anchors: list[Anchors] = []
        self._taken: dict[int, dict[str, Any]] = {}
        self._checks, self._latest, self._spacings = [0] * size, [0] * size, [LEAST_SPACING] * size
        self._tick = self._next_look = 0
        fitting = max(_MOST_ACTION_BYTES // recipe.action.itemsize, LEAST_SPACING)
        self._longest = min(_LONGEST_REPLAY, fitting)
        checked = recipe.record.fields["check"][1]  # type: ignore[index]
        self._checked = [row[:checked].data for row in self.records.view("u1").reshape(size, -1)]
        self._actions = [self._columns["action"][name] for name in recipe.action.names or ()]

    @classmethod
    def restored(
        cls,
        recipe: Recipe,
        replays: Sequence[Replay],
        seeds: Sequence[int],
        restarts: bool,
        stage: Sequence[int] | None = None,
    ) -> tuple["TracedCopies", list[bool]]:
        """The group, and whose replay failed. Those start again from `seeds`."""
        singles = [cls._replayed(recipe, replay, restarts, stage) for replay in replays]
        failed = [single is None for single in singles]
        pairs = zip(singles, seeds, strict=True)
        ones = [one or cls._single(recipe, seed, stage) for one, seed in pairs]
        group = cls(recipe, len(ones), [one.envs[0] for one in ones])
        group._restarts, group._playing = restarts, list(range(len(ones)))
        for index, one in enumerate(ones):
            group.records[index], group._lengths[index] = one.records[0], one._lengths[0]
            group._checks[index], group._spacings[index] = one._checks[0], one._spacings[0]
            group._latest[index] = one._latest[0] - one._tick
            group._anchors += one._anchors
            group.anchored += [(index, tick - one._tick, each) for _, tick, each in one.anchored]
        return group, failed

    def start(self, seeds: Sequence[int], restarts: bool, playing: Sequence[bool] = ()) -> bytes:
        records = super().start(seeds, restarts, playing)
        self._anchors = self._anchors or [Anchors(env) for env in self.envs]
        return records

    def anchors_now(self) -> list[bytes]:
        """Between whole episodes, where nothing needs replaying."""
        return [as_bytes(each.take() | {"length": 0, "check": 0}) for each in self._anchors]

    @classmethod
    def _single(cls, recipe: Recipe, seed: int, stage: Any) -> "TracedCopies":
        one = cls(recipe, 1)
        one.stage = stage
        one.start([seed], restarts=True)
        return one

    @classmethod
    def _replayed(
        cls, recipe: Recipe, replay: Replay, restarts: bool, stage: Any
    ) -> "TracedCopies | None":
        size = recipe.move.itemsize
        moves = np.frombuffer(replay.actions, recipe.move, len(replay.actions) // size)
        stages = moves["stage"].tolist() if recipe.stages else [None] * len(moves)
        one = cls._single(recipe, replay.seed, next(iter(stages), stage))
        with contextlib.suppress(Exception):  # A copy that has gone astray may raise anything.
            one._go_to(replay.anchor)
            for action, one.stage in zip(moves[:, None], stages, strict=True):
                one.step([action[name] for name in recipe.action.names or ()])
            if not restarts:  # No steps follow this anchor, so try a reset, on a spare copy.
                one._reset(0, replay.seed)
                one.close()
                (one := cls._single(recipe, replay.seed, stage))._go_to(replay.anchor)
            if one._checks == [replay.check]:
                return one
        one.close()
        return None

    def _go_to(self, stored: bytes) -> None:
        if stored:
            self._anchors[0].put(anchor := json.loads(stored))
            self._checks[0], self._spacings[0] = anchor["check"], anchor["spacing"]
            if anchor["length"] is None:
                self.stage = anchor.get("stage")
                self._reset(0, None)
            else:
                self._lengths[0] = anchor["length"]

    def _restart(self, index: int) -> None:
        if self._tick + 1 - self._latest[index] >= min(self._spacings[index], self._longest):
            self._taken[index] = self._anchors[index].take() | {"length": None, "stage": self.stage}
        self._reset(index, None)

    def _end_tick(self, actions: Sequence[np.ndarray]) -> None:
        if not self._restarts:
            return
        self._tick += 1
        self._columns["check"][:] = self._checks = list(
            map(zlib.crc32, self._checked, self._checks)
        )
        for column, part in zip(self._actions, actions, strict=True):
            column[:] = part
        if self._recipe.stages:
            self._columns["action"]["stage"] = self.stage
        if self._tick >= self._next_look:
            for index, latest in enumerate(self._latest):
                if self._tick - latest >= self._longest and index not in self._taken:
                    self._taken[index] = self._anchors[index].take()
                    self._taken[index]["length"] = self._lengths[index]
            self._next_look = min(self._latest) + self._longest
        while self._taken:
            index, anchor = self._taken.popitem()
            self._latest[index], self._spacings[index] = self._tick, anchor["spacing"]
            anchor["check"] = self._checks[index]
            self.anchored.append((index, self._tick, as_bytes(anchor)))

"""Anchors: what one copy of an environment holds at a moment, from which its steps are replayed.

An anchor is JSON. It has the copy's generators, and the plain attributes that have changed since
its first reset, such as a level or a place in a data set. Nothing here imports JAX.
"""

import base64
import contextlib
import json
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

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

LEAST_SPACING = 256
"""Steps between anchors, and steps that a replay must match to be believed."""
_STEPS_FOR_EACH_ITEM = 10
"""A large anchor is taken less often, which keeps its cost to about a hundredth of the steps'."""
_MOST_ITEMS = 2000
"""Of one attribute. An array counts one for each 64 bytes."""
_MOST_HOLDERS = 256
_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_COLLECTIONS = (np.ndarray, list, dict, set, deque)
# Gymnasium's own. They hold the time of day or entropy, which no two runs share.
_LEFT_OUT = ("episode_start_time", "time_queue", "_np_random_seed")


class Anchors:
    """Of one copy, which has just had its first reset."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env, scope = env, Scope(env)

        def inside(thing: Any) -> Iterator[tuple[Path, Any]]:
            is_short = isinstance(thing, list | tuple | dict) and len(thing) <= _MOST_HOLDERS
            return scope.data(thing) if is_short or holds(thing) else iter(())

        def holds(thing: Any) -> bool:
            return isinstance(thing, gymnasium.Env) or scope.owns(type(thing))

        holders = ((path, thing) for path, thing in walk(env, inside) if holds(thing))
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
        """Of each array, and of each container's length."""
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

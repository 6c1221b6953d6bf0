"""Copying an instance that the user passed, as it is now. Nothing here imports JAX."""

import contextlib
import copy
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.envs.host.changes import Change, Comparison, apply, is_rebuilt
from jaxrl.envs.host.objects import (
    MISSING,
    SCALARS,
    Path,
    Scope,
    follow,
    named,
    root,
    walk,
)
from jaxrl.envs.host.pickling import for_workers
from jaxrl.support.errors import InputError

_REMEDY = "Pass its class, or a function that makes it."
_STEPS_OF_USE = 8


class Instance(NamedTuple):
    pickled: bytes
    changes: bytes = b""
    """What unpickling loses."""
    differences: bytes = b""
    """Just those changes that plainly set it apart from a new one, by name."""

    def copy(self) -> gymnasium.Env:
        env = pickle.loads(self.pickled)
        for change in _loaded(self.changes, env) if self.changes else ():
            apply(env, change)
        return env


def pickled_instance(env: gymnasium.Env, params: Mapping[str, Any]) -> Instance:
    for name in params.keys() - {"max_episode_steps"}:
        raise InputError(f"env.params.{name}: an instance has had its arguments. {_REMEDY}")
    try:
        plain, scope = Instance(for_workers(env)), Scope(env)
        with contextlib.closing(plain.copy()) as first:
            if not any(is_rebuilt(thing, scope) for _, thing in walk(env, scope.data)):
                return plain
            with contextlib.closing(plain.copy()) as second:
                differences = _differences(env, first)
                return Instance(plain.pickled, _changes(env, first, second), differences)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"env: each observer needs a copy of the environment, and this one cannot be copied "
            f"({type(error).__name__}: {error}). {_REMEDY}"
        ) from error


def _differences(env: gymnasium.Env, copied: gymnasium.Env) -> bytes:
    def shown(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype != object:
            return zlib.crc32(value.tobytes())
        is_plain = type(value) in SCALARS or isinstance(value, np.generic)
        is_short = isinstance(value, tuple | list) and SCALARS.issuperset(map(type, value))
        return value if is_plain or is_short else type(value).__name__

    changes = Comparison(env, copied, None).changes
    return repr([(named(x.path), shown(x.value)) for x in changes]).encode() if changes else b""


def _changes(env: gymnasium.Env, first: gymnasium.Env, second: gymnasium.Env) -> bytes:
    """Both copies are spent on it. The user's own is only read."""
    found = Comparison(env, first, second)
    paths = {key: path for key, (path, *_) in found.twins.items()} | {id(MISSING): ()}
    played = _changed_by_playing(second, first)
    carried, is_partial = [], False
    for change in found.changes:
        try:
            apply(first, _loaded(for_workers(change, paths), first))
            carried.append(change)
        except Exception as error:
            if follow(root(first), change.path) is change.value:  # A module's, and no change.
                continue
            is_partial = True
            if not (_is_within(change.path, played) or _is_dropped(env, change)):
                raise InputError(
                    f"env: each observer needs a copy of the environment, and a copy would lack "
                    f"the change to its {named(change.path)} ({type(error).__name__}: {error}). "
                    "Pass a function that makes the environment and changes it."
                ) from error
    if is_partial:  # A flag such as `started` must not be carried without what it stands for.
        flags = [path for path in played if follow(root(second), path) is True]
        carried = [each for each in carried if not (each.value is True and each.path in flags)]
    return for_workers(carried, paths)


def _changed_by_playing(env: gymnasium.Env, unplayed: gymnasium.Env) -> set[Path]:
    """What belongs to an episode, and so need not be copied if it cannot be."""
    before = dict(walk(env, Scope(env).data))
    with contextlib.suppress(Exception):  # Training reports an environment's faults.
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        for seed in (0, 1):
            env.reset(seed=seed)
            for _ in range(_STEPS_OF_USE):
                if any(env.step(actions.sample())[2:4]):
                    break
    replaced = {path for path, thing in before.items() if follow(root(env), path) is not thing}
    changes = Comparison(env, unplayed, None).changes
    return replaced | {change.path for change in changes}


def _is_within(path: Path, others: set[Path]) -> bool:
    return any(path[:length] in others for length in range(2, len(path) + 1))


def _is_dropped(env: gymnasium.Env, change: Change) -> bool:
    """Whether it is for drawing, or its holder's own `__getstate__` leaves it out on purpose."""
    if type(change.value).__module__.partition(".")[0] in ("pygame", "pyglet", "matplotlib"):
        return True
    holder = follow(root(env), change.path[:-1])
    if isinstance(holder, gymnasium.utils.EzPickle) or not is_rebuilt(holder, Scope(env)):
        return False
    return type(holder).__getstate__ is not object.__getstate__


def _loaded(pickled: bytes, env: gymnasium.Env) -> Any:
    """A reference to a part of the user's instance becomes one to that part of `env`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: Any) -> Any:
            return follow(root(env), pickle.loads(path)) if pickle.loads(path) else MISSING

    return Unpickler(io.BytesIO(pickled)).load()

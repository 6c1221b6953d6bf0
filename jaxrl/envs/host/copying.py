"""Copying an environment: pickling it for a worker, and mending what pickling loses.

Box2D, MuJoCo and Atari environments pickle as their constructor's arguments, and any class may
leave something out. So an instance is compared with its copy, and each copy is given the changes.
They are made in place, because other objects may refer to what changes. Nothing here imports JAX.
"""

import contextlib
import copy
import functools
import inspect
import io
import pickle
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from jaxrl.envs.host.objects import (
    MISSING,
    SCALARS,
    Key,
    Path,
    Scope,
    attributes,
    follow,
    named,
    package,
    root,
    walk,
)
from jaxrl.support.errors import InputError

_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def for_workers(thing: Any, references: Mapping[int, Any] | None = None) -> bytes:
    """Pickle it, along with any code that a new interpreter could not import by its name.

    That is the code of a script, a notebook, or a module that was loaded from its path. An object
    whose id is among the `references` is left out, and that entry pickled as its persistent id.
    """
    with contextlib.ExitStack() as undo:

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, obj: Any) -> Any:
                if _is_plain_ezpickle(obj):
                    # Its own way leaves helpers and callbacks bound to an object that it discards.
                    return _construct, (type(obj), obj._ezpickle_args, obj._ezpickle_kwargs)
                name = obj.__module__ if isinstance(obj, type | FunctionType) else None
                by_value = cloudpickle.list_registry_pickle_by_value()
                if name in sys.modules and name not in by_value and not _is_importable(name):
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
                return super().reducer_override(obj)

        class Referring(Pickler):
            def persistent_id(self, obj: Any) -> bytes | None:
                assert references is not None
                return pickle.dumps(references[id(obj)]) if id(obj) in references else None

        (Referring if references else Pickler)(file := io.BytesIO()).dump(thing)
    return file.getvalue()


def _is_importable(module: str) -> bool:
    package = module.partition(".")[0]
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    if package == "__main__":  # cloudpickle knows of that one.
        return True
    return loaded is not None and _is_found_at(package, loaded.origin, tuple(sys.path))


@functools.cache
def _is_found_at(package: str, origin: str | None, path: tuple[str, ...]) -> bool:
    """`path` is only there to be part of the cache's key."""
    if not str(origin).endswith(".py"):  # Compiled code cannot be sent.
        return True
    specs = (finder.find_spec(package, None) for finder in sys.meta_path)
    return next((spec.origin for spec in specs if spec is not None), None) == origin


def _is_plain_ezpickle(thing: Any) -> bool:
    return issubclass(kind := type(thing), EzPickle) and all(
        getattr(kind, name) is getattr(EzPickle, name) for name in _PICKLING
    )


def _construct(kind: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kind(*arguments, **keywords)


# Of these simulators' objects, all that a user sets. The rest follows from playing.
_SETTINGS = {
    "MjData": "qpos qvel act ctrl qfrc_applied xfrc_applied mocap_pos mocap_quat userdata",
    "b2World": "gravity warmStarting continuousPhysics subStepping autoClearForces",
    "MujocoRenderer": "width height camera_id default_cam_config",
}
_ATARI_SETTINGS = {
    "repeat_action_probability": "Float",
    "frame_skip": "Int",
    "max_num_frames_per_episode": "Int",
    "color_averaging": "Bool",
    "truncate_on_loss_of_life": "Bool",
}
_HANDLE = re.compile(
    r"(^|_)(pid|uuid|port|fd|handle|path|dir|directory|folder|file|filename|url|address)$"
    r"|^_*(id|name)$|(client|conn|connection|server|session|process|instance|worker|sim|env)_?(id|name)?$"
)
"""Names of what may stand for a copy's own simulator, port or folder."""
_DEEPEST = 12


class Change(NamedTuple):
    path: Path
    value: Any
    """`MISSING` for what was deleted."""
    in_place: bool = False


class Comparison:
    """Compares an instance with its copy. A `second` copy shows what copies share, or make anew.

    Without one, only what plainly differs is a change.
    """

    def __init__(
        self, instance: gymnasium.Env, first: gymnasium.Env, second: gymnasium.Env | None
    ) -> None:
        self.changes: list[Change] = []
        self.twins: dict[int, tuple[Path, Any, Any]] = {}
        """By the id of each of the instance's objects that a copy has too: its path, and both."""
        self._scope, self._has_second = Scope(instance), second is not None
        self._claimed: set[int] = set()
        things = list(walk(instance, self._scope.data))
        rebuilt = [(path, thing) for path, thing in things if is_rebuilt(thing, self._scope)]
        for path, thing in [(p, x) for p, x in things if len(p) == 1] + rebuilt:
            self._pair(path, thing, follow(root(first), path))
        for path, thing in rebuilt:
            other = MISSING if second is None else follow(root(second), path)
            self._compare_fields(path, thing, follow(root(first), path), other)
        for path, world, copied in self.twins.values():
            if type(world).__name__ == "b2World":
                theirs = _loose_bodies(copied, list(walk(first, self._scope.data)))
                if len(loose := _loose_bodies(world, things)) > len(theirs):
                    self.changes.append(Change((*path, ("attribute", "bodies")), loose))

    def _pair(self, path: Path, own: Any, copied: Any) -> None:
        self.twins.setdefault(id(own), (path, own, copied))
        self._claimed.add(id(copied))

    def _compare_fields(self, path: Path, own: Any, first: Any, second: Any) -> None:
        ours, theirs, others = (_fields(each) for each in (own, first, second))
        for key in ours | theirs:
            one, two, three = (each.get(key, MISSING) for each in (ours, theirs, others))
            # A constructor that draws may agree with the instance here, and not the next time.
            always = self._has_second and isinstance(own, EzPickle)
            self._compare((*path, key), one, two, three, always)

    def _compare(self, path: Path, own: Any, first: Any, second: Any, always: bool) -> None:
        is_alike = type(own) is type(first)
        if type(own) in SCALARS or isinstance(own, np.generic | PurePath):
            may_be = type(own) in (int, str) or isinstance(own, PurePath)
            is_handle = may_be and _HANDLE.search(str(path[-1][1]).lower())
            if is_handle and is_alike and self._has_second and first != second:
                return
            if (always and not is_handle) or not (is_alike and repr(own) == repr(first)):
                self.changes.append(Change(path, own))
        elif own is first and not (self._has_second and isinstance(own, dict | list | np.ndarray)):
            return
        elif id(own) in self.twins:
            if self.twins[id(own)][2] is not first:
                self.changes.append(Change(path, own))
        elif not is_alike or id(first) in self._claimed:
            self.changes.append(Change(path, own))
        elif first is second and not isinstance(own, tuple):
            # All that a process makes share this one, and a worker's would lack any change to it.
            self.changes.append(Change(path, own))
        elif isinstance(own, np.ndarray) and own.dtype != object:
            fits = (own.shape, own.dtype) == (first.shape, first.dtype)
            if fits:
                self._pair(path, own, first)
            if not (fits and own.tobytes() == first.tobytes()):
                self.changes.append(Change(path, own.copy() if fits else own, fits))
        elif self._opens(own, first) and len(path) < _DEEPEST:
            self._pair(path, own, first)
            self._compare_fields(path, own, first, second)
        elif not self._is_equal(own, first):
            self.changes.append(Change(path, own))

    def _opens(self, own: Any, first: Any) -> bool:
        """Whether to compare field by field, and not as a whole."""
        if isinstance(own, dict):
            return all(type(key) in (str, int) for key in (*own, *first))
        if isinstance(own, list):
            return len(own) == len(first) and not SCALARS.issuperset(map(type, own))
        if isinstance(own, tuple):
            return len(own) == len(first) and self._dump(own) is None
        if isinstance(own, type | FunctionType | MethodType | ModuleType | functools.partial):
            return False
        is_own = isinstance(own, gymnasium.Env) or self._scope.owns(type(own))
        is_simulator = package(type(own)) in ("mujoco", "Box2D") or type(own).__name__ in _SETTINGS
        if is_simulator or (is_own and not isinstance(own, set) and attributes(own)):
            return True
        return self._dump(own) is None and not _is_resource(own)

    def _is_equal(self, own: Any, first: Any) -> bool:
        if isinstance(own, MethodType):
            owner = self.twins.get(id(own.__self__))
            return own.__func__ is first.__func__ and bool(owner and owner[2] is first.__self__)
        if (pickled := self._dump(own)) is not None:
            return pickled == self._dump(first)
        if isinstance(own, FunctionType):  # Such as a constructor's closure over a simulator.
            return own.__code__ == first.__code__
        return _is_resource(own)

    def _dump(self, thing: Any) -> bytes | None:
        try:
            return for_workers(thing)
        except Exception:
            return None


def is_rebuilt(thing: Any, scope: Scope) -> bool:
    """Whether its class decides what pickling keeps."""
    if isinstance(thing, type | tuple | dict | list):
        return False
    kinds = (kind for kind in type(thing).__mro__ if not vars(kind).keys().isdisjoint(_PICKLING))
    return any(kind is EzPickle or scope.owns(kind) for kind in kinds)


def apply(env: gymnasium.Env, change: Change) -> None:
    (how, name), holder = change.path[-1], follow(root(env), change.path[:-1])
    if change.in_place:
        follow(holder, change.path[-1:])[...] = change.value
    elif how == "setting":
        getattr(holder, f"set{_ATARI_SETTINGS[name]}")(name, change.value)
    elif how == "item":
        holder.pop(name) if change.value is MISSING else holder.__setitem__(name, change.value)
    elif change.value is MISSING:
        object.__delattr__(holder, name)
    elif name in attributes(holder) or not hasattr(type(holder), name):
        object.__setattr__(holder, name, change.value)  # Past a frozen dataclass's guard.
    else:
        setattr(holder, name, change.value)


def _fields(thing: Any) -> dict[Key, Any]:
    if isinstance(thing, dict):
        return {("item", key): value for key, value in thing.items()}
    if isinstance(thing, list | tuple):
        return {("item", index): value for index, value in enumerate(thing)}
    kind = type(thing).__name__
    if kind == "ALEInterface":
        state = thing.cloneState()
        return {
            ("setting", name): getattr(thing, f"get{of}")(name)
            for name, of in _ATARI_SETTINGS.items()
        } | {
            ("attribute", "mode"): state.getCurrentMode(),
            ("attribute", "difficulty"): state.getDifficulty(),
        }
    if kind in _SETTINGS:
        found = dict(_readable(thing, _SETTINGS[kind].split()))
    elif _is_native(thing):
        names = (name for name in dir(type(thing)) if not name.startswith(("_", "this")))
        kept = (x for x in names if inspect.isdatadescriptor(getattr(type(thing), x, None)))
        found = dict(_readable(thing, list(kept)))
    else:
        found = attributes(thing)
    return {("attribute", k): x for k, x in found.items() if not k.startswith("_ezpickle")}


def _is_resource(thing: Any) -> bool:
    """Of what cannot be pickled: a lock, a thread, a file or the like, which each copy makes."""
    is_data = isinstance(thing, dict | list | tuple | set | SimpleNamespace)
    return not is_data and package(type(thing)) in sys.stdlib_module_names


def _loose_bodies(world: Any, things: list[tuple[Path, Any]]) -> list[Any]:
    """Those in a Box2D world that no attribute holds, as one that a user added."""
    held = [thing for _, thing in things if type(thing).__name__ == "b2Body"]
    return [body for body in world.bodies if body not in held]


def _is_native(thing: Any) -> bool:
    """Compiled code holds its state, and shows it through properties. SWIG's keep only `this`."""
    is_standard = package(type(thing)) in sys.stdlib_module_names
    stored = attributes(thing).keys()
    return not is_standard and ("this" in stored or not (stored or hasattr(thing, "__dict__")))


def _readable(thing: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        with contextlib.suppress(Exception):
            value = getattr(thing, name)
            yield name, tuple(value) if type(value).__name__ == "b2Vec2" else value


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
    """Pickle what a copy lacks. This uses up both copies, and only reads the user's own."""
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

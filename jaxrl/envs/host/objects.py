"""Finding the objects that an environment holds, by paths that also lead to them in a copy.

Nothing here imports JAX.
"""

import contextlib
import dis
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import gymnasium
import numpy as np

from jaxrl.support.components import instructions

Key = tuple[str, Any]
"""How an object holds another, and under which name."""
Path = tuple[Key, ...]
"""It starts from the list of an environment's layers, innermost first."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
MISSING: Any = object()
_LOADS_A_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_MOST_COMPARED = 500


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper from the outermost in, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def root(env: gymnasium.Env) -> list[Any]:
    """Innermost first, so that a further wrapper changes no path."""
    return list(layers(env))[::-1]


def follow(thing: Any, path: Path) -> Any:
    """`MISSING` if the path leads nowhere."""
    try:
        for how, name in path:
            if how == "attribute":
                thing = getattr(thing, name)
            elif how == "item":
                if isinstance(thing, dict) and name not in thing:  # A defaultdict would make one.
                    return MISSING
                thing = thing[name]
            elif how == "nth":
                thing = list(thing.values() if isinstance(thing, dict) else thing)[name]
            else:
                thing = thing.__globals__[name]
    except (AttributeError, LookupError, TypeError, ValueError):
        return MISSING
    return thing


def named(path: Path) -> str:
    """As the user would write it, from the layer on."""
    parts = (f"[{name!r}]" if how in ("item", "nth") else f".{name}" for how, name in path[1:])
    return "".join(parts).lstrip(".")


def attributes(thing: Any) -> dict[str, Any]:
    """Those that are stored on it. No property is called."""
    found = {}
    with contextlib.suppress(AttributeError, TypeError):
        found = dict(object.__getattribute__(thing, "__dict__"))
    for name, slot in _slots(type(thing)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(thing)
    return found


def children(thing: Any) -> Iterator[tuple[Key, Any]]:
    if isinstance(thing, dict):
        for index, (key, value) in enumerate(thing.items()):
            yield ("item", key) if type(key) in (str, int) else ("nth", index), value
    elif isinstance(thing, list | tuple | deque | set | frozenset):
        if not SCALARS.issuperset(map(type, thing)):  # Quickly past a long list of numbers.
            how = "nth" if isinstance(thing, set | frozenset) else "item"
            yield from (((how, index), value) for index, value in enumerate(thing))
    elif isinstance(thing, np.ndarray) and thing.dtype == object:
        yield from ((("item", index), value) for index, value in np.ndenumerate(thing))
    if not isinstance(thing, type | ModuleType):
        yield from ((("attribute", name), value) for name, value in attributes(thing).items())


def walk(
    env: gymnasium.Env, inside: Callable[[Any], Iterator[tuple[Path, Any]]]
) -> Iterator[tuple[Path, Any]]:
    """Each object once, by its shortest path. `inside` gives the paths that go on from one."""
    queue: deque[tuple[Path, Any]] = deque(((key,), layer) for key, layer in children(root(env)))
    seen = {id(layer): layer for _, layer in queue}  # Kept, or another object could get the id.
    while queue:
        path, thing = queue.popleft()
        yield path, thing
        for further, child in inside(thing):
            if type(child) not in SCALARS and id(child) not in seen:
                seen[id(child)] = child
                queue.append((path + further, child))


class Scope:
    """Which code counts as an environment's own: the user's, and that of its layers' packages."""

    def __init__(self, env: gymnasium.Env) -> None:
        kinds = (kind for layer in layers(env) for kind in type(layer).__mro__)
        self._packages = {package(kind) for kind in kinds} - {"gymnasium", "builtins", "typing"}
        if hasattr(type(innermost := root(env)[0]), "held_packages"):  # It stands for PettingZoo's.
            self._packages |= innermost.held_packages
        self._packages -= {"jaxrl", "abc"}

    def owns(self, code: type | FunctionType) -> bool:
        return package(code) in self._packages or not _is_library(package(code))

    def data(self, thing: Any) -> Iterator[tuple[Path, Any]]:
        return (((key,), child) for key, child in children(thing))

    def data_and_code(self, thing: Any) -> Iterator[tuple[Path, Any]]:
        """Also through classes, closures, and the globals that functions name."""
        yield from self.data(thing)
        names: tuple[str, ...] = ()
        if isinstance(thing, type):
            if self.owns(thing):
                yield (("attribute", "__bases__"),), thing.__bases__
                for name, member in vars(thing).items():
                    # What only the constructor draws from is no concern of an episode.
                    if name == "__call__" or not name.startswith("__"):
                        yield (("attribute", "__dict__"), ("item", name)), member
        elif isinstance(thing, FunctionType):
            if self.owns(thing):
                yield from _named_by(thing)
                names = ("__defaults__", "__kwdefaults__")
        elif isinstance(thing, MethodType | BuiltinMethodType):
            names = ("__self__", "__func__")
        elif isinstance(thing, staticmethod | classmethod | property):
            names = ("__func__", "fget")
        elif isinstance(thing, functools.partial):
            names = ("func", "args", "keywords")
        elif isinstance(thing, GeneratorType) and thing.gi_frame:
            frame = (("attribute", "gi_frame"), ("attribute", "f_locals"))
            yield from (((*frame, ("item", k)), x) for k, x in thing.gi_frame.f_locals.items())
        elif self.owns(type(thing)):
            names = ("__class__",)
        yield from (((("attribute", name),), getattr(thing, name, None)) for name in names)


def settings_of(env: gymnasium.Env) -> dict[Path, str]:
    """The plain values and the functions that its own code holds or names, to compare processes."""
    scope = Scope(env)

    def is_own(thing: Any) -> bool:
        if isinstance(thing, type | FunctionType):
            return scope.owns(thing)
        is_plain = type(thing) in (dict, list, tuple, SimpleNamespace, staticmethod, property)
        return is_plain or isinstance(thing, gymnasium.Env) or scope.owns(type(thing))

    def inside(thing: Any) -> Iterator[tuple[Path, Any]]:
        if not is_own(thing):
            return
        if isinstance(thing, list | tuple):  # Whose plain values are otherwise passed over.
            yield from (((("item", i),), x) for i, x in enumerate(thing[:_MOST_COMPARED]))
            return
        for path, child in islice(scope.data_and_code(thing), _MOST_COMPARED):
            holder = follow(thing, path[:-1])
            if not (isinstance(holder, ModuleType) and _is_library(holder.__name__.split(".")[0])):
                yield path, child

    found = {}
    for path, thing in islice(walk(env, inside), _MOST_COMPARED):
        for further, child in inside(thing):
            if type(child) in SCALARS or isinstance(child, np.generic):
                found[path + further] = repr(child)[:200]
            elif isinstance(child, np.ndarray) and child.dtype != object:
                found[path + further] = repr(child.flat[:_MOST_COMPARED].tolist())
            elif isinstance(child, FunctionType):
                found[path + further] = f"{child.__code__.co_name} {child.__code__.co_firstlineno}"
    return found


def shared_by_resets(env: gymnasium.Env) -> list[str]:
    """What its own `reset` empties, or sets to a constant, that is a class's or a module's."""
    scope, found = Scope(env), []
    for layer in layers(env):
        resets = (vars(kind).get("reset") for kind in type(layer).__mro__ if scope.owns(kind))
        for reset in (each for each in resets if isinstance(each, FunctionType)):
            for first, second in pairwise(dis.get_instructions(reset)):
                if second.opname == "STORE_GLOBAL" and first.opname in _LOADS_A_CONSTANT:
                    found.append(second.argval)
                elif second.argval == "clear" and first.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
                    name, is_global = first.argval, first.opname == "LOAD_GLOBAL"
                    holder = (
                        reset.__globals__.get
                        if is_global
                        else functools.partial(getattr, type(layer))
                    )
                    is_shared = isinstance(holder(name, None), dict | list | set | deque)
                    found += [name] * (is_shared and (is_global or name not in attributes(layer)))
    return found


def package(code: type | FunctionType) -> str:
    return str(getattr(code, "__module__", "builtins")).partition(".")[0]


@functools.cache
def _is_library(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return name != "__main__" and (is_installed or name in {"jaxrl", *sys.stdlib_module_names})


@functools.lru_cache(1024)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (x for each in kind.__mro__ if "__slots__" in vars(each) for x in vars(each).items())
    return [(name, slot) for name, slot in members if isinstance(slot, MemberDescriptorType)]


def _named_by(function: FunctionType) -> Iterator[tuple[Path, Any]]:
    """Its closure and its globals, and through modules, such as to `np.random.normal`."""
    enclosed: dict[str, Path] = {
        name: (("attribute", "__closure__"), ("item", index), ("attribute", "cell_contents"))
        for index, name in enumerate(function.__code__.co_freevars)
    }
    path: Path = ()
    found = MISSING
    for step in instructions(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            path = (("global", step.argval),)
        elif step.opname == "LOAD_DEREF" and step.argval in enclosed:
            path = enclosed[step.argval]
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(found, ModuleType):
            path += (("attribute", step.argval),)
        else:
            found = found if step.opname == "EXTENDED_ARG" else MISSING
            continue
        yield path, (found := follow(function, path))

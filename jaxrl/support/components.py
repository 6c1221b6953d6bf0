"""The parts of a run that may be the user's own code: naming, importing and inspecting them."""

import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from jaxrl.support.errors import InputError, did_you_mean

SUITES = ("gymnasium", "brax", "jumanji", "navix", "playground", "jaxmarl", "pettingzoo", "pgx")
KEYS = {
    "env": "env.id",
    "network": "network.kind",
    "algorithm": "algorithm.name",
    "optimizer": "algorithm.optimizer",
}
"""The config key that each argument of `fit` stands in for."""
_PASSED = "given:"
"""Begins the name that a config stores for an object that was passed in."""


class Origin(Enum):
    BUILT_IN = auto()
    IMPORTED = auto()
    """Named as `my_module:Name`."""
    PASSED = auto()
    """An object that was passed in from Python."""


def split_id(env_id: str) -> tuple[str | None, str]:
    """The suite that an id's prefix names, if any, and the rest."""
    suite, colon, name = env_id.partition(":")
    return (suite, name) if colon and suite in SUITES else (None, env_id)


def origin_of(name: str) -> Origin:
    """Where the object of this name comes from. Give an `env.id` without its suite's prefix."""
    if name.startswith(_PASSED):
        return Origin.PASSED
    return Origin.IMPORTED if ":" in name else Origin.BUILT_IN


def is_users(name: str) -> bool:
    return origin_of(name) is not Origin.BUILT_IN


def is_function_name(text: str) -> bool:
    """Whether it has the form `my_module:name`, and not that of a path."""
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), name))


def shown_name(name: str) -> str:
    return name.removeprefix(_PASSED)


def import_object(reference: str, key: str) -> Any:
    """Resolve `my_module:name`, the value of config key `key`. The current folder is searched."""
    module_name, _, attribute = reference.partition(":")
    if not module_name or not attribute:
        raise InputError(f"{key}: {reference!r} is not of the form my_module:name.")
    if origin_of(reference) is Origin.PASSED:
        raise InputError(f"{key}: {reference!r} stands for an object, and names no module.")
    # `python -m` searches the current folder and an installed script does not; make them agree.
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = import_module(module_name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{key}: cannot import {module_name!r} ({cause}).") from error
    if not hasattr(module, attribute):
        hint = did_you_mean(attribute, dir(module))
        raise InputError(f"{key}: {module_name!r} has no {attribute!r}. {hint}")
    return getattr(module, attribute)


def missing_extra(extra: str, *packages: str) -> InputError:
    # The name jaxrl on PyPI is another project's, so the command names the packages themselves.
    return InputError(
        f"This needs jaxrl's {extra!r} extra. Install it with: pip install {' '.join(packages)}"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency whose package is named as its module."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(extra, module.partition(".")[0]) from error


class UserObjects(NamedTuple):
    """Objects that were passed in from Python, in place of names in the config."""

    env: Any = None
    network: Any = None
    algorithm: Any = None
    optimizer: Any = None

    def by_key(self) -> dict[str, Any]:
        return {KEYS[name]: thing for name, thing in self._asdict().items() if thing is not None}


NO_OBJECTS = UserObjects()


def passed_name(passed: Any, outermost: bool = False) -> str:
    """What a config records for an object that was passed in, and so cannot be imported."""
    thing = passed[0] if type(passed) is tuple else passed
    if outermost:
        return _PASSED + type(thing).__name__
    thing = thing.func if isinstance(thing, partial) else thing
    # A wrapper's name would be the same for all tasks. Gymnasium's has `env`, and gymnax's `_env`.
    while any(base.__name__.endswith("Wrapper") for base in type(thing).__mro__):
        if (inner := vars(thing).get("env", vars(thing).get("_env"))) is None:
            break
        thing = inner
    if isinstance(name := getattr(getattr(thing, "spec", None), "id", None), str):
        return _PASSED + name
    return _PASSED + getattr(thing, "__name__", type(thing).__name__)


@dataclass(frozen=True, eq=False)
class Component:
    """A run's environment, network, algorithm or optimiser."""

    argument: str
    """Its name in `KEYS`."""
    name: str
    """As the config has it."""
    passed: Any = None

    @property
    def origin(self) -> Origin:
        if self.passed is not None:
            return Origin.PASSED
        return origin_of(split_id(self.name)[1] if self.argument == "env" else self.name)

    @property
    def is_users(self) -> bool:
        return self.origin is not Origin.BUILT_IN

    @property
    def short_name(self) -> str:
        return self.name.rpartition(":")[2]

    @cached_property
    def object(self) -> Any:
        """None for one of ours. It is imported only now, as acting needs no optimiser."""
        key = KEYS[self.argument]
        if self.origin is Origin.IMPORTED:
            return import_object(self.name, key)
        if self.origin is Origin.PASSED and self.passed is None:
            raise InputError(
                f"This run's {self.argument}, {shown_name(self.name)}, was passed in from Python. "
                f"Pass it again as {self.argument}=..., or name it with {key}=my_module:Name."
            )
        return self.passed


class Components(NamedTuple):
    env: Component
    network: Component
    algorithm: Component
    optimizer: Component

    @classmethod
    def of(cls, config: Any, objects: UserObjects) -> "Components":
        algorithm = config.algorithm
        return cls(
            Component("env", config.env.id, objects.env),
            Component("network", config.network.kind, objects.network),
            # One of our own classes that was passed in keeps its name, and stays ours.
            Component(
                "algorithm", algorithm.name, objects.algorithm if is_users(algorithm.name) else None
            ),
            Component("optimizer", algorithm.optimizer, objects.optimizer),
        )


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """A function's bytecode, and then that of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)

"""Importing what a config names, and optional dependencies."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from jaxrl.errors import InputError, did_you_mean

GIVEN = "given:"
KEYS = {
    "env": "env.id",
    "network": "network.kind",
    "algorithm": "algorithm.name",
    "optimizer": "algorithm.optimizer",
}
"""The config key that each argument of `fit` stands in for."""

users_modules: set[str] = set()
"""Those that a config has named so far."""


def import_object(reference: str, key: str) -> Any:
    """Resolve `my_module:name`, the value of config key `key`. The current folder is searched."""
    module_name, _, attribute = reference.partition(":")
    if not module_name or not attribute:
        raise InputError(f"{key}: {reference!r} is not of the form my_module:name.")
    if reference.startswith(GIVEN):
        raise InputError(f"{key}: {reference!r} stands for an object, and names no module.")
    # `python -m` searches the current folder and an installed script does not; make them agree.
    if "" not in sys.path and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    users_modules.add(module_name)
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


class Given(NamedTuple):
    """Objects that were passed in from Python, in place of names in the config."""

    env: Any = None
    network: Any = None
    algorithm: Any = None
    optimizer: Any = None

    def by_key(self) -> dict[str, Any]:
        return {KEYS[name]: thing for name, thing in self._asdict().items() if thing is not None}


NOTHING_GIVEN = Given()


def given_name(given: Any) -> str:
    """What a config records for an object that was passed in, and so cannot be imported."""
    thing = given[0] if type(given) is tuple else given
    thing = thing.func if isinstance(thing, partial) else thing
    # A wrapper's name would be the same for all tasks. Gymnasium's has `env`, and gymnax's `_env`.
    while any(base.__name__.endswith("Wrapper") for base in type(thing).__mro__):
        if (inner := vars(thing).get("env", vars(thing).get("_env"))) is None:
            break
        thing = inner
    if isinstance(name := getattr(getattr(thing, "spec", None), "id", None), str):
        return GIVEN + name
    return GIVEN + getattr(thing, "__name__", type(thing).__name__)


def require_given(reference: str, given: Any, argument: str) -> None:
    if given is None and reference.startswith(GIVEN):
        key = KEYS[argument]
        raise InputError(
            f"This run's {argument}, {reference.removeprefix(GIVEN)}, was passed in from Python. "
            f"Pass it again as {argument}=..., or name it with {key}=my_module:Name."
        )

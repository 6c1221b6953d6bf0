"""Importing a library without those slow imports of its own that we seldom use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_PLOTTING = ("matplotlib.animation", "matplotlib.colors", "matplotlib.pyplot")
_DEFERRED = {
    "gymnax": ("matplotlib", *_PLOTTING, "seaborn"),
    "tensorboardX": ("boto3", "google.cloud.storage"),
}


@contextmanager
def deferring_unused_imports() -> Iterator[None]:
    sys.meta_path.insert(0, finder := _Finder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _StandIn(ModuleType):
    """Imports the module of its name when something is first asked of it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # The import system's own questions.
            raise AttributeError(name)
        if f"{self.__name__}.{name}" in _PLOTTING:
            return _StandIn(f"{self.__name__}.{name}")
        _remove_stand_ins()
        return getattr(import_module(self.__name__), name)


class _Finder:
    """Puts stand-ins in place while a library of `_DEFERRED` is being imported."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _DEFERRED or any(each in sys.modules for each in _DEFERRED[name]):
            return None
        spec: Any = PathFinder.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_with_stand_ins(module: ModuleType) -> None:
            wanted = [x for x in _DEFERRED[name] if x in _PLOTTING or _is_installed(x)]
            sys.modules.update({each: _StandIn(each) for each in wanted})
            try:
                execute(module)
            finally:
                _remove_stand_ins()

        spec.loader.exec_module = execute_with_stand_ins
        return spec


def _is_installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError:  # It lacks even the package above.
        return False


def _remove_stand_ins() -> None:
    for name in (each for names in _DEFERRED.values() for each in names):
        if isinstance(sys.modules.get(name), _StandIn):
            del sys.modules[name]

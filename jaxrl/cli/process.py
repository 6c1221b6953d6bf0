"""Settings of the whole process that make a command start sooner.

Only a command may make them, never the library, and only where the user has not chosen otherwise.
"""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.drivers import trace_cache

_MOST_CACHE_BYTES = 2**30
_PLOTTING = ("matplotlib.animation", "matplotlib.colors", "matplotlib.pyplot")
_DEFERRED = {
    "gymnax": ("matplotlib", *_PLOTTING, "seaborn"),
    "tensorboardX": ("boto3", "google.cloud.storage"),
}


def collect_garbage_less_often() -> None:
    """Importing JAX and gymnax makes millions of lasting objects; scanning them takes a second."""
    gc.set_threshold(200_000, 50, 50)


def use_compilation_cache() -> Path | None:
    """Call before importing JAX. Returns the folder if it is ours, and not the user's choice."""
    folder = None
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = _user_cache() / "jaxrl" / "xla"
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # No home, or a read-only one.
            return None
        if not os.access(folder, os.W_OK):
            return None
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return folder


def use_caches() -> None:
    """Keep traces too, unless the user chose the folder. Call before importing JAX."""
    if folder := use_compilation_cache():
        trace_cache.folder = folder.with_name("traces")


def _user_cache() -> Path:
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen)
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / ".cache")


def trim_caches() -> None:
    """Remove the entries that were used longest ago, until the rest are within the limit.

    JAX's own limit takes a lock for every read, and fails on entries that were made without it.
    """
    if trace_cache.folder is None:  # The user chose the folder.
        return
    entries = []
    for folder in (trace_cache.folder, trace_cache.folder.with_name("xla")):
        with suppress(OSError):  # It may not exist yet, or another command may be trimming it.
            for entry in os.scandir(folder):
                status = entry.stat(follow_symlinks=False)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if (kept := kept + size) > _MOST_CACHE_BYTES:
            with suppress(OSError):
                Path(path).unlink()


def defer_unused_imports() -> None:
    """Have libraries import without the slow imports of theirs that we seldom use."""
    sys.meta_path.insert(0, _Finder())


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

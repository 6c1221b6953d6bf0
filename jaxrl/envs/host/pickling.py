"""Pickling for a worker, which is a new interpreter. Nothing here imports JAX."""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle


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
    methods = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    return issubclass(kind := type(thing), EzPickle) and all(
        getattr(kind, name) is getattr(EzPickle, name) for name in methods
    )


def _construct(kind: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kind(*arguments, **keywords)

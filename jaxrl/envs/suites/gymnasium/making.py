"""Making a Gymnasium environment for each observer, in any process. Nothing here imports JAX."""

import contextlib
import copy
import functools
import inspect
import io
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import FunctionType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from jaxrl.errors import InputError, describe_error
from jaxrl.imports import import_object

# Ids that a package registers when it is imported, with its module and what pip calls it.
_PACKAGES = {
    r"ALE/.*|\w+NoFrameskip-v\d": ("ale_py", "ale-py"),
    r"(MiniGrid|BabyAI)-.*": ("minigrid", "minigrid"),
}


@dataclass(frozen=True)
class Maker:
    """Call it for a new environment, which gets its own copy of every argument."""

    source: str | bytes | Callable[..., Any]
    """A registered id, a pickled instance, or a class or function."""
    params: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[Callable[..., Any], dict[str, Any]], ...] = ()
    time_limit: int | None = None
    renders: bool = False

    def __call__(self) -> gymnasium.Env:
        env = self._unwrapped(copy.deepcopy(dict(self.params)))
        if self.renders and env.render_mode != "rgb_array":
            env.unwrapped.render_mode = "rgb_array"
        for wrapper, arguments in self.wrappers:
            name = getattr(wrapper, "__name__", repr(wrapper))
            try:
                env = wrapper(env, **copy.deepcopy(arguments))
            except Exception as error:
                raise InputError(f"env.wrappers: {name} raised {describe_error(error)}.") from error
            if not isinstance(env, gymnasium.Env):
                raise InputError(f"env.wrappers: {name} must return the wrapped environment.")
        # Outermost, so that it counts the agent's steps whatever a wrapper skips.
        return env if self.time_limit is None else TimeLimit(env, self.time_limit)

    def _unwrapped(self, params: dict[str, Any]) -> gymnasium.Env:
        if isinstance(self.source, str):
            # The checker would repeat its warnings for every observer. `check-env` does its work.
            params = {"disable_env_checker": True} | params
            return self._construct(functools.partial(gymnasium.make, self.source), params)
        if isinstance(self.source, bytes):
            env, limit = pickle.loads(self.source), params.get("max_episode_steps")
        else:
            is_its_own = "max_episode_steps" in named_arguments(self.source)
            limit = None if is_its_own else params.pop("max_episode_steps", None)
            env = self._construct(self.source, params)
        return env if limit in (None, -1) else TimeLimit(env, limit)

    def _construct(self, create: Callable[..., Any], params: dict[str, Any]) -> gymnasium.Env:
        if self.renders:
            with contextlib.suppress(TypeError):  # It may take no such argument.
                return create(**copy.deepcopy(params) | {"render_mode": "rgb_array"})
        return create(**params)


def named_arguments(function: Callable[..., Any]) -> list[str]:
    """The keywords that it takes, with `**` if it takes any."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ["**"]
    return [
        "**" if each.kind is each.VAR_KEYWORD else each.name
        for each in parameters
        if each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
    ]


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper from the outermost in, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def pickled_instance(env: gymnasium.Env, params: Mapping[str, Any]) -> bytes:
    remedy = "Pass its class, or a function that makes it."
    for name in params.keys() - {"max_episode_steps"}:
        raise InputError(f"env.params.{name}: an instance has had its arguments. {remedy}")
    try:
        pickled = for_workers(env)
        pickle.loads(pickled).close()
    except Exception as error:
        raise InputError(
            f"env: each observer needs a copy of the environment, and this one cannot be copied "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from error
    return pickled


def registered_id(name: str) -> str:
    """Import whatever registers `name`, which may be `my_module:MyEnv-v0`."""
    module, _, bare = name.rpartition(":")
    known, package = package_of(bare) or (None, None)
    if known and module in ("", known):
        try:
            import_module(known)
        except ImportError as error:
            raise InputError(
                f"env.id: {bare} needs the package {package}. Install it: pip install {package}"
            ) from error
    elif module:  # Gymnasium would import it too, but not from the current folder.
        imported = vars(import_module(import_object(f"{module}:__name__", "env.id")))
        if not is_registered(bare) and bare in imported:
            raise InputError(f"env.id: {bare} is no registered id. Use env.id={name}")
    return bare


def package_of(env_id: str) -> tuple[str, str] | None:
    return next((own for ids, own in _PACKAGES.items() if re.fullmatch(ids, env_id)), None)


def is_registered(env_id: str) -> bool:
    return any(env_id in (each, each.rpartition("-v")[0]) for each in gymnasium.registry)


def for_workers(thing: Any) -> bytes:
    """Pickle it, along with any code that a new interpreter could not import by its name.

    That is the code of a script, a notebook, or a module that was loaded from its path.
    """
    with contextlib.ExitStack() as undo:

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, obj: Any) -> Any:
                name = obj.__module__ if isinstance(obj, type | FunctionType) else None
                by_value = cloudpickle.list_registry_pickle_by_value()
                if name in sys.modules and name not in by_value and not _is_importable(name):
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
                return super().reducer_override(obj)

        Pickler(file := io.BytesIO()).dump(thing)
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


def export_registry() -> list[bytes]:
    """Every id, since an environment may make another that only this process has registered."""
    specs = []
    for spec in list(gymnasium.registry.values()):
        try:
            entry_point = spec.entry_point
            if callable(entry_point):
                entry_point = functools.partial(_call_pickled, for_workers(entry_point))
            portable = replace(spec, entry_point=entry_point, vector_entry_point=None)
            specs.append(for_workers(portable))
        except Exception as error:  # That matters only if the id is used.
            cause = f"{spec.id} cannot be pickled ({type(error).__name__}: {error})"
            specs.append(pickle.dumps(EnvSpec(spec.id, functools.partial(_refuse, cause))))
    return specs


def import_registry(specs: list[bytes]) -> None:
    # A package that is imported later registers its ids once more.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled)
            gymnasium.registry[spec.id] = spec


_unpickled = functools.cache(pickle.loads)


def _call_pickled(entry_point: bytes, /, **arguments: Any) -> Any:
    """Unpickling imports the entry point's module, so it waits until the id is used."""
    return _unpickled(entry_point)(**arguments)


def _refuse(cause: str, /, **_: Any) -> Any:
    raise pickle.PicklingError(cause)

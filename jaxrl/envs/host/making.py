"""Making a Gymnasium environment for each observer, in any process. Nothing here imports JAX."""

import contextlib
import copy
import functools
import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from jaxrl.envs.host.copying import Instance, for_workers
from jaxrl.envs.host.objects import layers
from jaxrl.envs.host.randomness import Randomness
from jaxrl.support.components import import_object
from jaxrl.support.errors import InputError, describe_error
from jaxrl.support.redaction import note_held_text

# Ids that a package registers when it is imported, with its module and what pip calls it.
_PACKAGES = {
    r"ALE/.*|\w+NoFrameskip-v\d": ("ale_py", "ale-py"),
    r"(MiniGrid|BabyAI)-.*": ("minigrid", "minigrid"),
}


@dataclass(frozen=True)
class Maker:
    """Call it for a new environment, which gets its own copy of every argument."""

    source: str | Instance | Callable[..., Any]
    """A registered id, an instance, or a class or function."""
    params: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[Callable[..., Any], dict[str, Any]], ...] = ()
    time_limit: int | None = None
    renders: bool = False
    replaces_limit: bool = True
    """False for an old run, in which `max_episode_steps` could only shorten an inner limit."""
    randomness: Randomness = field(default_factory=Randomness)

    def __call__(self) -> gymnasium.Env:
        env = self._unwrapped(copy.deepcopy(dict(self.params)))
        if self.renders and env.render_mode != "rgb_array":
            env.unwrapped.render_mode = "rgb_array"
        env = self._wrapped(env, gymnasium.Env)
        # Outermost, so that it counts the agent's steps whatever a wrapper skips.
        env = env if self.time_limit is None else TimeLimit(env, self.time_limit)
        return self.randomness.applied(env)

    def _wrapped(self, env: Any, kind: Any) -> Any:
        for wrapper, arguments in self.wrappers:
            name = getattr(wrapper, "__name__", repr(wrapper))
            try:
                env = wrapper(env, **copy.deepcopy(arguments))
            except Exception as error:
                raise InputError(f"env.wrappers: {name} raised {describe_error(error)}.") from error
            if not isinstance(env, kind):
                raise InputError(f"env.wrappers: {name} must return the wrapped environment.")
        return env

    def _unwrapped(self, params: dict[str, Any]) -> gymnasium.Env:
        if isinstance(self.source, str):
            # The checker would repeat its warnings for every observer. `check-env` does its work.
            params = {"disable_env_checker": True} | params
            return self._construct(functools.partial(gymnasium.make, self.source), params)
        if isinstance(self.source, Instance):
            env, limit = self.source.copy(), params.get("max_episode_steps")
        else:
            is_its_own = "max_episode_steps" in named_arguments(self.source)
            limit = None if is_its_own else params.pop("max_episode_steps", None)
            env = self._construct(self.source, params)
        if limit in (None, -1):
            return env
        for layer in layers(env) if self.replaces_limit else ():
            if isinstance(layer, TimeLimit):
                layer._max_episode_steps = limit
                return env
        return TimeLimit(env, limit)

    def _construct(self, create: Callable[..., Any], params: dict[str, Any]) -> gymnasium.Env:
        if self.renders:
            with contextlib.suppress(TypeError):  # It may take no such argument.
                return create(**copy.deepcopy(params) | {"render_mode": "rgb_array"})
        return create(**params)


def first_env(maker: Maker, env_id: str) -> gymnasium.Env:
    """Make one, or say what stands in the way."""
    try:
        env = maker()
    except InputError:
        raise
    except Exception as error:
        key = (
            "env.params"
            if maker.params and isinstance(error, TypeError | MemoryError)
            else "env.id"
        )
        cause = describe_error(error)
        if isinstance(error, gymnasium.error.Error):
            cause = " ".join(str(error).split()).rstrip(".")
        advice = ""
        if isinstance(error, gymnasium.error.NamespaceNotFound | gymnasium.error.NameNotFound):
            line = f"env.id=gymnasium:its_module:{maker.source!s}"
            advice = f" If a package or a file registers it, install that, and name it: {line}"
        spec = gymnasium.registry.get(maker.source) if isinstance(maker.source, str) else None
        family = re.match(r"gymnasium\.envs\.(box2d|mujoco)", str(spec and spec.entry_point))
        if family and isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
            advice = f' Install what it needs: pip install "gymnasium[{family[1]}]"'
        raise InputError(f"{key}: cannot make {env_id} ({cause}).{advice}") from error
    note_held_text(env)
    note_held_text(getattr(env, "unwrapped", None))
    return env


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

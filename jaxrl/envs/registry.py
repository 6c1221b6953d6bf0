"""From `env.id`, or an object that the user passed, to an `Environment`."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from jaxrl.config.arguments import with_values
from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.config.secrets import reveal
from jaxrl.envs.encoding import choose_encoding, with_encoding
from jaxrl.envs.host import making, pettingzoo, vector
from jaxrl.envs.host.copying import pickled_instance
from jaxrl.envs.host.making import Maker, named_arguments
from jaxrl.envs.host.probe import SHORT, Effort
from jaxrl.envs.jax.gymnax import GymnaxEnvironment
from jaxrl.envs.jax.params import Found, field_names
from jaxrl.envs.protocol import Environment
from jaxrl.envs.spaces import refuse_twin_names
from jaxrl.envs.variation import Variation
from jaxrl.support.components import (
    SUITES,
    Component,
    Origin,
    import_object,
    split_id,
)
from jaxrl.support.errors import InputError, describe_error, did_you_mean
from jaxrl.support.imports import deferring_unused_imports

# By the module of its environments' base class, each suite that has an adapter of that name.
_BASES = {
    "brax.envs.base": "brax",
    "jumanji.env": "jumanji",
    "navix.environments.environment": "navix",
    "mujoco_playground._src.mjx_env": "playground",
    "jaxmarl.environments.multi_agent_env": "jaxmarl",
    "jaxmarl.wrappers.baselines": "jaxmarl",
    "pgx.core": "pgx",
}
_PREFIXES = ", ".join(f"{suite}:" for suite in SUITES)
_REFUSED = {
    "gym.core": "written for the old Gym. Wrap it in shimmy.GymV21CompatibilityV0 or its V26 twin",
}


def make_env(
    config: EnvConfig,
    passed_env: Any = None,
    encoding: EncodingConfig | None = None,
) -> Environment:
    """`passed_env` is an environment, a function or class that makes one, or `(env, params)`."""
    try:
        return adapt(find_env(config, passed_env), config, encoding or EncodingConfig())
    except InputError as error:
        message = str(error)
        for part in Variation.of(config):  # It was tried as a key of `env.params`.
            message = message.replace(f"env.params.{part.name}:", f"{part.key}:")
        error.args = (message,)
        raise
    except Exception as error:
        raise InputError(
            f"env.id: {config.id} cannot be used: {describe_error(error)}. "
            "`jaxrl check-env` explains the usual mistakes."
        ) from error


def adapt(
    found: Maker | Found,
    config: EnvConfig,
    encoding: EncodingConfig,
    effort: Effort = SHORT,
) -> Any:
    """`effort` is how long to probe an environment that runs on the host."""
    env: Environment
    if isinstance(found, vector.VectorMaker):
        from jaxrl.envs.host.vector_adapter import VectorEnvironment

        env = VectorEnvironment(found, config, encoding, effort)
    elif isinstance(found, Maker):
        from jaxrl.envs.host.adapter import GymnasiumEnvironment

        env = GymnasiumEnvironment(found, config, encoding, effort)
    else:
        env = (found.adapter or GymnaxEnvironment)(found, config, encoding)
    if config.randomize_model and not env.has_model:
        raise InputError(
            "env.randomize_model: only a Playground or Brax task has a model to randomise. For "
            "any other, env.randomize draws keys of env.params."
        )
    for part in env.variation if encoding.is_new else ():
        if part.name in config.params:
            env.warnings.append(f"env.params.{part.name} does not apply: {part.key} sets it.")
    if encoding.is_new:
        refuse_twin_names(env.spaces)
    env.encoding = choose_encoding(env, config, encoding)
    env.spaces = with_encoding(env.spaces, env.encoding)
    return env


def _check_nested(found: Maker | Found, config: EnvConfig) -> None:
    """A dict replaces its default whole, so its other entries must be given."""
    for part in Variation.of(config) if split_id(config.id)[0] != "playground" else ():
        head, _, rest = part.name.partition(".")
        default = getattr(found.defaults, head, None) if isinstance(found, Found) else None
        if rest and head not in config.params and not is_dataclass(default):
            raise InputError(
                f"{part.key}: give the whole of env.params.{head} too, as the environment would "
                "otherwise get it with only this entry."
            )


def find_env(config: EnvConfig, passed_env: Any = None) -> Maker | Found:
    """How to make a Gymnasium environment, or else a JAX one."""

    def remake(values: Mapping[str, Any]) -> Any:
        params = with_values(config.params, Variation.of(config).nominal | dict(values))
        return _find(config.model_copy(update={"params": params}), passed_env)

    found = remake({})
    _check_nested(found, config)
    return found._replace(remake=remake) if isinstance(found, Found) else found


def _find(config: EnvConfig, passed_env: Any) -> Maker | Found:
    if (component := Component("env", config.id, passed_env)).origin is Origin.PASSED:
        passed_env = component.object
    config = config.model_copy(update={"params": reveal(config.params, "env.params")})
    suite, name = split_id(config.id) if passed_env is None else (None, "")
    found: Any
    if suite == "gymnasium":
        found = making.registered_id(name)
    elif suite == "pettingzoo":
        found = pettingzoo.Source(pettingzoo.find(name))
    elif suite is not None:
        found = _adapter(suite).find(name, copy.deepcopy(config.params))
    elif not component.is_users:
        found = _find_in_gymnax(name, config.params)
    else:
        found = _find_own(_import(name) if passed_env is None else passed_env, config)
    if not isinstance(found, Found):
        wrappers = tuple(
            (import_object(name, "env.wrappers"), reveal(arguments, f"env.wrappers.{i}.{name}"))
            for i, (name, arguments) in enumerate(config.named_wrappers())
        )
        params = dict(config.params)
        if str(params.get("max_episode_steps")).isdecimal():  # It may have been quoted.
            params["max_episode_steps"] = int(params["max_episode_steps"])
        if isinstance(found, pettingzoo.Source):
            return pettingzoo.PettingZooMaker(found.make, params, wrappers, config.time_limit)
        kind = vector.VectorMaker if isinstance(found, vector.VectorSource) else Maker
        return kind(found, params, wrappers, config.time_limit)
    for key in ("workers", "wrappers"):
        if config[key] not in (None, ()):
            twin = making.is_registered(config.id)
            raise InputError(
                f"env.{key}: only a Gymnasium environment has {key}, and {config.id} is compiled."
                + f" Gymnasium's own is env.id=gymnasium:{config.id}" * twin
            )
    return found


def _adapter(suite: str) -> Any:
    return import_module(f"jaxrl.envs.jax.{suite}")


def _import(reference: str) -> Any:
    module, _, name = reference.partition(":")
    if not name.isidentifier() and making.package_of(name):
        raise _lacks_prefix(reference)
    try:
        return import_object(reference, "env.id")
    except InputError as error:
        if making.is_registered(name):
            raise _lacks_prefix(name if module == "gym" else reference) from None
        if not name.isidentifier() and isinstance(error.__cause__, ModuleNotFoundError):
            raise InputError(f"{error} The suites' prefixes are {_PREFIXES}") from error.__cause__
        raise


def _lacks_prefix(env_id: str) -> InputError:
    _, package = making.package_of(env_id.rpartition(":")[2]) or (None, None)
    install = f"After `pip install {package}`, use" if package else "Use"
    return InputError(f"env.id: {env_id} is a Gymnasium id. {install} env.id=gymnasium:{env_id}")


def _find_in_gymnax(env_id: str, params: Mapping[str, Any]) -> Found:
    # Importing gymnax starts JAX's back end, so it waits until the devices are set up.
    with deferring_unused_imports():
        import gymnax

    if env_id not in gymnax.registered_envs:
        if making.is_registered(env_id) or making.package_of(env_id):
            raise _lacks_prefix(env_id)
        names = [*gymnax.registered_envs, *(f"gymnasium:{name}" for name in gymnasium.registry)]
        raise InputError(
            f"env.id: there is no environment {env_id!r}. {did_you_mean(env_id, names)} Another "
            f"suite's id needs its prefix ({_PREFIXES}). If your own module registers it with "
            f"Gymnasium, use env.id=gymnasium:my_module:{env_id}"
        )
    env, defaults = gymnax.make(env_id)
    keywords = named_arguments(type(env))
    return _with_keywords(partial(gymnax.make, env_id), (env, defaults), keywords, params)


def _find_own(thing: Any, config: EnvConfig) -> Any:
    """A `Found`, or the source of a `Maker`."""
    if isinstance(thing, VectorEnv):  # First, as EnvPool's is a gymnasium.Env too.
        return vector.from_instance(thing, config.params)
    if isinstance(thing, type) and issubclass(thing, gymnasium.Env):
        return thing
    if isinstance(thing, gymnasium.Env):
        return pickled_instance(thing, config.params)
    if isinstance(thing, type) and pettingzoo.is_pettingzoos(thing):
        return pettingzoo.Source(thing)
    if pettingzoo.is_pettingzoos(type(thing)):
        return pettingzoo.Source(pettingzoo.from_instance(thing, config.params))
    if not (isinstance(thing, type) or (callable(thing) and not hasattr(thing, "action_space"))):
        return _compiled(thing, config.params)
    # Only what a function returns shows which of the params are its keywords.
    keywords, params = named_arguments(thing), config.params
    named = {key: value for key, value in params.items() if key in keywords}
    passed = dict(params) if "**" in keywords else named
    try:
        made = _call(thing, passed)
    except Exception as error:
        made = None
        with suppress(Exception):  # `**` may have handed gymnax's fields on to a constructor.
            made = _call(thing, named) if passed.keys() != named.keys() else None
        if made is None or isinstance(made, gymnasium.Env | VectorEnv):
            raise error from error.__cause__
        passed = named
    if isinstance(made, VectorEnv):
        return vector.from_function(thing, made, passed)
    if isinstance(made, gymnasium.Env):
        made.close()
        return thing
    if pettingzoo.is_pettingzoos(type(made)):
        made.close()
        return pettingzoo.Source(thing)
    return _with_keywords(thing, made, keywords, params, passed)


def _with_keywords(
    make: Callable[..., Any],
    made: Any,
    keywords: list[str],
    params: Mapping[str, Any],
    passed: Mapping[str, Any] | None = None,
) -> Found:
    """Give the constructor those params that are no fields. `made` has had the `passed` ones."""
    fields = field_names(_compiled(made, {}).defaults)
    own = {
        key: value
        for key, value in params.items()
        if key not in fields and (key in keywords or "**" in keywords)
    }
    if own.keys() != (passed or {}).keys():
        made = _call(make, own)
    found = _compiled(made, {key: value for key, value in params.items() if key not in own})
    return found._replace(keywords=tuple(key for key in keywords if key != "**"), constructor=make)


def _call(make: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    try:
        return make(**copy.deepcopy(keywords))
    except Exception as error:
        if not keywords:
            raise
        raise InputError(
            f"env.params: given {', '.join(keywords)}, making the environment raised "
            f"{describe_error(error)}."
        ) from error


def _compiled(env: Any, fields: Mapping[str, Any]) -> Found:
    for base in type(env).__mro__:
        if base.__module__ in _REFUSED:
            raise InputError(f"env: {type(env).__name__} is {_REFUSED[base.__module__]}.")
        if base.__module__ in _BASES:
            return _adapter(_BASES[base.__module__]).adapt(env)._replace(fields=fields)
    if hasattr(env, "agents") and not hasattr(
        env, "default_params"
    ):  # It is written as JaxMARL's are.
        return _adapter("jaxmarl").adapt(env)._replace(fields=fields)
    env, defaults = env if isinstance(env, tuple) else (env, env.default_params)
    return Found(env, defaults, fields)

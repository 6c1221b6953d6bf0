"""From `env.id`, or an object that the user passed, to an `Environment`."""

from typing import Any

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.interface import Environment
from jaxrl.envs.suites.gymnax.adapter import GymnaxEnvironment
from jaxrl.errors import InputError, describe_error, did_you_mean
from jaxrl.imports import import_object, require_given


def make_env(config: EnvConfig, given: Any = None) -> Environment:
    """`given` is an environment, a function or class that makes one, or `(env, params)`."""
    suite, name = split_id(config.id if given is None else "")
    if config.workers is not None and suite != "gymnasium":
        raise InputError(f"env.workers: only gymnasium:ID has workers; {config.id} is compiled.")
    try:
        if suite == "brax":
            from jaxrl.envs.suites.brax import BraxEnvironment

            return BraxEnvironment(name, config)
        if suite == "gymnasium":
            from jaxrl.envs.suites.gymnasium.adapter import GymnasiumEnvironment

            return GymnasiumEnvironment(name, config)
        return GymnaxEnvironment(*find_gymnax_env(config.id, given), config)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"env.id: {config.id} cannot be used: {describe_error(error)}. "
            "`jaxrl check-env` explains the usual mistakes."
        ) from error


def split_id(env_id: str) -> tuple[str, str]:
    """The suite (brax, gymnasium, or else gymnax) and the name within it."""
    suite, colon, name = env_id.partition(":")
    return (suite, name) if colon and suite in ("brax", "gymnasium") else ("gymnax", env_id)


def find_gymnax_env(env_id: str, given: Any = None) -> tuple[Any, Any]:
    """Return an environment with gymnax's interface, and its default parameters."""
    require_given(env_id, given, "env")
    if given is None and ":" not in env_id:
        # Importing gymnax starts JAX's back end, so it waits until the devices are set up.
        import gymnax

        if env_id not in gymnax.registered_envs:
            hint = did_you_mean(env_id, gymnax.registered_envs)
            raise InputError(f"env.id: there is no environment {env_id!r}. {hint}")
        return gymnax.make(env_id)
    env = import_object(env_id, "env.id") if given is None else given
    if isinstance(env, type) or (callable(env) and not hasattr(env, "action_space")):
        env = env()
    if any(base.__module__ == "gymnasium.core" for base in type(env).__mro__):
        raise InputError(
            f"env.id: {env_id} is a Gymnasium environment, and each observer needs its own. "
            "Register it with gymnasium.register, and set env.id to gymnasium:ID."
        )
    return env if isinstance(env, tuple) else (env, env.default_params)

"""From `env.id`, or an object that the user passed, to an `Environment`."""

from typing import Any

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.gymnax_adapter import GymnaxEnvironment
from jaxrl.envs.interface import Environment
from jaxrl.errors import InputError, did_you_mean
from jaxrl.imports import import_object, require_given


def make_env(config: EnvConfig, given: Any = None) -> Environment:
    """`given` is an environment, a function or class that makes one, or `(env, params)`."""
    suite, _, name = config.id.partition(":")
    if given is None and suite == "brax":
        from jaxrl.envs.brax_adapter import BraxEnvironment

        return BraxEnvironment(name, config)
    if given is None and suite == "gymnasium":
        from jaxrl.envs.gymnasium_adapter import GymnasiumEnvironment

        return GymnasiumEnvironment(name, config)
    try:
        return GymnaxEnvironment(*find_gymnax_env(config.id, given), config)
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"env.id: {config.id} cannot be used ({type(error).__name__}: {cause}). "
            "`jaxrl check-env` explains the usual mistakes."
        ) from error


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
    return env if isinstance(env, tuple) else (env, env.default_params)

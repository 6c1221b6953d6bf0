"""MuJoCo Playground's environments, without its wrapper, whose auto-reset replays one start."""

import contextlib
import sys
from typing import Any

from jaxrl.config.raw import flatten
from jaxrl.envs.jax.brax import refuse_training_wrappers, with_repeats
from jaxrl.envs.jax.params import Found, refusing_params
from jaxrl.support.components import missing_extra
from jaxrl.support.errors import InputError, did_you_mean


def find(name: str, params: dict[str, Any]) -> Found:
    with contextlib.redirect_stdout(sys.stderr):  # It prints what it lacks, and what it clones.
        try:
            from mujoco_playground import registry
        except ImportError as error:
            raise missing_extra("playground", "playground", '"mujoco<4"') from error
        if name not in registry.ALL_ENVS:
            hint = did_you_mean(name, registry.ALL_ENVS)
            raise InputError(f"env.id: MuJoCo Playground has no environment {name!r}. {hint}")
        config = registry.get_default_config(name)
        if "impl" in config:
            config.impl = "jax"
        known, changes = flatten(config.to_dict()), flatten(params)
        for key in sorted(changes.keys() - known.keys()):
            hint = did_you_mean(key, known)
            raise InputError(f"env.params.{key}: the environment has no such parameter. {hint}")
        with refusing_params(name, params):
            config.update_from_flattened_dict(changes)
            _check(config)
            return adapt(registry.load(name, config))


def adapt(env: Any) -> Found:
    refuse_training_wrappers(env, "mujoco_playground.registry.load")
    config = env.unwrapped._config
    _check(config)
    return with_repeats(env, config.episode_length, config.get("action_repeat", 1))


def _check(config: Any) -> None:
    if config.get("impl", "jax") != "jax" or config.get("vision"):
        raise InputError(
            "env.params: jaxrl needs Playground's impl to be jax, and vision to be off. Warp "
            "keeps one state for all observers, so they cannot be reset one by one."
        )

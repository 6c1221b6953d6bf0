"""What using a stored config would import or contact, which only the user may allow."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from os import environ
from typing import Any

from jaxrl.config.loading import load_config
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, LoggingConfig
from jaxrl.support.components import Origin, is_function_name, origin_of, split_id
from jaxrl.support.errors import InputError
from jaxrl.telemetry.sinks.registry import options_to_name

_KNOWN = re.compile(r"(pettingzoo\.(atari|butterfly|classic|mpe|sisl)|mpe2)\.\w+_v\d+")
"""The modules of PettingZoo's own environments."""


def named_code(config: Config) -> dict[str, str]:
    """The config's references to Python modules, by key."""
    # Gymnasium imports the module in an id such as `my_module:MyEnv-v0`.
    suite, env_id = split_id(config.env.id)
    references: dict[str, Any] = {
        "env.id": [
            config.env.id if suite == "pettingzoo" and not _KNOWN.fullmatch(env_id) else env_id
        ],
        "evaluation.opponent": filter(is_function_name, [config.evaluation.opponent or ""]),
        "evaluation.baseline": [config.evaluation.baseline or ""],
        "imitate.policy": filter(is_function_name, [config.imitate.policy or ""]),
        "env.wrappers": [name for name, _ in config.env.named_wrappers()],
        "env.randomize_model": [str(config.env.randomize_model)],
        "network.kind": [config.network.kind],
        "algorithm.name": [config.algorithm.name],
        "algorithm.optimizer": [config.algorithm.optimizer],
        "logging.sinks": config.logging.sinks,
        "callbacks.on_episode": config.callbacks.on_episode,
        "callbacks.on_step": config.callbacks.on_step,
    }
    return {
        key: name
        for key, names in references.items()
        for name in names
        if origin_of(name) is Origin.IMPORTED
    }


def refuse_unnamed(stored: Config, overrides: Mapping[str, Any], remedy: str) -> None:
    """Refuse to train from a stored config that reaches outside its folder.

    A key that `overrides` sets is the user's own choice.
    """
    named = flatten(overrides)
    for key, name in named_code(stored).items():
        if key not in named:
            raise InputError(
                f"This run's {key} is {name!r}, and importing a module runs its code. "
                f"If you trust it, {remedy}."
            )
    logging = load_config(stored, overrides, imports=False).logging
    if "logging.sinks" not in named and (outside := list(_sinks_outside(logging))):
        raise InputError(
            f"This run's logging.sinks has {outside[0]!r}, and jaxrl sends a run only where you "
            f"say. If you trust the run, {remedy}. To go on without it, add logging.sinks=console."
        )
    refuse_unnamed_options(stored.logging, logging.sinks, named)


def refuse_unnamed_options(
    stored: LoggingConfig, sinks: Sequence[str], named: Collection[str]
) -> None:
    options = stored.model_dump()
    wanted = {k: x for sink in sinks for k, x in options_to_name(sink, options).items()}
    if missing := [f"{key}={value}" for key, value in wanted.items() if key not in named]:
        raise InputError(
            "A sink takes no address, path or secret from a run's folder. To say what it is to "
            f"use, add {shlex.join(missing)}"
        )


def _sinks_outside(logging: LoggingConfig) -> Iterator[str]:
    """Those that leave the folder for a place that the user's own variables have not chosen."""
    is_offline = (logging.wandb.mode or environ.get("WANDB_MODE")) == "offline"
    allowed = {
        "console": True,
        "tensorboard": True,
        "wandb": is_offline or environ.get("WANDB_SWEEP_ID"),
        "mlflow": environ.get("MLFLOW_TRACKING_URI"),
    }
    return (name for name in logging.sinks if not allowed.get(name))

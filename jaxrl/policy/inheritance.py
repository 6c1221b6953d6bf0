"""Which encoding a run trains with: its own when resumed, its source's, or a new one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config.arguments import as_text, with_tags
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config, EncodingConfig
from jaxrl.envs.encoding import misreadings
from jaxrl.envs.registry import make_env
from jaxrl.errors import InputError
from jaxrl.imports import Given
from jaxrl.policy.transfer import source_folder
from jaxrl.runs.folder import CONFIG, holds_run
from jaxrl.runs.stored_config import stored_config

# What null meant for these keys under encoding 1.
_FIRST_DEFAULTS: dict[str, Any] = {"channels": (16,), "initial_std": 1.0}


def inherit_encoding(config: Config, given: Given, resumed: Path | None) -> tuple[Config, str]:
    """The config to train with, and any notice. `resumed` is a folder that may hold its run."""
    if resumed is not None and holds_run(resumed) and (resumed / CONFIG).exists():
        return _as_stored(config, stored_config(resumed)), ""
    if config.init_from is not None:
        try:
            return _as_source(config, given, stored_config(source_folder(config))), ""
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
    fresh = config.model_copy(update={"encoding": EncodingConfig()})
    if config.encoding.version > 1:
        return fresh, ""
    old, new = (make_env(config.env, given.env, each.encoding) for each in (config, fresh))
    # A user's torso may do its own scaling, and a normaliser does.
    scales = not config.normalize.observations and ":" not in config.network.kind
    faults = list(misreadings(old.spaces, new.spaces, config.network.kind == "cnn", scales))
    if old.limit != new.limit and old.limit is not None:
        faults.append(f"cut episodes at step {old.limit:,}")
    if not faults:
        return fresh if config.env.image_layout or config.env.image_scale else config, ""
    return fresh, (
        f"This config is from a run that {' and '.join(faults)}. That was wrong, so the new run "
        "will differ from it."
    )


def _as_stored(config: Config, stored: Config) -> Config:
    config = _with_encoding(config, stored.encoding)
    # A tuple, for one, was once stored and passed on as a list.
    with suppress(InputError):
        untyped = load_config({"env.params": as_text(config.env.params)}).env.params
        if with_tags(untyped) == with_tags(stored.env.params):
            env = config.env.model_copy(update={"params": stored.env.params})
            return config.model_copy(update={"env": env})
    return config


def _as_source(config: Config, given: Given, source: Config) -> Config:
    for key in ("image_layout", "image_scale"):
        if config.env[key] not in (None, source.env[key]):
            raise InputError(
                f"env.{key} would give the parameters other inputs than they were trained on. "
                "Leave it out, and the source's reading is kept."
            )
    config = _with_encoding(config, source.encoding)
    if source.encoding.version > 1:
        return config
    # The parameters need its numbers, but a new run should not repeat its other faults.
    numbers = make_env(config.env, given.env, source.encoding).encoding
    return config.model_copy(update={"encoding": numbers.model_copy(update={"version": 2})})


def _with_encoding(config: Config, encoding: EncodingConfig) -> Config:
    network = config.network
    if encoding.version == 1:
        unset = {key: value for key, value in _FIRST_DEFAULTS.items() if network[key] is None}
        if network.kernels or network.strides:
            unset.pop("channels", None)
        network = network.model_copy(update=unset)
    return config.model_copy(update={"encoding": encoding, "network": network})

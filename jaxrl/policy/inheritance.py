"""Which encoding a run trains with: its own when resumed, its source's, or a new one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config.arguments import as_text, with_tags
from jaxrl.config.loading import flatten, load_config
from jaxrl.config.schema import Config, EncodingConfig
from jaxrl.config.writing import to_plain
from jaxrl.envs.encoding import misreadings
from jaxrl.envs.inputs import entry_name, is_privileged
from jaxrl.envs.registry import make_env
from jaxrl.errors import InputError
from jaxrl.imports import GIVEN, Given
from jaxrl.policy.transfer import source_folder
from jaxrl.runs.folder import CONFIG, holds_run
from jaxrl.runs.stored_config import stored_config

# What null meant for these keys under encoding 1.
_FIRST_DEFAULTS: dict[str, Any] = {"channels": (16,), "initial_std": 1.0}
_INPUTS = ("policy_inputs", "critic_inputs")


def inherit_encoding(config: Config, given: Given, resumed: Path | None) -> tuple[Config, str]:
    """The config to train with, and any notice. `resumed` is a folder that may hold its run."""
    if resumed is not None and holds_run(resumed) and (resumed / CONFIG).exists():
        stored = stored_config(resumed)
        outermost = given.env[0] if type(given.env) is tuple else given.env
        if stored.env.id == GIVEN + type(outermost).__name__:  # As format 1 named a wrapped one.
            env = config.env.model_copy(update={"id": stored.env.id})
            config = config.model_copy(update={"env": env})
        return _marking_trained(_as_stored(config, stored), stored, ""), ""
    if config.init_from is not None:
        try:
            source = stored_config(source_folder(config))
            config = _as_source(config, given, source)
            return _marking_trained(config, source, "network.", "algorithm."), ""
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
    fresh = config.model_copy(update={"encoding": EncodingConfig()})
    if config.encoding.version > 1:
        return fresh, ""
    first = (key for key, value in _FIRST_DEFAULTS.items() if config.network[key] == value)
    kept = [f"network.{key}" for key in first]
    config, fresh = config.marked(trained=kept), fresh.marked(trained=kept)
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


def _marking_trained(config: Config, earlier: Config, *blocks: str) -> Config:
    ours, theirs = (flatten(to_plain(each)) for each in (config, earlier))
    same = (key for key in ours.keys() & theirs.keys() if ours[key] == theirs[key])
    return config.marked(trained=[key for key in same if key.startswith(blocks)])


def _as_stored(config: Config, stored: Config) -> Config:
    encoding, keys = stored.encoding, ("id", "params", "wrappers")
    ours, theirs = (to_plain(each)["env"] for each in (config, stored))
    is_other = any(ours[key] != theirs[key] for key in keys)
    if is_other or any(config.network[key] != stored.network[key] for key in _INPUTS):
        # Resuming refuses that change by its key, which says more than what follows from it.
        encoding = encoding.model_copy(update={"inputs": (), "critic_inputs": (), "actions": ()})
    config = _with_encoding(config, encoding)
    if config.evaluation.greedy is None and stored.encoding.version < 3:  # True was the default.
        config = config.model_copy(
            update={"evaluation": config.evaluation.model_copy(update={"greedy": True})}
        )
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
    # The parameters need its numbers, but a new run should not repeat its other faults.
    numbers, network = source.encoding, config.network
    inputs = {key: source.network[key] for key in _INPUTS if network[key] is None}
    if numbers.version < 3:
        env = make_env(config.env, given.env, numbers)
        numbers = env.encoding
        entries = list(map(entry_name, env.spaces.fields))
        if network.policy_inputs is None and any(map(is_privileged, entries)):
            inputs["policy_inputs"] = tuple(entries)  # Its policy read them all.
    encoding = numbers.model_copy(update={"version": 3, "carried": None})
    return config.model_copy(
        update={"encoding": encoding, "network": network.model_copy(update=inputs)}
    )


def _with_encoding(config: Config, encoding: EncodingConfig) -> Config:
    network = config.network
    if encoding.version == 1:
        unset = {key: value for key, value in _FIRST_DEFAULTS.items() if network[key] is None}
        if network.kernels or network.strides:
            unset.pop("channels", None)
        network = network.model_copy(update=unset)
    return config.model_copy(update={"encoding": encoding, "network": network})

"""From a preset, a file or a mapping, with overrides, to a checked `Config`."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.config.algorithms import BUILT_IN, UnimportedConfig
from jaxrl.config.arguments import as_text, unquoted
from jaxrl.config.overrides import parse_grid, parse_overrides
from jaxrl.config.parsing import read_file
from jaxrl.config.presets import preset_names, preset_path
from jaxrl.config.raw import RawConfig, flatten, gather
from jaxrl.config.schema import Config, EnvConfig, Layer
from jaxrl.config.secrets import expand_settings, interpolations
from jaxrl.config.user_algorithms import AlgorithmName, look_up, name_class
from jaxrl.config.validation import validate
from jaxrl.support.components import (
    KEYS,
    NO_OBJECTS,
    Origin,
    UserObjects,
    is_users,
    origin_of,
    passed_name,
)
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.messages import say, warn
from jaxrl.support.redaction import redact

__all__ = ["ConfigSource", "config_name", "flatten", "load_config", "parse_grid", "parse_overrides"]

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

DEFAULT_ALGORITHM = "reinforce"
_SUFFIXES = (".yaml", ".yml", ".json")
# None of these takes text that looks like a number. One that a user registers may.
_IN_GYMNAX = re.compile(
    r"(CartPole|Pendulum|Acrobot|MountainCar(Continuous)?)-v\d|\w+-(bsuite|misc|MinAtar)"
)
_FIRST_KEYS = {
    "env": "id time_limit time_limit_is_terminal workers",
    "algorithm": "name gamma learning_rate schedule max_grad_norm adam_epsilon rollout_steps",
    "network": "kind hidden activation channels memory layer_norm dropout shared initial_std dtype",
    "normalize": "observations rewards",
    "logging": "sinks every_steps info console.interval wandb.mode mlflow.experiment",
    "monitor": "enabled interval flush_interval",
    "evaluation": "every_steps episodes greedy gif",
    "checkpoint": "every_steps every_seconds keep",
    "callbacks": "on_episode on_step",
}


class NamedConfig(dict[str, Any]):
    """A config with no file, and the name that its runs get."""

    def __init__(self, name: str, keys: Mapping[str, Any]) -> None:
        super().__init__(keys)
        self.name = name


def load_config(
    source: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    given: UserObjects = NO_OBJECTS,
    *,
    imports: bool = True,
    upgrade: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Config:
    """Load a preset's name, a file, a mapping or a `Config`. Keys may be dotted or nested.

    Without `imports`, `source` is only data: it can have no variable read, and the keys of an
    algorithm named as `my_module:Name` are taken unchecked. `upgrade` migrates a stored file.
    """
    if overrides is not None and not isinstance(overrides, Mapping):
        raise InputError('overrides must be a mapping, such as {"algorithm.gamma": 0.98}.')
    raw_config = _read(source, upgrade or dict)
    changes = gather(overrides or {}, {(): "override"})
    if "encoding" in changes.values:
        raise InputError(
            "override: jaxrl writes the encoding block itself. To change it, set env.image_layout "
            "or env.image_scale."
        )
    changes.values = expand_settings(changes.values)
    chosen = flatten(changes.values)
    changes.update(gather(naming(given), {}))
    if is_own := imports and not isinstance(source, Config):
        raw_config.values = expand_settings(raw_config.values)
    if is_earlier := upgrade is None and _is_of_earlier_release(raw_config.values):
        raw_config.values.pop("encoding", None)  # A new run reads its environment afresh.
    is_stored = is_earlier or upgrade is not None or not imports
    layers = _layers(source, raw_config.values, is_stored)
    _refuse_replaced(
        {k: x for k, x in flatten(raw_config.values).items() if k in layers} | chosen, given
    )
    for key, value in flatten(changes.values).items():
        # An object that was passed in belongs with the config that was passed beside it.
        layers[key] = Layer.CONFIG if origin_of(str(value)) is Origin.PASSED else Layer.OVERRIDE
    name = _algorithm_name(changes) or _algorithm_name(raw_config) or DEFAULT_ALGORITHM
    try:
        raw_config.algorithm = look_up(name, imports)
    except InputError as error:
        origin = changes if _algorithm_name(changes) else raw_config
        raise origin.error(("algorithm", "name"), str(error)) from error.__cause__
    notice = _drop_other_algorithms_keys(raw_config, changes)
    raw_config.update(changes)
    _refuse_interpolations(raw_config if is_own else changes)
    env = raw_config.values.get("env")
    if isinstance(env, dict) and ":" not in str(env.get("id")) and "params" in env:
        params = as_text(env["params"])
        if _IN_GYMNAX.fullmatch(str(env.get("id", EnvConfig().id))):
            params = unquoted(params)
        env |= gather({"env": {"params": params}}, raw_config.origins).values["env"]
    config = validate(raw_config).marked(layers)
    if notice:
        say(notice)
    return config


def naming(given: UserObjects) -> dict[str, Any]:
    """The overrides that make a config say which objects were passed in."""
    names: dict[str, Any] = {key: passed_name(thing) for key, thing in given.by_key().items()}
    if given.algorithm is not None:
        names["algorithm.name"] = name_class(given.algorithm, names["algorithm.name"])
    if isinstance(count := getattr(given.env, "num_envs", None), int):  # A vector environment.
        names["num_observers"] = count
    return names


def _refuse_replaced(chosen: Mapping[str, Any], given: UserObjects) -> None:
    """One of ours that the user has named, beside an object that would take its place."""
    for argument, default in (("network", "mlp"), ("optimizer", "adam")):
        name = str(chosen.get(key := KEYS[argument], default))
        if getattr(given, argument) is not None and name != default and not is_users(name):
            raise InputError(f"{key}={name} has no effect beside {argument}=. Leave one out.")


def _refuse_interpolations(raw_config: RawConfig) -> None:
    for path in interpolations(raw_config.values):
        raise raw_config.error(
            path,
            f"{redact('.'.join(path))} has a ${{...}} that jaxrl does not resolve. Give the value "
            "itself, or ${env:NAME} for a variable. To keep it as text, write $${ for ${.",
        )


def _is_of_earlier_release(values: dict[str, Any]) -> bool:
    """A file alone has no format version, but a stored one lists every key that there was."""
    keys = flatten(values).keys()
    return "encoding.version" in keys or (
        "encoding" not in values
        and all(
            f"{block}.{key}" in keys for block, own in _FIRST_KEYS.items() for key in own.split()
        )
    )


def _layers(source: ConfigSource, values: dict[str, Any], is_stored: bool) -> dict[str, Layer]:
    if isinstance(source, Config):
        return dict(source._layers)
    flat = flatten(values)
    is_preset = isinstance(source, NamedConfig) or (
        isinstance(source, str) and source in preset_names()
    )
    if isinstance(source, str | os.PathLike) and "encoding" in values:
        folder = Path(source).expanduser().parent
        is_stored |= any((folder / name).is_file() for name in ("run.json", "study.json"))
    return {} if is_stored or is_preset else dict.fromkeys(flat, Layer.CONFIG)


def config_name(source: ConfigSource) -> str:
    """A name for runs of this config, safe as one component of a path."""
    name = source.name if isinstance(source, NamedConfig) else ""
    name = Path(source).stem if isinstance(source, str | os.PathLike) else name
    return re.sub(r"[^\w.-]+", "-", name)[:50].strip(".-") or "run"


def _read(source: ConfigSource, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> RawConfig:
    if isinstance(source, Config):
        values, section = source.model_dump(), type(source.algorithm)
        if section is not UnimportedConfig:
            values["algorithm"]["name"] = AlgorithmName(source.algorithm.name, section)
        return gather(values, {})
    if isinstance(source, Mapping):
        return gather(source, {})
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InputError(f"A config is a preset's name, a file or a mapping, not a {kind}.")
    path = _find(source)
    raw, lines = read_file(path)
    if not isinstance(raw, dict | None):
        raise InputError(f"{path}, line 1: expected `key: value` lines, such as `seed: 0`.")
    if raw is None:
        warn(f"{path} is empty, so it sets no keys.")
    origins = {key: f"{path}, line {line}" for key, line in lines.items()}
    return gather(upgrade(raw or {}), origins | {(): str(path)})


def _find(source: str | os.PathLike[str]) -> Path:
    if isinstance(source, str) and source in preset_names():
        return preset_path(source)
    # Unlike pathlib's, these functions answer for a name too long or odd for the file system.
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.isfile(path / "config.yaml"):  # noqa: PTH113
        raise InputError(f"{path} is a folder. Did you mean {str(path / 'config.yaml')!r}?")
    if source != "" and os.path.exists(path):  # noqa: PTH110
        return path
    neighbours = [
        str(file)
        for suffix in (_SUFFIXES if os.path.isdir(path.parent) else ())  # noqa: PTH112
        for file in path.parent.glob(f"*{suffix}")
    ]
    hint = did_you_mean(str(path), [*neighbours, *preset_names()])
    name = redact(os.fspath(source))
    raise InputError(f"No preset or file is called {name!r}. {hint} `jaxrl presets` lists presets.")


def _algorithm_name(raw_config: RawConfig) -> Any:
    block = raw_config.values.get("algorithm")
    return block.get("name") if isinstance(block, dict) else None


def _drop_other_algorithms_keys(raw_config: RawConfig, changes: RawConfig) -> str:
    """If `changes` picks another algorithm, forget the old one's tuning and return a notice.

    Even a key that both have, such as the learning rate, rarely suits both. The discount stays,
    because it describes the task. A subclass of the old algorithm keeps everything.
    """
    block, new_block = raw_config.values.get("algorithm"), changes.values.get("algorithm")
    if not isinstance(block, dict) or not isinstance(new_block, dict) or "name" not in new_block:
        return ""
    old, new = str(block.get("name") or DEFAULT_ALGORITHM).strip().lower(), raw_config.algorithm
    if old not in BUILT_IN or issubclass(new.section, BUILT_IN[old] | UnimportedConfig):
        return ""
    # In a block that names no algorithm, nothing says that the keys were meant for another.
    if "name" not in block:
        tuned = block.keys() - new.section.model_fields.keys()
    else:
        tuned = block.keys() - {"name", "gamma"}
    fields = BUILT_IN[old].model_fields
    # A misspelt key stays, to be reported.
    dropped = {key: block.pop(key) for key in list(block) if key in tuned and key in fields}
    listing = ", ".join(
        f"{key}={value}"
        for key, value in dropped.items()
        if key not in new_block and value != fields[key].get_default(call_default_factory=True)
    )
    return listing and f"Using {new}'s defaults in place of the settings for {old}: {listing}."

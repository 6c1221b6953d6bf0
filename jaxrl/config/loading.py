"""From a preset, a file or a mapping, with overrides, to a checked `Config`, and back to data."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config.algorithms import BUILT_IN, UnimportedConfig
from jaxrl.config.arguments import as_text, unquoted, with_tags
from jaxrl.config.defaults import DEFAULT_ALGORITHM, chosen_keys
from jaxrl.config.earlier_releases import is_from_earlier_release
from jaxrl.config.parsing import dump_yaml, read_file
from jaxrl.config.presets import preset_names, preset_path
from jaxrl.config.raw import RawConfig, flatten, to_raw_config
from jaxrl.config.schema import Config, EnvConfig, Layer
from jaxrl.config.secrets import expand_settings, interpolations, without_secrets
from jaxrl.config.validation import AlgorithmName, find_algorithm, name_class, validate
from jaxrl.config.variation import overrule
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

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_WAS_REINFORCE = (
    f"With no algorithm.name, the algorithm is {DEFAULT_ALGORITHM}, where it used to be reinforce. "
    "Add algorithm.name=reinforce. CHANGELOG.md has the other earlier defaults."
)
_SUFFIXES = (".yaml", ".yml", ".json")
# gymnax's own environments. None takes text that looks like a number, as a registered one may.
_IN_GYMNAX = re.compile(
    r"(CartPole|Pendulum|Acrobot|MountainCar(Continuous)?)-v\d|\w+-(bsuite|misc|MinAtar)"
)


def load_config(
    source: ConfigSource | None,
    overrides: Mapping[str, Any] | None = None,
    objects: UserObjects = NO_OBJECTS,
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
    changes = _read_overrides(overrides or {})
    chosen = flatten(changes.values)
    if source is None and objects.env is None and "env.id" not in chosen:
        raise InputError(
            'Say what to train, as in env=MyEnv, {"env.id": "Acrobot-v1"} or a preset\'s name.'
        )
    source = {} if source is None else source
    raw_config = _read(source, upgrade or dict)
    changes.update(to_raw_config(naming(objects)))
    # Nothing reads a variable for a config that is only data, or again for one already loaded.
    if reads_variables := imports and not isinstance(source, Config):
        raw_config.values = expand_settings(raw_config.values)
    if is_earlier := upgrade is None and is_from_earlier_release(raw_config.values):
        raw_config.values.pop("encoding", None)  # A new run reads its environment afresh.

    is_stored = is_earlier or upgrade is not None or not imports
    layers = _layers(source, raw_config.values, is_stored)
    written = {key: value for key, value in flatten(raw_config.values).items() if key in layers}
    _refuse_replaced(written | chosen, objects)
    for key, value in flatten(changes.values).items():
        # An object that was passed in belongs with the config that was passed beside it.
        layers[key] = Layer.CONFIG if origin_of(str(value)) is Origin.PASSED else Layer.OVERRIDE

    algorithm = _chosen_algorithm(raw_config, changes, imports)
    notice = _drop_other_algorithms_keys(raw_config, changes, algorithm)
    overrule(raw_config.values.get("env"), changes.values.get("env"))
    raw_config.update(changes)
    _refuse_interpolations(raw_config if reads_variables else changes)
    _simplify_gymnax_params(raw_config)
    given = flatten(raw_config.values)
    if not given.get("algorithm.name"):
        given.pop("algorithm.name", None)
    config = _validated(raw_config, algorithm, "algorithm.name" in given).marked(layers)
    if notice:
        say(notice)
    return config.leaving_out((chosen_keys(algorithm.section) | {"algorithm.name"}) - given.keys())


def _validated(raw_config: RawConfig, algorithm: AlgorithmName, is_named: bool) -> Config:
    try:
        return validate(raw_config, algorithm)
    except InputError as error:
        with suppress(InputError):
            if not is_named and validate(raw_config, find_algorithm("reinforce", False)):
                error.args = (f"{error}\n{_WAS_REINFORCE}",)
        raise


def naming(objects: UserObjects) -> dict[str, Any]:
    """The overrides that make a config say which objects were passed in."""
    names: dict[str, Any] = {key: passed_name(thing) for key, thing in objects.by_key().items()}
    if objects.algorithm is not None:
        names["algorithm.name"] = name_class(objects.algorithm, names["algorithm.name"])
    if isinstance(count := getattr(objects.env, "num_envs", None), int):  # A vector environment.
        names["num_observers"] = count
    return names


def config_name(source: ConfigSource | None, env_id: str = "") -> str:
    """A name for runs of this config, safe as one component of a path."""
    name = env_id.rpartition(":")[2] if source is None else ""
    name = Path(source).stem if isinstance(source, str | os.PathLike) else name
    return re.sub(r"[^\w.-]+", "-", name)[:50].strip(".-") or "run"


def to_plain(config: Config) -> dict[str, Any]:
    """Nested JSON types, with a mark in place of each value that may be a secret."""
    return without_secrets(_plain(config.model_dump()))


def to_yaml(config: Config | dict[str, Any]) -> str:
    """The text of a `config.yaml`. A dict must be one that `to_plain` made."""
    return dump_yaml(config if isinstance(config, dict) else to_plain(config))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return with_tags(float(value)) if isinstance(value, float) else value  # JSON has no infinity.


def _refuse_replaced(chosen: Mapping[str, Any], objects: UserObjects) -> None:
    """Refuse a built-in part that the user chose, if an object would take its place."""
    for argument, default in (("network", "mlp"), ("optimizer", "adam")):
        name = str(chosen.get(key := KEYS[argument], default))
        if getattr(objects, argument) is not None and name != default and not is_users(name):
            raise InputError(f"{key}={name} has no effect beside {argument}=. Leave one out.")
    count = naming(objects).get("num_observers")
    if count and str(asked := chosen.get("num_observers", count)) != str(count):
        raise InputError(
            f"num_observers={asked} has no effect beside a vector of {count} environments, each of "
            "which is an observer. Leave it out."
        )


def _refuse_interpolations(raw_config: RawConfig) -> None:
    for path in interpolations(raw_config.values):
        raise raw_config.error(
            path,
            f"{redact('.'.join(path))} has a ${{...}} that jaxrl does not resolve. Give the value "
            "itself, or ${env:NAME} for a variable. To keep it as text, write $${ for ${.",
        )


def _layers(source: ConfigSource, values: dict[str, Any], is_stored: bool) -> dict[str, Layer]:
    """The keys that the user wrote. Those of a preset or of a stored file are not the user's."""
    if isinstance(source, Config):
        return dict(source._layers)
    flat = flatten(values)
    is_preset = isinstance(source, str) and source in preset_names()
    if isinstance(source, str | os.PathLike) and "encoding" in values:
        folder = Path(source).expanduser().parent
        is_stored |= any((folder / name).is_file() for name in ("run.json", "study.json"))
    return {} if is_stored or is_preset else dict.fromkeys(flat, Layer.CONFIG)


def _read(source: ConfigSource, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> RawConfig:
    if isinstance(source, Config):
        values, section = source.model_dump(), type(source.algorithm)
        if section is not UnimportedConfig:
            values["algorithm"]["name"] = AlgorithmName(source.algorithm.name, section)
        if "algorithm.name" in source.left_out:  # Another algorithm has defaults of its own.
            values["algorithm"] = source.algorithm.model_dump(exclude_unset=True)
        for block, _, name in (key.rpartition(".") for key in source.left_out):
            (values[block] if block else values).pop(name, None)
        return to_raw_config(values)
    if isinstance(source, Mapping):
        return to_raw_config(source)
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
    return to_raw_config(upgrade(raw or {}), origins | {(): str(path)})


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


def _read_overrides(overrides: Mapping[str, Any]) -> RawConfig:
    changes = to_raw_config(overrides, {(): "override"})
    if "encoding" in changes.values:
        raise InputError(
            "override: jaxrl writes the encoding block itself. To change it, set env.image_layout "
            "or env.image_scale."
        )
    changes.values = expand_settings(changes.values)
    return changes


def _simplify_gymnax_params(raw_config: RawConfig) -> None:
    """An environment that is named by a bare id gets plain values, with no Python types kept."""
    env = raw_config.values.get("env")
    if not isinstance(env, dict) or "params" not in env:
        return
    env_id = str(env.get("id", EnvConfig.model_fields["id"].default))
    if not is_users(env_id):  # With a suite's prefix, an id counts as the user's.
        params = as_text(env["params"])
        params = unquoted(params) if _IN_GYMNAX.fullmatch(env_id) else params
        env |= to_raw_config({"env": {"params": params}}, raw_config.origins).values["env"]


def _chosen_algorithm(raw_config: RawConfig, changes: RawConfig, imports: bool) -> AlgorithmName:
    for origin in (changes, raw_config):
        block = origin.values.get("algorithm")
        if isinstance(block, dict) and block.get("name"):
            try:
                return find_algorithm(block["name"], imports)
            except InputError as error:
                raise origin.error(("algorithm", "name"), str(error)) from error.__cause__
    return find_algorithm(DEFAULT_ALGORITHM, imports)


def _drop_other_algorithms_keys(
    raw_config: RawConfig, changes: RawConfig, new: AlgorithmName
) -> str:
    """If `changes` picks another algorithm, forget the old one's tuning and return a notice.

    Even a key that both have, such as the learning rate, rarely suits both. The discount stays,
    because it describes the task. A subclass of the old algorithm keeps everything.
    """
    block, new_block = raw_config.values.get("algorithm"), changes.values.get("algorithm")
    if not isinstance(block, dict) or not isinstance(new_block, dict) or "name" not in new_block:
        return ""
    old = str(block.get("name") or DEFAULT_ALGORITHM).strip().lower()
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

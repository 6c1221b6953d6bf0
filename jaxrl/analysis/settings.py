"""The settings that tell one run from another, whichever release stored it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jaxrl.config.algorithms import BUILT_IN
from jaxrl.config.fields import Role, Section
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, has_role
from jaxrl.runs.reader import CONFIG, StoredRun
from jaxrl.support.components import (
    shown_name,
)

CODE = "code."
# These change neither what is learned nor how it is scored.
_IGNORED = ("seed", "evaluation.gif")
_IGNORED_BLOCKS = ("logging", "monitor", "checkpoint")


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]
    """By dotted key. A key that is newer than the run has its default."""
    seed: int | None
    encoding: dict[str, Any]
    """It follows from the environment and the other keys, so only its version is a setting."""
    records_code: bool


def read_settings(path: Path, manifest: dict[str, Any]) -> Settings:
    """Nothing that the config names is imported."""
    if not (path / CONFIG).exists():  # A run can die before it has written one.
        return Settings({}, None, {}, records_code=True)
    config, is_ours = StoredRun(path).plain_config, manifest.get("kind") != "logger"
    seed, encoding = config.get("seed"), _mapping(config.pop("encoding", None) if is_ours else None)
    values = flatten({key: value for key, value in config.items() if key not in _IGNORED_BLOCKS})
    if is_ours:
        values = _defaults(str(values.get("algorithm.name"))) | values
        for key, value in encoding.items():
            if value not in (None, []) and not has_role(f"encoding.{key}", Role.INCIDENTAL):
                values[f"encoding.{key}"] = value
        if values["evaluation.greedy"] is None:
            values["evaluation.greedy"] = True
    values |= {CODE + key: value for key, value in _mapping(manifest.get("code")).items()}
    # The config has only the latest value of a key that changed on resuming.
    changes = manifest.get("changes")
    for change in map(_mapping, reversed(changes) if isinstance(changes, list) else ()):
        if change.get("step") and (key := str(change.get("key"))).startswith(("algorithm.", CODE)):
            values[f"{key}_at_start"] = change.get("from")
    for key in _IGNORED:
        values.pop(key, None)
    return Settings(values, seed if isinstance(seed, int) else None, encoding, "code" in manifest)


def sort_alike(runs: Sequence[Settings]) -> list[list[int]]:
    """The indices of runs that differ only by seed. The first of each has the fullest record."""
    # By what their release left out, from nothing to most.
    by_release: dict[tuple[bool, bool], Any] = defaultdict(lambda: defaultdict(list))
    for index, run in enumerate(runs):
        release = not run.records_code, run.values.get("encoding.version") == 1
        by_release[release][_summary(run.values)].append(index)
    groups: list[list[int]] = []
    for _, found in sorted(by_release.items()):
        example, fuller = runs[next(iter(found.values()))[0]], defaultdict(list)
        for group in groups:
            fuller[_summary(_as_stored_like(example, runs[group[0]]))].append(group)
        for summary, indices in found.items():
            if len(fuller[summary]) == 1:
                fuller[summary][0] += indices
            else:
                groups.append(indices)
    return groups


def _summary(values: dict[str, Any]) -> frozenset[Any]:
    return frozenset(zip(values, map(identity, values.values()), strict=True))


def _as_stored_like(old: Settings, new: Settings) -> dict[str, Any]:
    """What the release that stored `old` would have stored for a run that trains as `new` does."""
    values, encoding = dict(new.values), new.encoding
    if not old.records_code:
        values = {key: value for key, value in values.items() if not key.startswith(CODE)}
    if (old.values.get("encoding.version"), values.get("encoding.version")) != (1, 2):
        return values
    scales, axes, centres, units = (
        set(encoding.get(key) or ())
        for key in ("scales", "image_axes", "action_centres", "action_units")
    )
    convolves = values.get("network.kind") == "cnn"
    reads_actions_alike = centres <= {0} and (units <= {1} or not encoding.get("scaled_means"))
    if scales <= {1, 255} and not (convolves and any(axes)) and reads_actions_alike:
        values["encoding.version"] = 1
        if values.get("network.initial_std") is None and units <= {1}:
            values["network.initial_std"] = 1.0
        # Today's default is the old one on small grids, and larger for pixels.
        if values.get("network.channels") is None and (not convolves or scales <= {1}):
            values["network.channels"] = [16]
    return values


def differing_keys(settings: Iterable[dict[str, Any]]) -> list[str]:
    """The keys on which they disagree, the most telling first."""
    settings = list(settings)
    first = ("env.id", "algorithm.name", "network.kind")
    keys = sorted(
        {key for each in settings for key in each},
        key=lambda key: (*(key != x for x in first), is_fingerprint(key), CODE in key, key),
    )
    return [key for key in keys if len({value_of(each, key) for each in settings}) > 1]


def name_settings(settings: Sequence[dict[str, Any]], most_keys: int) -> list[str]:
    """Name each by the keys that set it apart. Of over `most_keys`, only enough for that stay."""
    keys = differing_keys(settings)
    plain = [key for key in keys if not is_fingerprint(key)]
    kept: list[str] = []
    distinct, rows = 1, [()] * len(settings)
    for key in keys:
        longer = [(row, value_of(each, key)) for row, each in zip(rows, settings, strict=True)]
        if len(set(longer)) > distinct or (len(plain) <= most_keys and key in plain):
            kept.append(key)
            distinct, rows = len(set(longer)), longer  # type: ignore[assignment]
    endings = Counter(key.rpartition(".")[2] for key in kept)

    def part(key: str, value: Any) -> str:
        ending, text = key.rpartition(".")[2], shown_name(show_value(value))
        if key in ("algorithm.name", "env.id"):
            return text
        return f"{ending if endings[ending] == 1 and key in plain else key}={text}"

    return [", ".join(part(key, each[key]) for key in kept if key in each) for each in settings]


def is_fingerprint(key: str) -> bool:
    return key.startswith(CODE) and key.count(".") == 1


def identity(value: Any) -> tuple[Any, ...]:
    """A hashable form that sorts any values together, numbers by size. 1 is 1.0 but not true."""
    if type(value) in (int, float) and value == value:
        return 0, value
    if isinstance(value, dict):
        return 3, tuple(sorted((str(key), identity(item)) for key, item in value.items()))
    if isinstance(value, list):
        return 2, tuple(map(identity, value))
    return 1, repr(value)


def value_of(settings: dict[str, Any], key: str) -> tuple[Any, ...]:
    return identity(settings[key]) if key in settings else ()


def show_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


@cache
def _defaults(algorithm: str) -> dict[str, Any]:
    def of(section: type[Section]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, field in section.model_fields.items():
            kind = BUILT_IN.get(algorithm) if key == "algorithm" else field.annotation
            if isinstance(kind, type) and issubclass(kind, Section):
                block[key] = {} if key in (*_IGNORED_BLOCKS, "encoding") else of(kind)
            elif kind is not None:
                value = field.get_default(call_default_factory=True)
                block[key] = list(value) if isinstance(value, tuple) else value
        return block

    return flatten(of(Config))

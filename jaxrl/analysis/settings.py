"""The settings that tell one run from another, and names made from them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jaxrl.config.algorithms import BUILT_IN
from jaxrl.config.fields import Role, Section
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, Convention, has_role
from jaxrl.runs.reader import CONFIG, StoredRun
from jaxrl.support.components import (
    shown_name,
)

CODE = "code."
ENCODING = "encoding"
"""A setting that is "old" for a run with one of `OLD_ENCODING`, and otherwise "current"."""
OLD_ENCODING = (
    Convention.BYTE_IMAGES,
    Convention.INT32_OBSERVATIONS,
    Convention.ONE_MASK_NAME,
    Convention.DECLARED_LIMIT,
)
"""The conventions by which a run reads its environment in another way than a new run does."""


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]
    """By dotted key. A key that is newer than the run has its default."""
    seed: int | None = None
    conventions: tuple[str, ...] = ()


def read_settings(run: StoredRun) -> Settings:
    """What makes up a run's identity: its config, its user's code, and changes on resuming."""
    if not (run.path / CONFIG).exists():  # A run can die before it has written one.
        return Settings({})
    config = dict(run.plain_config)
    encoding = {} if run.is_from_logger else _mapping(config.pop("encoding", None))
    conventions = tuple(map(str, _sequence(encoding.get("conventions"))))
    values = flatten({key: value for key, value in config.items() if _identifies(key)})
    if not run.is_from_logger:
        values = _defaults(str(values.get("algorithm.name"))) | values
        values[ENCODING] = "old" if set(conventions) & set(OLD_ENCODING) else "current"
        # The rest of the encoding follows from the environment and the other keys.
        values |= {f"encoding.{x}": encoding.get(x) or [] for x in ("privileged", "carried")}
        if values["evaluation.greedy"] is None:
            values["evaluation.greedy"] = True
    values |= {CODE + key: value for key, value in _mapping(run.manifest.get("code")).items()}
    # The config has only the latest value of a key that changed on resuming.
    for change in map(_mapping, reversed(_sequence(run.manifest.get("changes")))):
        if change.get("step") and (key := str(change.get("key"))).startswith(("algorithm.", CODE)):
            values[f"{key}_at_start"] = change.get("from")
    values = {key: value for key, value in values.items() if _identifies(key)}
    seed = config.get("seed")
    return Settings(values, seed if isinstance(seed, int) else None, conventions)


@cache
def _identifies(key: str) -> bool:
    return not has_role(key, Role.INCIDENTAL)


def sort_alike(runs: Sequence[Settings]) -> list[list[int]]:
    """The indices of the runs, in lists that differ only by seed."""
    alike = defaultdict(list)
    for index, run in enumerate(runs):
        alike[frozenset((key, comparable(x)) for key, x in run.values.items())].append(index)
    return list(alike.values())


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
    """Name each by the keys that set it apart.

    If more than `most_keys` differ, only as many are kept as it takes to tell them apart.
    """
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


def comparable(value: Any) -> tuple[Any, ...]:
    """A hashable form that sorts any values together, numbers by size. 1 is 1.0 but not true."""
    if type(value) in (int, float) and value == value:
        return 0, value
    if isinstance(value, dict):
        return 3, tuple(sorted((str(key), comparable(item)) for key, item in value.items()))
    if isinstance(value, list):
        return 2, tuple(map(comparable, value))
    return 1, repr(value)


def value_of(settings: dict[str, Any], key: str) -> tuple[Any, ...]:
    return comparable(settings[key]) if key in settings else ()


def show_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


@cache
def _defaults(algorithm: str) -> dict[str, Any]:
    """By dotted key, for a config with this algorithm."""

    def of(section: type[Section]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, field in section.model_fields.items():
            kind = BUILT_IN.get(algorithm) if key == "algorithm" else field.annotation
            if isinstance(kind, type) and issubclass(kind, Section):
                block[key] = of(kind)
            elif kind is not None:
                value = field.get_default(call_default_factory=True)
                block[key] = list(value) if isinstance(value, tuple) else value
        return block

    defaults = of(Config)
    return flatten(
        {key: x for key, x in defaults.items() if key != "encoding" and _identifies(key)}
    )

"""Nested settings not yet checked against the schema, and where each came from."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from pydantic import BaseModel

from jaxrl.config.parsing import MAX_DEPTH, MAX_VALUES, KeyPath
from jaxrl.config.secrets import redact
from jaxrl.errors import InputError


@dataclass
class RawConfig:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)  # "my.yaml, line 3" or "override"
    algorithm: Any = None
    """Its `AlgorithmName`, once that has been looked up."""

    def describe(self, path: KeyPath, problem: str) -> str:
        """Put the origin of the key, or else of the block around it, before `problem`."""
        for length in range(len(path), -1, -1):
            if origin := self.origins.get(path[:length]):
                return f"{origin}: {problem}"
        return problem

    def error(self, path: KeyPath, problem: str) -> InputError:
        return InputError(self.describe(path, problem))

    def update(self, overrides: "RawConfig") -> None:
        """Merge blocks key by key. Any other value, null included, replaces what was there."""

        def merge(old: dict[str, Any], new: dict[str, Any], path: KeyPath) -> None:
            for key, value in new.items():
                if isinstance(value, dict) and isinstance(old.get(key), dict):
                    merge(old[key], value, (*path, key))
                else:
                    old[key] = value
                    self.origins[*path, key] = "override"

        merge(self.values, overrides.values, ())


def gather(raw: Mapping[Any, Any], origins: Mapping[KeyPath, str]) -> RawConfig:
    """Copy `raw` into plain types with dotted keys nested. `origins` is keyed as `raw` is."""
    raw_config = RawConfig(origins={(): origins.get((), "")})
    visited = count(1)

    def plain(value: Any, raw_path: KeyPath, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            raise raw_config.error(path, f"{path[0]} is nested over {MAX_DEPTH} levels deep.")
        if next(visited) > MAX_VALUES:
            raise raw_config.error(path, f"{path[0]} holds over {MAX_VALUES:,} values. Use fewer.")
        if isinstance(value, BaseModel):
            value = value.model_dump()
        elif hasattr(value, "tolist") and not isinstance(value, type):  # NumPy and JAX
            value = value.tolist()
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, Mapping):
            block: dict[str, Any] = {}
            for key, item in value.items():
                parts = tuple(str(key).split("."))
                if origin := origins.get((*raw_path, key)):
                    for length in range(1, len(parts) + 1):
                        raw_config.origins.setdefault(path + parts[:length], origin)
                    raw_config.origins[path + parts] = origin
                item = plain(item, (*raw_path, key), path + parts)
                for part in reversed(parts[1:]):
                    item = {part: item}
                insert(block, (*path, parts[0]), item)
            return block
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [plain(v, (*raw_path, str(i)), (*path, str(i))) for i, v in enumerate(value)]
        if isinstance(value, float) and math.isnan(value):
            raise raw_config.error(path, f"{'.'.join(path)} is NaN. Give it a number.")
        if value is None or isinstance(value, bool | int | float | str):
            return value
        problem = f"{'.'.join(path)} is a {type(value).__name__}, which a config cannot store."
        raise raw_config.error(path, f"{problem} Use numbers, text, lists and mappings.")

    def insert(block: dict[str, Any], path: KeyPath, value: Any) -> None:
        key = path[-1]
        if key not in block:
            block[key] = value
        elif isinstance(value, dict) and isinstance(block[key], dict):
            for inner, item in value.items():
                insert(block[key], (*path, inner), item)
        else:
            raise raw_config.error(path, f"duplicate key {redact('.'.join(path))}.")

    raw_config.values = plain(raw, (), ())
    return raw_config


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Give each value a dotted key. Lists stay values, and empty blocks vanish."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[str(key)] = value
    return flat

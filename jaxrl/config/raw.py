"""Nested settings not yet checked against the schema, and where each came from."""

import math
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from pydantic import BaseModel

from jaxrl.config import arguments
from jaxrl.config.parsing import MAX_DEPTH, KeyPath, Text
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import redact

_MOST_BITS = 14_000  # Python refuses to print an integer of over 4,300 digits.
_INFINITIES = [arguments.with_tags(end) for end in (math.inf, -math.inf)]


@dataclass
class RawConfig:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)  # "my.yaml, line 3" or "override"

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

        def merge(old: dict[Any, Any], new: dict[Any, Any], path: KeyPath) -> None:
            by_spelling = {str(key): key for key in old}  # `prices.0=2` changes the key 0.
            for key, value in new.items():
                key = key if key in old else by_spelling.get(key, key)
                if isinstance(value, dict) and isinstance(old.get(key), dict):
                    merge(old[key], value, (*path, str(key)))
                else:
                    old[key] = value
                    self.origins[*path, str(key)] = "override"

        merge(self.values, overrides.values, ())


def to_raw_config(raw: Mapping[Any, Any], origins: Mapping[KeyPath, str] = {}) -> RawConfig:
    """Copy `raw` into plain types with dotted keys nested. `origins` is keyed as `raw` is.

    The arguments of an environment keep the types and keys that Python gave them.
    """
    raw_config = RawConfig(origins={(): origins.get((), "")})
    # The size of the config as a file spells it, and of what its ranges and arrays stand for.
    written, expanded = arguments.Tally(), arguments.Tally()

    def plain(value: Any, raw_path: KeyPath, path: KeyPath) -> Any:
        check_depth(path)
        try:
            written.add(1, len(value) if isinstance(value, str) else 0)
            return copied(value, raw_path, path)
        except arguments.TooLarge as limit:
            key = redact(".".join(takewhile(lambda part: not part.isdigit(), path)))
            problem = f"{key or 'A key'} takes the config to {limit}. Use fewer."
            raise raw_config.error(path, problem) from None

    def check_depth(path: KeyPath) -> None:
        if len(path) > MAX_DEPTH:
            problem = f"{path[0]} is nested over {MAX_DEPTH} levels deep."
            raise raw_config.error(path[: MAX_DEPTH + 1], problem)

    def copied(value: Any, raw_path: KeyPath, path: KeyPath) -> Any:
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise raw_config.error(path, f"{redact('.'.join(path))} is too large a number.")
        if arguments.is_argument(path):
            if arguments.is_tagged(value) or not _is_plain(value):
                return exact(value, raw_path, path)
        elif arguments.is_tagged(value) and value in _INFINITIES:
            return arguments.without_tags(value)
        elif isinstance(value, BaseModel):
            value = value.model_dump()
        elif hasattr(value, "tolist") and not isinstance(value, type):  # NumPy and JAX
            arguments.Tally().add_contents(value)
            value = value.tolist()
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, Mapping):
            block: dict[Any, Any] = {}
            for key, item in value.items():
                keys = nested_keys(key, path)
                parts = tuple(map(str, keys))
                written.add(0, sum(map(len, parts)))
                check_depth(path + parts)
                if origin := origins.get((*raw_path, key)):
                    for length in range(1, len(parts) + 1):
                        raw_config.origins.setdefault(path + parts[:length], origin)
                    raw_config.origins[path + parts] = origin
                item = plain(item, (*raw_path, key), path + parts)
                for part in reversed(keys[1:]):
                    item = {part: item}
                insert(block, keys[0], item, path)
            return block
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [plain(v, (*raw_path, str(i)), (*path, str(i))) for i, v in enumerate(value)]
        if isinstance(value, float) and math.isnan(value):
            raise raw_config.error(path, f"{'.'.join(path)} is NaN. Give it a number.")
        if value is None or isinstance(value, bool | int | float | str):
            return value
        advice = "Use numbers, text, lists and mappings."
        if callable(value):
            advice = 'Name it as "my_module:name", or as "__main__:name" in a script or a notebook.'
        raise unstorable(type(value).__name__, path, advice)

    def exact(value: Any, raw_path: KeyPath, path: KeyPath) -> Any:
        """Copy an argument by way of its tags, so that it equals what a stored config gives."""
        nonlocal expanded
        try:
            arguments.Tally().add_contents(value)
            tagged = value if arguments.is_tagged(value) else arguments.with_tags(value)
        except (TypeError, RecursionError) as error:
            advice = (
                "Use numbers, text, paths, arrays, lists, tuples, sets and dicts, or pass a "
                "function that makes the environment as env=."
            )
            raise unstorable(str(error), path, advice) from None
        before = copy(expanded)
        plain(list(tagged.values()), raw_path, path)  # The stored file must keep to the limits.
        expanded = before  # Any tags within are about to be counted again.
        try:
            return arguments.without_tags(tagged, expanded)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise raw_config.error(path, f"{'.'.join(path)} cannot be read: {error}.") from None

    def nested_keys(key: Any, path: KeyPath) -> list[Any]:
        if not arguments.is_argument(path):
            is_wrapper = path[:2] == ("env", "wrappers") and len(path) <= 3
            return [str(key)] if is_wrapper else str(key).split(".")
        if not isinstance(key, str):
            return [plain(key, path, path)]
        if not key.startswith(arguments.TAG):
            return list(str(key).split(".")) if isinstance(key, Text) else [str(key)]
        try:
            untagged = arguments.untagged_key(key, expanded)
            hash(untagged)  # A list cannot be a key.
            return [untagged]
        except (TypeError, ValueError, LookupError, OverflowError, RecursionError):
            raise raw_config.error(path, f"{'.'.join(path)} has a key with a broken tag.") from None

    def unstorable(kind: str, path: KeyPath, advice: str) -> InputError:
        problem = f"{'.'.join(path)} holds a {kind}, which a config cannot store."
        return raw_config.error(path, f"{problem} {advice}")

    def insert(block: dict[Any, Any], key: Any, value: Any, above: KeyPath) -> None:
        path = (*above, str(key))
        if key not in block:
            block[key] = value
        elif isinstance(value, dict) and isinstance(block[key], dict):
            for inner, item in value.items():
                insert(block[key], inner, item, path)
        else:
            raise raw_config.error(path, f"duplicate key {redact('.'.join(path))}.")

    raw_config.values = plain(raw, (), ())
    return raw_config


def _is_plain(value: Any) -> bool:
    is_scalar = value is None or type(value) in (bool, int, float, str)
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple | range)
    return is_scalar or is_list or isinstance(value, Mapping)


def flatten(nested: Mapping[str, Any], above: KeyPath = ()) -> dict[str, Any]:
    """Give each value a dotted key. Lists stay values, and empty blocks vanish.

    An environment's argument stays whole where dotted keys could not rebuild it.
    """
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        path = (*above, *str(key).split("."))
        is_block = isinstance(value, Mapping) and not arguments.is_tagged(value)
        if is_block and (not arguments.is_argument(path) or _can_dot(value)):
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value, path).items()}
        else:
            flat[str(key)] = value
    return flat


def _can_dot(block: Mapping[Any, Any]) -> bool:
    return bool(block) and all(
        isinstance(key, str) and "." not in key and not key.startswith(arguments.TAG)
        for key in block
    )

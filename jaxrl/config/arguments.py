"""The values that a config hands on to an environment, which keep their Python types.

YAML and JSON have no tuple, array or key that is not text. A stored config spells those with
tags, as in `goal: {"py:tuple": [3, 3]}`, and everything else plainly.
"""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

from jaxrl.config.parsing import MAX_BYTES, MAX_VALUES, KeyPath, Text, parse_scalar

TAG = "py:"
_TEXT_KEY = f"{TAG}'"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TAGS = {f"{TAG}{name}" for name in (*_COLLECTIONS, "str", "float", "range", "path", "numpy")}
_DTYPE = re.compile(r"bool|str|u?int(8|16|32|64)|float(16|32|64)")


class TooLarge(Exception):
    """Says which limit was passed, as in "over 10,000 values"."""


class Tally:
    """Counts values before they are built or copied, as a few bytes can stand for billions."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def add(self, values: int, characters: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES:
            raise TooLarge(f"over {MAX_VALUES:,} values")
        if self._characters > MAX_BYTES:
            raise TooLarge(f"over {MAX_BYTES:,} characters")

    def add_contents(self, value: Any) -> None:
        """Count all that `value` holds, at any depth."""
        if isinstance(value, str):
            self.add(0, len(value))
        elif isinstance(value, range):
            self.add(len(value[: MAX_VALUES + 1]))  # `len` cannot count every range.
        elif hasattr(value, "tolist") and isinstance(getattr(value, "shape", None), tuple):
            # An array with no values still becomes a list for each row.
            self.add(math.prod(max(side, 1) for side in value.shape))
        elif isinstance(value, dict | list | tuple | set | frozenset):
            self.add(len(value))
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                self.add_contents(item)


def with_values(params: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `env.params` with these dotted keys set."""
    changed = dict(params)
    for name, value in values.items():
        key, _, rest = name.partition(".")
        inner = changed[key] if isinstance(changed.get(key), Mapping) else {}
        changed[key] = with_values(inner, {rest: value}) if rest else value
    return changed


def is_argument(path: KeyPath) -> bool:
    """Whether this is an argument of an environment or a wrapper, or lies within one."""
    depth = {("env", "params"): 3, ("evaluation", "scenarios"): 4, ("env", "wrappers"): 5}
    return len(path) >= depth.get(path[:2], math.inf)  # type: ignore[arg-type]


def unquoted(value: Any) -> Any:
    """Turn text that spells a number or a boolean into one. Text such as "007" stays text."""
    if isinstance(value, dict):
        return {key: unquoted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [unquoted(item) for item in value]
    if not isinstance(value, str):
        return value
    meant = parse_scalar(value)
    is_number = type(meant) in (int, float) and not re.match(r"0[\dx]", value)
    return meant if is_number or value.lower() in ("true", "false") else str(value)


def as_text(value: Any) -> Any:
    """The value as a file without tags would have held it: with lists, and text for keys."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {Text(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, PurePath) else value


def with_tags(value: Any) -> Any:
    """Plain JSON from which `without_tags` makes an equal value of the same types."""
    kind = type(value)
    if value is None or kind in (bool, int):
        return value
    if kind is float:
        return value if math.isfinite(value) else {f"{TAG}float": str(value)}
    if kind is str:
        # The tag tells "7203" from 7203 in a report's labels and the names of a study's folders.
        return value if unquoted(value) == value else {f"{TAG}str": value}
    if kind is list:
        return [with_tags(item) for item in value]
    if kind is dict:
        return {_tagged_key(key): with_tags(item) for key, item in value.items()}
    if kind in _COLLECTIONS.values():
        items = value if kind is tuple else sorted(value, key=repr)
        return {f"{TAG}{kind.__name__}": [with_tags(item) for item in items]}
    if kind is range:
        return {f"{TAG}range": [value.start, value.stop, value.step]}
    if isinstance(value, Path):
        return {f"{TAG}path": str(value)}
    if hasattr(value, "__array_namespace__"):
        dtype = "str" if value.dtype.kind == "U" else value.dtype.name
        if _DTYPE.fullmatch(dtype):
            shape = None if kind is value.dtype.type else list(value.shape)  # None: a scalar.
            values = with_tags(value.ravel().tolist())
            return {f"{TAG}numpy": {"dtype": dtype, "shape": shape, "values": values}}
    raise TypeError(kind.__name__)


def is_tagged(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in _TAGS


def without_tags(value: Any, tally: Tally | None = None) -> Any:
    """`tally` counts what ranges and arrays stand for, beyond the values that spell them."""
    tally = tally or Tally()
    if isinstance(value, list):
        return [without_tags(item, tally) for item in value]
    if not isinstance(value, Mapping):
        return str(value) if isinstance(value, str) else value
    if not is_tagged(value):
        return {untagged_key(key, tally): without_tags(item, tally) for key, item in value.items()}
    ((tag, content),) = value.items()
    name, content = tag.removeprefix(TAG), without_tags(content, tally)
    if name == "range":
        tally.add_contents(span := range(*content))
        return span
    if name == "numpy":
        return _array(content, tally)
    if name in _COLLECTIONS and isinstance(content, str):
        tally.add(len(content))
    elif name == "str" and isinstance(content, Collection) and not isinstance(content, str):
        raise ValueError(f"{tag} takes text")  # Nested, each would double the last one's quoting.
    return (_COLLECTIONS | {"str": str, "float": float, "path": Path})[name](content)


def _array(content: Any, tally: Tally) -> Any:
    if not _DTYPE.fullmatch(content["dtype"]):
        raise ValueError("an array must hold numbers or text")
    import numpy as np

    if content["dtype"] == "str":  # Each entry takes the room of the longest.
        entries = np.array(content["values"], object).ravel()
        tally.add(0, len(entries) * max((len(str(entry)) for entry in entries), default=0))
    array = np.array(content["values"], content["dtype"])
    array = array[0] if content["shape"] is None else array.reshape(content["shape"])
    if not array.size:
        tally.add_contents(array)
    return array


def untagged_key(key: str, tally: Tally) -> Any:
    if key.startswith(_TEXT_KEY):
        return key.removeprefix(_TEXT_KEY)
    if not key.startswith(TAG):
        return str(key)
    tally.add_contents(spelled := json.loads(key.removeprefix(TAG)))
    return without_tags(spelled, tally)


def _tagged_key(key: Any) -> str:
    if type(key) is not str:
        return TAG + json.dumps(with_tags(key))
    # In a file, a dot would nest the key and `<<` would merge its value.
    return _TEXT_KEY + key if "." in key or key == "<<" or key.startswith(TAG) else key

"""Secrets in a config: references to variables, and marks where a value was left out.

A `Config` holds both as they are written. `reveal` reads them just as a value is handed to the
code that needs it, so nothing that stores or sends a config ever has a variable's value.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

from jaxrl.config.algorithms import BUILT_IN
from jaxrl.config.arguments import is_tagged, without_tags
from jaxrl.config.parsing import KeyPath
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import (
    holds_secret,
    is_secret,
    looks_random,
    note_private,
    note_secret,
    redact,
)

LEFT_OUT = "${left_out}"
USERS_DATA = ("env", "params")
"""The `path` for `without_secrets` when the data is the user's own, as a `Logger`'s config is."""
_MARK = re.compile(r"\$\{left_out(:[0-9a-f]+)?\}")
# A second dollar sign in front keeps any `${` as text.
_REFERENCE = re.compile(r"\$(\$)\{|\$\{env:(?:([A-Za-z_]\w*)\})?")
_INTERPOLATION = re.compile(r"(?<!\$)\$\{(?!env:)")
_DIGEST_NAME = re.compile(r"(?i)(commit|sha\d*|hash|revision|checksum|digest)$")
_OUR_ALGORITHM_KEYS = {key for section in BUILT_IN.values() for key in section.model_fields}
_DASHBOARD_KEYS = ("project", "entity", "tags", "tracking_uri", "experiment")


def reveal(value: Any, key: str) -> Any:
    """The value of a config's `key` as code is to get it, with each variable read."""
    for text in _named_beside(value):
        note_secret(text)
    if type(value) is dict:
        return {name: reveal(item, f"{key}.{name}") for name, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(reveal(item, key) for item in value)
    if not isinstance(value, str):
        return value
    if _MARK.fullmatch(value):
        override = "env.wrappers" if key.startswith("env.wrappers") else key
        raise InputError(
            f"{key} was left out of the stored config, as it may be a secret. Give {override} "
            "again "
            "as an override. If you give such a value as ${env:NAME}, every later command reads it "
            "from that variable."
        )
    text = _expand(value, key, is_secret=True)
    if variables_in(value):
        return text
    if _may_be_secret(tuple(key.split(".")), value):
        note_secret(text)
    elif key.startswith("logging.options."):
        note_private(text)
    return text


def reveal_section(section: Any, key: str) -> Any:
    """A block of the config, with each of its keys revealed."""
    return section.model_copy(update={name: reveal(x, f"{key}.{name}") for name, x in section})


def expand_settings(value: Any, path: KeyPath = ()) -> Any:
    """Read the variables that stand for a number or for one of jaxrl's names.

    Those are no secrets, and a run could not be opened without them.
    """
    if _is_free_text(path):
        return value
    if isinstance(value, dict):
        return {key: expand_settings(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [expand_settings(item, (*path, str(i))) for i, item in enumerate(value)]
    if isinstance(value, str) and _REFERENCE.search(value):
        return _expand(value, ".".join(path), is_secret=False)
    return value


def interpolations(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The keys whose text has a `${...}` that was meant for another tool, such as Hydra."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from interpolations(item, (*path, str(key)))
    elif isinstance(value, list | tuple | set | frozenset):
        for index, item in enumerate(value):
            yield from interpolations(item, (*path, str(index)))
    elif isinstance(value, str) and _INTERPOLATION.search(value) and not _MARK.fullmatch(value):
        yield path


def variables_in(text: str) -> dict[str, str | None]:
    return {name: os.environ.get(name) for _, name in _REFERENCE.findall(text) if name}


def is_reference(text: str) -> bool:
    """Whether all of it is read from one variable."""
    return bool((match := _REFERENCE.fullmatch(text)) and match[2] and not match[1])


def is_withheld(value: Any) -> bool:
    """Whether a stored config has a mark or a reference here, in place of the value."""
    return isinstance(value, str) and bool(_MARK.fullmatch(value) or variables_in(value))


def without_secrets(value: Any, path: KeyPath = ()) -> Any:
    """Plain data with a mark in place of each value that may be a secret.

    `path` is its key in a jaxrl config.
    """
    if not _is_free_text(path) and not isinstance(value, Mapping | list | tuple):
        return redact(value) if isinstance(value, str) else value
    if isinstance(value, str) and _MARK.fullmatch(value):
        return value
    if _is_free_text(path) and _may_be_secret(path, value):
        return _mark(path, value)
    if is_tagged(value):  # A mark inside it would come back as a path or in an array.
        ((tag, content),) = value.items()
        if tag == "py:numpy":
            content = content["values"]
        is_unmarked = json.dumps(without_secrets(content, path)) == json.dumps(content)
        return dict(value) if is_unmarked else _mark(path, value)
    if isinstance(value, Mapping):
        return {key: without_secrets(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, (*path, str(i))) for i, item in enumerate(value)]
    if isinstance(value, str) and path[:2] == ("logging", "options") and not is_withheld(value):
        return LEFT_OUT  # No list of names could tell which of a sink's options are secrets.
    return value


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def _is_free_text(path: KeyPath) -> bool:
    """Whether jaxrl only hands this key on, to the user's code or to a service."""
    match path:
        case ("env", "params", _, *_) | ("env", "wrappers", _, _, _, *_):
            return True
        case ("evaluation", "scenarios", _, _, *_) | ("logging", "options", _, _, *_):
            return True
        case ("logging", _, key, *_):
            return key in _DASHBOARD_KEYS
        case ("algorithm", key, *_):
            return key not in _OUR_ALGORITHM_KEYS
    return path in (("label",), ("init_from",), ("imitate", "policy"))


def _may_be_secret(path: KeyPath, value: Any) -> bool:
    texts = list(texts_in(value))
    if texts and all(map(is_reference, texts)):
        return False
    if isinstance(value, str) and variables_in(value):  # Judge what stands around it.
        rest = _REFERENCE.sub("", value)
        return looks_random(rest) or bool(re.search(r"://[^\s/:@]*:[^\s/@]+@", rest))
    if is_secret(path[-1], without_tags(value) if is_tagged(value) else value):
        return not (isinstance(value, Mapping) and any(map(is_withheld, texts)))
    if not isinstance(value, str):
        return bool(_named_beside(value))
    is_for_show = path[0] in ("label", "init_from", "imitate", "logging")
    is_for_show |= bool(_DIGEST_NAME.search(path[-1]))
    # Unlike pathlib's, this function answers for any text at all.
    is_key = not is_for_show and looks_random(value) and not os.path.exists(value)  # noqa: PTH110
    return is_key or holds_secret(value)


def _named_beside(value: Any) -> list[str]:
    """Secrets whose name is a value too: in a pair, in a command's words, or as name and value."""
    pairs: list[Any] = []
    if isinstance(value, Mapping):
        pairs = [(value.get("name", value.get("key")), value.get("value"))]
    elif isinstance(value, list | tuple):
        pairs = [x for x in pairwise(value) if len(value) == 2 or str(x[0]).startswith("--")]
    texts = (pair for pair in pairs if all(isinstance(each, str) for each in pair))
    return [text for name, text in texts if is_secret(name, text) and not is_withheld(text)]


def _mark(path: KeyPath, value: Any) -> str:
    """Runs whose tasks differ must not be taken for one, so the mark has a short digest."""
    if path[0] == "logging":
        return LEFT_OUT
    return f"${{left_out:{_digest(json.dumps(value, sort_keys=True, default=str))}}}"


@lru_cache(maxsize=256)
def _digest(text: str) -> str:
    """Slow, and of only 16 bits, so that it is of little use in guessing the value."""
    return hashlib.scrypt(text.encode(), salt=b"jaxrl", n=2**12, r=8, p=1, dklen=2).hex()


def _expand(text: str, key: str, is_secret: bool) -> str:
    def read(match: re.Match[str]) -> str:
        is_escaped, name = match.groups()
        if is_escaped:
            return match[0][1:]
        if name is None:
            raise InputError(f"{key}: write a variable as ${{env:NAME}}, with nothing else inside.")
        if not (found := os.environ.get(name)):
            raise InputError(f"{key} is read from the variable {name}, which is not set or empty.")
        if is_secret:
            note_secret(found, match[0])
        return found

    return _REFERENCE.sub(read, text)

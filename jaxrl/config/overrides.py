"""The command line's `key=value` arguments."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from jaxrl.config.parsing import parse_scalar, parse_text
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import redact


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    return {key: _parse_value(key, text) for key, text in _pairs(arguments)}


def parse_grid(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """Like `parse_overrides`, but commas outside brackets and quotes separate a key's values."""
    grid = {}
    for key, text in _pairs(arguments):
        pieces = _split_at_commas(text)
        if len(pieces) > 1 and "" in pieces:
            raise InputError(f"override: {key} has a comma with no value beside it.")
        grid[key] = [_parse_value(key, piece) for piece in pieces]
    return grid


def _pairs(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    seen = set()
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not equals or not key:
            raise InputError(
                f"{redact(argument)!r} is not of the form key=value. "
                "Use no spaces, as in seed=1 or network.hidden=[64,64]."
            )
        if key in seen:
            raise InputError(f"override: duplicate key {key}.")
        seen.add(key)
        yield key, text


def _parse_value(key: str, text: str) -> Any:
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    if not text.startswith(("[", "{", "'", '"')):
        return parse_scalar(text)  # Not through YAML, to which "#", "*" and ": " are special.
    try:
        # Under its key, so that a message about a duplicate can name the whole path.
        return parse_text(f"{json.dumps(key)}: {text}", "override")[0][key]
    except InputError as error:
        problem = str(error).removeprefix("override: ")
        raise InputError(
            f"override: cannot read the value of {key}: {problem} "
            "If it has spaces, put the whole argument in quotes."
        ) from None


def _split_at_commas(text: str) -> list[str]:
    pieces, start, depth, quote, previous = [], 0, 0, "", ","
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote and previous != "\\" else quote
        elif character in "'\"" and previous in ",[{(:":  # Elsewhere it is an apostrophe.
            quote = character
        elif character in "[{(":
            depth += 1
        elif character in "]})":
            depth -= 1
        elif character == "," and depth == 0:
            pieces.append(text[start:index].strip())
            start = index + 1
        previous = previous if character == " " else character
    return [*pieces, text[start:].strip()]

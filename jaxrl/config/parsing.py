"""Turn YAML or JSON into plain values, remembering each key's line.

Values are built from the parser's events, so that a hostile file is refused before it is
expanded and no tag ever constructs an object.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from jaxrl.support.errors import InputError

KeyPath = tuple[str, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000
MAX_DEPTH = 20

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL", "None")),
    **{form(word): True for word in ("true", "yes", "on") for form in (str, str.title, str.upper)},
    **{
        form(word): False for word in ("false", "no", "off") for form in (str, str.title, str.upper)
    },
}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "seq", "map")}
_TUPLE_TAG = "tag:yaml.org,2002:python/tuple"  # What PyYAML's `dump` writes for a tuple.
_TEXT_TAG = "tag:yaml.org,2002:str"


class Text(str):
    """A key from a file or a command line, where a dot nests it."""


def parse_scalar(text: str) -> Any:
    """What unquoted text stands for: null, a boolean, a number or itself."""
    if text in _WORDS:
        return _WORDS[text]
    number = re.sub(r"(?i)^([-+]?)\.(inf|nan)$", r"\1\2", text).replace("\N{MINUS SIGN}", "-")
    with suppress(ValueError):
        return int(number, 16 if number.startswith("0x") else 10)
    with suppress(ValueError):
        return float(number)
    return text


def read_file(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for a config. Move data out of it.")
    return parse_text(_decode(content, path), str(path))


def _decode(content: bytes, path: Path) -> str:
    try:
        # JSON's rules for telling UTF-8, -16 and -32 apart, with or without a BOM, are YAML's.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: save this file as UTF-8.") from None
    text = re.sub(r"\r+\n|\r", "\n", text).strip("\ufeff\x1a")
    return text.replace("\N{NO-BREAK SPACE}", " ")  # Left by copying from a web page.


def parse_text(text: str, source: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the value and the line of each key. Messages begin with `source`."""
    text = re.sub(r"(?m)^```\w*$", "", text)  # Copied along with a Markdown example.
    if re.match(r"\s*(\{|//)", text):
        text = re.sub(r"(?m)^[ \t]*//.*", "", text)  # Editors allow comments in JSON.
        text = text.replace("\t", " ")  # JSON allows tabs where YAML does not.
    # So do people: at the end of a line, before a comment and after a key.
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)
    text = re.sub(r"(?m)(?<!\t)\t+(?=#)|(?<=:)\t+", " ", text)
    builder = _Builder(text, source)
    try:
        return builder.document(), builder.lines
    except MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a secret.
        problem = error.problem or error.context
        if "'\\t'" in problem:
            problem = "indent with spaces, not tabs"
        elif error.context_mark and error.context_mark.line != error.problem_mark.line:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        raise builder.error(error.problem_mark.line, f"broken YAML: {problem}.") from None
    except InputError:
        raise
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0))
        raise builder.error(line, f"broken YAML: {str(error).splitlines()[0]}.") from None


def _join_surrogates(text: str) -> str:
    """JSON spells a character beyond U+FFFF as two halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Builder:
    def __init__(self, text: str, source: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._text = text
        self._source = source
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each with the number of values in it.
        self._count = 0

    def error(self, line: int, problem: str) -> InputError:
        where = self._source if self._source == "override" else f"{self._source}, line {line + 1}"
        return InputError(f"{where}: {problem}")

    def document(self) -> Any:
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(self._text)
        found = None
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                value = self._value(next(self._events), ())
                if found is not None and value is not None:
                    problem = "a config is one document, and `---` starts a second."
                    raise self.error(event.start_mark.line, problem)
                found = found if value is None else value
        return found

    def _value(self, event: Any, path: KeyPath) -> Any:
        line, before = event.start_mark.line, self._count
        value: Any
        if len(path) > MAX_DEPTH:
            raise self.error(line, f"nested too deeply. Use at most {MAX_DEPTH} levels.")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self.error(line, f"the alias *{event.anchor} has no anchor before it.")
            value, size = self._anchors[event.anchor]
            self._add(size, line)
            return value
        self._add(1, line)
        if event.tag not in (None, _TEXT_TAG, _TUPLE_TAG, *_TAGS):
            raise self.error(line, f"the tag {event.tag!r} is not supported. Use plain values.")
        if isinstance(event, events.MappingStartEvent):
            value = self._mapping(path)
        elif isinstance(event, events.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), events.SequenceEndEvent):
                value.append(self._value(item, (*path, str(len(value)))))
        elif event.tag == _TEXT_TAG or (event.style and event.tag is None):
            value = _join_surrogates(event.value)
        else:
            value = parse_scalar(event.value)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _add(self, values: int, line: int) -> None:
        self._count += values
        if self._count > MAX_VALUES:
            problem = f"over {MAX_VALUES:,} values with aliases expanded. Use fewer of either."
            raise self.error(line, problem)

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            line = event.start_mark.line
            if not isinstance(event, events.ScalarEvent):
                raise self.error(line, "a key must be plain text.")
            key = Text(_join_surrogates(event.value))
            key_path = (*path, key)
            if key in mapping:
                first = self.lines[key_path]
                also = f", first on line {first}" if first != line + 1 else ""
                raise self.error(line, f"duplicate key {'.'.join(key_path)}{also}.")
            self.lines[key_path] = line + 1
            mapping[key] = self._value(next(self._events), key_path)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self.error(self.lines[*path, "<<"] - 1, "`<<` needs a block of keys.")
            mapping = defaults | mapping
        return mapping

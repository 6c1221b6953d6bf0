"""Between text and plain values: YAML and JSON files, and `key=value` on the command line.

PyYAML only parses. The values are built here from its events, so that a hostile file is refused
before it is expanded, no tag ever constructs an object, and YAML 1.1's surprises (`1e-3` as text,
`010` as 8, `1:30` as 90) never apply.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from jaxrl.support.errors import InputError
from jaxrl.support.redaction import redact

KeyPath = tuple[str, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000
MAX_DEPTH = 20
_MAX_STORED_DEPTH = 200  # Well within Python's limit on recursion.

# A PyYAML that was built without libyaml has only the slow classes.
_FastLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FastDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL", "None")),
    **{form(word): True for word in ("true", "yes", "on") for form in (str, str.title, str.upper)},
    **{
        form(word): False for word in ("false", "no", "off") for form in (str, str.title, str.upper)
    },
}
_NOT_TEXT_IN_YAML_1_2 = re.compile(
    r"|~|null|Null|NULL|true|True|TRUE|false|False|FALSE|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
    r"|[-+]?[0-9][0-9_]*(\.[0-9_]*)?([eE][-+]?[0-9]+)?|[-+]?\.[0-9_]+([eE][-+][0-9]+)?"
    r"|0x[0-9a-fA-F_]+"
)
_TEXT_TAG = "tag:yaml.org,2002:str"
_LIST_TAG = "tag:yaml.org,2002:seq"
_TAGS = {None, _TEXT_TAG, _LIST_TAG} | {
    f"tag:yaml.org,2002:{name}"
    for name in ("int", "float", "bool", "null", "map", "python/tuple")  # `yaml.dump` tags tuples.
}


class Text(str):
    """A key from a file or a command line, where a dot nests it."""


@lru_cache(maxsize=1024)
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
    """A config that a person wrote: its value, and the line of each key."""
    content = _read_bytes(path, MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for a config. Move data out of it.")
    text = _decode(content, path).replace("\N{NO-BREAK SPACE}", " ")  # Copied from a web page.
    return parse_text(text, str(path))


def read_stored(path: Path) -> dict[str, Any]:
    """A run's `config.yaml` as plain data, unchecked and with its tags and marks left in.

    It may be a `Logger`'s, which can be of any size, and where an unquoted `no` or `None` is text.
    """
    value, _ = _parse(_decode(_read_bytes(path), path), f"Cannot read {path}", is_stored=True)
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a config.")
    return value


def parse_text(text: str, source: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return the value and the line of each key. Messages begin with `source`."""
    if re.match(r"\s*(\{|//)", text):
        text = re.sub(r"(?m)^[ \t]*//.*", "", text)  # Editors allow comments in JSON.
        text = text.replace("\t", " ")  # JSON allows tabs where YAML does not.
    # People also leave tabs at the end of a line, before a comment and after a key.
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text)
    text = re.sub(r"(?m)(?<!\t)\t+(?=#)|(?<=:)\t+", " ", text)
    return _parse(text, source, is_stored=False)


def _read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _decode(content: bytes, path: Path) -> str:
    try:
        # JSON's rules for telling UTF-8, -16 and -32 apart, with or without a BOM, are YAML's.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: save this file as UTF-8.") from None
    return re.sub(r"\r+\n|\r", "\n", text).strip("\ufeff\x1a")


def _parse(text: str, source: str, is_stored: bool) -> tuple[Any, dict[KeyPath, int]]:
    with suppress(yaml.YAMLError, UnicodeError):
        return _Builder(text, source, is_stored).document(_FastLoader)
    # The slow parser says better what is wrong, and it can read JSON's escapes for an emoji.
    builder = _Builder(text, source, is_stored)
    try:
        return builder.document(yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a secret.
        problem = str(error.problem or error.context)
        line = error.problem_mark.line if error.problem_mark else 0
        if "'\\t'" in problem:
            problem = "indent with spaces, not tabs"
        elif (start := error.context_mark) and start.line != line:
            problem += f" ({error.context} from line {start.line + 1})"
        raise builder.error(line, f"broken YAML: {problem}.") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0))
        raise builder.error(line, f"broken YAML: {str(error).splitlines()[0]}.") from None


def _join_surrogates(text: str) -> str:
    """JSON spells a character beyond U+FFFF as two halves."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Builder:
    """Builds one document's value from a parser's events, within the limits on its size."""

    def __init__(self, text: str, source: str, is_stored: bool) -> None:
        self._text = text
        self._source = source
        self._is_stored = is_stored
        # Only aliases can give a file more values than it has characters.
        self._max_values = MAX_VALUES + (len(text) if is_stored else 0)
        self._max_depth = _MAX_STORED_DEPTH if is_stored else MAX_DEPTH
        self._lines: dict[KeyPath, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each with the number of values in it.
        self._count = 0

    def error(self, line: int, problem: str) -> InputError:
        where = self._source if self._source == "override" else f"{self._source}, line {line + 1}"
        return InputError(f"{where}: {problem}")

    def document(self, loader: Any) -> tuple[Any, dict[KeyPath, int]]:
        self._events: Iterator[Any] = iter(loader(self._text).get_event, None)
        found = None
        for event in self._events:
            line = event.start_mark.line
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), ())
                if found is not None and value is not None:
                    problem = "a config is one document, and `---` starts a second."
                    raise self.error(line, problem)
                found = found if value is None else value
        return found, self._lines

    def _value(self, event: Any, path: KeyPath) -> Any:
        line, before = event.start_mark.line, self._count
        value: Any
        if len(path) > self._max_depth:
            raise self.error(line, f"nested too deeply. Use at most {self._max_depth} levels.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self.error(line, f"the alias *{event.anchor} has no anchor before it.")
            value, size = self._anchors[event.anchor]
            self._add(size, line)
            return value
        self._add(1, line)
        if event.tag not in _TAGS:
            raise self.error(line, f"the tag {event.tag!r} is not supported. Use plain values.")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path)
        else:
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*path, str(len(value)))))
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _add(self, values: int, line: int) -> None:
        self._count += values
        if self._count > self._max_values:
            problem = f"over {MAX_VALUES:,} values with aliases expanded. Use fewer of either."
            raise self.error(line, problem)

    def _scalar(self, event: Any) -> Any:
        if event.tag == _TEXT_TAG or (event.style and event.tag is None):
            return _join_surrogates(event.value)
        if self._is_stored and not _NOT_TEXT_IN_YAML_1_2.fullmatch(event.value):
            return event.value
        return parse_scalar(event.value)

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merges = False
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = event.start_mark.line
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error(line, "a key must be plain text.")
            key = _join_surrogates(event.value)
            key = key if self._is_stored else Text(key)
            key_path = (*path, key)
            if key in mapping:
                first = self._lines[key_path]
                also = f", first on line {first}" if first != line + 1 else ""
                raise self.error(line, f"duplicate key {'.'.join(key_path)}{also}.")
            merges |= key == "<<" and not (self._is_stored and event.style)
            self._lines[key_path] = line + 1
            mapping[key] = self._value(next(self._events), key_path)
        merged = mapping.pop("<<") if merges else []
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self.error(self._lines[*path, "<<"] - 1, "`<<` needs a block of keys.")
            mapping = defaults | mapping
        return mapping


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


def dump_yaml(plain: Mapping[str, Any]) -> str:
    """JSON types as text that `read_file`, `read_stored` and any YAML reader read alike."""
    plain = json.loads(json.dumps(plain))  # Drops subclasses, and copies what would be an alias.
    text = yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**31 - 1)
    # Only quoted text can hold these. Escaped, they can be seen, and a no-break space stays one.
    return re.sub(r"[^\n -~]", lambda c: c[0] if c[0].isprintable() else _escaped(c[0]), text)


def _escaped(character: str) -> str:
    return f"\\U{ord(character):08x}"


class _Dumper(_FastDumper):
    """Writes each list on one line, and quotes all text that is not a simple word."""

    def list_on_one_line(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence(_LIST_TAG, items, flow_style=True)

    def text(self, text: str) -> yaml.Node:
        is_word = re.fullmatch(r"[A-Za-z_][\w./-]*", text) and parse_scalar(text) == text
        return self.represent_scalar(_TEXT_TAG, _join_surrogates(text), None if is_word else '"')


_Dumper.add_representer(list, _Dumper.list_on_one_line)
_Dumper.add_representer(str, _Dumper.text)

"""A config as it is stored and shown: whole, in plain types and without secrets."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxrl.config.arguments import with_tags
from jaxrl.config.parsing import parse_scalar
from jaxrl.config.schema import Config
from jaxrl.config.secrets import without_secrets


def to_plain(config: Config) -> dict[str, Any]:
    """Nested JSON types, with a mark in place of each value that may be a secret."""
    return without_secrets(_plain(config.model_dump()))


def to_yaml(config: Config | dict[str, Any]) -> str:
    """A dict is one that `to_plain` made."""
    return "".join(_lines(config if isinstance(config, dict) else to_plain(config), indent=""))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return with_tags(float(value)) if isinstance(value, float) else value  # JSON has no infinity.


def _lines(block: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in block.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{_inline(key)}:\n"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{_inline(key)}: {_inline(value)}\n"


def _inline(value: Any) -> str:
    """Spell a value so that YAML 1.1 readers, such as PyYAML, agree with ours about it."""
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_inline(k)}: {_inline(v)}' for k, v in value.items())}}}"
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))
    if isinstance(value, str):
        bare = re.fullmatch(r"[A-Za-z_][\w./-]*", value) and parse_scalar(value) == value
        quoted = json.dumps(value, ensure_ascii=False)
        escaped = (c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
        return value if bare else "".join(escaped)
    return json.dumps(value)

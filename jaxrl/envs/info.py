"""Naming the entries of a step's `info`, however they are nested. Nothing here imports JAX."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class LoggedInfo(NamedTuple):
    """The entries that each episode is logged with. A step that lacks one has NaN for it."""

    last: tuple[str, ...] = ()
    """Of its last step."""
    summed: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.last + self.summed))

    @property
    def columns(self) -> list[str]:
        return [f"info/{x}" for x in self.last] + [f"info_sum/{x}" for x in self.summed]


def info_entry(info: Any, name: str) -> Any:
    """`costs/fuel` and `costs.fuel` both name `info["costs"]["fuel"]`. None if there is none."""
    entries = _entries(info)
    if name in entries:
        return entries[name]
    by_spelling = {str(key): entry for key, entry in entries.items()}
    for mark in re.finditer(r"[/.]", name):
        inner = by_spelling.get(name[: mark.start()])
        if inner is not None and (found := info_entry(inner, name[mark.end() :])) is not None:
            return found
    return by_spelling.get(name)


def info_entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each innermost entry, with its name."""
    for key, entry in _entries(info).items():
        if _entries(entry) and prefix.count("/") < 8:  # A dict may hold itself.
            yield from info_entries(entry, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", entry


def _entries(holder: Any) -> Mapping[Any, Any]:
    # Fields come first: a chex dataclass is a mapping too, and a field may hide its `items`.
    if fields := getattr(holder, "_fields", None) or getattr(holder, "__dataclass_fields__", ()):
        return {name: getattr(holder, name) for name in fields}
    return holder if isinstance(holder, Mapping) else {}

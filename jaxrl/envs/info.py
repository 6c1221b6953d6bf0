"""Naming the entries of a step's `info`, however they are nested. Nothing here imports JAX."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

MASK_NAMES = ("action_mask", "action_masks")
"""What an action mask may be called, in `info` or in an observation."""
_REWARD_OF = "__reward__/"


def reward_entry(agent: str) -> str:
    """Where `info` has the reward of one of several agents."""
    return _REWARD_OF + agent


def own_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the environment itself gave."""
    return {name: x for name, x in entries.items() if not str(name).startswith(_REWARD_OF)}


def by_agent(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The others, which are the agents' rewards or returns."""
    rewards = (name for name in entries if str(name).startswith(_REWARD_OF))
    return {name.removeprefix(_REWARD_OF): entries[name] for name in rewards}


def sum_columns(sums: Mapping[str, Any]) -> dict[str, Any]:
    """By their names in the logs."""
    returns = {f"return/{agent}": x for agent, x in by_agent(sums).items()}
    return returns | {f"info_sum/{name}": x for name, x in own_entries(sums).items()}


class LoggedInfo(NamedTuple):
    """The entries that each episode is logged with. A step that lacks one has NaN for it."""

    last: tuple[str, ...] = ()
    """Of its last step."""
    summed: tuple[str, ...] = ()
    """With several agents, their rewards too."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.last + self.summed))

    @property
    def columns(self) -> list[str]:
        return [f"info/{x}" for x in self.last] + list(sum_columns(dict.fromkeys(self.summed)))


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

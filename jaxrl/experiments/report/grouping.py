"""Sort runs into groups that differ only by seed, and name and score the groups."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxrl.experiments import statistics
from jaxrl.experiments.report.reading import RunResult
from jaxrl.experiments.statistics import Estimate

SCORES = {
    "final": "Final evaluation",
    "best": "Best evaluation",
    "training": "Final training return",
}

# These change neither what is learned nor how it is scored.
_IGNORED_KEYS = ("seed", "evaluation.gif")
_IGNORED_BLOCKS: tuple[str, ...] = ("logging.", "monitor.", "checkpoint.")
# These follow from the environment and the other keys.
_IGNORED_BLOCKS += ("encoding.scale", "encoding.image", "encoding.action")
_FULL_LABEL_KEYS = 3


@dataclass(frozen=True)
class Score:
    seeds: int
    mean: Estimate
    iqm: Estimate


@dataclass(eq=False)
class Group:
    env: str
    label: str
    """Tells the group from the others in its environment."""
    settings: dict[str, Any]
    runs: list[RunResult]
    """One for each seed."""
    repeats: list[RunResult]
    """Further runs of those seeds, which are no new evidence."""

    @cached_property
    def scores(self) -> dict[str, Score]:
        found = {name: [r.scores[name] for r in self.runs if name in r.scores] for name in SCORES}
        return {
            name: Score(
                len(values),
                statistics.estimate(values),
                statistics.estimate(values, statistics.interquartile_mean),
            )
            for name, values in found.items()
            if values
        }

    @property
    def solved(self) -> int | None:
        """None where there was no target to reach."""
        count = sum(run.solved_at_step is not None for run in self.runs)
        return count if count or self.settings.get("stop_at_return") is not None else None

    @property
    def steps_to_solve(self) -> float | None:
        return statistics.median_steps_to_solve([run.solved_at_step for run in self.runs])

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)


def group_runs(runs: Sequence[RunResult]) -> list[Group]:
    """Return the groups, by environment and then in the order of their settings' values."""
    alike = defaultdict(list)
    for run in runs:
        alike[_identity(_effective(run.settings))].append(run)
    groups = []
    for members in alike.values():
        settings = _effective(members[0].settings)
        groups.append(
            Group(str(settings.get("env.id", "")), "", settings, *_split_repeats(members))
        )
    keys = differing_keys(groups)
    groups.sort(key=lambda group: [_value(group, key) for key in keys])
    for peers in by_env(groups).values():
        _label(peers)
    return groups


def by_env(groups: Sequence[Group]) -> dict[str, list[Group]]:
    peers = defaultdict(list)
    for group in groups:
        peers[group.env].append(group)
    return dict(peers)


def differing_keys(groups: Sequence[Group]) -> list[str]:
    """The keys on which the groups disagree, the most telling first."""
    keys = sorted(
        {key for group in groups for key in group.settings},
        key=lambda key: (key != "env.id", key != "algorithm.name", key),
    )
    return [key for key in keys if len({_value(group, key) for group in groups}) > 1]


def show_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _effective(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key not in _IGNORED_KEYS and not key.startswith(_IGNORED_BLOCKS)
    }


def _identity(value: Any) -> tuple[Any, ...]:
    """A hashable form that sorts any values together, numbers by size. 1 is 1.0 but not true."""
    if isinstance(value, dict):
        return 3, tuple(sorted((key, _identity(item)) for key, item in value.items()))
    if isinstance(value, list):
        return 2, tuple(map(_identity, value))
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return 0, value
    return 1, repr(value)


def _value(group: Group, key: str) -> tuple[Any, ...]:
    return _identity(group.settings[key]) if key in group.settings else ()


def _split_repeats(members: list[RunResult]) -> tuple[list[RunResult], list[RunResult]]:
    """Keep the most complete run of each seed. Scores play no part in the choice."""
    chosen: dict[object, RunResult] = {}
    repeats = []
    for run in sorted(members, key=lambda r: (r.status != "finished", -r.steps, r.path)):
        if chosen.setdefault(run.path if run.seed is None else run.seed, run) is not run:
            repeats.append(run)
    return sorted(chosen.values(), key=lambda run: (run.seed or 0, run.path)), repeats


def _label(peers: list[Group]) -> None:
    keys = differing_keys(peers)
    if len(keys) > _FULL_LABEL_KEYS:
        keys = _telling_keys(peers, keys)
    endings = Counter(key.rpartition(".")[2] for key in keys)
    taken: Counter[str] = Counter()
    for group in peers:
        parts = []
        for key in filter(group.settings.__contains__, keys):
            ending, value = key.rpartition(".")[2], show_value(group.settings[key])
            name = ending if endings[ending] == 1 else key
            parts.append(value if key == "algorithm.name" else f"{name}={value}")
        plain = "default" if keys else str(group.settings.get("algorithm.name", "all runs"))
        label = ", ".join(parts) or plain
        taken[label] += 1
        group.label = label if taken[label] == 1 else f"{label} ({taken[label]})"


def _telling_keys(peers: list[Group], keys: list[str]) -> list[str]:
    """Two algorithms differ in a dozen keys. Keep those that tell more groups apart."""
    kept: list[str] = []
    distinct = 1
    for key in keys:
        now = len({tuple(_value(group, k) for k in (*kept, key)) for group in peers})
        if now > distinct:
            kept.append(key)
            distinct = now
    return kept

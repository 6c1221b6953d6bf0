"""Sort runs into groups that differ only by seed, and name and score the groups."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxrl.experiments import statistics
from jaxrl.experiments.report.reading import RunResult
from jaxrl.experiments.settings import (
    differing_keys,
    name_settings,
    show_value,
    sort_alike,
    value_of,
)
from jaxrl.experiments.statistics import Estimate
from jaxrl.imports import GIVEN

SCORES = {
    "final": "Final evaluation",
    "best": "Best evaluation",
    "training": "Final training return",
}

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
            name: Score(len(values), statistics.mean(values), statistics.interquartile_mean(values))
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
    """Return the groups, by environment and then by label and the values of their settings."""
    groups = []
    for indices in sort_alike([run.settings for run in runs]):
        members = [runs[index] for index in indices]
        settings = members[0].settings.values
        env = str(settings.get("env.id", "")).removeprefix(GIVEN)
        groups.append(Group(env, "", settings, *_split_repeats(members)))
    keys = differing_keys(group.settings for group in groups)
    keys.sort(key=lambda key: (key != "env.id", key != "label"))
    groups.sort(key=lambda group: [value_of(group.settings, key) for key in keys])
    for peers in by_env(groups).values():
        _label(peers)
    return groups


def by_env(groups: Sequence[Group]) -> dict[str, list[Group]]:
    peers = defaultdict(list)
    for group in groups:
        peers[group.env].append(group)
    return dict(peers)


def _split_repeats(members: list[RunResult]) -> tuple[list[RunResult], list[RunResult]]:
    """Keep the most complete run of each seed. Scores play no part in the choice."""
    chosen: dict[object, RunResult] = {}
    repeats = []
    for run in sorted(members, key=lambda r: (r.status != "finished", -r.steps, r.path)):
        if chosen.setdefault(run.path if run.seed is None else run.seed, run) is not run:
            repeats.append(run)
    return sorted(chosen.values(), key=lambda run: (run.seed or 0, run.path)), repeats


def _label(peers: list[Group]) -> None:
    """A user's label comes first. Groups that share one, or have none, add what differs."""
    sharing = defaultdict(list)
    for group in peers:
        sharing[show_value(group.settings.get("label") or "")].append(group)
    taken: Counter[str] = Counter()
    for own, groups in sharing.items():
        names = name_settings([group.settings for group in groups], _FULL_LABEL_KEYS)
        for group, name in zip(groups, names, strict=True):
            algorithm = str(group.settings.get("algorithm.name", "all runs")).removeprefix(GIVEN)
            plain = "default" if len(groups) > 1 else algorithm
            label = ", ".join(filter(None, [own, name])) or plain
            taken[label] += 1
            group.label = label if taken[label] == 1 else f"{label} ({taken[label]})"

"""Sort runs into groups that differ only by seed, and name and score the groups."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jaxrl.analysis import statistics
from jaxrl.analysis.report.reading import RunResult
from jaxrl.analysis.settings import (
    differing_keys,
    name_settings,
    show_value,
    sort_alike,
    value_of,
)
from jaxrl.analysis.statistics import Estimate
from jaxrl.studies.scores import SeedScore, lowest_return
from jaxrl.support.components import (
    shown_name,
)

SCORES = {
    "final": "Final evaluation",
    "best": "Best evaluation",
    "training": "Final training return",
}

_FULL_LABEL_KEYS = 3


@dataclass(frozen=True)
class Score:
    seeds: int
    stand_ins: int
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
    seed_scores: dict[str, dict[RunResult, SeedScore]] = field(default_factory=dict)
    """For each kind of score that the group has, that of every seed."""
    floor: float | None = None
    """The lowest return that any run logged on the environment."""
    reference: tuple[float, float] | None = None
    """The returns that the user gave as 0 and 1 on the environment."""

    @cached_property
    def scores(self) -> dict[str, Score]:
        return {
            name: Score(
                len(found),
                sum(score.stand_in is not None for score in found.values()),
                statistics.mean(self.values(name)),
                statistics.interquartile_mean(self.values(name)),
            )
            for name, found in self.seed_scores.items()
        }

    def values(self, name: str) -> list[float]:
        return [score.value for score in self.seed_scores[name].values()]

    def score_of(self, run: RunResult, name: str) -> SeedScore | None:
        """A run that is not counted needs no stand-in."""
        if run in self.repeats and name in run.scores.own:
            return SeedScore(run.scores.own[name])
        return self.seed_scores.get(name, {}).get(run)

    @property
    def evaluates(self) -> bool:
        evaluated = any(run.scores.own.keys() - {"training"} for run in self.runs)
        return evaluated or bool(self.settings.get("evaluation.episodes"))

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


def group_runs(
    runs: Sequence[RunResult], reference: Mapping[str, tuple[float, float]] | None = None
) -> list[Group]:
    """Return the groups, by environment and then by label and the values of their settings."""
    groups = []
    for indices in sort_alike([run.settings for run in runs]):
        members = [runs[index] for index in indices]
        settings = members[0].settings.values
        env = shown_name(str(settings.get("env.id", "")))
        groups.append(Group(env, "", settings, *_split_repeats(members)))
    keys = differing_keys(group.settings for group in groups)
    keys.sort(key=lambda key: (key != "env.id", key != "label"))
    groups.sort(key=lambda group: [value_of(group.settings, key) for key in keys])
    in_use = {name for group in groups for run in group.runs for name in run.scores.own}
    for env, peers in by_env(groups).items():
        floor = lowest_return(run.scores for group in peers for run in group.runs)
        for group, label in zip(peers, labels([each.settings for each in peers]), strict=True):
            group.label, group.floor, group.reference = label, floor, (reference or {}).get(env)
            group.seed_scores = _seed_scores(group, in_use)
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


def _seed_scores(group: Group, in_use: set[str]) -> dict[str, dict[RunResult, SeedScore]]:
    """Where evaluation was turned off, no seed misses one, so nothing stands in for it."""
    names = [name for name in SCORES if name in in_use and (name == "training" or group.evaluates)]
    found = {
        name: {run: score for run in group.runs if (score := run.scores.counted(name, group.floor))}
        for name in names
    }
    return {name: scores for name, scores in found.items() if scores}


def labels(settings: Sequence[dict[str, Any]]) -> list[str]:
    """A user's label comes first. Groups that share one, or have none, add what differs."""
    sharing = defaultdict(list)
    for index, each in enumerate(settings):
        sharing[show_value(each.get("label") or "")].append(index)
    found = [""] * len(settings)
    taken: Counter[str] = Counter()
    for own, indices in sharing.items():
        names = name_settings([settings[index] for index in indices], _FULL_LABEL_KEYS)
        for index, name in zip(indices, names, strict=True):
            algorithm = shown_name(str(settings[index].get("algorithm.name", "all runs")))
            plain = "default" if len(indices) > 1 else algorithm
            label = ", ".join(filter(None, [own, name])) or plain
            taken[label] += 1
            found[index] = label if taken[label] == 1 else f"{label} ({taken[label]})"
    return found

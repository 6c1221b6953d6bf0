"""Reduce each run to what a report needs, and sort the runs into groups that differ by seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxrl.analysis import statistics
from jaxrl.analysis.diagnosis import Finding, diagnose
from jaxrl.analysis.scores import (
    RunScores,
    SeedScore,
    episode_counts,
    lowest_return,
    progress_metric,
    read_scores,
)
from jaxrl.analysis.settings import (
    Settings,
    differing_keys,
    name_settings,
    read_settings,
    show_value,
    sort_alike,
    value_of,
)
from jaxrl.analysis.statistics import Estimate
from jaxrl.config.raw import flatten
from jaxrl.runs.provenance import suite_version
from jaxrl.runs.reader import Log, StoredRun, finite_number
from jaxrl.support.components import (
    shown_name,
)
from jaxrl.support.errors import InputError

CURVE_POINTS = 200  # More add only noise to a printed figure.

SCORES = {
    "final": "Final evaluation",
    "best": "Best evaluation",
    "training": "Final training return",
}

_FULL_LABEL_KEYS = 3

# How each device curve combines the columns of several GPUs or machines.
_DEVICE_CURVES = {
    "gpu/utilization_percent": "mean",
    "gpu/power_watts": "mean",
    "gpu/memory_used_gib": "max",
    "gpu/jax_live_gib": "max",
    "host/cpu_percent": "mean",
    "host/process_memory_gib": "max",
}


@dataclass(frozen=True)
class Curve:
    x: Float[np.ndarray, " point"]
    y: Float[np.ndarray, " point"]


@dataclass(frozen=True, eq=False)
class RunResult:
    path: Path
    settings: Settings
    seed: int | None
    status: str
    error: str | None
    suite: tuple[str, str | None]
    """The name of the environment's suite, and its version if that was recorded."""
    damage: list[str]
    """What could not be read of the logs."""
    findings: list[Finding]
    undiagnosed: str | None
    """Why it could not be diagnosed, if its logs are sound."""
    steps: int
    seconds: float | None
    solved_at_step: int | None
    scores: RunScores
    curves: dict[str, Curve]
    """Those of `steps`, `time`, `evaluation` and the device curves that the run has."""
    metrics: dict[str, Curve]
    """Those that were asked for, against steps."""
    logged: tuple[str, ...]
    """The name of every metric that it has."""
    baseline: tuple[str, float] | None = None
    """The rule's name, and its score on the episodes of the last evaluation."""

    @property
    def spent_budget(self) -> bool:
        return self.steps >= (finite_number(self.settings.values.get("total_steps")) or math.inf)


def read_run(path: Path, names: Sequence[str] = ()) -> RunResult:
    """`names` are the metrics to keep a curve of, besides the returns and the devices' use."""
    run = StoredRun(path)
    manifest, settings = run.manifest, read_settings(run)
    damage, logs = [], []
    for name in ("metrics", "system"):
        try:
            logs.append(getattr(run, name))
        except InputError as error:
            damage.append(str(error))
            logs.append(Log([], path))
    metrics, system = logs
    findings, undiagnosed = [], None
    try:
        findings = diagnose(run) if metrics else []
    except InputError as error:
        undiagnosed = None if damage else str(error)
    # run.json lags behind the logs of a run that is going on or was killed.
    steps = np.nanmax(metrics.lenient("step"), initial=run.steps)
    seconds = np.nanmax(
        metrics.lenient("time"), initial=finite_number(manifest.get("seconds")) or 0
    )
    return RunResult(
        path=path,
        settings=settings,
        seed=settings.seed,
        status=run.status,
        error=str(manifest["error"]) if manifest.get("error") else None,
        suite=suite_version(manifest, str(settings.values.get("env.id"))),
        damage=damage,
        findings=findings,
        undiagnosed=undiagnosed,
        steps=int(steps),
        seconds=float(seconds) or None,
        solved_at_step=run.solved_at_step,
        scores=read_scores(manifest, metrics, settings.values.get("evaluation.best_by")),
        curves=_curves(metrics, system),
        metrics=_metric_curves(names, metrics, system),
        logged=(*metrics.names, *system.names),
        baseline=_baseline(run, metrics),
    )


def _baseline(run: StoredRun, metrics: Log) -> tuple[str, float] | None:
    if run.is_from_logger or "eval/baseline/gap_std" not in metrics.names:
        return None
    name = flatten(run.plain_config).get("evaluation.baseline")
    scores = metrics.lenient("eval/baseline/return_mean")
    scores = scores[np.isfinite(scores)]
    return (str(name), float(scores[-1])) if name and len(scores) else None


def baselines(groups: Sequence["Group"]) -> dict[str, float]:
    """Each rule's mean score over the runs of one environment."""
    scores = defaultdict(list)
    for name, score in (run.baseline for group in groups for run in group.runs if run.baseline):
        scores[name].append(score)
    return {name: float(np.mean(own)) for name, own in scores.items()}


def _curves(metrics: Log, system: Log) -> dict[str, Curve]:
    steps, returns = metrics.lenient("step"), metrics.lenient(progress_metric(metrics))
    counts = episode_counts(metrics)
    curves = {
        "steps": _condense(steps, returns, counts),
        "time": _condense(_training_time(metrics), returns, counts),
        "evaluation": _condense(steps, metrics.lenient("eval/return_mean"), np.ones(len(steps))),
    }
    for name, combine in _DEVICE_CURVES.items():
        if columns := _device_columns(system, name):
            values = pd.DataFrame({each: system.lenient(each) for each in columns})
            # Each machine samples on its own clock, so a row holds only that machine's columns.
            values = values.ffill(limit_area="inside") if len(columns) > 1 else values
            combined = values.agg(combine, axis="columns").to_numpy()
            curves[name] = _condense(system.lenient("time"), combined, np.ones(len(system)))
    return {name: curve for name, curve in curves.items() if len(curve.x)}


def _metric_curves(names: Sequence[str], metrics: Log, system: Log) -> dict[str, Curve]:
    curves = {}
    for name in names:
        table = metrics if name in metrics.names else system
        is_of_episodes = name.startswith("episode/") and name.endswith("_mean")
        weights = episode_counts(table) if is_of_episodes else np.ones(len(table))
        curves[name] = _condense(table.lenient("step"), table.lenient(name), weights)
    return {name: curve for name, curve in curves.items() if len(curve.x)}


def _training_time(metrics: Log) -> Float[np.ndarray, " row"]:
    """Leave out start-up and compiling, which fall on whichever run found the caches cold."""
    steps, times = metrics.lenient("step"), metrics.lenient("time")
    timed = np.flatnonzero(np.isfinite(steps + times))
    if len(timed) < 2 or steps[timed[-1]] <= steps[timed[0]]:
        return times
    first, last = timed[0], timed[-1]
    pace = (times[last] - times[first]) / (steps[last] - steps[first])
    return times - max(times[first] - pace * steps[first], 0)


def _device_columns(system: Log, name: str) -> list[str]:
    kind, reading = name.split("/")
    columns = [c for c in system.names if c.endswith(f"/{reading}") and f"{kind}/" in c]
    # Idle GPUs beside the ones that trained would dilute the curve.
    trained = [c for c in columns if c.removesuffix(reading) + "jax_live_gib" in system.names]
    return trained or columns


def _condense(
    x: Float[np.ndarray, " row"], y: Float[np.ndarray, " row"], weights: Float[np.ndarray, " row"]
) -> Curve:
    """Average a long log within equal spans of x. A short one is kept as it is."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    rows = rows[np.argsort(x[rows], kind="stable")]
    x, y, weights = x[rows], y[rows], weights[rows]
    if len(x) <= CURVE_POINTS:
        return Curve(x, y)
    starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], CURVE_POINTS, endpoint=False)))
    means = np.add.reduceat(y * weights, starts) / np.add.reduceat(weights, starts)
    return Curve(x[np.append(starts[1:], len(x)) - 1], means)  # Like a window, placed at its end.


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
        if (opponent := settings.get("evaluation.opponent")) not in (None, "random"):
            env += f" against {opponent}"  # Scores against different opponents do not compare.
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

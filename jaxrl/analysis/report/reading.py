"""Reduce a run folder to what a report needs. Nothing a config names is imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxrl.analysis.diagnosis import Finding, diagnose
from jaxrl.analysis.settings import Settings, read_settings
from jaxrl.runs.provenance import suite_version
from jaxrl.runs.reader import StoredRun, read_manifest
from jaxrl.studies.scores import RunScores, column, episode_counts, number, read_scores
from jaxrl.support.errors import InputError

_POINTS = 200  # Of a curve. More add only noise to a printed figure.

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

    @property
    def spent_budget(self) -> bool:
        return self.steps >= (number(self.settings.values.get("total_steps")) or math.inf)


def read_run(path: Path, names: Sequence[str] = ()) -> RunResult:
    """`names` are the metrics to keep a curve of, besides the returns and the devices' use."""
    manifest = read_manifest(path)
    settings = read_settings(path, manifest)
    damage, tables = [], []
    for name in ("metrics", "system"):
        try:
            tables.append(getattr(StoredRun(path), name).frame())
        except InputError as error:
            damage.append(str(error))
            tables.append(pd.DataFrame())
    metrics, system = tables
    findings, undiagnosed = [], None
    try:
        findings = diagnose(path) if len(metrics) else []
    except InputError as error:
        undiagnosed = None if damage else str(error)
    solved_at = number(manifest.get("solved_at_step"))
    # run.json lags behind the logs of a run that is going on or was killed.
    steps = np.nanmax(column(metrics, "step"), initial=number(manifest.get("steps")) or 0)
    seconds = np.nanmax(column(metrics, "time"), initial=number(manifest.get("seconds")) or 0)
    return RunResult(
        path=path,
        settings=settings,
        seed=settings.seed,
        status=str(manifest.get("status", "running")),
        error=str(manifest["error"]) if manifest.get("error") else None,
        suite=suite_version(manifest, str(settings.values.get("env.id"))),
        damage=damage,
        findings=findings,
        undiagnosed=undiagnosed,
        steps=int(steps),
        seconds=float(seconds) or None,
        solved_at_step=None if solved_at is None else int(solved_at),
        scores=read_scores(manifest, metrics, settings.values.get("evaluation.best_by")),
        curves=_curves(metrics, system),
        metrics=_metric_curves(names, metrics, system),
        logged=(*metrics, *system),
    )


def _curves(metrics: pd.DataFrame, system: pd.DataFrame) -> dict[str, Curve]:
    steps, returns = column(metrics, "step"), column(metrics, "episode/return_mean")
    counts = episode_counts(metrics)
    curves = {
        "steps": _condense(steps, returns, counts),
        "time": _condense(_training_time(metrics), returns, counts),
        "evaluation": _condense(steps, column(metrics, "eval/return_mean"), np.ones(len(steps))),
    }
    for name, combine in _DEVICE_CURVES.items():
        if columns := _device_columns(system, name):
            values = pd.DataFrame({each: column(system, each) for each in columns})
            # Each machine samples on its own clock, so a row holds only that machine's columns.
            values = values.ffill(limit_area="inside") if len(columns) > 1 else values
            combined = values.agg(combine, axis="columns").to_numpy()
            curves[name] = _condense(column(system, "time"), combined, np.ones(len(system)))
    return {name: curve for name, curve in curves.items() if len(curve.x)}


def _metric_curves(
    names: Sequence[str], metrics: pd.DataFrame, system: pd.DataFrame
) -> dict[str, Curve]:
    curves = {}
    for name in names:
        table = metrics if name in metrics else system
        is_of_episodes = name.startswith("episode/") and name.endswith("_mean")
        weights = episode_counts(table) if is_of_episodes else np.ones(len(table))
        curves[name] = _condense(column(table, "step"), column(table, name), weights)
    return {name: curve for name, curve in curves.items() if len(curve.x)}


def _training_time(metrics: pd.DataFrame) -> Float[np.ndarray, " row"]:
    """Leave out start-up and compiling, which fall on whichever run found the caches cold."""
    steps, times = column(metrics, "step"), column(metrics, "time")
    timed = np.flatnonzero(np.isfinite(steps + times))
    if len(timed) < 2 or steps[timed[-1]] <= steps[timed[0]]:
        return times
    first, last = timed[0], timed[-1]
    pace = (times[last] - times[first]) / (steps[last] - steps[first])
    return times - max(times[first] - pace * steps[first], 0)


def _device_columns(system: pd.DataFrame, name: str) -> list[str]:
    kind, reading = name.split("/")
    columns = [c for c in system if c.endswith(f"/{reading}") and f"{kind}/" in c]
    # Idle GPUs beside the ones that trained would dilute the curve.
    trained = [c for c in columns if c.removesuffix(reading) + "jax_live_gib" in system]
    return trained or columns


def _condense(
    x: Float[np.ndarray, " row"], y: Float[np.ndarray, " row"], weights: Float[np.ndarray, " row"]
) -> Curve:
    """Average a long log within equal spans of x. A short one is kept as it is."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    rows = rows[np.argsort(x[rows], kind="stable")]
    x, y, weights = x[rows], y[rows], weights[rows]
    if len(x) <= _POINTS:
        return Curve(x, y)
    starts = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], _POINTS, endpoint=False)))
    means = np.add.reduceat(y * weights, starts) / np.add.reduceat(weights, starts)
    return Curve(x[np.append(starts[1:], len(x)) - 1], means)  # Like a window, placed at its end.

"""Combine the curves of a group's seeds, which log and stop at different points."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxrl.analysis import statistics
from jaxrl.analysis.report.grouping import Group
from jaxrl.analysis.report.reading import Curve, RunResult

_POINTS = 200
_RETURNS = {"episode/return_mean": "steps", "eval/return_mean": "evaluation"}


@dataclass(frozen=True)
class MeanCurve:
    x: Float[np.ndarray, " point"]
    mean: Float[np.ndarray, " point"]
    band: Float[np.ndarray, "2 point"] | None = None
    extremes: Float[np.ndarray, "2 point"] | None = None
    """The lowest and the highest seed."""


def return_curves(group: Group, axis: str) -> dict[RunResult, Curve]:
    """Each seed's curve. One that lacks it has a stand-in, so that the mean is of them all."""
    if axis == "evaluation" and not group.evaluates:
        return {}
    found = {}
    for run in group.runs:
        curve = run.curves.get(axis) or (run.curves.get("steps") if axis == "evaluation" else None)
        if curve := curve or _level(group.floor):
            found[run] = curve
    return found


def metric_curves(group: Group, peers: Sequence[Group], name: str) -> dict[RunResult, Curve]:
    """Only a return has a stand-in: for other metrics, nothing says which way is worse."""
    if axis := _RETURNS.get(name):
        return return_curves(group, axis)
    own = {run: run.metrics[name] for run in group.runs if name in run.metrics}
    if not (own and name.endswith("/return_mean")):
        return own
    lowest = min(r.metrics[name].y.min() for g in peers for r in g.runs if name in r.metrics)
    return {run: curve for run in group.runs if (curve := own.get(run) or _level(lowest))}


def learning_curve(curves: Sequence[Curve]) -> MeanCurve:
    """The mean and its 95% interval, with every seed counted at every point.

    A seed that has stopped keeps its last value. Averaging only those still going would make the
    curve fall as the best ones solve the task, and rise as the worst ones fail. The curve starts
    once every seed has a value.
    """
    x = _grid(curves, max(curve.x[0] for curve in curves))
    values = np.stack([np.interp(x, curve.x, curve.y) for curve in curves])
    if len(curves) == 1:
        return MeanCurve(x, values[0])
    extremes = np.stack([values.min(axis=0), values.max(axis=0)])
    return MeanCurve(x, values.mean(axis=0), statistics.mean_band(values), extremes)


def device_curve(curves: Sequence[Curve]) -> MeanCurve:
    """The mean over the runs that were being sampled at each moment, or NaN if none was."""
    x = _grid(curves, min(curve.x[0] for curve in curves))
    x = np.union1d(x, (x[:-1] + x[1:]) / 2)  # A point between two runs breaks the line there.
    values = np.stack([np.interp(x, c.x, c.y, left=np.nan, right=np.nan) for c in curves])
    return MeanCurve(x, np.ma.masked_invalid(values).mean(axis=0).filled(np.nan))


def _level(value: float | None) -> Curve | None:
    """A curve keeps its last value, so one point at the start is a level line."""
    return None if value is None else Curve(np.zeros(1), np.array([value]))


def _grid(curves: Sequence[Curve], start: float) -> Float[np.ndarray, " point"]:
    logged = np.unique(np.concatenate([curve.x for curve in curves]))
    logged = logged[logged >= start]
    return logged if len(logged) <= _POINTS else np.linspace(start, logged[-1], _POINTS)

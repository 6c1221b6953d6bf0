"""Combine the curves of a group's seeds, which log and stop at different points."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxrl.experiments import statistics
from jaxrl.experiments.report.reading import Curve

_POINTS = 200


@dataclass(frozen=True)
class MeanCurve:
    x: Float[np.ndarray, " point"]
    mean: Float[np.ndarray, " point"]
    band: Float[np.ndarray, "2 point"] | None = None


def learning_curve(curves: Sequence[Curve], hold_first: bool = False) -> MeanCurve:
    """The mean and its 95% interval, with every seed counted at every point.

    A seed that has stopped keeps its last value. Averaging only those still going would make the
    curve fall as the best ones solve the task, and rise as the worst ones fail. The curve starts
    once every seed has a value; with `hold_first` it starts with the earliest, which suits a time
    axis on which one seed may compile for longer than another trains.
    """
    start = (min if hold_first else max)(curve.x[0] for curve in curves)
    x = _grid(curves, start)
    values = np.stack([np.interp(x, curve.x, curve.y) for curve in curves])
    band = statistics.mean_band(values) if len(curves) > 1 else None
    return MeanCurve(x, statistics.mean(values), band)


def device_curve(curves: Sequence[Curve]) -> MeanCurve:
    """The mean over the runs that were going at each moment. A finished run uses nothing."""
    x = _grid(curves, min(curve.x[0] for curve in curves))
    values = np.stack([np.interp(x, c.x, c.y, left=np.nan, right=np.nan) for c in curves])
    going = np.isfinite(values).any(axis=0)
    return MeanCurve(x[going], np.nanmean(values[:, going], axis=0))


def _grid(curves: Sequence[Curve], start: float) -> Float[np.ndarray, " point"]:
    logged = np.unique(np.concatenate([curve.x for curve in curves]))
    logged = logged[logged >= start]
    return logged if len(logged) <= _POINTS else np.linspace(start, logged[-1], _POINTS)

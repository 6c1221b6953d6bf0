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


def learning_curve(curves: Sequence[Curve]) -> MeanCurve:
    """The mean and its 95% interval, with every seed counted at every point.

    A seed that has stopped keeps its last value. Averaging only those still going would make the
    curve fall as the best ones solve the task, and rise as the worst ones fail. The curve starts
    once every seed has a value.
    """
    x = _grid(curves, max(curve.x[0] for curve in curves))
    values = np.stack([np.interp(x, curve.x, curve.y) for curve in curves])
    band = statistics.mean_band(values) if len(curves) > 1 else None
    return MeanCurve(x, values.mean(axis=0), band)


def device_curve(curves: Sequence[Curve]) -> MeanCurve:
    """The mean over the runs that were being sampled at each moment, or NaN if none was."""
    x = _grid(curves, min(curve.x[0] for curve in curves))
    x = np.union1d(x, (x[:-1] + x[1:]) / 2)  # A point between two runs breaks the line there.
    values = np.stack([np.interp(x, c.x, c.y, left=np.nan, right=np.nan) for c in curves])
    return MeanCurve(x, np.ma.masked_invalid(values).mean(axis=0).filled(np.nan))


def _grid(curves: Sequence[Curve], start: float) -> Float[np.ndarray, " point"]:
    logged = np.unique(np.concatenate([curve.x for curve in curves]))
    logged = logged[logged >= start]
    return logged if len(logged) <= _POINTS else np.linspace(start, logged[-1], _POINTS)

"""The report's figures. Each environment has panels of its own, as returns do not compare."""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrl.analysis import figures, statistics
from jaxrl.analysis.figures import COLOURS, plain_legend
from jaxrl.analysis.report.groups import (
    CURVE_POINTS,
    SCORES,
    Curve,
    Group,
    RunResult,
    baselines,
    by_env,
)
from jaxrl.support.messages import printable

Style = dict[str, Any]

OTHERS: Style = {"color": "#BBBBBB", "linestyle": "-", "linewidth": 0.7, "zorder": 1.5}
_STYLES: list[Style] = [
    {"color": colour, "linestyle": dashes, "linewidth": 1.5}
    for dashes in ("-", (0, (4, 1.5)))
    for colour in COLOURS
]
_CHARACTERS_PER_INCH = 14
_LINE_INCHES = 0.2
_RETURNS = {"episode/return_mean": "steps", "eval/return_mean": "evaluation"}
_WIDTH = 6.5  # Inches: a page's line, so that text prints at the size it was set in.
_STAND_IN = "Stand-in for a seed"
_MARKS: dict[str, Style] = {
    "Seed stopped": {"marker": "|", "markersize": 6, "linestyle": ""},
    "Seed failed": {"marker": "x", "markersize": 6, "markeredgewidth": 1.5, "linestyle": ""},
    "Baseline": figures.BASELINE,
    _STAND_IN: {"linestyle": ":", "linewidth": 1.2},
}
_BAND = (
    "Lines are means across seeds, with 95% Student's t intervals, which may run off the panel. "
    "A seed that stopped or failed keeps its last value."
)
_LEARNING = {
    "steps": f"Training return against steps. {_BAND}",
    "time": f"Training return against time, without start-up and compiling. {_BAND}",
    "evaluation": f"Evaluation return against steps. {_BAND}",
}
_DEVICES = {
    "utilization": {
        "gpu/utilization_percent": "GPU utilisation (%)",
        "gpu/power_watts": "GPU power (W)",
        "host/cpu_percent": "Host CPU (%)",
    },
    "memory": {
        "gpu/jax_live_gib": "JAX arrays on GPU (GiB)",
        "gpu/memory_used_gib": "Allocated on GPU (GiB)",
        "host/process_memory_gib": "Host process (GiB)",
    },
}
_DEVICE_CAPTIONS = {
    "utilization": "Utilisation, averaged over the runs that were going at each moment.",
    "memory": "Memory, averaged over the runs that were going at each moment.",
}


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class MeanCurve:
    x: Float[np.ndarray, " point"]
    mean: Float[np.ndarray, " point"]
    band: Float[np.ndarray, "2 point"] | None = None
    extremes: Float[np.ndarray, "2 point"] | None = None
    """The lowest and the highest seed."""


def draw_plots(groups: Sequence[Group], metrics: Sequence[str] = ()) -> Iterator[Plot]:
    """Yield the learning curves, the metrics that were asked for, and the use of the devices."""
    styles = choose_styles(groups)
    curves = [(name, curve) for g in groups for run in g.runs for name, curve in run.curves.items()]
    evaluated_often = any(name == "evaluation" and len(curve.x) > 1 for name, curve in curves)
    has_games = any("eval/win_rate" in run.logged for group in groups for run in group.runs)
    for axis, caption in _LEARNING.items():
        if axis != "evaluation" or evaluated_often:
            figure, remark = _learning_figure(groups, styles, axis)
            if axis != "evaluation" and has_games:
                remark += " For a game, it is the score against the fixed opponent."
            yield Plot(f"return_{axis}", caption + remark, figure)
    taken = set()
    for metric in metrics:
        name = "metric_" + re.sub(r"[^a-z0-9]+", "_", metric.lower())[:100]
        while name in taken:
            name += "_"
        taken.add(name)
        figure, remark = _metric_figure(groups, styles, metric)
        yield Plot(name, f"{metric} against steps. {_BAND}{remark}", figure)
    logged = {name for name, _ in curves}
    for name, panels in _DEVICES.items():
        if present := {curve: label for curve, label in panels.items() if curve in logged}:
            has_gpu = any(curve.startswith("gpu/") for curve in present)
            caption = _DEVICE_CAPTIONS[name] + ("" if has_gpu else " No GPU was sampled.")
            yield Plot(name, caption, _device_figure(groups, styles, present))


def _panels(groups: Sequence[Group]) -> tuple[Figure, list[tuple[Axes, list[Group]]]]:
    """A figure with a panel for each environment."""
    envs = by_env(groups)
    columns = 1 if len(envs) == 1 else 2 if len(envs) in (2, 4) else 3
    rows = math.ceil(len(envs) / columns)
    figure = figures.new_figure(max(_WIDTH, 3 * columns), 3.5 if len(envs) == 1 else 2.7 * rows)
    panels = []
    for index, (env, peers) in enumerate(envs.items(), start=1):
        panels.append((axes := figure.add_subplot(rows, columns, index), peers))
        _title(axes, env)
    return figure, panels


def _metric_figure(
    groups: Sequence[Group], styles: Mapping[str, Style], name: str
) -> tuple[Figure, str]:
    """Also return what the caption must say of seeds that lack the metric."""
    figure, panels = _panels(groups)
    drawn, left_out = [], 0
    marks: set[str] = set()
    for axes, peers in panels:
        for group in peers:
            if curves := metric_curves(group, peers, name):
                style = styles.get(group.label, OTHERS)
                _draw(axes, mean := learning_curve(list(curves.values())), 1, style)
                lacking = [curve for run, curve in curves.items() if name not in run.metrics]
                marks |= _mark_stand_ins(axes, lacking, mean.x[-1], 1, style)
                drawn.append(group)
            left_out += len(group.runs) - len(curves)
        figures.style_axes(axes, "Steps", wrap(name, 36))
        if axes.lines:
            figures.count_steps(axes)
        else:
            figures.say_empty(axes, "Nothing was logged")
    keys, remark = _keys(marks), _stand_in_remark(name == "eval/return_mean") if marks else ""
    if left_out:
        words = f"Without {left_out:,} seed{'s' * (left_out > 1)} that never logged it"
        keys[words], remark = {"linestyle": ""}, f" {words}."
    add_legend(figure, drawn, styles, keys)
    return figure, remark


def _learning_figure(
    groups: Sequence[Group], styles: Mapping[str, Style], axis: str
) -> tuple[Figure, str]:
    """Also return what the caption must say of seeds that lack the curve."""
    figure, panels = _panels(groups)
    drawn = []
    marks: set[str] = set()
    for axes, peers in panels:
        unit, x_label = figures.time_unit(_end(peers, axis)) if axis == "time" else (1, "Steps")
        means = []
        for group in peers if _having(groups, axis) else ():
            if curves := return_curves(group, axis):
                style = styles.get(group.label, OTHERS)
                _draw(axes, mean := learning_curve(list(curves.values())), unit, style)
                lacking = [curve for run, curve in curves.items() if axis not in run.curves]
                end = max(mean.x[-1], _end(peers, axis))  # Or a group that died at once is a dot.
                marks |= _mark_stand_ins(axes, lacking, end, unit, style)
                marks |= _mark_ends(axes, group, axis, unit, style)
                drawn.append(group)
                means.append(mean.mean)
        levels = list(baselines(peers).values()) if means else []
        for level in levels:
            axes.axhline(level, **figures.BASELINE)
            marks.add("Baseline")
        figures.keep_in_view(axes, means, levels)
        x_label = x_label.replace("Time", "Training time")
        y_label = "Evaluation return" if axis == "evaluation" else "Training return"
        figures.style_axes(axes, x_label, y_label)
        if not axes.lines:
            figures.say_empty(axes, "Nothing was logged")
        elif axis != "time":
            figures.count_steps(axes)
    add_legend(figure, drawn, styles, _keys(marks))
    return figure, _stand_in_remark(axis == "evaluation") if _STAND_IN in marks else ""


def _keys(marks: set[str]) -> dict[str, Style]:
    return {name: _MARKS[name] | {"color": figures.GREY} for name in _MARKS if name in marks}


def _stand_in_remark(of_evaluations: bool) -> str:
    first = "its training return, else " if of_evaluations else ""
    return (
        f" A seed without this curve counts by a stand-in, which is dotted: {first}the lowest "
        "return that any run logged on its environment."
    )


def _mark_stand_ins(
    axes: Axes, curves: Sequence[Curve], end: float, unit: float, style: Style
) -> set[str]:
    for curve in curves:
        x, y = np.append(curve.x, max(end, curve.x[-1])), np.append(curve.y, curve.y[-1])
        axes.plot(x / unit, y, color=style["color"], **_MARKS[_STAND_IN])
    return {_STAND_IN} if curves else set()


def _mark_ends(axes: Axes, group: Group, axis: str, unit: float, style: Style) -> set[str]:
    """Show where seeds stop adding to the mean, and a failed seed's own curve. Name the marks."""
    runs = [run for run in group.runs if axis in run.curves]
    if not runs:
        return set()
    colour, marks = style["color"], set()
    for curve in (run.curves[axis] for run in runs if run.status == "failed"):
        axes.plot(curve.x / unit, curve.y, color=colour, linewidth=0.6, alpha=0.5)
        axes.plot(curve.x[-1] / unit, curve.y[-1], color=colour, zorder=3, **_MARKS["Seed failed"])
        marks.add("Seed failed")
    last = max(run.curves[axis].x[-1] for run in runs)
    stopped = [run for run in runs if run.status != "failed"]
    if axis != "time":  # Seeds overshoot the budget by different amounts, which is not stopping.
        stopped = [run for run in stopped if not run.spent_budget]
    ends = [run.curves[axis].x[-1] for run in stopped]
    early = [end / unit for end in ends if end < 0.98 * last]
    if early and style is not OTHERS:
        axes.plot(
            early,
            [0.016] * len(early),
            transform=axes.get_xaxis_transform(),
            color=colour,
            **_MARKS["Seed stopped"],
        )
        marks.add("Seed stopped")
    return marks


def _device_figure(
    groups: Sequence[Group], styles: Mapping[str, Style], panels: Mapping[str, str]
) -> Figure:
    envs = by_env(groups)
    figure = figures.new_figure(_WIDTH, 2.4 * len(envs))
    grid = figure.subplots(len(envs), len(panels), squeeze=False, gridspec_kw={"wspace": 0.08})
    for row, (env, peers) in zip(grid, envs.items(), strict=True):
        unit, x_label = figures.time_unit(_end(peers, *panels))
        for axes, (name, y_label) in zip(row, panels.items(), strict=True):
            for group in _having(peers, name):
                curves = [run.curves[name] for run in group.runs if name in run.curves]
                _draw(axes, device_curve(curves), unit, styles.get(group.label, OTHERS))
            axes.update_datalim([(0, 0), (0, 100 if name.endswith("percent") else 0)])
            figures.style_axes(axes, x_label, y_label)
            axes.set_ylim(bottom=0)
            if not axes.lines:
                figures.say_empty(axes, "No samples")
        _title(row[len(row) // 2], env)
    add_legend(figure, _having(groups, *panels), styles)
    return figure


def _draw(axes: Axes, curve: MeanCurve, unit: float, style: Style) -> None:
    x = curve.x / unit
    drawn = np.pad(np.isfinite(curve.mean), 1)
    alone = drawn[1:-1] & ~drawn[:-2] & ~drawn[2:]  # No line reaches these points.
    axes.plot(x, curve.mean, marker="o", markevery=alone, markersize=3, **style)
    if curve.band is None or curve.extremes is None or style is OTHERS:
        return
    # With few seeds a band is far wider than their range, and would squash the curves. So it
    # stretches the axis only as far as the seeds go, and runs off the panel from there.
    limits = axes.dataLim.frozen()
    if len(x) == 1:
        axes.vlines(x, *curve.band, color=style["color"], linewidth=1)
    else:
        axes.fill_between(x, *curve.band, color=style["color"], alpha=0.14, linewidth=0)
    axes.dataLim.set(limits)
    for edge in curve.band.clip(*curve.extremes):
        axes.update_datalim(np.column_stack([x, edge]))


def _having(groups: Sequence[Group], *curves: str) -> list[Group]:
    return [g for g in groups if any(name in run.curves for run in g.runs for name in curves)]


def _end(groups: Sequence[Group], *curves: str) -> float:
    ends = [r.curves[c].x[-1] for g in groups for r in g.runs for c in curves if c in r.curves]
    return max(ends, default=0)


def _title(axes: Axes, env: str) -> None:
    axes.set_title(wrap(env, 36), fontsize=10, parse_math=False)


# Combining the curves of seeds, which log and stop at different points.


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
    return logged if len(logged) <= CURVE_POINTS else np.linspace(start, logged[-1], CURVE_POINTS)


# The look of each group, the same in every figure, and the legend that explains it.


def choose_styles(groups: Sequence[Group]) -> dict[str, Style]:
    """Return styles by label. With too many groups to tell apart, only the best get one."""
    rank: dict[str, int] = {}
    for peers in by_env(groups).values():
        for place, group in enumerate(sorted(peers, key=_merit, reverse=True)):
            rank[group.label] = min(place, rank.get(group.label, place))
    count = len(_STYLES) if len(rank) <= len(_STYLES) else len(COLOURS)
    best = sorted(rank, key=rank.__getitem__)[:count]
    labels = dict.fromkeys(group.label for group in groups if group.label in best)
    return dict(zip(labels, _STYLES, strict=False))


def _merit(group: Group) -> list[float]:
    return [group.scores[name].mean.value if name in group.scores else -math.inf for name in SCORES]


def wrap(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")


def add_legend(
    figure: Figure,
    drawn: Sequence[Group],
    styles: Mapping[str, Style],
    marks: Mapping[str, Style] | None = None,
) -> None:
    """Put a legend under the panels, and make the figure taller so that they keep their size."""
    labels = {group.label for group in drawn}
    entries = [(label, style) for label, style in styles.items() if label in labels]
    if others := len(labels) - len(entries):
        entries.append((f"{others} lower-scoring groups", OTHERS))
    entries += (marks or {}).items()
    if not entries:
        return
    room = int(figure.get_figwidth() * _CHARACTERS_PER_INCH)
    texts = [wrap(label, room - 12) for label, _ in entries]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    columns = min(max(room // (longest + 7), 1), len(texts))
    rows = math.ceil(len(texts) / columns)
    lines = rows + sum(text.count("\n") for text in texts)
    figure.set_figheight(figure.get_figheight() + _LINE_INCHES * lines)
    handles = [Line2D([], [], **style) for _, style in entries]
    plain_legend(
        figure, handles, texts, loc="outside lower center", ncols=math.ceil(len(texts) / rows)
    )

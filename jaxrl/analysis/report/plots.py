"""The report's figures. Each environment has panels of its own, as returns do not compare."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.analysis import figures
from jaxrl.analysis.report.curves import (
    MeanCurve,
    device_curve,
    learning_curve,
    metric_curves,
    return_curves,
)
from jaxrl.analysis.report.grouping import Group, by_env
from jaxrl.analysis.report.legend import OTHERS, Style, add_legend, choose_styles, wrap
from jaxrl.analysis.report.reading import Curve

_WIDTH = 6.5  # Inches: a page's line, so that text prints at the size it was set in.
_STAND_IN = "Stand-in for a seed"
_MARKS: dict[str, Style] = {
    "Seed stopped": {"marker": "|", "markersize": 6, "linestyle": ""},
    "Seed failed": {"marker": "x", "markersize": 6, "markeredgewidth": 1.5, "linestyle": ""},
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
PLOT_NAMES = (*(f"return_{axis}" for axis in _LEARNING), *_DEVICES)


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


def draw_plots(groups: Sequence[Group], metrics: Sequence[str] = ()) -> Iterator[Plot]:
    """Yield the learning curves, the metrics that were asked for, and the use of the devices."""
    styles = choose_styles(groups)
    curves = [(name, curve) for g in groups for run in g.runs for name, curve in run.curves.items()]
    evaluated_often = any(name == "evaluation" and len(curve.x) > 1 for name, curve in curves)
    for axis, caption in _LEARNING.items():
        if axis != "evaluation" or evaluated_often:
            figure, remark = _learning_figure(groups, styles, axis)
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
        for group in peers if _having(groups, axis) else ():
            if curves := return_curves(group, axis):
                style = styles.get(group.label, OTHERS)
                _draw(axes, mean := learning_curve(list(curves.values())), unit, style)
                lacking = [curve for run, curve in curves.items() if axis not in run.curves]
                end = max(mean.x[-1], _end(peers, axis))  # Or a group that died at once is a dot.
                marks |= _mark_stand_ins(axes, lacking, end, unit, style)
                marks |= _mark_ends(axes, group, axis, unit, style)
                drawn.append(group)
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

"""One run at a glance: its return, its algorithm's signs of health and its use of the machine."""

import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.analysis import figures
from jaxrl.analysis.figures import COLOURS
from jaxrl.runs.reader import StoredRun
from jaxrl.support.errors import InputError, did_you_mean

_HEALTH = (
    *("entropy", "kl", "clip_fraction", "explained_variance", "q_value", "td_error"),
    *("temperature", "epsilon", "action_saturation", "value_loss"),
)
_FILLERS = ("gradient_norm", "loss", "learning_rate")  # These complete a row of three.
_UNTELLING = ("policy_loss", "q_target")
# The ends of the columns to draw, with their labels. A node's rank and a GPU's number go before.
_BUSY = {
    "utilization_percent": "",
    "host/cpu_percent": "Whole machine's CPU",
    "host/process_cpu_percent": "This process, of one core",
}
_MEMORY = {
    "memory_used_gib": "allocated",
    "jax_live_gib": "JAX arrays",
    "host/process_memory_gib": "Host process",
}
_COLUMN = re.compile(r"(?:node/(\d+)/)?(?:gpu/(\d+)/)?(.+)")
_SCENARIO = re.compile(r"eval/([^/]+)/return_mean")
_BASELINE = "eval/baseline/return_mean"
_TERM = re.compile(r"episode/info_sum/(.+)_mean")
_AGENT = re.compile(r"episode/return/(.+)_mean")
_MOST_TERMS, _MOST_AGENTS = 20, 6
_LONGEST_LEGEND = 9


def plot_run(run: StoredRun, names: Sequence[str] = ()) -> Figure:
    """Draw the named metrics, or else the return, the signs of health and the machine's use."""
    metrics, system = run.metrics.frame(), run.system.frame()
    check_metrics(names, {*metrics, *system})
    shown = list(dict.fromkeys(names)) or _signs_of_health(metrics)
    columns = min(len(shown), 3) or 1
    terms = [] if names else [match for name in metrics if (match := _TERM.fullmatch(name))]
    heights = [] if names else [3.2] + [2.6 + 0.05 * min(len(terms), _MOST_TERMS)] * bool(terms)
    above = len(heights)
    heights += [2.1 if columns == 3 else 3.2] * math.ceil(len(shown) / columns)
    heights += [] if names or system.empty else [2.3]
    figure = figures.new_figure(6.4 if len(heights) == columns == 1 else 9.6, sum(heights))
    grid = figure.add_gridspec(len(heights), 6, height_ratios=heights)
    if not names:
        _draw_curve(figure.add_subplot(grid[0, :]), metrics)
    if terms:
        _draw_terms(figure.add_subplot(grid[1, :]), metrics, terms)
    for index, name in enumerate(shown):
        row, column, width = *divmod(index, columns), 6 // columns
        axes = figure.add_subplot(grid[row + above, column * width : (column + 1) * width])
        _draw_metric(axes, metrics if name in metrics else system, name)
    if not names and not system.empty:
        _draw_samples(busy := figure.add_subplot(grid[-1, :3]), system, _BUSY, "Utilisation (%)")
        busy.set_ylim(0, 1.04 * max(100, busy.dataLim.y1))
        _draw_samples(figure.add_subplot(grid[-1, 3:]), system, _MEMORY, "Memory (GiB)")
    return figure


def check_metrics(names: Iterable[Any], logged: set[str]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"Name each metric as text, such as 'train/kl', not as {name!r:.80}.")
        if name not in logged:
            endings = [each for each in sorted(logged) if each.endswith(f"/{name}")]
            hint = did_you_mean(name, endings or logged)
            raise InputError(f"No metric called {name!r} was logged. {hint}".strip())


def _signs_of_health(metrics: pd.DataFrame) -> list[str]:
    """An algorithm's own terms, which a user may have added, come after the ones that we know."""
    logged = [name.removeprefix("train/") for name in metrics if name.startswith("train/")]
    known = [name for name in _HEALTH if name in logged]
    own = [name for name in logged if name not in (*_HEALTH, *_FILLERS, *_UNTELLING)]
    rates = (f"eval/{result}_rate" for result in ("win", "draw", "loss"))
    moving = [name for name in (*rates, "curriculum/stage", "episode/blow_ups") if name in metrics]
    chosen = [*moving, *(f"train/{name}" for name in known + own)][:9]
    fillers = [f"train/{name}" for name in _FILLERS if name in logged]
    chosen += fillers[: -len(chosen) % 3 if chosen else 3]
    return chosen


def summary_html(run: StoredRun) -> str:
    """Return an HTML fragment with the run's main facts and its curve. It loads nothing else."""
    manifest, metrics = run.manifest, run.metrics.frame()
    facts = {
        "Run": run.path,
        "Status": run.status,
        # run.json lags behind the logs of a run that is going on or was killed.
        "Steps": max([run.steps, *metrics["step"].tail(1)]),
        "Solved at step": run.solved_at_step,
        "Seconds": manifest.get("seconds"),
        "Final evaluation": (manifest.get("evaluation") or {}).get("final"),
        "Error": manifest.get("error"),
    }
    cell = 'style="text-align:left;padding:.2em .6em"'
    rows = "".join(
        f"<tr><th {cell}>{name}</th><td {cell}>{escape(_show(value))}</td></tr>"
        for name, value in facts.items()
        if value is not None
    )
    curve = figures.data_uri(figures.to_png(_curve_figure(metrics, 4.8, 2.6), dpi=130))
    return (
        # The classes keep a notebook's MathJax away from dollar signs in a path or an error.
        '<div class="tex2jax_ignore mathjax_ignore" '
        'style="display:flex;flex-wrap:wrap;gap:1.5em;align-items:center">'
        f'<table style="width:auto;margin:0">{rows}</table>'
        f'<img alt="Learning curve" width="480" src="{curve}"></div>'
    )


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _curve_figure(metrics: pd.DataFrame, width: float, height: float) -> Figure:
    figure = figures.new_figure(width, height)
    _draw_curve(figure.subplots(), metrics)
    return figure


def _rows_with(table: pd.DataFrame, column: str) -> pd.DataFrame:
    return table.dropna(subset=column) if column in table else table.iloc[:0]


def _draw_curve(axes: Axes, metrics: pd.DataFrame) -> None:
    has_baseline = "eval/baseline/gap_std" in metrics  # A scenario may have its name.
    is_game = "eval/win_rate" in metrics  # The return of self-play says nothing.
    training = _rows_with(metrics.iloc[:0] if is_game else metrics, "episode/return_mean")
    evaluation = _rows_with(metrics, "eval/return_mean")
    if len(training):
        steps, mean = training["step"], training["episode/return_mean"]
        marker = "o" if len(training) == 1 else ""
        axes.plot(steps, mean, color=COLOURS[0], marker=marker, label="Training mean")
        if {"episode/return_min", "episode/return_max"} <= set(training):
            low, high = training["episode/return_min"], training["episode/return_max"]
            axes.fill_between(
                steps, low, high, color=COLOURS[0], alpha=0.15, linewidth=0, label="Worst to best"
            )
    agents = [match for name in training if (match := _AGENT.fullmatch(name))]
    for match, colour in zip(agents[:_MOST_AGENTS] if len(training) else (), cycle(COLOURS[2:])):
        axes.plot(training["step"], training[match[0]], color=colour, lw=0.8, label=match[1])
    if len(evaluation):
        steps, mean = evaluation["step"], evaluation["eval/return_mean"]
        line, label = ("o-", "Against the opponent") if is_game else ("o", "Evaluation")
        axes.plot(steps, mean, line, color=COLOURS[1], markersize=4.5, label=label)
    baseline = _rows_with(metrics, _BASELINE) if has_baseline else metrics.iloc[:0]
    if len(baseline):
        axes.axhline(baseline[_BASELINE].mean(), label="Baseline", **figures.BASELINE)
    names = (name for name in metrics if not (has_baseline and name == _BASELINE))
    scenarios = [match for name in names if (match := _SCENARIO.fullmatch(name))]
    for match, colour in zip(scenarios, cycle(COLOURS[2:])):
        rows, label = _rows_with(metrics, match[0]), f"Scenario {match[1]}"
        axes.plot(rows["step"], rows[match[0]], "s", color=colour, markersize=4, label=label)
    figures.style_axes(axes, "Steps", "Episode return")
    if len(training) or len(evaluation):
        curves = (training, "episode/return_mean"), (evaluation, "eval/return_mean")
        marks = [x for name in metrics if _SCENARIO.fullmatch(name) for x in metrics[name].tail(1)]
        figures.keep_in_view(axes, [x[name].to_numpy() for x, name in curves if len(x)], marks)
        figures.count_steps(axes)
        figures.plain_legend(axes, *axes.get_legend_handles_labels(), loc="best")
    else:
        figures.say_empty(axes, "No episode has finished")


def _draw_terms(axes: Axes, metrics: pd.DataFrame, terms: list[re.Match[str]]) -> None:
    """The largest first, which is the legend's order too."""
    terms = sorted(terms, key=lambda term: -metrics[term[0]].abs().fillna(0).mean())[:_MOST_TERMS]
    styles = ((dashes, colour) for dashes in cycle(("-", "--", ":")) for colour in COLOURS)
    for term, (dashes, colour) in zip(terms, styles, strict=False):
        rows = _rows_with(metrics, term[0])
        marker = "." if len(rows) < 20 else ""
        axes.plot(rows["step"], rows[term[0]], ls=dashes, color=colour, lw=1.2, marker=marker)
    figures.style_axes(axes, "Steps", "Sum over an episode")
    figures.count_steps(axes)
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 4}
    figures.plain_legend(axes, list(axes.lines), [term[1] for term in terms], **place)


def _draw_metric(axes: Axes, table: pd.DataFrame, name: str) -> None:
    rows = _rows_with(table, name)
    if len(rows):
        marker = "o" if len(rows) < 20 else ""
        axes.plot(rows["step"], rows[name], color=COLOURS[0], lw=1, marker=marker, ms=3, label=name)
    figures.style_axes(axes, "Steps", name)
    if len(rows):
        figures.count_steps(axes)
    else:
        figures.say_empty(axes, "Nothing was logged")


def _draw_samples(axes: Axes, system: pd.DataFrame, wanted: dict[str, str], y_label: str) -> None:
    seconds, x_label = figures.time_unit(system["time"].max())
    for column in system:
        match = _COLUMN.fullmatch(column)
        if not match or match[3] not in wanted or (samples := _rows_with(system, column)).empty:
            continue
        node, gpu, name = match.groups()
        words = [node and f"Node {node}", gpu and f"GPU {gpu}", wanted[name]]
        axes.plot(
            samples["time"] / seconds,
            samples[column],
            color=COLOURS[len(axes.lines) % len(COLOURS)],
            marker="." if len(samples) < 20 else "",
            label=" ".join(filter(None, words)),
        )
    axes.update_datalim([(0, 0)])
    axes.margins(y=0.15)
    figures.style_axes(axes, x_label, y_label)
    axes.set_ylim(bottom=0)
    if not axes.lines:
        figures.say_empty(axes, "No samples")
    elif len(axes.lines) <= _LONGEST_LEGEND:
        figures.plain_legend(axes, *axes.get_legend_handles_labels(), loc="best")

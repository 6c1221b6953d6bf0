"""Progress on stderr: a bar on a terminal, a live display in a notebook, else plain lines."""

import html
import math
import os
import re
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np

from jaxrl.config.schema import ConsoleConfig
from jaxrl.support.messages import say
from jaxrl.telemetry.even_sample import EvenSample
from jaxrl.telemetry.sink import LiveSink, Metrics, Record, RunInfo, SystemSample

_HEADLINES = {
    "curriculum/stage": "stage",
    "episode/return_mean": "return",
    "episode/running_reward": "running reward",
    "eval/return_mean": "evaluation",
    "eval/baseline/return_mean": "baseline",
    "eval/win_rate": "wins",
    "eval/loss_rate": "losses",
}
_SPEED = "speed/steps_per_second"
_GPU_KEY = re.compile(r"(?:node/\d+/)?gpu/\d+/(\w+)")
_WIDTH, _HEIGHT, _MARGIN = 480, 120, 60
_MOST_POINTS = 400


class ConsoleSink(LiveSink):
    episodes_per_second = 0

    def __init__(self, options: ConsoleConfig) -> None:
        self._interval = options.interval
        self._first: Metrics | None = None
        self._latest: Metrics | None = None
        self._values: dict[str, float] = {}
        self._system: dict[str, float] = {}
        self._shown: Metrics | None = None
        self._shown_at = -math.inf
        self._previewed = False

    def open(self, info: RunInfo) -> None:
        self._total = info.total_steps
        # The runs of a study cannot share one bar, so each prints lines under its name.
        self._display = choose_display() if info.group is None else _Lines(f"{info.name}: ")

    def write(self, record: Record) -> None:
        if isinstance(record, Metrics):
            # After previews, the whole window's mean is older news, and would dent the curve.
            self._take(record, draw=not self._previewed)
            self._previewed = False
        elif isinstance(record, SystemSample):
            self._system |= record.values

    def preview(self, recent: Metrics) -> None:
        if self._latest is None or recent.step > self._latest.step:
            self._take(recent, draw=True)
            self._previewed = True
            self.flush()

    def flush(self) -> None:
        is_due = (
            self._latest is not self._shown and time.monotonic() > self._shown_at + self._interval
        )
        if is_due or self._display.redraws:
            self._show()

    def close(self, status: str) -> None:
        if self._latest is not self._shown or self._display.redraws:
            self._show(is_last=True)

    def _take(self, metrics: Metrics, draw: bool) -> None:
        self._first, self._latest = self._first or metrics, metrics
        self._values |= metrics.values
        if draw and isinstance(self._display, _Notebook):
            phase = "eval" if "eval/win_rate" in self._values else "episode"
            mean = metrics.values.get(f"{phase}/return_mean", math.nan)
            self._display.curve.add(metrics.step, mean)

    def _show(self, is_last: bool = False) -> None:
        if self._latest is None:
            return
        step = self._latest.step
        parts = [f"step {step:,}" + (f"/{self._total:,}" if self._total else ""), *self._scores()]
        if (speed := self._speed()) > 0:
            parts.append(f"{speed:,.0f} steps/s")
            if self._total and step < self._total and not is_last:
                parts.append(f"{clock((self._total - step) / speed)} left")
        text = "  ".join([*parts, *self._gpu_figures()])
        self._display.show(text, min(1, step / self._total) if self._total else None, is_last)
        self._shown, self._shown_at = self._latest, time.monotonic()

    def _scores(self) -> list[str]:
        labels = {key: label for key, label in _HEADLINES.items() if key in self._values}
        if not labels:  # Someone's own loop, or no episode has ended yet.
            keys = [key for key in self._values if key not in ("update", _SPEED)]
            labels = {key: key for key in keys[:3]}
        return [f"{label} {self._values[key]:.5g}" for key, label in labels.items()]

    def _speed(self) -> float:
        first, latest = self._first, self._latest
        if _SPEED in self._values:
            return self._values[_SPEED]
        if first and latest and latest.time > first.time:
            return (latest.step - first.step) / (latest.time - first.time)
        return 0

    def _gpu_figures(self) -> list[str]:
        readings: dict[str, list[float]] = {}
        for key, value in self._system.items():
            if (match := _GPU_KEY.fullmatch(key)) and math.isfinite(value):
                readings.setdefault(match[1], []).append(value)
        figures = []
        if busy := readings.get("utilization_percent"):
            figures.append(f"{sum(busy) / len(busy):.0f}%")
        if used := readings.get("memory_used_gib"):
            figures.append(f"{sum(used):.1f} GiB")
        if live := readings.get("jax_live_gib"):
            figures.append(f"({sum(live):.1f} GiB live)")
        return [f"GPU {' '.join(figures)}"] if figures else []


class _Lines:
    redraws = False

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def show(self, text: str, done: float | None, is_last: bool) -> None:
        say(_printable(self._prefix + text))


class _Bar:
    """Redraws one line. rich's Live would take over the process's streams and the cursor."""

    redraws = True

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(file=sys.stderr, force_jupyter=False)

    def show(self, text: str, done: float | None, is_last: bool) -> None:
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        console, room = self._console, self._console.width - 1
        width = min(30, room - len(text) - 1)
        with console.capture() as line:
            if done is not None and width >= 4:
                console.print(ProgressBar(total=1, completed=done, width=width), " ", end="")
            console.print(Text(_printable(text)[:room]), end="", soft_wrap=True)
        with suppress(OSError, ValueError):
            console.file.write(f"\r{line.get()}\x1b[K" + "\n" * is_last)
            console.file.flush()


class _Notebook:
    redraws = True

    def __init__(self) -> None:
        self._handle: Any = None
        self.curve = Sparkline()

    def show(self, text: str, done: float | None, is_last: bool) -> None:
        from IPython.display import display

        bar = "" if done is None else f'<progress value="{done:.4f}"></progress> '
        page = f"{bar}<code>{html.escape(text)}</code>{self.curve.svg()}"
        content = {"text/plain": text, "text/html": page}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


def choose_display() -> _Lines | _Bar | _Notebook:
    if _in_notebook():
        return _Notebook()
    if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        return _Bar()
    return _Lines("")


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Sparkline:
    """A small SVG of a growing curve, cheap enough to redraw while training."""

    def __init__(self) -> None:
        self._points = EvenSample(_MOST_POINTS)

    def add(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self._points.add(np.array([(step, value)]))

    def svg(self) -> str:
        """Empty until there are two points."""
        if len(self._points.values) < 2:
            return ""
        steps, values = zip(*self._points.values, strict=True)
        low, high = min(values), max(values)
        across = (_WIDTH - _MARGIN) / (steps[-1] - steps[0] or 1)
        down = (_HEIGHT - 10) / (high - low or 1)
        points = " ".join(
            f"{_MARGIN + (step - steps[0]) * across:.1f},{5 + (high - value) * down:.1f}"
            for step, value in self._points.values
        )
        return (
            f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor" '
            'style="display:block" role="img" aria-label="Mean return against steps">'
            f'<text y="12">{high:.4g}</text><text y="{_HEIGHT - 3}">{low:.4g}</text>'
            f'<polyline points="{points}" fill="none" stroke="#1f77b4" stroke-width="1.5"/></svg>'
        )

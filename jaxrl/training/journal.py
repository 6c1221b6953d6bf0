"""What one run writes to its logbook: episodes, a row for each window, and histograms."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from jaxrl.config.schema import Config
from jaxrl.telemetry.even_sample import EvenSample
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.sink import Metrics
from jaxrl.training.decoding import Happened, Position
from jaxrl.training.windows import Extras, Row, Span, Window, axes, rounded, spans

_MOST_ROWS = 1000
_PREVIEW_SECONDS = 0.3
_WINDOWS_FOR_EACH_HISTOGRAM = 20
_RETURNS_IN_A_HISTOGRAM = 4096


class Journal:
    def __init__(self, logbook: Logbook, config: Config, notes: Mapping[str, Any]) -> None:
        self.logbook = logbook
        self._config = config
        self._every = config.logging.every_steps or -(-config.total_steps // _MOST_ROWS)
        self._window = Window(**notes.get("window", {}))
        self._sample = EvenSample(
            **{"most": _RETURNS_IN_A_HISTOGRAM} | notes.get("return_sample", {})
        )
        self._rows: list[Row] = list(notes.get("rows", []))
        self._recent: Window | None = None

    def notes(self) -> dict[str, Any]:
        """What a checkpoint needs to carry on these logs."""
        return {
            "logs": self.logbook.lengths(),
            "rows": [dict(row) for row in self._rows],
            "window": asdict(self._window),
            "return_sample": vars(self._sample) | {"values": list(self._sample.values)},
        }

    def skip_time(self, seconds: float) -> None:
        """Leave start-up out of the open window's speed."""
        self._window.start_time += seconds

    def add_chunk(self, happened: Happened, extras: Extras, began: float, ended: float) -> None:
        info = {f"info/{name}": happened.episode_info[name] for name in self._config.logging.info}
        happened = happened._replace(episodes=happened.episodes | info)
        self.logbook.add_episodes(happened.episodes)
        before, after = happened.before, happened.after
        returns, sampled = happened.episodes["return"], 0
        period = self._every * _WINDOWS_FOR_EACH_HISTOGRAM
        parts = spans(happened, self._every)
        for span in parts:
            stop = span.updates.stop
            self._window.add(span, extras)
            if self._config.stop_rule == "smoothed_worst":
                self._window.latest["episode/running_reward"] = float(happened.score[stop - 1])
            if not span.closes_window:
                continue
            step = int(happened.steps[stop - 1])
            if step // period > self._window.start_step // period:
                self._sample.add(returns[sampled : happened.episode_edges[stop]])
                sampled = happened.episode_edges[stop]
                self._write_histogram(step)
            # The device reports no clock, so a chunk's time is shared out by steps.
            share = (step - before.steps) / (after.steps - before.steps)
            self._close(step, before.updates + stop, began + share * (ended - began))
        self._sample.add(returns[sampled:])
        if parts[0].closes_window:
            self._recent = None
        else:
            self._preview(parts[0], happened, began, ended)

    def add_evaluation(self, at: Position, time: float, metrics: Mapping[str, float]) -> None:
        """Join the row of this update, if there is one still unwritten."""
        if not self._rows or self._rows[-1]["step"] != at.steps:
            self._rows.append(axes(at.steps, at.updates, time))
        self._rows[-1] |= rounded(metrics)

    def close_last_window(self, at: Position, time: float) -> None:
        if at.steps > self._window.start_step:
            self._close(at.steps, at.updates, time)
        self._write_histogram(at.steps)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        self.logbook.add_metrics(rows)

    def _preview(self, chunk: Span, happened: Happened, began: float, ended: float) -> None:
        """Sum the chunks that close no window, and now and then offer them to the displays."""
        after, recent = happened.after, self._recent or Window(happened.before.steps, began)
        recent.add(chunk, {})
        if ended - recent.start_time >= _PREVIEW_SECONDS:
            row = recent.row(after.steps, after.updates, ended) | self._window.latest
            del row["step"], row["time"]
            self.logbook.preview = Metrics(after.steps, ended, row)
            recent = Window(after.steps, ended)
        self._recent = recent

    def _close(self, step: int, update: int, time: float) -> None:
        self._rows.append(self._window.row(step, update, time))
        self._window = Window(step, time)

    def _write_histogram(self, step: int) -> None:
        if self._sample.values:
            self.logbook.add_histogram("episode/return", step, np.array(self._sample.values))
            self._sample = EvenSample(_RETURNS_IN_A_HISTOGRAM)

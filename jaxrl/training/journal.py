"""From a chunk's arrays to a run's logs.

`decode` finds the updates and episodes in what the device returned. The `Journal` writes the
episodes, and sums the updates into a `Window` for each row of metrics. All of it works on whole
columns, as a chunk may hold a hundred thousand episodes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.drivers.chunk import ChunkResult
from jaxrl.envs.info import sum_columns
from jaxrl.numerics.packing import unpack
from jaxrl.runs.checkpoints import Notes
from jaxrl.runs.writer import RunWriter
from jaxrl.telemetry.even_sample import EvenSample
from jaxrl.telemetry.logbook import as_bins
from jaxrl.telemetry.sink import INFO_COLUMNS, Metrics

_USUAL_SPEED = 100_000
_MOST_ROWS = 1000
_PREVIEW_SECONDS = 0.3
_WINDOWS_FOR_EACH_HISTOGRAM = 20
_VALUES_IN_A_HISTOGRAM = 4096

Row = dict[str, Any]
Extras = Mapping[int, Sequence[Mapping[str, Any]]]
"""What callbacks returned, by the update's place in its chunk. An array is for a histogram."""


class Position(NamedTuple):
    steps: int
    updates: int
    episodes: Int[np.ndarray, " observer"]
    """How many each observer has finished."""


class ChunkLog(NamedTuple):
    """What one member did in one chunk."""

    before: Position
    after: Position
    steps: Int[np.ndarray, " update"]
    """The run's count after each update."""
    score: Float[np.ndarray, " update"]
    metrics: Float[np.ndarray, "update metric"]
    metric_names: tuple[str, ...]
    episodes: dict[str, np.ndarray]
    """The columns of `episodes.csv`, in order of finishing."""
    episode_info: dict[str, Any]
    episode_sums: dict[str, Float[np.ndarray, " episode"]]
    episode_edges: Int[np.ndarray, " update+1"]
    """Update i ended the episodes from `episode_edges[i]` up to `episode_edges[i + 1]`."""
    transitions: dict[str, Any] | None
    blow_ups: Int[np.ndarray, " update"]
    curriculum: dict[str, Float[np.ndarray, " update"]]
    histograms: dict[str, Float[np.ndarray, "update entry"]]


def decode(result: ChunkResult, before: Position, agent: Agent) -> ChunkLog:
    """From padded arrays to the updates and episodes that happened.

    `result` is one member's, on the host, with at least one update.
    """
    updates, observers = int(result.updates), len(before.episodes)
    edges = before.steps + np.cumsum(np.pad(result.steps[:updates], (1, 0)), dtype=np.int64)

    count = np.asarray(result.episode_count)
    filled = np.flatnonzero(np.arange(count.max())[:, None] < count)

    def flat(log: Any) -> np.ndarray:
        return log.reshape(-1, *log.shape[2:])

    moment = flat(result.episode_update)[filled] * np.int64(agent.ticks)
    moment += flat(result.episodes.tick)[filled]
    in_order = filled[np.argsort(moment * observers + filled % observers)]
    slot, observer = np.divmod(in_order, observers)
    update = flat(result.episode_update)[in_order].astype(np.int64)
    ending = jax.tree.map(lambda log: flat(log)[in_order], result.episodes)

    if agent.plays_whole_episodes:
        # When an episode ends, each shorter one has given all its steps, and each longer one as
        # many steps as this one has.
        lengths = ending.length.reshape(updates, observers).astype(np.int64)
        into_update = (lengths.cumsum(axis=1) + lengths * np.arange(observers)[::-1]).ravel()
    elif ending.step is not None:
        into_update = ending.step
    else:
        into_update = (ending.tick + np.int64(1)) * observers
    episodes = {
        "step": edges[update] + into_update,
        "update": before.updates + 1 + update,
        "observer": observer,
        "episode": before.episodes[observer] + slot,
        "return": ending.total_reward,
        "length": ending.length,
        "terminated": ending.terminated,
        "truncated": ~ending.terminated,
    }
    metrics = unpack(result.metrics)
    blow_ups, stages, histograms = jax.tree.map(lambda rows: rows[:updates], result.extras)
    return ChunkLog(
        before,
        Position(int(edges[-1]), before.updates + updates, before.episodes + count),
        edges[1:],
        np.asarray(result.score[:updates]),
        np.array([column[:updates] for column in metrics.values()]).reshape(-1, updates).T,
        tuple(metrics),
        episodes,
        ending.info,
        {name: ending.info_sums[name] for name in agent.logged_info.summed},
        np.searchsorted(update, np.arange(updates + 1)),
        result.transitions,
        blow_ups,
        {} if stages is None else agent.env.variation.metrics(stages.T),
        histograms,
    )


class Journal:
    """Writes one run's episodes, a row of metrics for each logging window, and histograms."""

    def __init__(
        self, writer: RunWriter, config: Config, notes: Notes, info: Sequence[str]
    ) -> None:
        """`info` has the entries that are logged from each episode's last step."""
        self._writer, self._info = writer, info
        self._config = config
        # With max_seconds, total_steps may be far beyond what the run will reach.
        steps = min(config.total_steps, (config.max_seconds or math.inf) * _USUAL_SPEED)
        self._every = config.logging.every_steps or -(-math.ceil(steps) // _MOST_ROWS)
        self._window = Window(**notes.window)
        sample: dict[str, Any] = {"most": _VALUES_IN_A_HISTOGRAM} | notes.return_sample
        self._sample = EvenSample(**sample)
        self._samples = {name: EvenSample(**each) for name, each in notes.samples.items()}
        self._bins: dict[str, Float[np.ndarray, " entry"]] = {}
        """The histograms of the latest update, unless they have been written."""
        self._rows: list[Row] = list(notes.rows)
        self._recent: Window | None = None

    def noted(self, notes: Notes) -> Notes:
        """With what a resumed run needs to carry on these logs."""
        return replace(
            notes,
            rows=[dict(row) for row in self._rows],
            window=asdict(self._window),
            return_sample=vars(self._sample) | {"values": list(self._sample.values)},
            samples={name: asdict(sample) for name, sample in self._samples.items()},
        )

    def skip_time(self, seconds: float) -> None:
        """Leave start-up out of the open window's speed."""
        self._window.start_time += seconds

    def add_chunk(self, log: ChunkLog, extras: Extras, began: float, ended: float) -> None:
        info = {f"info/{name}": log.episode_info[name] for name in self._info}
        info |= sum_columns(log.episode_sums)
        log = log._replace(episodes=log.episodes | info)
        share, kept = self._config.logging.episode_share, None
        if share < 1:
            kept = (
                _lottery(self._config.seed, log.episodes["observer"], log.episodes["episode"])
                < share
            )
        rows = slice(None) if kept is None else kept
        self._writer.logbook.add_episodes(
            {name: column[rows] for name, column in log.episodes.items()}
        )
        before, after = log.before, log.after
        returns, sampled = log.episodes["return"], 0
        period = self._every * _WINDOWS_FOR_EACH_HISTOGRAM
        parts = spans(log, self._every)
        for span in parts:
            stop = span.updates.stop
            self._window.add(span, extras)
            self._add_extras(log, span.updates, extras)
            if kept is not None:
                own = kept[log.episode_edges[span.updates.start] : log.episode_edges[stop]]
                self._window.left_out += int((~own).sum())
            if self._config.stop_rule == "smoothed_worst":
                self._window.latest["episode/running_reward"] = float(log.score[stop - 1])
            if not span.closes_window:
                continue
            step = int(log.steps[stop - 1])
            if step // period > self._window.start_step // period:
                self._sample.add(returns[sampled : log.episode_edges[stop]])
                sampled = log.episode_edges[stop]
                self._write_histograms(step)
            # The device reports no clock, so a chunk's time is shared out by steps.
            done = (step - before.steps) / (after.steps - before.steps)
            self._close(step, before.updates + stop, began + done * (ended - began))
        self._sample.add(returns[sampled:])
        if parts[0].closes_window:
            self._recent = None
        else:
            self._preview(parts[0], log, began, ended)

    def add_evaluation(self, at: Position, time: float, metrics: Mapping[str, float]) -> None:
        """Join the row of this update, if there is one still unwritten."""
        if not self._rows or self._rows[-1]["step"] != at.steps:
            self._rows.append(axes(at.steps, at.updates, time))
        self._rows[-1] |= rounded(metrics)

    def close_last_window(self, at: Position, time: float) -> None:
        if at.steps > self._window.start_step:
            self._close(at.steps, at.updates, time)
        self._write_histograms(at.steps)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        self._writer.logbook.add_metrics(rows)

    def _add_extras(self, log: ChunkLog, updates: range, extras: Extras) -> None:
        """What a window does not average."""
        last = updates.stop - 1
        self._window.latest |= {name: float(x[last]) for name, x in log.curriculum.items()}
        self._window.blow_ups += int(log.blow_ups[updates.start : updates.stop].sum())
        self._bins = {f"train/{name}": rows[last] for name, rows in log.histograms.items()}
        for update in updates if extras else ():
            for name, values in (x for each in extras.get(update, ()) for x in each.items()):
                if isinstance(values, np.ndarray):
                    self._samples.setdefault(name, EvenSample(_VALUES_IN_A_HISTOGRAM)).add(values)

    def _preview(self, chunk: "Span", log: ChunkLog, began: float, ended: float) -> None:
        """Sum the chunks that close no window, and now and then offer them to the displays."""
        after, recent = log.after, self._recent or Window(log.before.steps, began)
        recent.add(chunk, {})
        if ended - recent.start_time >= _PREVIEW_SECONDS:
            row = recent.row(after.steps, after.updates, ended) | self._window.latest
            del row["step"], row["time"]
            self._writer.logbook.preview = Metrics(after.steps, ended, row)
            recent = Window(after.steps, ended)
        self._recent = recent

    def _close(self, step: int, update: int, time: float) -> None:
        self._rows.append(self._window.row(step, update, time))
        self._window = Window(step, time)

    def _write_histograms(self, step: int) -> None:
        logbook = self._writer.logbook
        for name, sample in {"episode/return": self._sample, **self._samples}.items():
            logbook.add_histogram(name, step, np.array(sample.values))
        for name, bins in self._bins.items():
            logbook.add_bins(
                name, step, as_bins(float(bins[0]), float(bins[1]), bins[2:].astype(int))
            )
        self._sample, self._samples, self._bins = EvenSample(_VALUES_IN_A_HISTOGRAM), {}, {}


class EpisodeStatistics(NamedTuple):
    """Statistics of the episodes that some updates ended."""

    episodes: int
    mean: float
    squares: float
    lowest: float
    highest: float
    totals: dict[str, float]


class Span(NamedTuple):
    """Those updates of one chunk that share a window."""

    updates: range
    closes_window: bool
    totals: dict[str, tuple[float, int]]
    """Each metric's sum, and how many updates measured it. A NaN says that one did not."""
    ended: EpisodeStatistics | None


@dataclass
class Window:
    """The open window. Its fields are plain, so that a checkpoint can hold it."""

    start_step: int = 0
    start_time: float = 0.0
    episodes: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the returns' squared distances from their mean."""
    lowest: float = math.inf
    highest: float = -math.inf
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The total and the count of each metric that is averaged."""
    latest: dict[str, float] = field(default_factory=dict)
    left_out: int = 0
    """Episodes that `logging.episode_share` kept out of `episodes.csv`."""
    blow_ups: int = 0

    def add(self, span: Span, extras: Extras) -> None:
        for name, (total, count) in span.totals.items():
            if count:
                self._add_totals({name: total}, count)
        if (ended := span.ended) is not None:
            share, shift = ended.episodes / (self.episodes + ended.episodes), ended.mean - self.mean
            self.squares += ended.squares + shift**2 * self.episodes * share
            self.mean += shift * share
            self.episodes += ended.episodes
            self.lowest = min(self.lowest, ended.lowest)
            self.highest = max(self.highest, ended.highest)
            self._add_totals(ended.totals, ended.episodes)
        for update in span.updates if extras else ():
            for metrics in extras.get(update, ()):
                self._add_totals({k: x for k, x in metrics.items() if isinstance(x, float)}, 1)

    def row(self, step: int, update: int, time: float) -> Row:
        values = {name: total / count for name, (total, count) in self.sums.items()} | self.latest
        if self.episodes:
            values |= {
                "episode/return_mean": self.mean,
                "episode/return_min": self.lowest,
                "episode/return_max": self.highest,
                "episode/return_std": math.sqrt(self.squares / self.episodes),
            }
        if time > self.start_time:
            values["speed/steps_per_second"] = (step - self.start_step) / (time - self.start_time)
        counts = {"episode/count": self.episodes}
        counts |= {"episode/kept": self.episodes - self.left_out} if self.left_out else {}
        counts |= {"episode/blow_ups": self.blow_ups} if self.blow_ups else {}
        return axes(step, update, time) | counts | rounded(values)

    def _add_totals(self, totals: Mapping[str, float], count: int) -> None:
        for name, total in totals.items():
            so_far, counted = self.sums.get(name, (0.0, 0))
            self.sums[name] = so_far + total, counted + count


def _lottery(seed: int, observers: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """A number from 0 to 1 for each episode, which depends on nothing that happened in it."""
    mixed = np.full(len(episodes), seed, np.uint64)
    for part in (0, observers, episodes):  # SplitMix64's steps.
        mixed += np.asarray(part, np.uint64)
        mixed += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed / 2.0**64


def axes(step: int, update: int, time: float) -> Row:
    return {"step": step, "update": update, "time": round(time, 6)}


def rounded(values: Mapping[str, float]) -> Row:
    """Ten digits hold any float32, and hide the order in which chunks were summed."""
    return {name: float(f"{value:.10g}") for name, value in sorted(values.items())}


def spans(log: ChunkLog, every: int) -> list[Span]:
    """Cut a chunk after each update that is the first to reach a multiple of `every`.

    A chunk of a short run has hundreds of spans, so NumPy sums them all at once.
    """
    closes = np.diff(np.append(log.before.steps, log.steps) // every) > 0
    edges = np.r_[0, np.flatnonzero(closes[:-1]) + 1, len(closes)]
    names = [f"train/{name}" for name in log.metric_names]
    measured = ~np.isnan(log.metrics)
    totals = np.add.reduceat(np.where(measured, log.metrics, 0), edges[:-1], dtype=float).tolist()
    counts = np.add.reduceat(measured, edges[:-1], dtype=int).tolist()
    ended = _ended(log.episodes, log.episode_edges[edges])
    return [
        Span(
            range(start, stop),
            bool(closes[stop - 1]),
            dict(zip(names, zip(totals[index], counts[index], strict=True), strict=True)),
            ended.get(index),
        )
        for index, (start, stop) in enumerate(pairwise(edges.tolist()))
    ]


def _ended(
    columns: Mapping[str, np.ndarray], edges: Int[np.ndarray, " edge"]
) -> dict[int, EpisodeStatistics]:
    """By the index of each span that ended any episode."""
    filled = np.flatnonzero(np.diff(edges))
    starts, counts = edges[filled], np.diff(edges)[filled]
    returns = columns["return"].astype(np.float64)
    means = np.add.reduceat(returns, starts) / counts
    squares = np.add.reduceat(np.square(returns - means.repeat(counts)), starts)
    extremes = np.minimum.reduceat(returns, starts), np.maximum.reduceat(returns, starts)
    totals = {
        f"episode/{name}_mean": np.add.reduceat(column, starts, dtype=np.float64).tolist()
        for name, column in columns.items()
        if name == "length" or name.startswith(INFO_COLUMNS)
    }
    rows = (dict(zip(totals, row, strict=True)) for row in zip(*totals.values(), strict=True))
    statistics = (column.tolist() for column in (counts, means, squares, *extremes))
    return dict(zip(filled.tolist(), map(EpisodeStatistics, *statistics, rows), strict=True))

"""The interface of a sink: it is opened with a `RunInfo`, and then given records."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float, Int, Shaped


@dataclass(frozen=True)
class RunInfo:
    """The run that a sink is about to follow."""

    path: Path
    id: str
    """Random, and the same after a resume."""
    name: str
    config: dict[str, Any]
    """The resolved config, nested, without secrets."""
    metadata: dict[str, Any]
    """Versions, devices, command and git commit."""
    total_steps: int | None
    group: str | None = None
    """Shared by the seeds of one setting in a study."""
    start_step: int = 0
    resumed: bool = False


@dataclass(frozen=True)
class Metrics:
    """A row of `metrics.jsonl`. A value that was not finite is NaN."""

    step: int
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class SystemSample:
    """A row of `system.jsonl`. Its axis is `time`, in seconds of running."""

    step: int
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class Episodes:
    """One or more rows of `episodes.csv`, in order, under that file's column names."""

    columns: dict[str, Shaped[np.ndarray, " episodes"]]

    def __len__(self) -> int:
        return len(self.columns["step"])


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` values lay between `edges[i]` and `edges[i + 1]`."""

    step: int
    name: str
    edges: Float[np.ndarray, " bins+1"]
    counts: Int[np.ndarray, " bins"]


@dataclass(frozen=True)
class Image:
    """A PNG or an animated GIF in the run's `media/`."""

    step: int
    name: str
    path: Path


Record = Metrics | SystemSample | Episodes | Histogram | Image


class Sink:
    """Override what you need. Every method runs on one thread that belongs to this sink.

    A sink that raises gets no more records, and training goes on.
    """

    episodes_per_second: float | None = None
    """Thin `Episodes` to this rate. None delivers every episode, and 0 none."""

    patience_seconds: float = 10.0
    """A longer call counts as hung. At the end, a backlog gets three times as long."""

    def open(self, info: RunInfo) -> None:
        """Called first."""

    def write(self, record: Record) -> None:
        """Called for each record. Ignore the kinds that you do not know."""

    def flush(self) -> None:
        """Called after each batch of records."""

    def close(self, status: str) -> None:
        """Called last, if `open` returned, with `finished`, `interrupted` or `failed`."""


class LiveSink(Sink):
    """A sink that someone watches, which needs news even in the middle of a logging window."""

    def preview(self, recent: Metrics) -> None:
        """Called with the metrics of the last fraction of a second, which no log holds."""

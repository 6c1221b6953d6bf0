"""What a sink receives: a `RunInfo` when it opens, then records."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float, Int, Shaped

__all__ = ["Episodes", "Histogram", "Image", "Metrics", "Record", "RunInfo", "SystemSample"]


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

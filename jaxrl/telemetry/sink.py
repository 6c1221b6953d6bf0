"""The interface of a sink, and the base class that makes a run look alike in every dashboard.

A sink is opened with a `RunInfo`, and then given records.
"""

from __future__ import annotations

import json
import math
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float, Int, Shaped

INFO_COLUMNS = ("info/", "info_sum/", "return/")
"""How the columns of `episodes.csv` begin that come from the environment's `info`."""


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


Values = dict[str, float]


class Dashboard(Sink):
    """A sink that holds a whole run, and so is sent whatever it lacks from before a resume.

    A subclass implements the `add_` methods, which get each series under a key of its own. It may
    keep a bookmark in the destination, which says how much of each log has arrived there. Without
    one it is sent the whole run each time.
    """

    reserved_keys: Collection[str] = ()
    """Keys that mean something to the destination itself."""

    tapers = False
    """Whether episodes and system samples thin out as their series grow very long."""

    def __init__(self, episodes_per_second: float) -> None:
        self.episodes_per_second = episodes_per_second
        self.seconds = 0.0
        """The running time of the latest row of metrics, for the records that have none."""
        self._keys = UniqueKeys(self.reserved_keys)
        self._row_keys: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        self._latest_milliseconds: dict[str, int] = {}

    def preload(self) -> None:
        """Do slow imports here, before training starts, or `open` would lag behind it."""

    def load_bookmark(self) -> dict[str, int]:
        """Called after `open`."""
        return {}

    def save_bookmark(self, bookmark: dict[str, int]) -> None:
        """Called after each `flush`. It must not be stored before the records that it covers."""

    def legal_key(self, name: str, kind: type[Record]) -> str:
        """The nearest name that the destination accepts for a series of this kind."""
        return name

    def add_metrics(self, step: int, values: Values) -> None:
        raise NotImplementedError

    def add_episode(self, step: int, values: Values) -> None:
        """The episodes of a logging window come before its metrics."""
        self.add_metrics(step, values)

    def add_sample(self, sample: SystemSample, values: Values) -> None:
        raise NotImplementedError

    def add_histogram(self, key: str, histogram: Histogram) -> None:
        raise NotImplementedError

    def add_image(self, key: str, image: Image) -> None:
        raise NotImplementedError

    def write(self, record: Record) -> None:
        keys = self.note(record)
        match record:
            case Metrics():
                self.add_metrics(record.step, dict(zip(keys, record.values.values(), strict=True)))
            case SystemSample():
                self.add_sample(record, dict(zip(keys, record.values.values(), strict=True)))
            case Episodes():
                columns = [record.columns[name].tolist() for name in ["step", *_shown(record)]]
                for step, *values in zip(*columns, strict=True):
                    self.add_episode(step, dict(zip(keys, values, strict=True)))
            case Histogram():
                self.add_histogram(keys[0], record)
            case Image():
                self.add_image(keys[0], record)

    def note(self, record: Record) -> list[str]:
        """Return the keys of a record's series.

        Records that the destination already has are noted too, so a resume gives out the same keys.
        """
        kind = type(record).__name__.lower()
        if isinstance(record, Metrics):
            self.seconds = record.time
        if isinstance(record, Episodes):
            names = tuple(f"episode/{name}" for name in _shown(record))
        elif isinstance(record, Histogram | Image):
            names = (f"{record.name}/{kind}",)
        else:
            names = tuple(record.values)
        if (kind, names) not in self._row_keys:
            wanted = [(name, self.legal_key(name, type(record))) for name in names]
            self._row_keys[kind, names] = self._keys.assign(wanted, kind)
        return self._row_keys[kind, names]

    def milliseconds(self, sample: SystemSample) -> int:
        """Its place on an integer time axis, on which no two samples of one machine coincide."""
        latest, node = self._latest_milliseconds, node_of(sample.values)
        latest[node] = max(round(sample.time * 1000), latest.get(node, -1) + 1)
        return latest[node]


class UniqueKeys:
    """Keeps names apart that a destination spells alike: the later ones end in `_2`, `_3`, ..."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._keys: dict[tuple[str, str], str] = {}
        self._kinds: dict[str, str | None] = dict.fromkeys(reserved)
        self.outranked: set[int] = set()
        """Checksums of the names whose spelling another kind of record took first.

        A replay meets the logs in another order, so a bookmark keeps these.
        """

    def assign(self, wanted: list[tuple[str, str]], kind: str = "") -> list[str]:
        """Return a key for each pair of a name and its spelling. A name always gets the same."""
        # A name that needed no change has the better claim.
        for name, spelling in sorted(wanted, key=lambda pair: pair[0] != pair[1]):
            if (kind, name) not in self._keys:
                checksum = zlib.crc32(ascii((kind, name)).encode())
                if self._kinds.get(spelling) not in (None, kind):
                    self.outranked.add(checksum)
                keys = islice(_numbered(spelling), checksum in self.outranked, None)
                self._keys[kind, name] = key = next(x for x in keys if x not in self._kinds)
                self._kinds[key] = kind
        return [self._keys[kind, name] for name, _ in wanted]


def _numbered(key: str) -> Iterator[str]:
    yield key
    for number in count(2):
        yield f"{key[:240]}_{number}"  # MLflow allows 250 characters.


def _shown(episodes: Episodes) -> list[str]:
    return ["return", "length", *(x for x in episodes.columns if x.startswith(INFO_COLUMNS))]


def node_of(names: Iterable[str]) -> str:
    """The rank of the process that took a system sample, or "" in a run of one process."""
    name = next(iter(names), "")
    return name.split("/")[1] if name.startswith("node/") else ""


def start_time(info: RunInfo) -> float:
    """The Unix time from which a run's seconds count."""
    return info.metadata.get("created", time.time())


def flat_settings(nested: Mapping[str, Any], prefix: str = "") -> dict[str, str | float | bool]:
    """Dotted keys. Lists, nulls and infinities, which dashboards drop or choke on, become text."""
    pairs = list(_leaves(nested, prefix))
    # {"a.b": 1, "a": {"b": 2}} has one dotted key twice, so the leaves are told apart by number.
    keys = UniqueKeys().assign([(str(number), key) for number, (key, _) in enumerate(pairs)])
    return {key: value for key, (_, value) in zip(keys, pairs, strict=True)}


def _leaves(nested: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str | float | bool]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        elif isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(value, default=str)

"""Trackio's local store, which needs no account and no server.

Rows go in through the functions by which Trackio takes in its own log files. `trackio.init` is
not used: it resumes whichever run has the same name, takes over SIGTERM, stores the raw command
line, and turns a failed write into a warning.
"""

import threading
import time
from collections import Counter
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any

from jaxrl.config.schema import TrackioConfig
from jaxrl.support.components import import_extra, missing_extra
from jaxrl.support.errors import InputError
from jaxrl.support.files import write_file
from jaxrl.telemetry.sink import (
    Dashboard,
    Histogram,
    Image,
    RunInfo,
    SystemSample,
    Values,
    start_time,
)

_BATCH_ROWS = 5_000
# Trackio's own lock is polled and gives up after 10 s, which a study's many sinks could cause.
_one_at_a_time = threading.Lock()


class TrackioSink(Dashboard):
    """Keeps no bookmark: a resume replaces the stored run, so each step is there once."""

    patience_seconds = 40.0
    reserved_keys = (
        *("project", "run", "timestamp", "step", "time", "metrics"),
        *("run_id", "series_key", "data_type"),  # Its charts add these to each row.
    )

    def __init__(self, options: TrackioConfig) -> None:
        if find_spec("trackio") is None:
            raise missing_extra("trackio", "trackio")
        super().__init__(options.episodes_per_second)
        self._trackio = import_extra("trackio", "trackio")
        try:
            self._trackio.SQLiteStorage.validate_project_name(options.project)
        except ValueError as error:
            raise InputError(f"logging.trackio.project: {error}") from error
        self._project = options.project
        self._rows: list[dict[str, Any]] = []
        self._counts: Counter[str] = Counter()
        self._replaced_earlier_rows = False

    def open(self, info: RunInfo) -> None:
        self._info, self._started = info, start_time(info)
        own = {"_Group": info.group, "_Created": self._timestamp(0)}
        self._unsent_config: dict[str, Any] | None = {"metadata": info.metadata} | info.config | own
        self._fragments = fragments = import_extra("trackio.fragments", "trackio")
        with _one_at_a_time:
            # SQLite is not safe on a network disk. There the dashboard takes files from an inbox.
            uses_inbox = self._trackio.utils.get_storage_mode() == "jsonl"
        # The inbox is read in order of name, and the latest attempt's config should win.
        writer = f"{time.time_ns()}-{threading.get_native_id()}"
        self._inbox = fragments.FragmentWriter(writer) if uses_inbox else None

    def add_metrics(self, step: int, values: Values) -> None:
        self._add("metrics", step, values)

    def add_sample(self, sample: SystemSample, values: Values) -> None:
        entry = self._entry("system", values, sample.time, sample.time)
        self._append(self._fragments.system_metric_record(entry))

    def add_histogram(self, key: str, histogram: Histogram) -> None:
        bins = {"bins": histogram.edges.tolist(), "values": histogram.counts.tolist()}
        self._add("media", histogram.step, {key: {"_type": self._trackio.Histogram.TYPE, **bins}})

    def add_image(self, key: str, image: Image) -> None:
        trackio = self._trackio
        folder = trackio.get_project_media_path(self._project, self._info.id, image.step)
        write_file(file := folder / image.path.name, image.path.read_bytes(), durable=False)
        path = str(file.relative_to(trackio.utils.MEDIA_DIR))
        value = {"_type": trackio.Image.TYPE, "file_path": path, "caption": None}
        self._add("media", image.step, {key: value})

    def flush(self) -> None:
        if self._inbox is not None:
            self._inbox.write_local(self._rows)
        else:
            with _one_at_a_time:
                # Only now that there are rows to replace them, in case start-up is interrupted.
                if not self._replaced_earlier_rows:
                    self._trackio.SQLiteStorage.delete_run(self._project, None, self._info.id)
                    self._replaced_earlier_rows = True
                self._fragments.import_records(self._rows)
        self._rows = []

    def _add(self, log: str, step: int, values: dict[str, Any]) -> None:
        config, self._unsent_config = self._unsent_config, None
        entry = self._entry(log, values, self.seconds, step)
        self._append(self._fragments.metric_record(entry | {"step": step, "config": config}))

    def _entry(self, log: str, values: dict[str, Any], seconds: float, x: float) -> dict[str, Any]:
        self._counts[log] += 1
        return {
            "project": self._project,
            "run": self._info.name,
            "run_id": self._info.id,
            # An inbox cannot delete rows, but it ignores one whose id it has seen before.
            "log_id": f"{self._info.id}/{log}/{self._counts[log]}/{x}/{next(iter(values), '')}",
            "timestamp": self._timestamp(seconds),
            "metrics": values,
        }

    def _append(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        if len(self._rows) >= _BATCH_ROWS:
            self.flush()

    def _timestamp(self, seconds: float) -> str:
        return datetime.fromtimestamp(self._started + seconds, UTC).isoformat("T", "microseconds")

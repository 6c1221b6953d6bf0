"""The only writer of a run folder's logs."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.errors import InputError, TrainingError
from jaxrl.messages import warn
from jaxrl.telemetry.csv_text import format_rows
from jaxrl.telemetry.logs import EPISODE_COLUMNS, EPISODES, LOGS, MEDIA, METRICS, SYSTEM, Log
from jaxrl.telemetry.media import bin_values, encode_image
from jaxrl.telemetry.records import Metrics

if TYPE_CHECKING:
    from jaxtyping import Real, Shaped, UInt8

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write in the run folder into an error that stops training."""
    try:
        yield
    except OSError as error:
        raise TrainingError(f"Cannot write {path}: {error.strerror or error}.") from error


class Logbook:
    """Appends whole lines to the logs. It is thread-safe and keeps no file open.

    `lengths`, from an earlier `lengths()`, cuts the logs back to that moment; without it they
    start empty. Add a window's episodes before its metrics: dashboards thin them by window.
    """

    def __init__(
        self, path: Path, lengths: Mapping[str, int] | None = None, info_columns: Sequence[str] = ()
    ) -> None:
        self.path = Path(path)
        self.on_write: Callable[[], None] = lambda: None
        self.preview: Metrics | None = None
        """The latest news from within a long window, for displays. It is never written."""
        info = [name if name.startswith("info/") else f"info/{name}" for name in info_columns]
        self._columns = EPISODE_COLUMNS | dict.fromkeys(info, np.float32)
        self._lock = threading.Lock()
        self._unsynced = set(LOGS)
        with writing(self.path):
            (self.path / MEDIA).parent.mkdir(parents=True, exist_ok=True)
            self._lengths = {log: self._cut(log, (lengths or {}).get(log, 0)) for log in LOGS}
        if not self._lengths[EPISODES]:
            header = io.StringIO()
            names = [re.sub(r"[\r\n]", " ", name) for name in self._columns]
            csv.writer(header, lineterminator="\n").writerow(names)
            self._append(EPISODES, header.getvalue().encode())
        self.initial_lengths = self.lengths()

    def add_episodes(self, columns: Mapping[str, Shaped[np.ndarray, " episodes"]]) -> None:
        arrays = [np.asarray(columns[name], dtype) for name, dtype in self._columns.items()]
        self._append(EPISODES, format_rows(arrays))

    def add_metrics(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        self._append(METRICS, _json_lines(rows))

    def add_system(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        self._append(SYSTEM, _json_lines(rows))

    def add_histogram(self, name: str, step: int, values: Real[np.ndarray, "..."]) -> None:
        """Values that are not finite are left out."""
        if bins := bin_values(values):
            row = {"kind": "histogram", "name": name, "step": int(step), **bins}
            self._append(MEDIA, _json_lines([row]))

    def add_image(self, name: str, step: int, frames: UInt8[np.ndarray, "*time h w 3"]) -> None:
        """One frame is stored as a PNG and several as a GIF."""
        if frames.dtype != np.uint8 or frames.shape[-1:] != (3,) or frames.ndim not in (3, 4):
            raise InputError(
                f"Image {name!r} must be uint8 of shape [height, width, 3] or"
                f" [time, height, width, 3], not {frames.dtype} of shape {list(frames.shape)}."
            )
        data, suffix = encode_image(frames)
        stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:100].strip('-') or 'image'}-{step}"
        with self._lock, writing(self.path / "media"):
            file, copies = f"media/{stem}{suffix}", 1
            while (self.path / file).exists():
                copies += 1
                file = f"media/{stem}-{copies}{suffix}"
            (self.path / file).write_bytes(data)
            self._unsynced.add(file)
        row = {"kind": "image", "name": name, "step": int(step), "file": Path(file).name}
        self._append(MEDIA, _json_lines([row]))

    def lengths(self) -> dict[str, int]:
        """The bytes in each log, which always end on a whole line."""
        return self._lengths.copy()

    def sync(self) -> None:
        """Make all that was added so far survive a power cut."""
        with self._lock:
            names, self._unsynced = self._unsynced, set()
        for name in names:
            with writing(self.path / name), (self.path / name).open("r+b") as file:
                os.fsync(file.fileno())

    def _append(self, log: str, lines: bytes) -> None:
        if not lines:
            return
        path = self.path / log
        with self._lock, writing(path):
            try:
                with path.open("ab") as file:
                    file.write(lines)
                self._lengths[log] += len(lines)
            except BaseException:  # A full disk or Ctrl-C must not leave half a line.
                with suppress(OSError):
                    os.truncate(path, self._lengths[log])
                raise
            self._unsynced.add(log)
        self.on_write()

    def _cut(self, log: str, length: int) -> int:
        path = self.path / log
        with path.open("ab") as file:
            size = file.tell()
            if size < length:
                warn(f"{path} is shorter than it was at the checkpoint, so it will have a gap.")
                length = Log(path).whole_length()
            if size > length:
                if log == MEDIA:
                    self._remove_images(after=length)
                file.truncate(length)
        return length

    def _remove_images(self, after: int) -> None:
        with (self.path / MEDIA).open("rb") as index:
            index.seek(after)
            for line in index:
                with suppress(ValueError, KeyError, FileNotFoundError):
                    (self.path / "media" / Path(json.loads(line)["file"]).name).unlink()


def _json_lines(rows: Sequence[Mapping[str, Any]]) -> bytes:
    lines = []
    for row in rows:
        try:
            lines.append(_encode(row) + "\n")
        except (TypeError, ValueError):
            lines.append(_encode({key: _plain(value) for key, value in row.items()}) + "\n")
    return "".join(lines).encode()


def _plain(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value

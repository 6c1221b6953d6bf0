"""A run folder's logs: their names, reading their lines, their only writer, and their text."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
import threading
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.files import open_to_append, sync_file, write_file
from jaxrl.support.messages import warn
from jaxrl.telemetry.sink import INFO_COLUMNS, Episodes, Metrics

if TYPE_CHECKING:
    from jaxtyping import Float, Float32, Int64, Real, Shaped, UInt8, UInt32

    Words = list[UInt32[np.ndarray, " rows"] | np.uint32]

EPISODES = "episodes.csv"
METRICS = "metrics.jsonl"
SYSTEM = "system.jsonl"
MEDIA = "media/index.jsonl"
# Metrics come before episodes, so that measuring a live folder in this order never finds a
# window without its episodes.
LOGS = (METRICS, EPISODES, SYSTEM, MEDIA)

EPISODE_COLUMNS: dict[str, type] = {
    "step": np.int64,
    "update": np.int64,
    "observer": np.int64,
    "episode": np.int64,
    "return": np.float32,
    "length": np.int64,
    "terminated": np.bool_,
    "truncated": np.bool_,
}

BLOCK_BYTES = 1 << 18
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_BINS = 30
_NARROWEST = 1e-9  # A range that is a smaller share of its values cannot be divided.
_ROWS_AT_ONCE = 16_384  # Keeps the intermediate arrays in the processor's cache.
_POWERS = 10 ** np.arange(17, dtype=np.int64)
# Magnitudes in this range are written without an exponent.
_SMALLEST, _LARGEST = 1e-7, 1e16
_DECADES = np.array([float(f"1e{exponent}") for exponent in range(-7, 7)])


class LogReader:
    """Reads an append-only file of lines by byte offset, and keeps it open only while reading."""

    def __init__(self, *parts: os.PathLike[str] | str) -> None:
        self._parts = parts
        self._block = b""
        self._block_start = 0

    @property
    def path(self) -> Path:
        """Joined at each use, as the folder may have been moved."""
        return Path(*self._parts)

    def whole_length(self) -> int:
        """The length without a last line that was cut short."""
        end = self.path.stat().st_size if self.path.exists() else 0
        while end > 0:
            start = max(0, end - BLOCK_BYTES)
            if whole := self._read(start, end).rfind(b"\n") + 1:
                return start + whole
            end = start
        return 0

    def block(self, start: int, end: int) -> bytes:
        """The first whole lines of `start:end`: about a block of them, and at least one."""
        size = BLOCK_BYTES
        while True:
            data = self._read(start, min(end, start + size))
            if whole := data.rfind(b"\n") + 1:
                return data[:whole]
            if start + size >= end:
                raise self._changed()
            size *= 2

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            block = self.block(start, end)
            start += len(block)
            yield block

    def crc(self, length: int) -> int:
        crc = 0
        for start in range(0, length, BLOCK_BYTES):
            crc = zlib.crc32(self._read(start, min(start + BLOCK_BYTES, length)), crc)
        return crc

    def line_after(self, offset: int, end: int) -> tuple[int, bytes]:
        """The first line that starts past `offset`, and where; `(end, b"")` if there is none."""
        size = BLOCK_BYTES // 4
        while True:
            if offset >= self._block_start:
                start = self._block.find(b"\n", offset - self._block_start) + 1
                if start and self._block_start + start >= end:
                    return end, b""
                if start and (stop := self._block.find(b"\n", start) + 1):
                    return self._block_start + start, self._block[start:stop]
            if size > 64 * BLOCK_BYTES:
                raise self._changed()
            self._block, self._block_start = self._read(offset, min(end, offset + size)), offset
            size *= 2

    def _read(self, start: int, end: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(end - start)

    def _changed(self) -> OSError:
        return OSError(f"{self.path} was changed by another program")


class EpisodeReader(LogReader):
    """Parses lines of `episodes.csv` into columns."""

    def __init__(self, *parts: os.PathLike[str] | str) -> None:
        super().__init__(*parts)
        with self.path.open("rb") as file:
            header = file.readline()
        self.header_length = len(header)
        names = next(csv.reader([header.decode()]))
        self.row_type = np.dtype([(name, EPISODE_COLUMNS.get(name, np.float32)) for name in names])
        self._parsed = Episodes({})
        self._edges = [0]
        """The offsets between which the lines of `_parsed` lie."""

    def parse(self, block: bytes) -> Episodes:
        rows = np.loadtxt(block.decode().splitlines(), self.row_type, delimiter=",", ndmin=1)
        return Episodes({name: rows[name].copy() for name in self.row_type.names or ()})

    def up_to_step(self, step: int, start: int, end: int) -> tuple[Episodes, int]:
        """The first episodes in `start:end` that ended by `step`, and the offset after them.

        A window may hold only a line or two, so a whole block is parsed and kept for the next.
        """
        if not self._edges[0] <= start < self._edges[-1]:
            block = self.block(start, end)
            self._parsed = self.parse(block)
            self._edges = list(accumulate(map(len, block.splitlines(True)), initial=start))
        columns, first = self._parsed.columns, bisect_right(self._edges, start) - 1
        stop = first + int(columns["step"][first:].searchsorted(step, "right"))
        episodes = Episodes({name: column[first:stop] for name, column in columns.items()})
        return episodes, self._edges[stop]


def measure_logs(path: Path) -> dict[str, int]:
    """What `Logbook.lengths` would say of a run folder that no logbook has open."""
    return {log: LogReader(path / log).whole_length() for log in LOGS}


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
    start empty. `crcs` are those of the same moment. Add a window's episodes before its metrics,
    because dashboards thin them by window.
    """

    def __init__(
        self,
        folder: os.PathLike[str],
        lengths: Mapping[str, int] | None = None,
        info_columns: Sequence[str] = (),
        crcs: Mapping[str, int] | None = None,
    ) -> None:
        self.folder = folder
        self.holds_back = False
        """Keep lines that cannot be written, and set `error`, where it would be raised."""
        self.error: TrainingError | None = None
        self._unwritten: deque[tuple[str, bytes]] = deque()
        self.on_write: Callable[[], None] = lambda: None
        self.preview: Metrics | None = None
        """The latest metrics from within a long window, for a `LiveSink`. Never written."""
        info = [x if x.startswith(INFO_COLUMNS) else f"info/{x}" for x in info_columns]
        self._columns = EPISODE_COLUMNS | dict.fromkeys(info, np.float32)
        self._lock = threading.Lock()
        self._unsynced = set(LOGS)
        with writing(self.path):
            (self.path / MEDIA).parent.mkdir(parents=True, exist_ok=True)
            self._lengths = {log: self._cut(log, (lengths or {}).get(log, 0)) for log in LOGS}
            self._crcs = {
                log: crcs[log] if crcs and length else LogReader(self.path / log).crc(length)
                for log, length in self._lengths.items()
            }
        if not self._lengths[EPISODES]:
            header = io.StringIO()
            names = [re.sub(r"[\r\n]", " ", name) for name in self._columns]
            csv.writer(header, lineterminator="\n").writerow(names)
            self._append(EPISODES, header.getvalue().encode())
        self.initial_lengths = self.lengths()

    @property
    def path(self) -> Path:
        return Path(self.folder)

    def add_episodes(self, columns: Mapping[str, Shaped[np.ndarray, " episodes"]]) -> None:
        arrays = [np.asarray(columns[name], dtype) for name, dtype in self._columns.items()]
        self._append(EPISODES, format_rows(arrays))

    def add_metrics(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        self._append(METRICS, _json_lines(rows))

    def add_system(self, rows: Sequence[Mapping[str, float | int]]) -> None:
        self._append(SYSTEM, _json_lines(rows))

    def add_histogram(self, name: str, step: int, values: Real[np.ndarray, "..."]) -> None:
        """Values that are not finite are left out."""
        self.add_bins(name, step, bin_values(values))

    def add_bins(self, name: str, step: int, bins: dict[str, list[float]] | None) -> None:
        if bins:
            row = {"kind": "histogram", "name": name, "step": int(step), **bins}
            self._append(MEDIA, _json_lines([row]))

    def add_image(
        self, name: str, step: int, frames: UInt8[np.ndarray, "*time h w 3"], rate: float = 25
    ) -> None:
        """One frame is stored as a PNG, and several as a GIF of `rate` frames a second."""
        if frames.dtype != np.uint8 or frames.shape[-1:] != (3,) or frames.ndim not in (3, 4):
            raise InputError(
                f"Image {name!r} must be uint8 of shape [height, width, 3] or"
                f" [time, height, width, 3], not {frames.dtype} of shape {list(frames.shape)}."
            )
        data, suffix = encode_image(frames, rate)
        stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:100].strip('-') or 'image'}-{step}"
        with self._lock, writing(self.path / "media"):
            file, copies = f"media/{stem}{suffix}", 1
            while os.path.lexists(self.path / file):
                copies += 1
                file = f"media/{stem}-{copies}{suffix}"
            write_file(self.path / file, data, durable=False)
            self._unsynced.add(file)
        row = {"kind": "image", "name": name, "step": int(step), "file": Path(file).name}
        self._append(MEDIA, _json_lines([row]))

    def lengths(self) -> dict[str, int]:
        """The bytes in each log, which always end on a whole line."""
        return self._lengths.copy()

    def mark(self) -> tuple[dict[str, int], dict[str, int], list[tuple[str, str]]]:
        """For a checkpoint: each log's length and CRC-32, and the lines that are held back."""
        with self._lock:
            unwritten = [(log, lines.decode()) for log, lines in self._unwritten]
            return self._lengths.copy(), self._crcs.copy(), unwritten

    def add_unwritten(self, unwritten: Sequence[tuple[str, str]]) -> None:
        for log, lines in unwritten:
            if log in LOGS:  # The checkpoint may be someone else's.
                self._append(log, lines.encode())

    def fsync(self) -> None:
        """Make all that was added so far survive a power cut."""
        with self._lock:
            names, self._unsynced = self._unsynced, set()
        for name in names:
            try:
                with writing(self.path / name):
                    sync_file(self.path / name)
            except TrainingError:
                if self.error is None:  # A log that has failed must not cost the checkpoint too.
                    raise

    def _append(self, log: str, lines: bytes) -> None:
        if not lines:
            return
        with self._lock:
            self._unwritten.append((log, lines))
            try:
                while self._unwritten:  # In order, so that no window comes before its episodes.
                    self._write(*self._unwritten[0])
                    self._unwritten.popleft()
                self.error = None
            except BaseException as error:
                if not (self.holds_back and isinstance(error, TrainingError)):
                    self._unwritten.pop()
                    raise
                self.error = error
        self.on_write()

    def _write(self, log: str, lines: bytes) -> None:
        path = self.path / log
        with writing(path), open_to_append(path, buffering=0) as file:
            if file.tell() != self._lengths[log]:
                raise OSError("another program has changed it")
            try:
                while left := self._lengths[log] + len(lines) - file.tell():
                    file.write(lines[-left:])
            except BaseException:  # A full disk or Ctrl-C must not leave half a line.
                with suppress(OSError):
                    file.truncate(self._lengths[log])
                raise
        self._crcs[log] = zlib.crc32(lines, self._crcs[log])
        self._lengths[log] += len(lines)
        self._unsynced.add(log)

    def _cut(self, log: str, length: int) -> int:
        path = self.path / log
        with open_to_append(path) as file:
            size = file.tell()
            if size < length:
                warn(f"{path} is shorter than it was at the checkpoint, so it will have a gap.")
                length = LogReader(path).whole_length()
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


def bin_values(values: Real[np.ndarray, "..."]) -> dict[str, list[float]] | None:
    """The `edges` and `counts` of the finite values, if there are any."""
    values = np.asarray(values, np.float64).ravel()
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    low, high = values.min(), values.max()
    is_wide = high - low > _NARROWEST * abs(high)
    return as_bins(
        low, high, np.histogram(values, _BINS)[0] if is_wide else np.array([values.size])
    )


def as_bins(low: float, high: float, counts: np.ndarray) -> dict[str, list[float]] | None:
    """From the counts of equal bins between the lowest value and the highest."""
    if not counts.any():
        return None
    if high - low <= _NARROWEST * abs(high):
        margin = max(0.5, 1e-6 * abs(high))
        return {"edges": [low - margin, high + margin], "counts": [int(counts.sum())]}
    return {"edges": np.linspace(low, high, len(counts) + 1).tolist(), "counts": counts.tolist()}


def encode_image(frames: UInt8[np.ndarray, "*time h w 3"], rate: float = 25) -> tuple[bytes, str]:
    """The file's contents and its suffix."""
    from PIL import Image

    file = io.BytesIO()
    if frames.ndim == 3:
        Image.fromarray(frames).save(file, "PNG")
        return file.getvalue(), ".png"
    first, *rest = map(Image.fromarray, frames)
    duration = max(20, 10 * round(100 / rate))  # GIFs count in 10 ms, and browsers need 20.
    first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file.getvalue(), ".gif"


def format_rows(columns: Sequence[Shaped[np.ndarray, " rows"]]) -> bytes:
    """Format columns as CSV, with no Python loop over rows.

    Floats read back as the same float32. Other columns hold flags or integers from 0 up.

    A row is built from four-byte words, each looked up in a table of digits. Unused bytes are NUL
    and are deleted at the end, so a row's text does not depend on the rows beside it.
    """
    starts = range(0, len(columns[0]), _ROWS_AT_ONCE)
    return b"".join(
        _format([c[start : start + _ROWS_AT_ONCE] for c in columns]) for start in starts
    )


def _format(columns: Sequence[Shaped[np.ndarray, " rows"]]) -> bytes:
    words: Words = []
    for column, end in zip(columns, "," * (len(columns) - 1) + "\n", strict=True):
        if column.dtype.kind == "f":
            words += _float_words(column.astype(np.float32, copy=False), end)
        else:
            words += _integer_words(column.astype(np.int64, copy=False), end)
    text = np.empty((len(words), len(columns[0])), np.uint32)
    for index, word in enumerate(words):
        text[index] = word
    return text.T.tobytes().translate(None, b"\0")


def _integer_words(values: Int64[np.ndarray, " rows"], end: str) -> Words:
    words: Words = []
    largest = int(values.max())
    while largest >= (base := 10 ** (4 - len(end))):
        higher = values // base
        words.append(_digits(end, "leading").take(values - (higher - (higher > 0)) * base))
        values, largest, end = higher, largest // base, ""
    words.append(_digits(end, "leading").take(values))
    return words[::-1]


def _float_words(values: Float32[np.ndarray, " rows"], end: str) -> Words:
    with np.errstate(invalid="ignore"):
        size = np.abs(values).astype(np.float64)
    plain = (size < _LARGEST) & ((size >= _SMALLEST) | (size == 0))
    if not plain.all():
        words = [word * plain for word in _float_words(np.where(plain, values, 0), "")]
        rare = np.zeros(len(values), "S20")
        rare[~plain] = values[~plain].astype("S20")
        return [*words, *rare.view(np.uint32).reshape(-1, 5).T, _word(end)]

    negative = np.signbit(values)
    sign = [negative * _word("-")] if negative.any() else []
    whole = size.astype(np.int64)
    if (whole == size).all():
        return [*sign, *_integer_words(whole, "."), _word("0" + end)]
    return [*sign, *_integer_words(whole, "."), *_fraction_words(size, whole), _word(end)]


def _fraction_words(size: Float[np.ndarray, " rows"], whole: Int64[np.ndarray, " rows"]) -> Words:
    # Nine significant digits always identify a float32; take seven or eight where they do too.
    fewest = 14 - np.searchsorted(_DECADES, size, side="right")
    places = fewest + 2
    for fewer in (fewest + 1, fewest):
        scale = _POWERS.take(fewer)
        places = np.where((np.rint(size * scale) / scale).astype(np.float32) == size, fewer, places)
    places *= size != whole
    width = -(-int(places.max()) // 4) * 4
    rest = np.rint((size - whole) * _POWERS.take(places)).astype(np.int64)
    rest *= _POWERS.take(width - places)

    words: Words = []
    for lower_places in range(width - 4, -1, -4):
        group = rest // 10**lower_places
        rest = rest - group * 10**lower_places
        words.append(_digits("", "trailing").take(group + 10_000 * (rest > 0)))
    words[0] = np.where(words[0] == 0, _word("0"), words[0])
    return words


@cache
def _word(text: str) -> np.uint32:
    return np.frombuffer(text.encode().ljust(4, b"\0"), np.uint32)[0]


@cache
def _digits(end: str, zeros: str) -> UInt32[np.ndarray, " numbers"]:
    """Each number that fits in a word before `end`: first without these `zeros`, then with."""
    numbers = np.arange(10 ** (4 - len(end)))[:, None]
    units = _POWERS[: 4 - len(end)][::-1]
    shown = numbers >= units if zeros == "leading" else numbers % (10 * units) > 0
    table = np.zeros((2, len(numbers), 4), np.uint8)
    if end:
        shown[:, -1] = True  # Zero itself is "0".
        table[..., -1] = ord(end)
    table[..., : len(units)] = numbers // units % 10 + ord("0")
    table[0, :, : len(units)] *= shown
    return table.view(np.uint32).ravel()

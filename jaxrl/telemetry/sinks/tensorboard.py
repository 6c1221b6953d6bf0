"""TensorBoard event files in the run's `tensorboard/`.

tensorboardX supplies the messages. Its writers are not used: one blocks for ever after a failed
write, and all of them compute checksums in pure Python.
"""

import json
import struct
import time
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any

from jaxrl.config.telemetry import DashboardConfig
from jaxrl.telemetry.sink import (
    Dashboard,
    Episodes,
    Histogram,
    Image,
    Metrics,
    Record,
    RunInfo,
    SystemSample,
)
from jaxrl.telemetry.sinks.series import Milliseconds, episode_points, flat_settings

_BUFFER_BYTES = 1 << 20
_KINDS_OF_ROW = 32
_HEADLINE_METRICS = ("episode/return_mean", "eval/return_mean")


class TensorBoardSink(Dashboard):
    """Keeps no bookmark: a resume rewrites the events, so every reader sees each step once."""

    patience_seconds = 30.0

    def __init__(self, options: DashboardConfig) -> None:
        self.episodes_per_second = options.episodes_per_second
        self._buffer = bytearray()
        self._milliseconds = Milliseconds()
        self._seconds = 0.0
        # Rows repeat their names, and refilling a message is far cheaper than building one.
        self._scalar_event = lru_cache(_KINDS_OF_ROW)(self._blank_scalars)

    def preload(self) -> None:
        """It loads any cloud clients that it finds, which can outlast the wait after Ctrl-C."""
        import_module("tensorboardX")

    def open(self, info: RunInfo) -> None:
        folder = info.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        # They stay until there are records to replace them, in case start-up is interrupted.
        self._stale = list(folder.glob("events.out.tfevents.*.jaxrl"))
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.jaxrl"
        self._started = info.metadata.get("created", time.time())

        from google_crc32c import value as crc32c
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import hparams

        self._crc32c, self._event_type = crc32c, Event
        self._add(Event(wall_time=self._started, file_version="brain.Event:2"))
        experiment, session_start, _ = hparams(flat_settings(info.config), _HEADLINE_METRICS)
        for summary in (experiment, session_start):
            self._add(self._event(0, summary=summary))
        self._add_text("config", info.config)
        self._add_text("metadata", info.metadata)
        if not self._stale:
            self.flush()

    def write(self, record: Record) -> None:
        match record:
            case Metrics():
                self._seconds = record.time
                self._add_scalars(record.step, record.values)
            case SystemSample():
                self._add_scalars(self._milliseconds.of(record), record.values, record.time)
            case Episodes():
                for step, values in episode_points(record):
                    self._add_scalars(step, values)
            case Histogram():
                self._add_histogram(record)
            case Image():
                self._add_image(record)
        if len(self._buffer) > _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        while self._stale:
            self._stale.pop().unlink(missing_ok=True)
        with self._path.open("ab") as file:
            file.write(self._buffer)
        self._buffer.clear()

    def _add_scalars(
        self, step: int, values: Mapping[str, float], seconds: float | None = None
    ) -> None:
        event, scalars = self._scalar_event(tuple(values))
        event.step = step
        event.wall_time = self._started + (self._seconds if seconds is None else seconds)
        for scalar, value in zip(scalars, values.values(), strict=True):
            scalar.simple_value = value
        self._add(event)

    def _blank_scalars(self, tags: tuple[str, ...]) -> tuple[Any, list[Any]]:
        event = self._event_type()
        return event, [event.summary.value.add(tag=tag) for tag in tags]

    def _add_histogram(self, record: Histogram) -> None:
        edges, counts = record.edges, record.counts
        centres = (edges[:-1] + edges[1:]) / 2
        histogram = {
            "min": edges[0],
            "max": edges[-1],
            "num": float(counts.sum()),
            "sum": centres @ counts,
            "sum_squares": centres**2 @ counts,
            "bucket_limit": edges[1:].tolist(),
            "bucket": counts.tolist(),
        }
        event = self._event(record.step)
        # TensorBoard allows a tag only one kind of data, and the name may be a scalar's too.
        event.summary.value.add(tag=f"{record.name}/histogram", histo=histogram)
        self._add(event)

    def _add_image(self, record: Image) -> None:
        import PIL.Image

        with PIL.Image.open(record.path) as picture:
            image = {"width": picture.width, "height": picture.height, "colorspace": 3}
        event = self._event(record.step)
        encoded = {"encoded_image_string": record.path.read_bytes()}
        event.summary.value.add(tag=f"{record.name}/image", image=image | encoded)
        self._add(event)

    def _add_text(self, tag: str, content: Mapping[str, Any]) -> None:
        from tensorboardX.summary import text

        # Indenting makes a Markdown code block, in which the user's text stays text.
        lines = json.dumps(content, indent=2, default=str).splitlines()
        self._add(self._event(0, summary=text(tag, "\n".join(f"    {line}" for line in lines))))

    def _event(self, step: int, **fields: Any) -> Any:
        return self._event_type(step=step, wall_time=self._started + self._seconds, **fields)

    def _add(self, event: Any) -> None:
        """Frame the event as a TFRecord: its length and its bytes, each with a masked CRC."""
        data = event.SerializeToString()
        for part in (struct.pack("<Q", len(data)), data):
            crc = self._crc32c(part)
            self._buffer += part
            self._buffer += struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

"""TensorBoard event files in the run's `tensorboard/`.

tensorboardX supplies the messages. Its writers are not used: one blocks for ever after a failed
write, and all of them compute checksums in pure Python.

TensorBoard has two loaders. The default one, in Rust, keeps one point for each step: a new point
removes those of its series at the same or a later step. The one in Python keeps every point, until
an event says that training started again.
"""

import json
import re
import struct
import time
from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any

from jaxrl.config.schema import DashboardConfig
from jaxrl.support.files import Location, open_to_append, write_file
from jaxrl.support.imports import deferring_unused_imports
from jaxrl.support.messages import warn
from jaxrl.telemetry.sink import (
    Dashboard,
    Histogram,
    Image,
    RunInfo,
    SystemSample,
    Values,
    flat_settings,
    start_time,
)

_BUFFER_BYTES = 1 << 20
_KINDS_OF_ROW = 32
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+\.\d+)\.jaxrl")


class TensorBoardSink(Dashboard):
    """Keeps no bookmark: a resume rewrites the events, so every reader sees each step once."""

    patience_seconds = 30.0
    reserved_keys = ("config/text_summary", "metadata/text_summary")

    def __init__(self, options: DashboardConfig) -> None:
        super().__init__(options.episodes_per_second)
        self._buffer = bytearray()
        self._tied_step = 0
        self._tied_episodes: list[Values] = []
        self._latest_steps: dict[str, int] = {}
        self._warned_of_order = False
        # Rows repeat their names, and refilling a message is far cheaper than building one.
        self._scalar_event = lru_cache(_KINDS_OF_ROW)(self._blank_scalars)

    def preload(self) -> None:
        """It loads any cloud clients that it finds, which can outlast the wait after Ctrl-C."""
        with deferring_unused_imports():
            import_module("tensorboardX")

    def open(self, info: RunInfo) -> None:
        folder = info.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = [
            match for file in folder.iterdir() if (match := _EVENT_FILE.fullmatch(file.name))
        ]
        # They stay until there are records to replace them, in case start-up is interrupted.
        self._stale = [match[0] for match in earlier]
        # The Python loader moves on only to a later name, and this machine's clock may be behind.
        stamp = max([time.time(), *(float(match[1]) + 1 for match in earlier)])
        self._name = f"events.out.tfevents.{stamp:.6f}.jaxrl"
        self._folder = Location(folder)
        self._started = start_time(info)

        from google_crc32c import value as crc32c
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import hparams

        self._crc32c, self._event_type = crc32c, Event
        self._add(Event(wall_time=self._started, file_version="brain.Event:2"))
        # Makes the Python loader forget the earlier files. It ignores the first that it meets.
        for _ in range(2):
            self._add(self._event(0, session_log={"status": "START"}))
        # With an "experiment" summary as well, the table would have only one run's columns.
        _, session_start, _ = hparams(flat_settings(info.config), {})
        self._add(self._event(0, summary=session_start))
        self._add_text("config", info.config)
        self._add_text("metadata", info.metadata)
        if not self._stale:
            self.flush()

    def add_metrics(self, step: int, values: Values) -> None:
        self._add_tied_episodes()
        self._check_order(step, values)
        self._add_scalars(step, values, self.seconds)

    def add_episode(self, step: int, values: Values) -> None:
        if step != self._tied_step:
            self._add_tied_episodes()
        self._tied_step = step
        self._tied_episodes.append(values)

    def add_sample(self, sample: SystemSample, values: Values) -> None:
        self._add_scalars(self.milliseconds(sample), values, sample.time)

    def add_histogram(self, key: str, histogram: Histogram) -> None:
        edges, counts = histogram.edges, histogram.counts
        centres = (edges[:-1] + edges[1:]) / 2
        fields = {
            "min": edges[0],
            "max": edges[-1],
            "num": float(counts.sum()),
            "sum": centres @ counts,
            "sum_squares": centres**2 @ counts,
            "bucket_limit": edges[1:].tolist(),
            "bucket": counts.tolist(),
        }
        self._add(self._event(histogram.step, summary={"value": [{"tag": key, "histo": fields}]}))

    def add_image(self, key: str, image: Image) -> None:
        import PIL.Image

        with PIL.Image.open(image.path) as picture:
            fields: dict[str, Any] = {"width": picture.width, "height": picture.height}
        fields |= {"colorspace": 3, "encoded_image_string": image.path.read_bytes()}
        self._add(self._event(image.step, summary={"value": [{"tag": key, "image": fields}]}))

    def flush(self) -> None:
        while self._stale:
            # Leave an empty file: the Python loader would wait for a missing one for ever.
            write_file(self._folder.path / self._stale.pop(), b"", durable=False)
        with open_to_append(self._folder.path / self._name) as events:
            events.write(self._buffer)
        self._buffer.clear()

    def close(self, status: str) -> None:
        self._folder.close()

    def _add_tied_episodes(self) -> None:
        """Give each of the episodes that ended on one tick a step of its own.

        A tick on which n episodes end has at least n steps, and they take the last n of those.
        """
        first = self._tied_step - len(self._tied_episodes) + 1
        for step, values in enumerate(self._tied_episodes, first):
            self._add_scalars(step, values, self.seconds)
        self._tied_episodes.clear()

    def _check_order(self, step: int, values: Values) -> None:
        """Someone's own loop may repeat a step, or go back."""
        for key in values:
            latest = self._latest_steps.get(key, step - 1)
            # The axis `update` is in every row, and two rows may well share a step.
            if step <= latest and key != "update" and not self._warned_of_order:
                self._warned_of_order = True
                warn(
                    f"{key!r} was logged at step {step:,} after step {latest:,}, so TensorBoard"
                    f" will hide its earlier points from step {step:,} on. The run folder has them."
                )
            self._latest_steps[key] = step

    def _add_scalars(self, step: int, values: Values, seconds: float) -> None:
        event, scalars = self._scalar_event(tuple(values))
        event.step, event.wall_time = step, self._started + seconds
        for scalar, value in zip(scalars, values.values(), strict=True):
            scalar.simple_value = value
        self._add(event)

    def _blank_scalars(self, tags: tuple[str, ...]) -> tuple[Any, list[Any]]:
        event = self._event_type()
        return event, [event.summary.value.add(tag=tag) for tag in tags]

    def _add_text(self, tag: str, content: Mapping[str, Any]) -> None:
        from tensorboardX.summary import text

        # Indenting makes a Markdown code block, in which the user's text stays text.
        lines = json.dumps(content, indent=2, default=str).splitlines()
        self._add(self._event(0, summary=text(tag, "\n".join(f"    {line}" for line in lines))))

    def _event(self, step: int, **fields: Any) -> Any:
        return self._event_type(step=step, wall_time=self._started + self.seconds, **fields)

    def _add(self, event: Any) -> None:
        """Frame the event as a TFRecord: its length and its bytes, each with a masked CRC."""
        data = event.SerializeToString()
        for part in (struct.pack("<Q", len(data)), data):
            crc = self._crc32c(part)
            self._buffer += part
            self._buffer += struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
        if len(self._buffer) > _BUFFER_BYTES:
            self.flush()

"""The thread that feeds one sink from the run folder, at the sink's own pace."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.messages import warn
from jaxrl.telemetry.cursor import Cursor
from jaxrl.telemetry.logs import EPISODES, LOGS, MEDIA, METRICS, SYSTEM, Log
from jaxrl.telemetry.records import Metrics, RunInfo
from jaxrl.telemetry.redaction import describe_error
from jaxrl.telemetry.sink import Dashboard, Display, Sink
from jaxrl.telemetry.sinks.registry import sink_name

_WAKE_SECONDS = 0.4
_ROW_NAMES = {METRICS: "metrics row", SYSTEM: "system sample", MEDIA: "media record"}


class Follower:
    """`lengths` tells how much of each log is written now, and `earlier` how much was at first."""

    def __init__(
        self,
        sink: Sink,
        info: RunInfo,
        lengths: Callable[[], Mapping[str, int]],
        earlier: Mapping[str, int],
        preview: Callable[[], Metrics | None] = lambda: None,
    ) -> None:
        self.sink = sink
        self.name = sink_name(sink)
        self.thread = threading.Thread(target=self._run, name=f"sink {self.name}", daemon=True)
        self.call_started: float | None = None
        self.behind_since: float | None = None
        self.error: str | None = None
        self.fed = self.closed = False
        self._info = info
        self._lengths = lengths
        self._preview = preview
        self._earlier = earlier if info.resumed or isinstance(sink, Dashboard) else {}
        self._delivered = {log: self._earlier.get(log, 0) * info.resumed for log in LOGS}
        self._status = "failed"
        self._ending = threading.Event()
        self._abandoned = False
        self._warning = threading.Lock()

    def finish(self, status: str) -> None:
        """Ask the thread to deliver what is left and close the sink."""
        self._status = status
        self._ending.set()

    def abandon(self) -> None:
        """Deliver nothing more. The sink is still closed if its present call returns."""
        self._abandoned = True

    def warn_once(self, trouble: str) -> None:
        if self._warning.acquire(blocking=False):
            warn(f"Sink {self.name} {trouble}. The run folder and other sinks are not affected.")

    def missed(self) -> list[str]:
        """Phrases for what has not reached the sink."""
        lengths, delivered, phrases = self._lengths(), self._delivered, []
        for log, noun in _ROW_NAMES.items():
            blocks = Log(self._info.path / log).blocks(delivered[log], lengths[log])
            if count := sum(block.count(b"\n") for block in blocks):
                phrases.append(f"{count:,} {noun}{'s' * (count > 1)}")
        rate = self.sink.episodes_per_second
        if rate is None or (rate and delivered[METRICS] < lengths[METRICS]):
            episodes = Log(self._info.path / EPISODES)
            if line := episodes.line_after(max(0, delivered[EPISODES] - 1), lengths[EPISODES])[1]:
                phrases.append(f"the episodes from step {int(line.partition(b',')[0]):,} on")
        return phrases

    def _run(self) -> None:
        self.behind_since = time.monotonic()
        if not self._attempt(lambda: self._call(self.sink.open, self._info)):
            return
        self._attempt(self._follow)
        self._ending.wait()
        self.closed = self._attempt(lambda: self._call(self.sink.close, self._status))

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except BaseException as error:  # Even sys.exit() in a sink ends only that sink.
            self.error = self.error or describe_error(error)
            self.warn_once(f"failed ({self.error})")
            return False
        finally:
            self.behind_since = None
        return True

    def _follow(self) -> None:
        sink = self.sink
        bookmark = self._call(sink.load_bookmark) if isinstance(sink, Dashboard) else None
        cursor = Cursor(self._info.path, sink.episodes_per_second, self._earlier, bookmark)
        while not self._abandoned:
            is_last = self._ending.is_set()
            recent = self._preview()  # First, so that it never overtakes a row.
            lengths = self._lengths()
            self.behind_since = time.monotonic()
            while cursor.is_behind(lengths) and not self._abandoned:
                self._deliver_batch(cursor, lengths)
            self.behind_since = None
            if is_last:
                return
            if recent is not None and isinstance(sink, Display):
                self._call(sink.preview, recent)
            self._ending.wait(_WAKE_SECONDS)

    def _deliver_batch(self, cursor: Cursor, lengths: Mapping[str, int]) -> None:
        # A dashboard buffers, so its records count as delivered only once they are flushed.
        if not isinstance(self.sink, Dashboard):
            self._delivered = cursor.offsets
        written = False
        for record in cursor.advance(lengths):
            if self._abandoned:
                break
            written = self.fed = True
            self._call(self.sink.write, record)
        if written:
            self._call(self.sink.flush)
        if isinstance(self.sink, Dashboard):
            if written:
                self._call(self.sink.save_bookmark, dict(cursor.bookmark))
            self._delivered = dict(cursor.offsets)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.call_started = time.monotonic()
        try:
            return method(*arguments)
        finally:
            self.call_started = None

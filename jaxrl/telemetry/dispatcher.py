"""Feed each of a run's sinks on a thread of its own, and decide how long to wait at the end."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.support.messages import say, warn
from jaxrl.support.redaction import scrubbed_error
from jaxrl.telemetry.cursor import Cursor
from jaxrl.telemetry.logbook import EPISODES, LOGS, MEDIA, METRICS, SYSTEM, Logbook, LogReader
from jaxrl.telemetry.sink import LiveSink, Metrics, RunInfo, Sink
from jaxrl.telemetry.sinks.dashboard import Dashboard
from jaxrl.telemetry.sinks.registry import sink_name, sync_command

_BACKLOG_PATIENCES = 3  # A backlog may take this many times a sink's `patience_seconds`.
_HURRY_SECONDS = 0.4
_HURRY_CLOSING_SECONDS = 0.15
_CLOSING_SECONDS = 3.0
_QUIET_SECONDS = 3.0  # A longer wait is announced.
_POLL_SECONDS = 0.4
_ROW_NAMES = {METRICS: "metrics row", SYSTEM: "system sample", MEDIA: "media record"}


class Dispatcher:
    """Each sink follows the logbook on its own thread, so none can hold up training.

    To close many dispatchers at once, call `finish` on each and then `close` on each.
    """

    def __init__(
        self,
        sinks: Sequence[Sink],
        info: RunInfo,
        logbook: Logbook,
        stored_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`stored_options` is the run's `logging` block, if that is not in `info.config`."""
        self._info = info
        self._logbook = logbook
        self._workers = [
            SinkWorker(
                sink,
                info,
                logbook.lengths,
                logbook.initial_lengths,
                lambda: logbook.preview,
                logbook.folder,
                stored_options,
            )
            for sink in sinks
        ]
        self._finished_at: float | None = None
        self._hurried_at: float | None = None

    def start(self) -> None:
        self._logbook.on_write = self._warn_of_slow_sinks
        for worker in self._workers:
            if isinstance(worker.sink, Dashboard):
                with suppress(Exception):  # `open` will fail in the same way, and report it.
                    worker.sink.preload()
            worker.thread.start()

    def finish(self, status: str, hurry: bool = False) -> None:
        """Tell the sinks to finish, and return. `hurry` also shortens a `close` that is waiting."""
        if hurry and self._hurried_at is None:
            self._hurried_at = time.monotonic()
        if self._finished_at is None:
            self._finished_at = time.monotonic()
            for worker in self._workers:
                worker.finish(status)

    def close(self, status: str, hurry: bool = False, reached: int | None = None) -> list[str]:
        """Wait for the sinks, and return a sentence for each one that missed something.

        With `hurry` the wait is half a second. `reached` is the step at which the run ended.
        """
        self.finish(status, hurry)
        try:
            for worker in self._workers:
                self._wait_for_backlog(worker)
        finally:
            for worker in self._workers:
                worker.abandon()
        for worker in self._workers:
            self._wait_for_closing(worker)
        workers = self._workers
        if self._hurried_at is not None and reached == self._info.start_step:
            # Interrupted during start-up, so there is nothing new to miss. A sink that had begun
            # to replay the earlier steps may have lost those, though.
            workers = [each for each in workers if each.error or (each.has_records and reached)]
        return [report for each in workers if (report := describe_loss(each))]

    def _warn_of_slow_sinks(self) -> None:
        for worker in self._workers:
            since, patience = worker.behind_since, worker.sink.patience_seconds
            if since is not None and time.monotonic() - since > patience:
                worker.warn_once(f"is hung or slow: it is more than {patience:g} s behind")

    def _wait_for_backlog(self, worker: SinkWorker) -> None:
        patience, announced = worker.sink.patience_seconds, False
        limit = _BACKLOG_PATIENCES * patience
        while worker.thread.is_alive():
            now = time.monotonic()
            waited = now - (self._finished_at or now)
            if self._hurried_at is not None and now > self._hurried_at + _HURRY_SECONDS:
                break
            if _is_hung(worker):
                worker.warn_once(f"is hung: one call has lasted more than {patience:g} s")
                break
            if waited > limit:
                worker.warn_once(f"is slow: it did not catch up within {limit:g} s")
                break
            if waited > _QUIET_SECONDS and not announced:
                say(f"Waiting up to {limit:g} s for sink {worker.name}.")
                announced = True
            worker.thread.join(0.05)  # Returns the moment that the thread ends.
        worker.abandon()

    def _wait_for_closing(self, worker: SinkWorker) -> None:
        patience = worker.sink.patience_seconds
        while worker.thread.is_alive() and not _is_hung(worker):
            deadline = (self._finished_at or 0) + _BACKLOG_PATIENCES * patience + _CLOSING_SECONDS
            if self._hurried_at is not None:
                deadline = min(deadline, self._hurried_at + _HURRY_SECONDS + _HURRY_CLOSING_SECONDS)
            if (left := deadline - time.monotonic()) <= 0:
                return
            worker.thread.join(min(left, 0.05))


def _is_hung(worker: SinkWorker) -> bool:
    started = worker.call_started
    return started is not None and time.monotonic() - started > worker.sink.patience_seconds


def describe_loss(worker: SinkWorker) -> str | None:
    """A sentence on what a sink missed and how to send it, if it missed anything."""
    loss = "may lack its last records"
    with suppress(OSError):
        if missed := worker.missed():
            loss = f"missed {', '.join(missed)}"
        elif worker.closed and not worker.error:
            return None
    cause = "failed" if worker.error else "did not finish in time"
    # A class that only the running script defines has no name that the command could import.
    is_named = "__main__:" not in worker.name and "<locals>" not in worker.name
    target = worker.name if is_named else "my_module:" + type(worker.sink).__name__
    command = sync_command(worker.folder, target, worker.stored_options)
    return f"Sink {worker.name} {cause} and {loss}. To send the run: {command}"


class SinkWorker:
    """The thread that feeds one sink from the run folder, at the sink's own pace.

    `lengths` returns the size of each log now, and `initial_lengths` are those at start-up.
    """

    def __init__(
        self,
        sink: Sink,
        info: RunInfo,
        lengths: Callable[[], Mapping[str, int]],
        initial_lengths: Mapping[str, int],
        preview: Callable[[], Metrics | None] = lambda: None,
        folder: os.PathLike[str] | None = None,
        stored_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.sink = sink
        self.folder = folder or info.path
        """It follows a run that is moved."""
        self.stored_options = stored_options or info.config.get("logging") or {}
        self.name = sink_name(sink)
        self.thread = threading.Thread(target=self._run, name=f"sink {self.name}", daemon=True)
        self.call_started: float | None = None
        self.behind_since: float | None = None
        self.error: str | None = None
        self.has_records = self.closed = False
        self._info = info
        self._lengths = lengths
        self._preview = preview
        self._initial_lengths = (
            initial_lengths if info.resumed or isinstance(sink, Dashboard) else {}
        )
        self._delivered = {log: self._initial_lengths.get(log, 0) * info.resumed for log in LOGS}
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
            blocks = LogReader(Path(self.folder, log)).blocks(delivered[log], lengths[log])
            if count := sum(block.count(b"\n") for block in blocks):
                phrases.append(f"{count:,} {noun}{'s' * (count > 1)}")
        rate = self.sink.episodes_per_second
        if rate is None or (rate and delivered[METRICS] < lengths[METRICS]):
            episodes = LogReader(Path(self.folder, EPISODES))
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
            self.error = self.error or scrubbed_error(error)
            self.warn_once(f"failed ({self.error})")
            return False
        finally:
            self.behind_since = None
        return True

    def _follow(self) -> None:
        sink = self.sink
        place = self.folder, sink.episodes_per_second, self._initial_lengths
        if isinstance(sink, Dashboard):
            cursor = Cursor(*place, self._call(sink.load_bookmark), sink.note, sink.tapers)
        else:
            cursor = Cursor(*place)
        while not self._abandoned:
            is_last = self._ending.is_set()
            recent = self._preview()  # Read first, so that no unread row is older than it.
            lengths = self._lengths()
            self.behind_since = time.monotonic()
            while cursor.is_behind(lengths) and not self._abandoned:
                self._deliver_batch(cursor, lengths)
            self.behind_since = None
            if is_last:
                return
            if recent is not None and isinstance(sink, LiveSink):
                self._call(sink.preview, recent)
            self._ending.wait(_POLL_SECONDS)

    def _deliver_batch(self, cursor: Cursor, lengths: Mapping[str, int]) -> None:
        # A dashboard buffers, so its records count as delivered only once they are flushed.
        if not isinstance(self.sink, Dashboard):
            self._delivered = cursor.offsets
        written = False
        for record in cursor.advance(lengths):
            if self._abandoned:
                break
            written = self.has_records = True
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

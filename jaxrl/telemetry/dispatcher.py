"""Run a run's sinks, and decide how long to wait for them at the end."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress

from jaxrl.messages import say
from jaxrl.telemetry.follower import Follower
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.records import RunInfo
from jaxrl.telemetry.sink import Dashboard, Sink

_BACKLOG_PATIENCES = 3
_HURRY_SECONDS = 0.4
_HURRY_CLOSING_SECONDS = 0.15
_CLOSING_SECONDS = 3.0
_QUIET_SECONDS = 3.0


class Dispatcher:
    """Each sink follows the logbook on its own thread, so none can hold up training.

    To close many dispatchers at once, call `finish` on each and then `close` on each.
    """

    def __init__(self, sinks: Sequence[Sink], info: RunInfo, logbook: Logbook) -> None:
        self._info = info
        self._logbook = logbook
        self._followers = [
            Follower(sink, info, logbook.lengths, logbook.initial_lengths, lambda: logbook.preview)
            for sink in sinks
        ]
        self._finished_at: float | None = None
        self._hurried_at: float | None = None

    def start(self) -> None:
        self._logbook.on_write = self._warn_of_laggards
        for follower in self._followers:
            if isinstance(follower.sink, Dashboard):
                with suppress(Exception):  # `open` will meet it again, and report it.
                    follower.sink.preload()
            follower.thread.start()

    def finish(self, status: str, hurry: bool = False) -> None:
        """Let the sinks wind up, without waiting. A later call may add `hurry` to a `close`."""
        if hurry and self._hurried_at is None:
            self._hurried_at = time.monotonic()
        if self._finished_at is None:
            self._finished_at = time.monotonic()
            for follower in self._followers:
                follower.finish(status)

    def close(self, status: str, hurry: bool = False, reached: int | None = None) -> list[str]:
        """Wait for the sinks, in a hurry for half a second, and say what each one missed.

        `reached` is the step at which the run ended.
        """
        self.finish(status, hurry)
        try:
            for follower in self._followers:
                self._wait_for_backlog(follower)
        finally:
            for follower in self._followers:
                follower.abandon()
        for follower in self._followers:
            self._wait_for_closing(follower)
        followers = self._followers
        if self._hurried_at is not None and reached == self._info.start_step:
            # Interrupted during start-up, so there is nothing new to miss. A sink that had begun
            # to replay the earlier steps may have lost those, though.
            followers = [each for each in followers if each.error or (each.fed and reached)]
        return [report for each in followers if (report := describe_loss(each, self._info))]

    def _warn_of_laggards(self) -> None:
        for follower in self._followers:
            since, patience = follower.behind_since, follower.sink.patience_seconds
            if since is not None and time.monotonic() - since > patience:
                follower.warn_once(f"is hung or slow: it is more than {patience:g} s behind")

    def _wait_for_backlog(self, follower: Follower) -> None:
        patience, announced = follower.sink.patience_seconds, False
        limit = _BACKLOG_PATIENCES * patience
        while follower.thread.is_alive():
            now = time.monotonic()
            waited = now - (self._finished_at or now)
            if self._hurried_at is not None and now > self._hurried_at + _HURRY_SECONDS:
                break
            if _is_hung(follower):
                follower.warn_once(f"is hung: one call has lasted more than {patience:g} s")
                break
            if waited > limit:
                follower.warn_once(f"is slow: it did not catch up within {limit:g} s")
                break
            if waited > _QUIET_SECONDS and not announced:
                say(f"Waiting up to {limit:g} s for sink {follower.name}.")
                announced = True
            follower.thread.join(0.05)  # Returns the moment that the thread ends.
        follower.abandon()

    def _wait_for_closing(self, follower: Follower) -> None:
        patience = follower.sink.patience_seconds
        while follower.thread.is_alive() and not _is_hung(follower):
            deadline = (self._finished_at or 0) + _BACKLOG_PATIENCES * patience + _CLOSING_SECONDS
            if self._hurried_at is not None:
                deadline = min(deadline, self._hurried_at + _HURRY_SECONDS + _HURRY_CLOSING_SECONDS)
            if (left := deadline - time.monotonic()) <= 0:
                return
            follower.thread.join(min(left, 0.05))


def _is_hung(follower: Follower) -> bool:
    started = follower.call_started
    return started is not None and time.monotonic() - started > follower.sink.patience_seconds


def describe_loss(follower: Follower, info: RunInfo) -> str | None:
    """A sentence on what a sink missed and how to send it, if it missed anything."""
    loss = "may lack its last records"
    with suppress(OSError):
        if missed := follower.missed():
            loss = f"missed {', '.join(missed)}"
        elif follower.closed and not follower.error:
            return None
    cause = "failed" if follower.error else "did not finish in time"
    # A class that only the running script defines has no name that the command could import.
    is_named = "__main__:" not in follower.name and "<locals>" not in follower.name
    target = follower.name if is_named else "my_module:" + type(follower.sink).__name__
    command = shlex.join(["jaxrl", "sync", str(info.path), "--to", target])
    return f"Sink {follower.name} {cause} and {loss}. To send the run: {command}"

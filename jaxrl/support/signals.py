"""Turning SIGINT, SIGTERM and SIGHUP into a request to save and stop."""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self

from jaxrl.support.errors import Terminated, TrainingError

# Launchers such as `timeout` pass on a signal that the whole process group also gets.
_ECHO_SECONDS = 0.5
_GRACE_SECONDS = 5.0
"""How long after a signal an environment may still take to finish its update or evaluation."""

_current: ContextVar["Signals | None"] = ContextVar("signals", default=None)


class Abandoned(BaseException):
    """A signal came, and the environment did not answer in time. No `except Exception` stops it."""


def signals_interrupt_reads() -> bool:
    """False on Windows, where no handler runs while the main thread waits on a pipe."""
    return hasattr(signal, "pthread_kill")


@contextmanager
def abandonable() -> Iterator[None]:
    """Around a wait for code that may hang, and that must not keep the run from being saved."""
    if (signals := _current.get()) is None:
        yield
        return
    try:
        signals.may_abandon = True
        if signals.overdue:
            raise Abandoned
        yield
    except TrainingError:
        if signals.received is None:
            raise
        raise Abandoned from None  # A scheduler signals the workers too, and they die of it.
    finally:
        signals.may_abandon = False


class Signals:
    """While entered, note the first signal. A later Ctrl-C stops at once, unsaved."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.on_first: Callable[[], object] = lambda: None
        self._before: dict[int, Any] = {}
        self._received_at = 0.0
        self.may_abandon = self.overdue = False
        self._timer = threading.Timer(_GRACE_SECONDS, self._end_grace)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Windows has no SIGHUP, and `nohup` asks for it to be ignored.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            for number in numbers:
                if signal.getsignal(number) is not None:  # None: set outside Python, for good.
                    self._before[number] = signal.signal(number, self.note)
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def raise_if_received(self) -> None:
        if self.received is not None:
            raise KeyboardInterrupt if self.received == signal.SIGINT else Terminated(self.received)

    def note(self, number: int, _: FrameType | None = None) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            self._timer.start()
            self.on_first()
        elif self.overdue and self.may_abandon:
            self.may_abandon = False
            raise Abandoned
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def _end_grace(self) -> None:
        self.overdue = True
        if self.may_abandon and signal.SIGTERM in self._before:
            if signals_interrupt_reads():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            else:
                _thread.interrupt_main(signal.SIGTERM)  # Heard when it next runs Python.

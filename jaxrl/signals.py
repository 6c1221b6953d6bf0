"""Turning SIGINT, SIGTERM and SIGHUP into a request to save and stop."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from jaxrl.errors import Terminated

# Launchers such as `timeout` pass on a signal that the whole process group also gets.
_ECHO_SECONDS = 0.5


class Signals:
    """While entered, note the first signal. A later Ctrl-C stops at once, unsaved."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.on_first: Callable[[], object] = lambda: None
        self._before: dict[int, Any] = {}
        self._received_at = 0.0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Windows has no SIGHUP, and `nohup` asks for it to be ignored.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            for number in numbers:
                if signal.getsignal(number) is not None:  # None: set outside Python, for good.
                    self._before[number] = signal.signal(number, self.note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def raise_if_received(self) -> None:
        if self.received is not None:
            raise KeyboardInterrupt if self.received == signal.SIGINT else Terminated(self.received)

    def note(self, number: int, _: FrameType | None = None) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            self.on_first()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

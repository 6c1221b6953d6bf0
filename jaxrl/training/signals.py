"""Turning SIGINT and SIGTERM into a request to save and stop."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from jaxrl.errors import Terminated


class Signals:
    """While entered, note the first signal. A second Ctrl-C stops at once, unsaved."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.on_first: Callable[[], object] = lambda: None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None: set outside Python, for good.
                    self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def raise_if_received(self) -> None:
        if self.received is not None:
            raise KeyboardInterrupt if self.received == signal.SIGINT else Terminated

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is None:
            self.received = number
            self.on_first()

"""Where a run's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Charges every moment since it was made to exactly one activity."""

    def __init__(self) -> None:
        self._began = self._switched = time.monotonic()
        self._activity = "start-up"
        activities = ("start-up", "compiling", "training", "evaluating", "waiting on logging")
        self.seconds = dict.fromkeys(activities, 0.0)

    def now(self) -> float:
        return time.monotonic() - self._began

    def switch(self, activity: str) -> None:
        moment = time.monotonic()
        self.seconds[self._activity] += moment - self._switched
        self._activity, self._switched = activity, moment

    def move(self, seconds: float, to: str) -> None:
        """Charge some of the present activity's time to another."""
        self.seconds[self._activity] -= seconds
        self.seconds[to] += seconds

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        before = self._activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)

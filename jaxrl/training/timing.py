"""Where a run's time goes: a stopwatch, and JAX's profiler."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxrl.support.messages import say, warn


class Stopwatch:
    """Charges every moment since it was made to exactly one activity."""

    def __init__(self) -> None:
        self._began = self._switched = time.monotonic()
        self._activity = "start-up"
        activities = ("start-up", "compiling", "training", "evaluating", "waiting on logging")
        self.seconds = dict.fromkeys(activities, 0.0)
        self.callback_seconds = 0.0
        """These are among the others, as the device may train meanwhile."""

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


_SKIPPED = 2
_TRACED = 4


class Profiler:
    """Traces a few chunks, leaving out compiling and the first chunks to run."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "profile"
        self.chunks = 0
        """How many have ended."""
        self._tracing = False

    @property
    def is_due_after_next(self) -> bool:
        return self.chunks + 1 in (_SKIPPED, _SKIPPED + _TRACED)

    def between_chunks(self) -> None:
        """Call it only while the device is idle. On a GPU, a race with a chunk can crash."""
        import jax

        if self.chunks >= _SKIPPED + _TRACED:
            self.close()
        elif self.chunks >= _SKIPPED and not self._tracing:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host enough to distort the trace.
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._tracing = True

    def close(self) -> None:
        import jax

        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            say(f"Wrote a profile to {self._folder}; open it with XProf or Perfetto.")
        if self.chunks < _SKIPPED + _TRACED:
            warn("The run ended too soon for a whole profile. Raise total_steps.")

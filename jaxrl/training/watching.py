"""Watching runs while they train: a stopwatch, diagnosis, and JAX's profiler."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.runs.reader import StoredRun
from jaxrl.support.errors import describe_error
from jaxrl.support.messages import say, warn

_SHORTEST_WAIT = 3.0
_SHARE_OF_TIME = 0.004
_SKIPPED_CHUNKS = 2
_TRACED_CHUNKS = 4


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
        self.seconds[to] = self.seconds.get(to, 0) + seconds

    def totals(self) -> dict[str, float]:
        """Up to now, for `run.json`."""
        self.switch(self._activity)
        return {name: round(seconds, 3) for name, seconds in self.seconds.items()}

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        before = self._activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(before)


class Watcher:
    """Diagnoses a run while it trains. It only reads the folder, and never stops the run."""

    def __init__(self, folder: PathLike[str], config: Config, stopwatch: Stopwatch) -> None:
        self._folder, self._config, self._stopwatch = folder, config, stopwatch
        self._said: set[str] = set()
        self._next_look = math.inf
        self._has_failed = False
        self.seconds = 0.0
        """Spent on diagnosis so far."""

    def start(self) -> None:
        self._next_look = self._stopwatch.now() + _SHORTEST_WAIT

    def look(self, summary: Callable[[], Mapping[str, Any]]) -> None:
        """Warn of each new kind of finding. The longer a look takes, the later the next one is."""
        if self._stopwatch.now() < self._next_look:
            return
        for finding in self.findings(summary()):
            if finding.code not in self._said:
                self._said.add(finding.code)
                warn(str(finding))

    def findings(self, summary: Mapping[str, Any]) -> list[Any]:
        if self._has_failed:
            return []
        began = self._stopwatch.now()
        try:
            from jaxrl.analysis.diagnosis import diagnose

            imported = self._stopwatch.now()  # Later looks will not pay for that.
            findings = diagnose(StoredRun(self._folder, summary, self._config))
        except Exception as error:
            self._has_failed, self._next_look = True, math.inf
            warn(f"The run cannot be diagnosed, which does it no harm: {describe_error(error)}")
            return []
        ended = self._stopwatch.now()
        self.seconds += ended - began
        self._next_look = ended + max(_SHORTEST_WAIT, (ended - imported) / _SHARE_OF_TIME)
        return findings


class Profiler:
    """Traces a few chunks, leaving out compiling and the first chunks to run."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "profile"
        self.chunks = 0
        """How many have ended."""
        self._tracing = False

    @property
    def is_due_after_next(self) -> bool:
        return self.chunks + 1 in (_SKIPPED_CHUNKS, _SKIPPED_CHUNKS + _TRACED_CHUNKS)

    def between_chunks(self) -> None:
        """Call it only while the device is idle. On a GPU, a race with a chunk can crash."""
        import jax

        if self.chunks >= _SKIPPED_CHUNKS + _TRACED_CHUNKS:
            self.close()
        elif self.chunks >= _SKIPPED_CHUNKS and not self._tracing:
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
        if self.chunks < _SKIPPED_CHUNKS + _TRACED_CHUNKS:
            warn("The run ended too soon for a whole profile. Raise total_steps.")

"""A JAX profiler trace of a few chunks, leaving out compiling and the first to run."""

from pathlib import Path

import jax

from jaxrl.messages import say, warn

_SKIPPED = 2
_TRACED = 4


class Profiler:
    def __init__(self, run: Path) -> None:
        self._folder = run / "profile"
        self._chunks = 0
        self._tracing = False

    def after_chunk(self) -> None:
        self._chunks += 1
        if self._chunks == _SKIPPED:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host enough to distort the trace.
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._tracing = True
        elif self._chunks == _SKIPPED + _TRACED:
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            say(f"Wrote a profile to {self._folder}; open it with XProf or Perfetto.")
        if self._chunks < _SKIPPED + _TRACED:
            warn("The run ended too soon for a whole profile. Raise total_steps.")

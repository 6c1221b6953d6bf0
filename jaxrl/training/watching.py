"""Diagnosing a run while it trains. It only reads the folder, and no fault in it stops the run."""

import math
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.support.errors import describe_error
from jaxrl.support.messages import warn
from jaxrl.training.timing import Stopwatch

_SHORTEST_WAIT = 3.0
_SHARE_OF_TIME = 0.004


class Watcher:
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
            from jaxrl.analysis.diagnosis import History, examine

            imported = self._stopwatch.now()  # Later looks will not pay for that.
            findings = examine(History(Path(self._folder), self._config, summary))
        except Exception as error:
            self._has_failed, self._next_look = True, math.inf
            warn(f"The run cannot be diagnosed, which does it no harm: {describe_error(error)}")
            return []
        ended = self._stopwatch.now()
        self.seconds += ended - began
        self._next_look = ended + max(_SHORTEST_WAIT, (ended - imported) / _SHARE_OF_TIME)
        return findings

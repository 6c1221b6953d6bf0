"""One display for a whole study, in place of a console for each run."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl.config.schema import Config
from jaxrl.telemetry.sinks.console import choose_display, clock

if TYPE_CHECKING:
    from jaxrl.training.member import Member

_REDRAW_SECONDS = 0.4


class StudyProgress:
    def __init__(self, config: Config, runs: int) -> None:
        self._display = choose_display() if "console" in config.logging.sinks else None
        redraws = self._display is not None and self._display.redraws
        self._interval = _REDRAW_SECONDS if redraws else config.logging.console.interval
        self._runs = runs
        self._over = self._failed = 0
        self._shown_at = -math.inf
        self._first: tuple[float, float] | None = None

    def skip(self, runs: int) -> None:
        """Count runs that had finished earlier."""
        self._over += runs

    def end_batch(self, members: Sequence["Member"]) -> None:
        self._over += sum(member.status != "interrupted" for member in members)
        self._failed += sum(member.status == "failed" for member in members)

    def show(self, members: Sequence["Member"], is_last: bool = False) -> None:
        """`members` are the batch in training."""
        now = time.monotonic()
        if self._display is None or not (is_last or now >= self._shown_at + self._interval):
            return
        going = [member for member in members if not member.is_over]
        over = self._over + len(members) - len(going)
        done = (over + sum(m.position.steps / m.config.total_steps for m in going)) / self._runs
        parts = [f"{over:,}/{self._runs:,} runs", f"{done:.0%}"]
        if failed := self._failed + sum(member.error is not None for member in members):
            parts.append(f"{failed:,} failed")
        if scores := [member.score for member in members if math.isfinite(member.score)]:
            parts.append(f"return {min(scores):.4g} to {max(scores):.4g}")
        began, done_then = self._first = self._first or (now, done)
        if done_then < done < 1 and not is_last:
            parts.append(f"{clock((1 - done) * (now - began) / (done - done_then))} left")
        self._display.show("  ".join(parts), done, is_last)
        self._shown_at = now

    def close(self) -> None:
        if self._first is not None:
            self.show([], is_last=True)

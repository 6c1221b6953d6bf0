"""Joining rows of metrics, for a dashboard that should get only a few each second."""

import math
from collections import defaultdict
from collections.abc import Sequence

from jaxrl.telemetry.sink import Metrics

_SECONDS = 0.2
"""Of running time, that rows may span before they are sent as one."""
_ROWS_PER_DOUBLING = 50
"""So many go alone, then so many in twos, then in fours. A brief run thus keeps its curve."""
_COUNTS = ("episode/count", "episode/kept", "episode/blow_ups")
_LATEST = ("update", "episode/running_reward")


class Pacer:
    def __init__(self) -> None:
        self._waiting: list[Metrics] = []
        self._sent, self._sent_at = 0, 0.0

    def add(self, row: Metrics) -> list[Metrics]:
        """What is due, if anything. An evaluation goes at once, and so keeps its step."""
        self._waiting.append(row)
        is_due = (
            row.time - self._sent_at >= _SECONDS
            or len(self._waiting).bit_length() > self._sent // _ROWS_PER_DOUBLING
            or any(name.startswith("eval/") for name in row.values)
        )
        return self.take() if is_due else []

    def take(self) -> list[Metrics]:
        rows, self._waiting = self._waiting, []
        if not rows:
            return []
        self._sent, self._sent_at = self._sent + 1, rows[-1].time
        return rows if len(rows) == 1 else [joined(rows)]


def joined(rows: Sequence[Metrics]) -> Metrics:
    """The row of one window that spans all of theirs."""
    series: dict[str, list[float]] = defaultdict(list)
    episodes: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, value in row.values.items():
            series[name].append(value)
            episodes[name].append(row.values.get("episode/count", 1))

    def over_episodes(name: str, values: Sequence[float]) -> float:
        weights = episodes[name]
        return sum(x * weight for x, weight in zip(values, weights, strict=True)) / sum(weights)

    def join(name: str, values: list[float]) -> float:
        if name in _COUNTS:
            return sum(values)
        if name in _LATEST or name.startswith("curriculum/"):
            return values[-1]
        if name in ("episode/return_min", "episode/return_max"):
            return (min if name.endswith("min") else max)(values)
        if name == "episode/return_std":
            means = series["episode/return_mean"]
            centre = over_episodes(name, means)
            gaps = [mean - centre for mean in means]
            squares = [std * std + gap * gap for std, gap in zip(values, gaps, strict=True)]
            return math.sqrt(over_episodes(name, squares))
        if name.startswith("episode/"):
            return over_episodes(name, values)
        if name == "speed/steps_per_second" and all(values):  # The windows have about equal steps.
            return len(values) / sum(1 / speed for speed in values)
        return sum(values) / len(values)

    return Metrics(
        rows[-1].step, rows[-1].time, {name: join(name, x) for name, x in series.items()}
    )

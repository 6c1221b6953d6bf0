"""Choose which episodes a dashboard shows, without reading those that it does not.

Each logging window gets a budget from its row in `metrics.jsonl`. The choice thus depends on
the run folder alone, and a replay agrees with what was sent live.
"""

from collections.abc import Iterator

from jaxrl.telemetry.logs import Log

# A run starts with this many seconds' worth of episodes in reserve, so that short runs stay
# whole. A window may draw only a share of what is left, so the series thins gradually.
_RESERVE_SECONDS = 40
_RESERVE_SHARE = 32
_LINES_AT_ONCE = 4_096


class Budget:
    """How many episodes each window in turn may show."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._reserve = _RESERVE_SECONDS * per_second
        self._fraction = 0.5
        self._time = 0.0

    def grant(self, count: int, time: float) -> int:
        due = min(count, self._per_second * max(0, time - self._time))
        earned, self._fraction = divmod(self._fraction + due, 1)
        drawn = min(count - earned, self._reserve / _RESERVE_SHARE) // 1
        self._reserve -= drawn
        self._time = time
        return int(earned + drawn)


def end_of_window(episodes: Log, start: int, end: int, step: int) -> int:
    """The offset of the first line in `start:end` whose episode ended after `step`."""

    def is_past(offset: int) -> bool:
        line = episodes.line_after(offset, end)[1]
        return not line or int(line[: line.index(b",")]) > step

    # Gallop before bisecting: the end is usually close, in the block that is already read.
    low = high = start - 1
    stride = 1024
    while not is_past(high):
        low, high, stride = high + 1, min(high + stride, end - 1), stride * 4
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_past(middle) else (middle + 1, high)
    return episodes.line_after(low, end)[0]


def spread_lines(episodes: Log, start: int, end: int, count: int, shown: int) -> Iterator[bytes]:
    """Of the `count` lines in `start:end`, up to `shown` at even distances, in blocks."""
    lines: list[bytes] = []
    latest = -1
    for index in range(shown):
        # The middle of each stretch: at a window's start gather an update's shortest episodes.
        share = (index + 0.5) / shown - 1 / count
        position, line = episodes.line_after(start - 1 + max(0, int((end - start) * share)), end)
        if line and position > latest:
            lines.append(line)
            latest = position
        if len(lines) == _LINES_AT_ONCE:
            yield b"".join(lines)
            lines.clear()
    if lines:
        yield b"".join(lines)

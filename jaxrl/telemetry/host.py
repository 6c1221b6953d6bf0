"""Readings of the machine's CPU and memory, and of this process's share."""

import time
from collections.abc import Callable

import psutil

from jaxrl.messages import warn

GIB = 2**30
_SHORTEST_SPAN = 0.05  # Seconds. The kernel counts CPU time in hundredths.


class Host:
    def __init__(self) -> None:
        self._counters: tuple[float, float, float, float] | None = None
        self._readings: dict[str, Callable[[], dict[str, float]]] = {
            "CPU use": self._cpu,
            "memory": _machine_memory,
            "process memory": _process_memory,
        }

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, reading in list(self._readings.items()):
            try:
                values |= reading()
            except (psutil.Error, OSError) as error:  # Some sandboxes hide /proc.
                del self._readings[name]
                warn(f"The host does not report {name} ({error}).")
        return values

    def _cpu(self) -> dict[str, float]:
        """CPU use since the last reading. psutil.cpu_percent shares its baseline among callers."""
        times = psutil.cpu_times()._asdict()
        # Linux counts guests' time a second time, under user and nice.
        total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
        busy = total - times["idle"] - times.get("iowait", 0)
        counters = (time.monotonic(), time.process_time(), total, busy)
        if self._counters is None:
            self._counters = counters
        span, own, total, busy = (a - b for a, b in zip(counters, self._counters, strict=True))
        if span < _SHORTEST_SPAN:
            return {}
        self._counters = counters
        values = {"process_cpu_percent": 100 * own / span}
        if total > 0:
            values["cpu_percent"] = min(max(100 * busy / total, 0), 100)
        return values


def _machine_memory() -> dict[str, float]:
    memory = psutil.virtual_memory()
    return {
        "memory_used_gib": (memory.total - memory.available) / GIB,
        "memory_total_gib": memory.total / GIB,
    }


def _process_memory() -> dict[str, float]:
    return {"process_memory_gib": psutil.Process().memory_info().rss / GIB}

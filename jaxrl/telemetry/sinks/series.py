"""What the dashboards have in common, so that a run looks the same in each."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.telemetry.sink import Episodes, SystemSample


def episode_points(episodes: Episodes) -> Iterator[tuple[int, dict[str, float]]]:
    """Each episode's step, and its values under their names in a dashboard."""
    columns = episodes.columns
    names = ["return", "length", *(name for name in columns if name.startswith("info/"))]
    series = [f"episode/{name}" for name in names]
    for step, *values in zip(*(columns[name].tolist() for name in ["step", *names]), strict=True):
        yield step, dict(zip(series, values, strict=True))


class Milliseconds:
    """An integer time axis on which no two samples of one machine coincide."""

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}

    def of(self, sample: SystemSample) -> int:
        key = next(iter(sample.values), "")
        node = key.split("/")[1] if key.startswith("node/") else ""
        self._latest[node] = max(round(sample.time * 1000), self._latest.get(node, -1) + 1)
        return self._latest[node]


def flat_settings(nested: Mapping[str, Any], prefix: str = "") -> dict[str, str | float | bool]:
    """Dotted keys. Lists and nulls, which dashboards would drop, become JSON text."""
    flat: dict[str, str | float | bool] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flat_settings(value, f"{prefix}{key}.")
        else:
            is_scalar = isinstance(value, str | int | float)
            flat[f"{prefix}{key}"] = value if is_scalar else json.dumps(value, default=str)
    return flat

"""What a search may try: a range or a list of choices for each key."""

import math
import re
from collections.abc import Mapping
from typing import Any

from jaxrl.config.loading import ConfigSource, flatten
from jaxrl.studies.grid import Point, checked_values, is_range, make_point
from jaxrl.support.errors import InputError


class Space:
    """A trial's `params` are Optuna's: a number for a range, and an index for a choice."""

    def __init__(
        self, source: ConfigSource, overrides: Mapping[str, Any], grid: Mapping[str, Any]
    ) -> None:
        self._source, self._overrides = source, overrides
        given = flatten(grid)
        if not given:
            raise InputError("Say what to search, as in algorithm.learning_rate=1e-4..1e-1:log.")
        self._ranges = {key: _range(key, text) for key, text in given.items() if is_range(text)}
        self._values = {
            key: list(self._ranges[key][:2]) if key in self._ranges else checked_values(key, values)
            for key, values in given.items()
        }
        first = {key: values[0] for key, values in self._values.items()}
        self._probes = {
            key: [make_point(source, overrides, first | {key: value}) for value in values]
            for key, values in self._values.items()
        }

    @property
    def probes(self) -> list[Point]:
        """Between them, these have every choice and both ends of every range."""
        return [point for points in self._probes.values() for point in points]

    def description(self) -> dict[str, Any]:
        """For `study.json`."""
        description: dict[str, Any] = {}
        for key, points in self._probes.items():
            values = [point.settings[key] for point in points]
            if key in self._ranges:
                description[key] = f"{values[0]}..{values[1]}{':log' * self._ranges[key][2]}"
            else:
                description[key] = values
        return description

    def distributions(self) -> dict[str, Any]:
        from optuna import distributions

        made: dict[str, Any] = {}
        for key, points in self._probes.items():
            if key in self._ranges:
                # The config has turned `gamma=0..1` into reals, and `total_steps` into integers.
                low, high = (point.settings[key] for point in points)
                whole = isinstance(low, int) and isinstance(high, int)
                kind = distributions.IntDistribution if whole else distributions.FloatDistribution
                made[key] = kind(low, high, log=self._ranges[key][2])
            else:
                made[key] = distributions.CategoricalDistribution(range(len(points)))
        return made

    def point(self, params: Mapping[str, Any]) -> Point:
        chosen = {
            key: params[key] if key in self._ranges else values[params[key]]
            for key, values in self._values.items()
        }
        return make_point(self._source, self._overrides, chosen)


def _range(key: str, text: str) -> tuple[float, float, bool]:
    low_text, _, high_text = text.removesuffix(":log").partition("..")
    try:
        low, high = (
            int(end) if re.fullmatch(r"[-+]?\d+", end) else float(end)
            for end in (low_text, high_text)
        )
    except ValueError:
        raise InputError(f"{key}: write a range as LOW..HIGH or LOW..HIGH:log.") from None
    if key == "seed":
        raise InputError("seed cannot be searched. Give several with --seeds.")
    if not low < high < math.inf or high_text.startswith("."):
        raise InputError(f"{key}: a range needs two finite numbers, the lower first.")
    if text.endswith(":log") and low <= 0:
        raise InputError(f"{key}: a log range must lie above 0.")
    return low, high, text.endswith(":log")

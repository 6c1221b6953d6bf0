"""What a study varies: its seeds, and the points of its grid."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl.config.loading import ConfigSource, load_config, to_plain
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, Layer
from jaxrl.support.errors import InputError

MOST_RUNS = 100_000
"""More is surely a slip of the keyboard, and merely listing them could exhaust the memory."""

_LONGEST_FOLDER = 100


@dataclass(frozen=True)
class Point:
    """A config that is trained once for each seed."""

    settings: dict[str, Any]
    """The keys that set it apart, with their values as the config holds them."""
    config: Config
    folder: str
    """Within the study; empty if the study has only seeds."""

    @property
    def label(self) -> str:
        return " ".join(f"{key}={spell(value)}" for key, value in self.settings.items())


def checked_seeds(seeds: str | Iterable[int]) -> list[int]:
    """Read `"0-19"`, `"1,5,7-9"` or any iterable of whole numbers."""
    if isinstance(seeds, str):
        seeds = itertools.chain.from_iterable(map(_seed_range, seeds.split(",")))
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds: list them, as in range(10), [{seeds!r}] or '0-9'.")
    listed: list[Any] = list(itertools.islice(seeds, MOST_RUNS + 1))
    if not 0 < len(listed) <= MOST_RUNS:
        raise InputError(f"seeds: give at least one, and at most {MOST_RUNS:,}.")
    for seed in listed:
        if isinstance(seed, bool) or not hasattr(seed, "__index__") or not 0 <= seed < 2**32:
            raise InputError(f"seeds: {seed!r} is not a whole number from 0 to 2^32 - 1.")
    ((commonest, count),) = Counter(map(int, listed)).most_common(1)
    if count > 1:
        raise InputError(f"seeds: {commonest} is given more than once.")
    return [int(seed) for seed in listed]


def _seed_range(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,20})(?:-([0-9]{1,20}))?\s*", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise InputError(f"seeds: {text!r} is not a seed or a rising range, as in 0-19 or 1,5,7.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def is_range(value: Any) -> bool:
    """Whether it is meant as `LOW..HIGH`, rather than as text such as a path."""
    return isinstance(value, str) and bool(re.match(r"[-+.]*[0-9][-+.e_0-9]*\.\.", value))


def checked_values(key: str, values: Any) -> list[Any]:
    if key == "seed":
        raise InputError("seed: give several with --seeds, or with seeds= in Python.")
    if is_range(values):
        raise InputError(f"{key}: a range is for a search. Say how many trials it may run.")
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    if not is_list or not (listed := list(itertools.islice(values, MOST_RUNS + 1))):
        raise InputError(f"{key}: a grid needs a list of values, as in [0.001, 0.01].")
    # The scalars of `np.linspace` stand for numbers, and name their folders as such.
    return [value.item() if getattr(value, "shape", None) == () else value for value in listed]


def make_point(
    source: ConfigSource | None, overrides: Mapping[str, Any], chosen: dict[str, Any]
) -> Point:
    if both := sorted(chosen.keys() & flatten(overrides).keys()):
        raise InputError(f"{both[0]} is both varied and overridden. Remove one.")
    config = load_config(source, flatten(overrides) | chosen)
    config = config.marked(dict.fromkeys(chosen, Layer.GRID))
    plain = to_plain(config)
    settings = {key: _look_up(plain, key) for key in chosen}
    return Point(settings, config, _folder_name(settings))


def grid_points(
    source: ConfigSource | None,
    overrides: Mapping[str, Any],
    grid: Mapping[str, Any],
    seeds: int = 1,
) -> list[Point]:
    """Every combination, the last key changing fastest. Each is checked as a config."""
    axes = {key: checked_values(key, values) for key, values in flatten(grid).items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"The grid has {count:,} points, and at most {MOST_RUNS:,} are allowed.")
    if axes and count * seeds > MOST_RUNS:
        raise InputError(
            f"The study has {count * seeds:,} runs, and at most {MOST_RUNS:,} are allowed. Give "
            f"fewer seeds, or fewer values of {' or '.join(axes)}."
        )
    points: dict[str, Point] = {}
    for values in itertools.product(*axes.values()):
        point = make_point(source, overrides, dict(zip(axes, values, strict=True)))
        if point.folder in points:
            raise InputError(f"The grid has {point.label} more than once.")
        points[point.folder] = point
    return list(points.values())


def spell(value: Any) -> str:
    """As on the command line, and safe to print."""
    bare = isinstance(value, str) and value.isprintable() and value
    return value if bare else json.dumps(value, separators=(",", ":"))


def _look_up(block: Any, key: str) -> Any:
    for part in key.split("."):
        if not isinstance(block, dict) or part not in block:
            return block  # The mark of a secret that held this key.
        block = block[part]
    return block


def _folder_name(settings: Mapping[str, Any]) -> str:
    """One path component. Different settings get different names, even where case is ignored."""
    parts = [f"{key}={_short(value)}" for key, value in sorted(settings.items())]
    name = ",".join(re.sub(r"[^A-Za-z0-9_.=+-]+", "_", part) for part in parts)
    # Text may pass for a number, a list or another text, unless it is a plain lower-case word.
    ambiguous = any(not _reads_back(value) for value in settings.values())
    if name == ",".join(parts).lower() and len(name) <= _LONGEST_FOLDER and not ambiguous:
        return name
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    return f"{name[: _LONGEST_FOLDER - 9]}-{digest}"


def _short(value: Any) -> str:
    if isinstance(value, list) and value:
        return "x".join(map(_short, value))
    return spell(value)


def _reads_back(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-z][a-z_]*", value)) and value not in ("true", "false", "null")
    if isinstance(value, list):
        return all(type(item) is int for item in value)
    return not isinstance(value, dict)

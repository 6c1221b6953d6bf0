"""A line for each of many runs. Only `run.json`, the config and the end of a log are read."""

import json
import math
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.analysis.settings import Settings, differing_keys, read_settings, sort_alike
from jaxrl.runs.reader import CONFIG, find_runs, read_manifest, was_killed
from jaxrl.support.errors import InputError
from jaxrl.telemetry.logbook import METRICS

_TAIL_BYTES = (16_384, 1_048_576)
_FACTS = ("label", "seed", "status", "steps", "score", "training_return", "age_seconds", "error")


def list_runs(paths: Iterable[Path]) -> list[dict[str, Any]]:
    """The oldest comes first. `settings` has only the keys on which the runs disagree."""
    rows, settings, now = [], [], time.time()
    for path in find_runs(paths, with_remains=True):
        row: dict[str, Any] = {"path": str(path), **dict.fromkeys(_FACTS), "settings": {}}
        rows.append(row)
        try:
            settings.append((row, _fill(row, path, now)))
        except InputError as error:
            row |= {"status": "damaged", "error": str(error)}
    groups = sort_alike([each for _, each in settings])
    values = [settings[group[0]][1].values for group in groups]
    keys = [key for key in differing_keys(values) if key != "label"]
    for group, own in zip(groups, values, strict=True):
        for index in group:
            settings[index][0]["settings"] = {key: own[key] for key in keys if key in own}
    return sorted(rows, key=lambda row: -(row["age_seconds"] or 0))


def _fill(row: dict[str, Any], path: Path, now: float) -> Settings:
    manifest = read_manifest(path)
    status, created = manifest["status"], _number(manifest.get("created"))
    evaluation = manifest.get("evaluation")
    row |= {
        "status": "killed" if status == "running" and was_killed(path) else status,
        "steps": manifest["steps"],
        "score": _number(evaluation.get("final")) if isinstance(evaluation, dict) else None,
        "age_seconds": created and round(now - created, 3),
        "error": manifest.get("error"),
    }
    settings = read_settings(path, manifest)
    for name in (CONFIG, METRICS) if manifest["steps"] else ():
        if not (path / name).exists():
            raise InputError(f"{path / name} is missing.")
    row |= {"label": settings.values.get("label"), "seed": settings.seed}
    # run.json lags behind the log of a run that is going on or was killed.
    wanted = {"step": "steps", "episode/return_mean": "training_return"}
    wanted |= {} if status == "finished" else {"eval/return_mean": "score"}
    logged = _last_values(path / METRICS, wanted)
    row |= {wanted[name]: value for name, value in logged.items()}
    row["steps"] = max(int(row["steps"]), manifest["steps"])
    return settings


def _last_values(file: Path, names: Collection[str]) -> dict[str, float]:
    """Episodes and evaluations may be rare, so a second look goes further back."""
    found: dict[str, float] = {}
    for size in _TAIL_BYTES:
        lines = _last_lines(file, size)
        for name in set(names) - found.keys():
            key = f'"{name}"'.encode()
            rows = (_parse(x, file) for x in reversed(lines) if key in x or x is lines[-1])
            values = (_number(row.get(name)) for row in rows)
            if (value := next((x for x in values if x is not None), None)) is not None:
                found[name] = value
        if len(found) == len(names):
            break
    return found


def _last_lines(file: Path, size: int) -> list[bytes]:
    try:
        with file.open("rb") as log:
            start = log.seek(max(log.seek(0, os.SEEK_END) - size, 0))
            lines = log.read().split(b"\n")[bool(start) : -1]  # Either end may be half a line.
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    return [line for line in lines if not line.isspace() and line]


def _parse(line: bytes, file: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise InputError(f"{file} is damaged: a line is not a JSON object.")


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None

"""A line for each of many runs. Only `run.json`, the config and the end of a log are read."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrl.analysis.settings import Settings, differing_keys, read_settings
from jaxrl.runs.reader import CONFIG, StoredRun, find_runs, finite_number, was_killed
from jaxrl.support.errors import InputError
from jaxrl.telemetry.logbook import METRICS

_FACTS = ("label", "seed", "status", "steps", "score", "training_return", "age_seconds", "error")


def list_runs(paths: Iterable[Path]) -> list[dict[str, Any]]:
    """The oldest comes first. `settings` has only the keys on which the runs disagree."""
    rows, settings, listed_at = [], [], time.time()
    for path in find_runs(paths, with_remains=True):
        row: dict[str, Any] = {"path": str(path), **dict.fromkeys(_FACTS), "settings": {}}
        rows.append(row)
        try:
            settings.append((row, _read_row(row, StoredRun(path), listed_at)))
        except InputError as error:
            row |= {"status": "damaged", "error": str(error)}
    keys = [key for key in differing_keys(each.values for _, each in settings) if key != "label"]
    for row, each in settings:
        row["settings"] = {key: each.values[key] for key in keys if key in each.values}
    return sorted(rows, key=lambda row: -(row["age_seconds"] or 0))


def _read_row(row: dict[str, Any], run: StoredRun, listed_at: float) -> Settings:
    """Fill in `row` step by step, so that a damaged run keeps the facts that could be read."""
    created, evaluation = finite_number(run.manifest.get("created")), run.manifest.get("evaluation")
    row |= {
        "status": "killed" if run.status == "running" and was_killed(run.path) else run.status,
        "steps": run.steps,
        "score": finite_number(evaluation.get("final")) if isinstance(evaluation, dict) else None,
        "age_seconds": created and round(listed_at - created, 3),
        "error": run.manifest.get("error"),
    }
    settings = read_settings(run)
    for name in (CONFIG, METRICS) if run.steps else ():
        if not (run.path / name).exists():
            raise InputError(f"{run.path / name} is missing.")
    row |= {"label": settings.values.get("label"), "seed": settings.seed}
    # run.json lags behind the log of a run that is going on or was killed.
    wanted = {"step": "steps", "episode/return_mean": "training_return"}
    wanted |= {} if run.status == "finished" else {"eval/return_mean": "score"}
    row |= {wanted[name]: value for name, value in run.last_metrics(wanted).items()}
    row["steps"] = max(int(row["steps"]), run.steps)
    return settings

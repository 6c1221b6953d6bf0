"""Training many runs: several seeds, a grid of settings, or a search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from jaxrl.analysis.run import Run
from jaxrl.config.loading import ConfigSource, config_name, naming
from jaxrl.config.raw import flatten
from jaxrl.studies import outcome
from jaxrl.studies.grid import Point, checked_seeds, grid_points
from jaxrl.studies.search import Space, run_search
from jaxrl.studies.study import Study
from jaxrl.studies.trainer import Extras, StudyTrainer
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError
from jaxrl.telemetry.sink import Sink
from jaxrl.training.plan import Function, checked_run_dir


def sweep(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    seeds: str | Iterable[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    trials: int | None = None,
    trials_at_once: int = 8,
    run_dir: str | PathLike[str] | None = None,
    resume: bool = False,
    env: Any = None,
    network: Any = None,
    algorithm: Any = None,
    optimizer: Any = None,
    sinks: Sequence[Callable[[], Sink]] = (),
    on_episode: Function | Sequence[Function] | None = None,
    on_step: Function | Sequence[Function] | None = None,
) -> list[Run]:
    """Train every point of `grid` with every seed, and return the runs, failed ones included.

    `seeds` is such as `range(10)` or `"0-9"`, and `grid` such as
    `{"algorithm.learning_rate": [1e-3, 1e-2]}`. With `trials`, Optuna searches instead: `grid`
    may then hold ranges such as `"1e-4..1e-1:log"`, and the winner's fresh runs come last.

    The rest is as for `fit`, but that `sinks` holds classes, or functions that make sinks,
    because each run needs its own.
    """
    for name, keys in {"overrides": overrides, "grid": grid}.items():
        if not isinstance(keys, Mapping | None):
            raise InputError(f"{name} must be a mapping from config keys.")
    objects = UserObjects(env, network, algorithm, optimizer)
    changes = flatten(overrides or {}) | naming(objects)
    extras = Extras(objects, sinks, on_episode, on_step)
    search = None if trials is None else (trials, trials_at_once)
    path = checked_run_dir(run_dir, resume)
    return run_study(config, changes, grid or {}, seeds, search, path, resume, extras)


def run_study(
    source: ConfigSource | None,
    overrides: dict[str, Any],
    grid: Mapping[str, Any],
    seeds: str | Iterable[int] | None,
    search: tuple[int, int] | None,
    run_dir: Path | None,
    resume: bool,
    extras: Extras,
) -> list[Run]:
    """`search` is the number of trials, and how many of them train at once."""
    name = config_name(source, str(flatten(overrides).get("env.id", "")))
    with closing(Study(run_dir, name, resume)) as study:
        chosen = study_seeds(study, seeds, overrides)
        if search is None:
            points = grid_points(source, overrides, grid, seeds=len(chosen))
            return train_grid(study, points, chosen, extras)
        return run_search(study, Space(source, overrides, grid), chosen, *search, extras)


def study_seeds(
    study: Study, seeds: str | Iterable[int] | None, overrides: Mapping[str, Any]
) -> list[int]:
    """Those that the study has, and those given. With none, the config's own will do."""
    if seeds is not None and "seed" in overrides:
        raise InputError("seed cannot be set together with seeds. Remove one.")
    earlier = checked_seeds(study.manifest["seeds"]) if study.manifest["seeds"] else []
    if seeds is None and "seed" in overrides:
        seeds = [overrides["seed"]]
    return list(dict.fromkeys(earlier + ([] if seeds is None else checked_seeds(seeds))))


def train_grid(study: Study, points: list[Point], seeds: list[int], extras: Extras) -> list[Run]:
    config = points[0].config
    seeds = study.manifest["seeds"] = seeds or [config.seed]
    study.expect(list(points[0].settings))
    with closing(StudyTrainer(study, extras, config, len(points) * len(seeds))) as trainer:
        results = trainer.train(points, seeds)
    if "console" in config.logging.sinks:
        outcome.show(outcome.table(results) + outcome.findings(results) + outcome.where(study.path))
    outcome.list_failures(results)
    return [run for _, runs in results for run in runs]

"""The commands that train: `jaxrl train`, `jaxrl sweep`, `jaxrl tune` and `jaxrl bench`."""

import math
import shlex
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from jaxrl.cli import cluster
from jaxrl.cli.options import (
    add_config_argument,
    add_overrides,
    add_run_arguments,
    add_task_arguments,
)
from jaxrl.cli.status import raise_terminated
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.messages import say

if TYPE_CHECKING:
    from jaxrl.config.loading import ConfigSource


def add_train_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser, "change a key of the config; if you set env.id, you need no --config")
    add_run_arguments(parser)
    parser.add_argument(
        "--profile", action="store_true", help="write a JAX profiler trace into the run folder"
    )


def run_train(arguments: Namespace) -> int | None:
    return cluster.run(_train, arguments)


def _train(arguments: Namespace) -> int | None:
    from jaxrl.config.loading import config_name, load_config
    from jaxrl.config.parsing import parse_overrides
    from jaxrl.training.fit import train_one
    from jaxrl.training.plan import make_plan

    overrides = parse_overrides(arguments.overrides)
    if arguments.seeds is not None or _resumes_study(arguments):
        return _train_study(arguments, overrides, {}, None)
    source = _config_source(arguments, overrides)
    config = load_config(source, overrides)
    name, resume, profile = config_name(source, config.env.id), arguments.resume, arguments.profile
    train_one(make_plan(config, name, arguments.run_dir, resume=resume, profile=profile))
    return None


def add_sweep_arguments(parser: ArgumentParser) -> None:
    add_overrides(
        parser,
        "the values to try for a key, as in num_observers=16,64; with --trials, also a range, "
        "as in algorithm.learning_rate=1e-4..1e-1:log",
        "KEY=VALUES",
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help="let Optuna choose this many settings to try, instead of a grid",
    )
    parser.add_argument(
        "--trials-at-once",
        type=int,
        default=8,
        metavar="N",
        help="how many trials are chosen and trained together (default: 8)",
    )


def run_sweep(arguments: Namespace) -> int | None:
    return cluster.run(_sweep, arguments)


def _sweep(arguments: Namespace) -> int:
    from jaxrl.config.parsing import parse_grid
    from jaxrl.studies.grid import is_range

    overrides, grid = {}, {}
    for key, values in parse_grid(arguments.overrides).items():
        if len(values) > 1:
            grid[key] = values
        elif is_range(values[0]):
            grid[key] = values[0]
        else:
            overrides[key] = values[0]
    search = None if arguments.trials is None else (arguments.trials, arguments.trials_at_once)
    return _train_study(arguments, overrides, grid, search)


def _train_study(
    arguments: Namespace,
    overrides: dict[str, Any],
    grid: dict[str, Any],
    search: tuple[int, int] | None,
) -> int:
    """For `sweep` and `train --seeds`. `search` is how many trials: in all, and at once."""
    from jaxrl.runs.trust import refuse_unnamed
    from jaxrl.studies.study import Study, stored_points
    from jaxrl.studies.sweep import run_study, study_seeds, train_grid
    from jaxrl.studies.trainer import Extras
    from jaxrl.training.plan import checked_run_dir

    run_dir = checked_run_dir(arguments.run_dir, arguments.resume)
    extras, seeds = Extras(profile=getattr(arguments, "profile", False)), arguments.seeds
    is_repeated = bool(grid or search) and "env.id" in overrides
    if arguments.config is None and not is_repeated and _resumes_study(arguments):
        with closing(Study(run_dir, "", resume=True)) as study:
            if grid or search or study.manifest["search"] or not study.manifest["points"]:
                raise InputError(
                    "To go on with a search, or to change a grid, repeat the study's whole "
                    "command with --resume."
                )
            for point in stored_points(study.manifest, {}):
                refuse_unnamed(point.config, overrides, "repeat the study's command with --resume")
            points = stored_points(study.manifest, overrides)
            runs = train_grid(study, points, study_seeds(study, seeds, overrides), extras)
    else:
        source = _config_source(arguments, overrides)
        runs = run_study(source, overrides, grid, seeds, search, run_dir, arguments.resume, extras)
    return int(any(run.summary["status"] != "finished" for run in runs))


def _resumes_study(arguments: Namespace) -> bool:
    from jaxrl.runs.reader import holds_study

    return bool(
        arguments.resume and arguments.run_dir and holds_study(arguments.run_dir.expanduser())
    )


def _config_source(arguments: Namespace, overrides: Mapping[str, Any]) -> "ConfigSource | None":
    """`--config`, or else the config of the run to resume. With `env.id`, none is needed."""
    from jaxrl.config.raw import flatten
    from jaxrl.runs.reader import CONFIG, StoredRun
    from jaxrl.runs.trust import refuse_unnamed

    if arguments.config is not None:
        return arguments.config
    folder = arguments.run_dir.expanduser() if arguments.resume and arguments.run_dir else None
    changed = flatten(overrides)
    if "env.id" in changed and not (folder and (folder / CONFIG).exists()):
        return None
    if folder is None:
        raise InputError(
            "Say what to train, as in --config cartpole or env.id=gymnasium:Acrobot-v1. "
            "`jaxrl presets` lists the configs."
        )
    config = StoredRun(folder).config
    refuse_unnamed(
        config, overrides, f"add --config {shlex.quote(str(arguments.run_dir / CONFIG))}"
    )
    return config


def add_tune_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser, "set a key, which is then not tuned; with env.id, you need no --config")
    add_task_arguments(parser)
    parser.add_argument(
        "--minutes", type=float, default=10, help="how long it may take in all (default: 10)"
    )


def run_tune(arguments: Namespace) -> None:
    from jaxrl.config.parsing import parse_overrides
    from jaxrl.config.raw import flatten
    from jaxrl.studies.tune import tune

    overrides = parse_overrides(arguments.overrides)
    if arguments.config is None and "env.id" not in flatten(overrides):
        raise InputError(
            "Say what to tune, as in env.id=gymnasium:Acrobot-v1 or --config my.yaml. To go on, "
            "repeat the whole command with --run-dir and --resume."
        )
    where = {"run_dir": arguments.run_dir, "resume": arguments.resume}
    tune(arguments.config, overrides, minutes=arguments.minutes, **where)


def add_bench_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser, "change a key, as in network.hidden=[256,256]")
    add_config_argument(parser, required=True)
    parser.add_argument(
        "--observers",
        default="64,1024,16384",
        help="the numbers of observers to try (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=5,
        help="how long to time training at each number (default: 5)",
    )


def run_bench(arguments: Namespace) -> None:
    from jaxrl.config.loading import load_config
    from jaxrl.config.parsing import parse_overrides
    from jaxrl.studies.bench import fastest, run_trial, sized, table

    if not 0 < arguments.seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, and is {arguments.seconds:g}.")
    overrides = parse_overrides(arguments.overrides)
    if "num_observers" in overrides:
        raise InputError("Give the sizes with --observers, in place of num_observers.")
    config = load_config(arguments.config, overrides)
    configs = [sized(config, observers) for observers in _sizes(arguments.observers)]

    trials = []
    earlier_handler = signal.signal(signal.SIGTERM, raise_terminated)  # So a trial is cleared up.
    try:
        for config in configs:
            say(f"Measuring num_observers={config.num_observers}.")
            trials.append(run_trial(config, arguments.seconds))
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
        if trials:
            print(*table(trials), sep="\n", flush=True)
    best = fastest(trials)
    if all(trial.refused for trial in trials):
        raise InputError(f"None of these sizes can train. {trials[0].detail}")
    if best is None:
        raise TrainingError("None of these sizes could train.")
    print(f"Fastest: num_observers={best.observers}, at {best.steps_per_second:,.0f} steps/s.")


def _sizes(text: str) -> list[int]:
    try:
        sizes = sorted({int(part) for part in text.split(",")})
    except ValueError:
        sizes = []
    if not sizes or sizes[0] < 1:
        raise InputError(f"--observers takes positive whole numbers, as in 64,1024; got {text!r}.")
    return sizes

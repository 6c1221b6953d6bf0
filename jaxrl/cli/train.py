"""`jaxrl train`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.cli import together
from jaxrl.errors import InputError

if TYPE_CHECKING:
    from jaxrl.config.loading import ConfigSource
    from jaxrl.config.schema import Config


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="PRESET|FILE", help="`jaxrl presets` lists the presets")
    parser.add_argument("--run-dir", type=Path, help="default: the next free runs/<name>-001")
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in --run-dir, or start it"
    )
    parser.add_argument("--seeds", help="train several seeds together, as in 0-19 or 1,5,7")
    together.add_arguments(parser)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as algorithm.gamma=0.98"
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--profile", action="store_true", help="write a JAX profiler trace into the run folder"
    )


def run(arguments: Namespace) -> int | None:
    return together.run(_train, arguments)


def _train(arguments: Namespace) -> int | None:
    from jaxrl.config.loading import config_name, load_config, parse_overrides
    from jaxrl.telemetry.sinks.registry import prepare_sinks
    from jaxrl.training.callbacks import gather_callbacks
    from jaxrl.training.fit import checked_run_dir, train_one
    from jaxrl.training.plan import Plan

    overrides = parse_overrides(arguments.overrides)
    if arguments.seeds is not None or _resumes_study(arguments):
        return train_study(arguments, overrides, {}, None)
    source = config_source(arguments)
    config = load_config(source, overrides)
    plan = Plan(
        config,
        checked_run_dir(arguments.run_dir, arguments.resume),
        config_name(source),
        prepare_sinks(config.logging),
        gather_callbacks(config.callbacks),
    )
    train_one(plan, resume=arguments.resume, profile=arguments.profile)
    return None


def train_study(
    arguments: Namespace,
    overrides: dict[str, Any],
    grid: dict[str, Any],
    search: tuple[int, int] | None,
) -> int:
    from jaxrl.experiments.study import Study, stored_points
    from jaxrl.experiments.sweep import run_study, study_seeds, train_grid
    from jaxrl.experiments.trainer import Extras
    from jaxrl.training.fit import checked_run_dir

    run_dir = checked_run_dir(arguments.run_dir, arguments.resume)
    extras, seeds = Extras(profile=getattr(arguments, "profile", False)), arguments.seeds
    if arguments.config is None and _resumes_study(arguments):
        with closing(Study(run_dir, "", resume=True)) as study:
            if grid or search or study.manifest["search"] or not study.manifest["points"]:
                raise InputError("To go on with a search, or to change a grid, add --config.")
            points = stored_points(study.manifest, overrides)
            for point in points:
                _refuse_named_code(point.config, "repeat the study's command with --resume")
            runs = train_grid(study, points, study_seeds(study, seeds, overrides), extras)
    else:
        source = config_source(arguments)
        runs = run_study(source, overrides, grid, seeds, search, run_dir, arguments.resume, extras)
    return int(any(run.summary["status"] != "finished" for run in runs))


def config_source(arguments: Namespace) -> "ConfigSource":
    """`--config`, or when resuming without it, the run's own config."""
    from jaxrl.runs.folder import CONFIG
    from jaxrl.runs.stored_config import stored_config

    if arguments.config is not None:
        return arguments.config
    if not (arguments.resume and arguments.run_dir):
        raise InputError("Say what to train, as in --config cartpole. `jaxrl presets` lists more.")
    config = stored_config(arguments.run_dir.expanduser())
    _refuse_named_code(config, f"add --config {arguments.run_dir / CONFIG}")
    return config


def _resumes_study(arguments: Namespace) -> bool:
    from jaxrl.experiments.study import holds_study

    return bool(
        arguments.resume and arguments.run_dir and holds_study(arguments.run_dir.expanduser())
    )


def _refuse_named_code(config: "Config", remedy: str) -> None:
    from jaxrl.runs.stored_config import named_code

    for key, name in named_code(config).items():
        raise InputError(
            f"This run's {key} is {name!r}, and importing a module runs its code. "
            f"If you trust it, {remedy}."
        )

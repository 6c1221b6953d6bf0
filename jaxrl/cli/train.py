"""`jaxrl train`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.errors import InputError

if TYPE_CHECKING:
    from jaxrl.config.loading import ConfigSource


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="PRESET|FILE", help="`jaxrl presets` lists the presets")
    parser.add_argument("--run-dir", type=Path, help="default: the next free runs/<name>-001")
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in --run-dir, or start it"
    )
    parser.add_argument("--seeds", help="train several seeds together, as in 0-19 or 1,5,7")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as algorithm.gamma=0.98"
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--profile", action="store_true", help="write a JAX profiler trace into the run folder"
    )


def run(arguments: Namespace) -> int | None:
    from jaxrl.config.loading import config_name, load_config, parse_overrides
    from jaxrl.telemetry.sinks.registry import prepare_sinks
    from jaxrl.training.callbacks import gather_callbacks
    from jaxrl.training.fit import checked_run_dir, train_one
    from jaxrl.training.plan import Plan

    source = config_source(arguments)
    config = load_config(source, parse_overrides(arguments.overrides))
    plan = Plan(
        config,
        checked_run_dir(arguments.run_dir, arguments.resume),
        config_name(source),
        prepare_sinks(config.logging),
        gather_callbacks(config.callbacks),
    )
    train_one(plan, resume=arguments.resume, profile=arguments.profile)
    return None


def config_source(arguments: Namespace) -> "ConfigSource":
    """`--config`, or when resuming without it, the run's own config."""
    from jaxrl.runs.folder import CONFIG
    from jaxrl.runs.stored_config import named_code, stored_config

    if arguments.config is not None:
        return arguments.config
    if not (arguments.resume and arguments.run_dir):
        raise InputError("Say what to train, as in --config cartpole. `jaxrl presets` lists more.")
    config = stored_config(arguments.run_dir)
    for key, name in named_code(config).items():
        raise InputError(
            f"This run's {key} is {name!r}, and importing a module runs its code. "
            f"If you trust it, add --config {arguments.run_dir / CONFIG}."
        )
    return config

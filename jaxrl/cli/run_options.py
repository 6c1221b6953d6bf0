"""The options that say what to train and where, which several commands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.cli import cluster
from jaxrl.errors import InputError

if TYPE_CHECKING:
    from jaxrl.config.loading import ConfigSource
    from jaxrl.config.schema import Config


def add_config_argument(parser: ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="PRESET|FILE",
        help="`jaxrl presets` lists the presets",
    )


def add_run_arguments(parser: ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="default: the next free runs/<name>-001"
    )
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in --run-dir, or start it"
    )
    parser.add_argument("--seeds", help="train several seeds together, as in 0-19 or 1,5,7")
    cluster.add_arguments(parser)


def config_source(arguments: Namespace) -> "ConfigSource":
    """`--config`, or when resuming without it, the run's own config."""
    from jaxrl.runs.folder import CONFIG
    from jaxrl.runs.stored_config import stored_config

    if arguments.config is not None:
        return arguments.config
    if not (arguments.resume and arguments.run_dir):
        raise InputError("Say what to train, as in --config cartpole. `jaxrl presets` lists more.")
    config = stored_config(arguments.run_dir.expanduser())
    refuse_named_code(config, f"add --config {arguments.run_dir / CONFIG}")
    return config


def refuse_named_code(config: "Config", remedy: str) -> None:
    from jaxrl.runs.stored_config import named_code

    for key, name in named_code(config).items():
        raise InputError(
            f"This run's {key} is {name!r}, and importing a module runs its code. "
            f"If you trust it, {remedy}."
        )

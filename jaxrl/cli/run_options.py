"""The options that say what to train and where, which several commands share."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.cli import cluster
from jaxrl.support.errors import InputError

if TYPE_CHECKING:
    from jaxrl.config.loading import ConfigSource


def add_config_argument(parser: ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="PRESET|FILE",
        help="a YAML or JSON file, or a name that `jaxrl presets` lists",
    )


def add_run_arguments(parser: ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="where to write the run (default: a new folder such as runs/cartpole-001)",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="continue the run in --run-dir, or start it if there is none",
    )
    parser.add_argument(
        "--seeds", help="train one run for each of these seeds, as in 0-19 or 1,5,7"
    )
    cluster.add_arguments(parser)


def config_source(arguments: Namespace, overrides: Mapping[str, Any]) -> "ConfigSource":
    """`--config`, or else the config of the run to resume, or else defaults for `env.id`."""
    from jaxrl.config.raw import flatten
    from jaxrl.runs.reader import CONFIG, StoredRun
    from jaxrl.runs.trust import refuse_unnamed

    if arguments.config is not None:
        return arguments.config
    folder = arguments.run_dir.expanduser() if arguments.resume and arguments.run_dir else None
    changed = flatten(overrides)
    if "env.id" in changed and not (folder and (folder / CONFIG).exists()):
        from jaxrl.cli.defaults import default_config

        return default_config(overrides)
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

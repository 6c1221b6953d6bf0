"""The options that several commands share."""

from argparse import ArgumentParser
from pathlib import Path

from jaxrl.cli import cluster


def add_overrides(parser: ArgumentParser, help: str, metavar: str = "KEY=VALUE") -> None:
    parser.add_argument("overrides", nargs="*", metavar=metavar, help=help)


def add_config_argument(parser: ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="PRESET|FILE",
        help="a YAML or JSON file, or a name that `jaxrl presets` lists",
    )


def add_task_arguments(parser: ArgumentParser) -> None:
    """What to train, and where."""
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


def add_run_arguments(parser: ArgumentParser) -> None:
    add_task_arguments(parser)
    parser.add_argument(
        "--seeds", help="train one run for each of these seeds, as in 0-19 or 1,5,7"
    )
    cluster.add_arguments(parser)

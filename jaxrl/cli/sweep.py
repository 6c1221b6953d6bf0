"""`jaxrl sweep`."""

from argparse import ArgumentParser, Namespace

from jaxrl.cli import cluster
from jaxrl.cli.run_options import add_run_arguments
from jaxrl.cli.study import train_study


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="KEY=VALUES",
        help="the values to try for a key, as in num_observers=16,64; with --trials, also a range, "
        "as in algorithm.learning_rate=1e-4..1e-1:log",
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


def run(arguments: Namespace) -> int | None:
    return cluster.run(_sweep, arguments)


def _sweep(arguments: Namespace) -> int:
    from jaxrl.config.parsing import parse_grid
    from jaxrl.studies.grid import is_range

    overrides, grid = {}, {}
    for key, values in parse_grid(arguments.settings).items():
        if len(values) > 1:
            grid[key] = values
        elif is_range(values[0]):
            grid[key] = values[0]
        else:
            overrides[key] = values[0]
    search = None if arguments.trials is None else (arguments.trials, arguments.trials_at_once)
    return train_study(arguments, overrides, grid, search)

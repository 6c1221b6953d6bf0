"""`jaxrl bench`."""

import math
import signal
from argparse import ArgumentParser, Namespace

from jaxrl.cli.run_options import add_config_argument
from jaxrl.cli.status import raise_terminated
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.messages import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="change a key, as in network.hidden=[256,256]",
    )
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


def run(arguments: Namespace) -> None:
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

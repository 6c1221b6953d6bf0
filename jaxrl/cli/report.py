"""`jaxrl report`: compare runs in plots, tables and one HTML page."""

import argparse
from pathlib import Path

from jaxrl.support.errors import InputError
from jaxrl.support.messages import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUNS", help="run folders, or folders of them such as a sweep's"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report"),
        metavar="DIR",
        help="where to write the report (default: %(default)s)",
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="also draw this metric, such as train/kl; repeat the option for more",
    )
    parser.add_argument(
        "--reference",
        action="append",
        default=[],
        metavar="ENV=LOW,HIGH",
        help="the returns that count as 0 and 1 in the aggregate, such as CartPole-v1=22,500; "
        "repeat the option for each environment",
    )


def run(arguments: argparse.Namespace) -> None:
    from jaxrl.analysis.report import report

    reference = _read_reference(arguments.reference)
    written = report(
        arguments.runs, arguments.output, metrics=arguments.metric, reference=reference
    )
    show(repr(written))


def _read_reference(options: list[str]) -> dict[str, tuple[float, float]]:
    reference = {}
    for option in options:
        try:
            env, ends = option.rsplit("=", 1)
            low, high = map(float, ends.split(","))
        except ValueError:
            example = "ENV=LOW,HIGH, such as CartPole-v1=22,500"
            raise InputError(f"--reference: expected {example}, but got {option!r:.80}.") from None
        if env in reference:
            raise InputError(f"--reference: {env} is given twice.")
        reference[env] = low, high
    return reference

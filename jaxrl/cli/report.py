"""`jaxrl report`: compare runs in plots, tables and one HTML page."""

import argparse
import sys
from pathlib import Path

from jaxrl.messages import warn

_WARNINGS_SHOWN = 10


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


def run(arguments: argparse.Namespace) -> None:
    from jaxrl.experiments.report.formats import to_markdown
    from jaxrl.experiments.report.notes import problems
    from jaxrl.experiments.report.tables import score_tables
    from jaxrl.experiments.report.text import printable
    from jaxrl.experiments.report.writing import PAGE, write_report

    groups = write_report(arguments.runs, arguments.output)
    warnings = problems(groups)
    for warning in warnings[:_WARNINGS_SHOWN]:
        warn(printable(warning))
    if len(warnings) > _WARNINGS_SHOWN:
        warn(f"The report lists {len(warnings) - _WARNINGS_SHOWN} more.")
    table = to_markdown(score_tables(groups)[0])
    table = table.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    text = f"{table}\nReport: {printable(str(arguments.output / PAGE))}"
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))

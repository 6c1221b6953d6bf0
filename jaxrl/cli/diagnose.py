"""`jaxrl diagnose RUN`."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from jaxrl.support.errors import InputError
from jaxrl.support.messages import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="RUN", help="a run folder, or a folder that holds runs"
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a list of {code, step, evidence, advice}; in a study, each also names its run",
    )


def run(arguments: Namespace) -> int:
    from jaxrl.analysis.diagnosis import diagnose
    from jaxrl.runs.reader import StoredRun, find_runs

    root = arguments.run.expanduser()
    paths, found, unread = find_runs([root]), [], 0
    is_study = paths != [root]
    for path in paths:
        try:
            if (stored := StoredRun(path)).is_from_logger:
                say(f"{path} was written by jaxrl.Logger, so there is no agent to diagnose.")
            found += [(path, finding) for finding in diagnose(stored)]
        except InputError as error:  # One damaged run does not hide the rest of a study.
            if not is_study:
                raise
            say(f"error: {error}")
            unread += 1
    if arguments.json:
        rows = [asdict(each) | ({"run": str(path)} if is_study else {}) for path, each in found]
        print(json.dumps(rows, indent=2))
    else:
        for path, finding in found:
            print(f"{path}: {finding}" if is_study else finding)
        if not found and unread < len(paths):
            print("No findings.")
    return 2 if unread else 0

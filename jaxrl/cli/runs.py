"""The commands that read runs' logs: `jaxrl ls`, `diagnose`, `report` and `sync`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from jaxrl.cli.options import add_overrides
from jaxrl.support.errors import InputError
from jaxrl.support.messages import say, show, table

_MOST_KEYS = 6
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def add_ls_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="where to look for runs (default: runs, or the current folder if there is none)",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")


def run_ls(arguments: Namespace) -> None:
    from jaxrl.analysis.listing import list_runs

    folders = arguments.folders or [Path("runs") if Path("runs").is_dir() else Path()]
    rows = list_runs(folders)
    if arguments.json:
        print(json.dumps(rows, default=str))
    elif rows:
        show("\n".join(_runs_table(rows)))
    else:
        say(f"There are no runs in {', '.join(map(str, folders))}.")


def _runs_table(rows: list[dict[str, Any]]) -> list[str]:
    from jaxrl.analysis.settings import name_settings

    sound = [row for row in rows if row["status"] != "damaged"]
    named = name_settings([row["settings"] for row in sound], _MOST_KEYS)
    names = {row["path"]: name for row, name in zip(sound, named, strict=True)}
    cells = [
        [
            row["path"],
            str(row["label"] or ""),
            row["status"],
            "" if row["seed"] is None else str(row["seed"]),
            "" if row["steps"] is None else f"{row['steps']:,}",
            _score(row),
            _age(row["age_seconds"]),
            names.get(row["path"], row["error"]),
        ]
        for row in rows
    ]
    header = ["Run", "Label", "Status", "Seed", "Steps", "Score", "Age", "Settings"]
    return table(header, cells, "<<<>>>><")


def _score(row: dict[str, Any]) -> str:
    if row["score"] is not None:
        return f"{row['score']:.5g}"
    return "" if row["training_return"] is None else f"{row['training_return']:.5g} (training)"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{max(seconds, 0) // size:.0f} {unit}"


def add_diagnose_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="RUN", help="a run folder, or a folder that holds runs"
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a list of {code, step, evidence, advice}; in a study, each also names its run",
    )


def run_diagnose(arguments: Namespace) -> int:
    from dataclasses import asdict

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


def add_report_arguments(parser: ArgumentParser) -> None:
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


def run_report(arguments: Namespace) -> None:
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


def add_sync_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a study's folder")
    parser.add_argument(
        "--to",
        action="append",
        required=True,
        metavar="SINK",
        help="where to send it: tensorboard, wandb, mlflow, trackio, a registered name or "
        "my_module:MySink; repeat the option for more",
    )
    add_overrides(parser, "options for the sinks, such as logging.wandb.project=demo")


def run_sync(arguments: Namespace) -> int:
    from jaxrl.config.parsing import parse_overrides
    from jaxrl.runs.sync import runs_to_sync, sync_run

    overrides = parse_overrides(arguments.overrides)
    sinks = [name.strip() for names in arguments.to for name in names.split(",")]
    refusals: dict[str, None] = {}
    paths, sent = runs_to_sync(arguments.run.expanduser()), 0
    attempted = False
    for path in paths:
        try:
            losses = sync_run(path, sinks, overrides)
        except InputError as error:  # One bad member does not hold back the rest of a study.
            refusals[str(error)] = None
            continue
        attempted = True
        for loss in losses:
            say(loss)
        if not losses:
            sent += 1
            print(f"Sent {path} to {', '.join(sinks)}.")
    if not attempted:
        raise InputError("\n".join(refusals))
    for refusal in refusals:
        say(f"error: {refusal}")
    return 0 if sent == len(paths) else 1

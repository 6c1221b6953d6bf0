"""`jaxrl ls`: list runs."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from jaxrl.support.messages import printable, say, show

_MOST_KEYS = 6
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="where to look for runs (default: runs, or the current folder if there is none)",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")


def run(arguments: Namespace) -> None:
    from jaxrl.analysis.listing import list_runs

    folders = arguments.folders or [Path("runs") if Path("runs").is_dir() else Path()]
    rows = list_runs(folders)
    if arguments.json:
        print(json.dumps(rows, default=str))
    elif rows:
        show("\n".join(_table(rows)))
    else:
        say(f"There are no runs in {', '.join(map(str, folders))}.")


def _table(rows: list[dict[str, Any]]) -> list[str]:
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
    columns = []
    for align, *column in zip("<<<>>>><", header, *cells, strict=True):
        if any(column[1:]):
            column = list(map(printable, column))
            width = max(map(len, column))
            columns.append([f"{cell:{align}{width}}" for cell in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _score(row: dict[str, Any]) -> str:
    if row["score"] is not None:
        return f"{row['score']:.5g}"
    return "" if row["training_return"] is None else f"{row['training_return']:.5g} (training)"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{max(seconds, 0) // size:.0f} {unit}"

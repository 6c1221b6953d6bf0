"""A run's logs as DataFrames. The run may be going on, or may have been killed mid-line."""

import io
import json
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from jaxrl.runs.folder import holds_run, read_manifest
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn

_EPISODE_COLUMNS = {
    "step": "int64",
    "update": "int64",
    "observer": "int64",
    "episode": "int64",
    "return": "float64",
    "length": "int64",
    "terminated": "bool",
    "truncated": "bool",
}


def read_episodes(path: str | PathLike[str]) -> pd.DataFrame:
    """Return a row for each finished episode of the run in the folder `path`."""
    file = Path(path, "episodes.csv")
    text = _whole_lines(file)
    if not text:
        return _empty(_EPISODE_COLUMNS)
    try:
        table = pd.read_csv(io.BytesIO(text), dtype=_EPISODE_COLUMNS, index_col=False)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8. Save it as CSV UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged: {str(error).strip()}") from error
    if missing := [name for name in _EPISODE_COLUMNS if name not in table]:
        raise InputError(
            f"{file} has no column {missing[0]!r}: its header begins {table.columns[0]!r:.40}. If "
            "a spreadsheet saved it with semicolons or tabs, save it again with commas."
        )
    return table.drop(columns="Unnamed: 0", errors="ignore")  # The index that pandas saves.


def read_metrics(path: str | PathLike[str]) -> pd.DataFrame:
    """Return a row for each logging window. A metric that a window lacks is NaN."""
    axes = {"step": "int64", "update": "int64", "time": "float64"}
    return _read_json_lines(Path(path, "metrics.jsonl"), axes)


def read_system(path: str | PathLike[str]) -> pd.DataFrame:
    """Return a row for each sample of the GPUs and the host."""
    return _read_json_lines(Path(path, "system.jsonl"), {"time": "float64", "step": "int64"})


def _read_json_lines(file: Path, axes: dict[str, str]) -> pd.DataFrame:
    lines = enumerate(_whole_lines(file).splitlines(), start=1)
    rows = [_parse_row(line, file, number) for number, line in lines if line.strip()]
    if not rows:
        return _empty(axes)
    table = pd.DataFrame(rows)
    if not axes.keys() & set(table):
        raise InputError(f"{file} is damaged: its rows have no step or time.")
    only_null = table.columns[table.isna().all()]
    return table.astype(dict.fromkeys(only_null, "float64")) if len(only_null) else table


def _parse_row(line: bytes, file: Path, number: int) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise InputError(f"{file} is damaged: line {number} is not a JSON object.")
    return row


def _whole_lines(file: Path) -> bytes:
    """A last line with no newline is still being written, even if it happens to parse."""
    try:
        text = file.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and file.parent.is_dir():
            return b""
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    whole = text.rfind(b"\n") + 1
    if b"\r" in text[whole:-1] and not whole:
        raise InputError(f"{file} has old Mac line ends. Save it with ordinary ones.")
    if (
        text[whole:].strip(b"\0 ")
        and holds_run(file.parent)
        and read_manifest(file.parent)["status"] != "running"
    ):
        warn(f"The last line of {file} has no line end, so it may be cut short and is left out.")
    return text[:whole]


def _empty(columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in columns.items()})

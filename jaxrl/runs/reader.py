"""The one reader of run folders.

A folder is only data: nothing that it names is imported, and no variable is read. What an earlier
release stored is migrated here, so callers see today's format. The run may still be training, or
may have been killed in the middle of a line.
"""

import io
import json
import math
import os
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic_core import from_json

from jaxrl.config.loading import load_config
from jaxrl.config.parsing import read_file, read_stored
from jaxrl.config.schema import Config
from jaxrl.runs.migration import (
    upgraded_config,
    upgraded_manifest,
    upgraded_plain_config,
    upgraded_study,
)
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn
from jaxrl.telemetry.logbook import EPISODE_COLUMNS, EPISODES, METRICS, SYSTEM

if TYPE_CHECKING:
    from jaxtyping import Float
    from pandas import DataFrame

FORMAT_VERSION = 2
MANIFEST = "run.json"
CONFIG = "config.yaml"
STUDY = "study.json"
WINNER = "winner.yaml"

_MANIFEST_KINDS = {
    "id": str,
    "name": str,
    "status": str,
    "steps": int,
    "solved_at_step": int | None,
}
_STUDY_KINDS: dict[str, Any] = {
    "id": str,
    "name": str,
    "seeds": list,
    "varied": list,
    "search": dict | None,
    "trials": list,
}
_LARGEST_MANIFEST = 10_000_000
# The columns that every row of a log has.
_AXES = {
    METRICS: {"step": "int64", "update": "int64", "time": "float64"},
    SYSTEM: {"time": "float64", "step": "int64"},
}
# Episodes and evaluations may be rare, so a second look for the last one goes further back.
_TAIL_BYTES = (16_384, 1_048_576)


class StoredRun:
    """A run folder at one moment. The manifest is read at once, and each other file on first use.

    Make another to see what the run has written since. The process that trains a run may pass the
    `manifest` and `config` that it holds, which are newer than the files.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        manifest: Mapping[str, Any] | None = None,
        config: Config | None = None,
    ) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path) if manifest is None else dict(manifest)
        if config is not None:
            self.config = config
        self.status: str = self.manifest["status"]
        self.steps: int = self.manifest["steps"]
        """It lags behind the logs of a run that is still training or was killed."""
        self.solved_at_step: int | None = self.manifest["solved_at_step"]
        self.is_from_logger: bool = self.manifest.get("kind") == "logger"
        """Whether `jaxrl.Logger` wrote it, so that its config is the user's own data."""

    @cached_property
    def config(self) -> Config:
        if self.is_from_logger:
            raise InputError(f"{self.path} was written by jaxrl.Logger: it has logs, but no agent.")
        upgrade = partial(upgraded_config, manifest=self.manifest)
        with suppress(InputError):
            return load_config(upgrade(self._parsed_config), imports=False)
        # Given the file itself, the loader names the line that is wrong.
        return load_config(self.path / CONFIG, imports=False, upgrade=upgrade)

    @cached_property
    def plain_config(self) -> dict[str, Any]:
        """The config as unchecked data, with no secret, for showing and sending."""
        config = json.loads(json.dumps(self._parsed_config))  # A copy, whose keys are plain text.
        return upgraded_plain_config(config, self.manifest)

    @cached_property
    def metrics(self) -> "Log":
        """A row for each logging window."""
        return self._read_log(METRICS)

    @cached_property
    def system(self) -> "Log":
        """A row for each sample of the GPUs and the host."""
        return self._read_log(SYSTEM)

    def episodes(self) -> "DataFrame":
        """A row for each finished episode."""
        import pandas as pd

        file = self.path / EPISODES
        types = {name: np.dtype(kind).name for name, kind in EPISODE_COLUMNS.items()}
        types["return"] = "float64"
        if not (text := self._whole_lines(file)):
            return _empty_frame(types)
        try:
            table = pd.read_csv(io.BytesIO(text), dtype=types, index_col=False)
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8. Save it as CSV UTF-8.") from None
        except ValueError as error:
            raise InputError(f"{file} is damaged: {str(error).strip()}") from error
        if missing := [name for name in types if name not in table]:
            raise InputError(
                f"{file} has no column {missing[0]!r}: its header begins {table.columns[0]!r:.40}. "
                "If a spreadsheet saved it with semicolons or tabs, save it again with commas."
            )
        return table.drop(columns="Unnamed: 0", errors="ignore")  # The index that pandas saves.

    def last_metrics(self, names: Collection[str]) -> dict[str, float]:
        """The last finite value of each, where the end of the log has one. The rest is not read."""
        file = self.path / METRICS
        found: dict[str, float] = {}
        for size in _TAIL_BYTES:
            lines = _last_lines(file, size)
            for name in set(names) - found.keys():
                key = f'"{name}"'.encode()
                # The last line is always parsed, so that a damaged log is noticed.
                rows = (_parse_row(x, file) for x in reversed(lines) if key in x or x is lines[-1])
                values = (finite_number(row.get(name)) for row in rows)
                if (value := next((x for x in values if x is not None), None)) is not None:
                    found[name] = value
            if len(found) == len(names):
                break
        return found

    @cached_property
    def _parsed_config(self) -> dict[str, Any]:
        """Ours is read as `jaxrl train` would read it, because a user may have edited it."""
        file = self.path / CONFIG
        config = read_stored(file) if self.is_from_logger else read_file(file)[0]
        if not isinstance(config, dict):
            raise InputError(f"{file} does not hold a config.")
        return config

    def _read_log(self, name: str) -> "Log":
        file = self.path / name
        lines = enumerate(self._whole_lines(file).splitlines(), start=1)
        rows = [_parse_row(line, file, number) for number, line in lines if line.strip()]
        if rows and not any(axis in row for row in rows for axis in _AXES[name]):
            raise InputError(f"{file} is damaged: its rows have no step or time.")
        return Log(rows, file)

    def _whole_lines(self, file: Path) -> bytes:
        """A last line with no newline is still being written, even if it happens to parse."""
        text = _read_end(file)[1]
        length = text.rfind(b"\n") + 1
        if not length and b"\r" in text[:-1]:
            raise InputError(f"{file} has old Mac line ends. Save it with ordinary ones.")
        if text[length:].strip(b"\0 ") and self.status != "running":
            warn(
                f"The last line of {file} has no line end, so it may be cut short and is left out."
            )
        return text[:length]


class Log:
    """The rows of `metrics.jsonl` or `system.jsonl`, to be read by column.

    It needs no pandas, which takes longer to import than a short run takes to train.
    """

    def __init__(self, rows: list[dict[str, Any]], file: Path) -> None:
        self.rows, self.file = rows, file
        self._columns: dict[str, Float[np.ndarray, " row"]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> "Float[np.ndarray, ' row']":
        """What a row lacks is NaN, for which every comparison is false."""
        if name not in self._columns:
            try:
                column = np.array([row.get(name, math.nan) for row in self.rows], float)
            except (TypeError, ValueError, OverflowError):
                column = None
            if column is None or column.ndim != 1:
                raise InputError(f"{self.file} is damaged: a row's {name} is not a number.")
            self._columns[name] = column
        return self._columns[name]

    def lenient(self, name: str) -> "Float[np.ndarray, ' row']":
        """The column, with NaN for a value that is not a number, where indexing would raise."""
        try:
            return self[name]
        except InputError:
            return np.array([finite_number(row.get(name)) for row in self.rows], float)

    @cached_property
    def names(self) -> list[str]:
        """Of the columns, in the order in which they first appear."""
        return list(dict.fromkeys(chain.from_iterable(self.rows)))

    def frame(self) -> "DataFrame":
        import pandas as pd

        if not self.rows:
            return _empty_frame(_AXES[self.file.name])
        table = pd.DataFrame(self.rows)
        only_null = table.columns[table.isna().all()]
        return table.astype(dict.fromkeys(only_null, "float64")) if len(only_null) else table


def finite_number(value: Any) -> float | None:
    """A number from a stored file, or None for whatever else is in its place."""
    return value if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


def _parse_row(line: bytes, file: Path, number: int | None = None) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(row := from_json(line.removeprefix(BOM_UTF8)), dict):
            return row
    where = f"line {number}" if number else "a line"
    raise InputError(f"{file} is damaged: {where} is not a JSON object.")


def _read_end(file: Path, size: float = math.inf) -> tuple[int, bytes]:
    """Where a log's last `size` bytes start, and those bytes. A log not yet written is empty."""
    try:
        with file.open("rb") as log:
            return log.seek(int(max(log.seek(0, os.SEEK_END) - size, 0))), log.read()
    except FileNotFoundError:
        return 0, b""
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def _last_lines(file: Path, size: int) -> list[bytes]:
    start, text = _read_end(file, size)
    lines = text.split(b"\n")[bool(start) : -1]  # Either end may be half a line.
    return [line for line in lines if line.strip()]


def _empty_frame(types: Mapping[str, str]) -> "DataFrame":
    import pandas as pd

    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in types.items()})


def holds_run(path: Path) -> bool:
    return (Path(path) / MANIFEST).is_file()


def read_manifest(path: Path) -> dict[str, Any]:
    path = Path(path)
    try:
        if (path / MANIFEST).stat().st_size > _LARGEST_MANIFEST:
            raise ValueError("it is over 10 MB")
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if (path / STUDY).exists():
            raise InputError(f"{path} is a study. Name one of the runs inside it.") from None
        cause = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
        raise InputError(f"{path} is not a run: {cause}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path / MANIFEST}: {error}. Put back a sound copy."
        ) from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a run: its {MANIFEST} has no format_version.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this"
            " jaxrl knows. Upgrade jaxrl to open it."
        )
    for key, kind in _MANIFEST_KINDS.items():
        if not isinstance(manifest.get(key, ...), kind):  # type: ignore[arg-type]
            raise InputError(f"{path / MANIFEST} has no proper {key!r}. Put back a sound copy.")
    if not re.fullmatch(r"[\w-]{0,64}", manifest["id"]):  # Sinks name files after it.
        raise InputError(f"{path / MANIFEST} has no proper 'id'. Put back a sound copy.")
    return upgraded_manifest(manifest)


def holds_study(path: Path) -> bool:
    return os.path.isfile(path / STUDY)  # noqa: PTH113 (Path.is_file raises on a very long name)


def read_study(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / STUDY).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError("it has a newer format than this jaxrl knows. Upgrade jaxrl")
        if not all(isinstance(manifest[key], kind) for key, kind in _STUDY_KINDS.items()):
            raise ValueError("it is damaged")
        for entry in manifest["points"]:
            folder, _, _ = entry["folder"], dict(entry["settings"]), dict(entry["config"])
            if Path(folder).name != folder or folder == "..":
                raise ValueError(f"{folder!r} is not a folder in the study")
    except (KeyError, TypeError):
        raise InputError(f"Cannot read {path / STUDY}: it is damaged.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path / STUDY}: {error}.") from None
    return upgraded_study(manifest, path / WINNER) | {"format_version": FORMAT_VERSION}


def was_killed(path: Path) -> bool:
    """Whether no process holds a run that says it is running. False where no lock can tell."""
    try:
        import fcntl

        with (path / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def find_runs(paths: Iterable[str | PathLike[str]], with_remains: bool = False) -> list[Path]:
    """Return each folder once. `with_remains` adds those of runs that have lost their run.json."""
    found: dict[tuple[int, int], Path] = {}
    for path in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            raise InputError(
                f"{path} is not a folder. Give run folders, or folders that hold them."
            )
        runs = list(_runs_below(path, with_remains))
        if not runs and not with_remains:
            raise InputError(f"{path} holds no run: there is no run.json in it or below it.")
        for run in runs:
            found.setdefault(_inode(run), run)
    return list(found.values())


def _inode(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _runs_below(top: Path, with_remains: bool) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        if not with_remains:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.")
        unreadable.append(Path(error.filename))

    seen = set()
    unreadable: list[Path] = []
    for name, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        folder = Path(name)
        is_run = MANIFEST in files or (with_remains and {CONFIG, METRICS} <= set(files))
        if is_run:
            yield folder
        stop = is_run or _inode(folder) in seen  # A link can lead back up.
        seen.add(_inode(folder))
        folders[:] = [] if stop else sorted(f for f in folders if not f.startswith("."))
    yield from unreadable

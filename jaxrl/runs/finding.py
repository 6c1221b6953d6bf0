"""Finding the run folders at or below the paths that the user gave."""

import os
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from jaxrl.runs.folder import CONFIG, MANIFEST
from jaxrl.support.errors import InputError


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
        is_run = MANIFEST in files or (with_remains and {CONFIG, "metrics.jsonl"} <= set(files))
        if is_run:
            yield folder
        stop = is_run or _inode(folder) in seen  # A link can lead back up.
        seen.add(_inode(folder))
        folders[:] = [] if stop else sorted(f for f in folders if not f.startswith("."))
    yield from unreadable

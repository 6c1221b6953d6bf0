"""Files that a command writes outside a run. It replaces only its own, or one that was named."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from jaxrl.runs.folder import part_of_run
from jaxrl.support.errors import InputError
from jaxrl.support.files import digest, is_ours, write_file

_LISTED = 5


def check_output(path: Path) -> None:
    """Refuse a file that the user named, if writing it would harm anything else."""
    with _writing(path):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and jaxrl writes through none. Name a real file.")
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if run := part_of_run(path):
            raise InputError(f"{path} belongs to the run or study in {run}. Name another file.")


def write_output(path: Path, content: bytes) -> None:
    check_output(path)
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)


def replace_outputs(folder: Path, files: Mapping[str, bytes], record: str) -> None:
    """Write all of `files` or none, in place of those that an earlier call wrote.

    The file `record` keeps their digests. One that has been edited since is the user's.
    """
    with _writing(folder):
        if folder.is_file():
            raise InputError(f"Cannot write in {folder}: it is a file.")
        if run := part_of_run(folder / record):
            raise InputError(f"{folder} belongs to the run in {run}. Name another folder.")
        earlier = _read_record(folder / record)
        ours = {name for name, digests in earlier.items() if is_ours(folder / name, digests)}
        if theirs := [x for x in files if os.path.lexists(folder / x) and x not in ours]:
            more = f" and {len(theirs) - _LISTED} more" if len(theirs) > _LISTED else ""
            raise InputError(
                f"This would overwrite {', '.join(theirs[:_LISTED])}{more} in {folder}, which "
                "jaxrl did not write, or which were edited since. Nothing was written. Move them "
                "away, or name another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        # First, and with the old digests too, so that a kill leaves no file of ours unrecorded.
        digests = {name: [digest((folder / name).read_bytes())] for name in ours}
        for name, content in files.items():
            digests.setdefault(name, []).append(digest(content))
        write_file(folder / record, json.dumps({"jaxrl": digests}).encode())
        for name, content in files.items():
            write_file(folder / name, content, durable=False)
        for name in ours - files.keys():  # Its figures must not pass for this report's.
            (folder / name).unlink()


def _read_record(file: Path) -> dict[str, list[str]]:
    if not os.path.lexists(file):
        return {}
    try:
        if file.is_symlink():
            raise ValueError
        record = json.loads(file.read_bytes())["jaxrl"]
        return {name: list(digests) for name, digests in record.items() if Path(name).name == name}
    except (ValueError, TypeError, LookupError, AttributeError):
        raise InputError(f"{file} is not as jaxrl writes it. Move it away.") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_file = isinstance(error, FileExistsError | NotADirectoryError)
        cause = "a file is in the way" if is_file else error.strerror or error
        raise InputError(f"Cannot write {path}: {cause}.") from error

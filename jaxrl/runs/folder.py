"""Claiming a run folder, and refusing one that is taken, unsafe to write or changed."""

import errno
import json
import math
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from jaxrl.runs.checkpoints import Checkpoint, load_latest
from jaxrl.runs.provenance import provenance
from jaxrl.runs.reader import (
    CONFIG,
    FORMAT_VERSION,
    MANIFEST,
    STUDY,
    WINNER,
    holds_run,
    read_manifest,
)
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.files import Location, write_file
from jaxrl.support.messages import say
from jaxrl.telemetry.logbook import (
    BLOCK_BYTES,
    EPISODE_COLUMNS,
    EPISODES,
    LOGS,
    MEDIA,
    METRICS,
    SYSTEM,
    EpisodeReader,
    LogReader,
    writing,
)
from jaxrl.telemetry.sink import RunInfo

# A new run would replace or prune these, so a folder with one of them is not free.
_RUN_FILES = (CONFIG, *LOGS, "checkpoints")
_FOLDERS = ("checkpoints", "media", "tensorboard", "profile")
_HIDDEN = (".lock", ".lease")
_LEASE_SECONDS = 20.0
# How a file system says that it has no flock. 524 is the kernel's own ENOTSUPP.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)


class Taken(InputError):
    """The folder holds a run or a study."""


class RunFolder:
    """A run folder that this process alone may write, until `close`."""

    def __init__(self, path: Path) -> None:
        from filelock import Timeout

        self.manifest: dict[str, Any] = {}
        self._updating = threading.Lock()
        self._config = ""
        refuse_links(path, _HIDDEN)
        self._made_lock_file = not (path / ".lock").exists()
        with _claiming(path):
            try:
                self._lock = _lock_folder(path)
            except Timeout:
                raise InputError(f"{path} is in use by another process that is running.") from None
            self.location = Location(path)

    @property
    def path(self) -> Path:
        """It follows the folder if that is moved."""
        return self.location.path

    @classmethod
    def create(cls, run_dir: Path | None, name: str, **fields: Any) -> Self:
        """Start a run in `run_dir`, or else in the next free `runs/<name>-001`.

        Setting `fields` of `run.json` here saves an `update`, which waits for the disk.
        """
        path = next_free_folder(name) if run_dir is None else Path(run_dir).expanduser()
        with _claiming(path):
            refuse_if_taken(path)
            path.mkdir(parents=True, exist_ok=True)
        folder = cls(path)
        with folder._closed_on_error():
            refuse_if_taken(path)  # Another process may have got there before the lock.
            folder.manifest = {
                "format_version": FORMAT_VERSION,
                "id": os.urandom(8).hex(),
                "name": name,
                "created": round(time.time(), 3),
                "status": "running",
                "steps": 0,
                "solved_at_step": None,
                "devices": [],
                **provenance(),
            }
            folder.update(**fields)
        return folder

    @classmethod
    def reopen(cls, path: Path) -> Self:
        path = Path(path).expanduser()
        read_manifest(path)  # Leaves no lock file in a folder that is refused.
        folder = cls(path)
        with folder._closed_on_error():
            folder.manifest = read_manifest(path)
        return folder

    def write_config(self, text: str) -> None:
        write_atomically(self.path / CONFIG, text)
        self._config = text
        if self.manifest["format_version"] != FORMAT_VERSION:  # The config is now in this format.
            self.update(format_version=FORMAT_VERSION)

    def make_again(self) -> None:
        """Start afresh beside a folder that has gone, in whose place may be another run."""
        origin = self.location.origin
        with writing(origin):
            self.location.move_to(next_free_folder(f"{origin.name}-rescued", origin.parent))
        self.update(checkpoint_step=None)
        self.write_config(self._config)

    def update(self, **fields: Any) -> None:
        """Set fields of `run.json`."""
        loss = getattr(self._lock, "compromise", None)
        if loss is not None and loss.reason != "refresh-failed":
            raise TrainingError(
                f"Another process took over {self.path} while this one was stalled."
            )
        with self._updating:
            manifest = self.manifest | _json_safe(fields)
            write_atomically(self.path / MANIFEST, json.dumps(manifest, indent=2) + "\n")
            self.manifest, self._made_lock_file = manifest, False

    def close(self) -> None:
        if self._made_lock_file:  # Nothing else was written, so the folder is left as it was.
            with suppress(OSError):
                (self.path / ".lock").unlink()
        self._lock.release()
        self.location.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _lock_folder(path: Path) -> Any:
    """Take a lock that does not outlast its process, however that dies, and on whichever node."""
    from filelock import FileLock, SoftFileLease, Timeout

    try:
        lock = FileLock(path / ".lock", thread_local=False, fallback_to_soft=False)
        lock.acquire(timeout=0)
        return lock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # Without flock, the holder keeps touching a file, and loses it by ceasing to.
    file = path / ".lease"
    with suppress(FileNotFoundError):
        # Spares a wait for each run of a killed study. The margin allows for unequal clocks.
        if time.time() - file.lstat().st_mtime > 3 * _LEASE_SECONDS:
            file.unlink()
    lease = SoftFileLease(file, lease_duration=_LEASE_SECONDS, thread_local=False)
    try:
        lease.acquire(timeout=_LEASE_SECONDS / 20)
    except Timeout:
        say(f"Waiting {_LEASE_SECONDS:g} s to see whether the process that holds {path} is alive.")
        lease.acquire(timeout=1.25 * _LEASE_SECONDS)
    return lease


def next_free_folder(name: str, runs: Path = Path("runs")) -> Path:
    """Make and return `runs/<name>-NNN`, numbered after the highest there."""
    with _claiming(runs):
        runs.mkdir(parents=True, exist_ok=True)
        matches = (re.fullmatch(rf"{re.escape(name)}-(\d+)", path.name) for path in runs.iterdir())
        number = max((int(match[1]) for match in matches if match), default=0)
        while True:
            number += 1
            with suppress(FileExistsError):  # Of two processes, only one can make it.
                (path := runs / f"{name}-{number:03}").mkdir()
                return path


def run_info(path: Path, manifest: dict[str, Any], config: dict[str, Any]) -> RunInfo:
    """What sinks are told about a run that they follow from its start."""
    keys = ("created", "versions", "devices", "command", "git_commit", "git_dirty")
    return RunInfo(
        path=path,
        id=manifest["id"],
        name=manifest["name"],
        config=config,
        metadata={key: manifest[key] for key in keys if key in manifest},
        total_steps=manifest.get("total_steps", config.get("total_steps")),
        group=manifest.get("group"),
    )


def write_atomically(path: Path, text: str) -> None:
    with writing(path):
        write_file(path, text.encode())


def refuse_if_taken(path: Path) -> None:
    if holds_run(path) or (path / STUDY).exists():
        kind = "run" if holds_run(path) else "study"
        raise Taken(
            f"{path} already holds a {kind}. Continue it with --resume, or choose another folder."
        )
    refuse_links(path)
    ours = [path / name for name in (*_RUN_FILES, STUDY, "wandb/id.txt")]
    ours += path.glob("tensorboard/events.out.tfevents.*.jaxrl")
    ours += (path / name for name in (*_FOLDERS, "wandb") if (path / name).is_file())
    for entry in filter(os.path.lexists, ours):
        raise InputError(
            f"A run would overwrite {entry}. Choose another folder or, to go on with the "
            f"run that it belongs to, put back that run's {MANIFEST}."
        )


@contextmanager
def racing_to_start(path: Path | None, resume: bool) -> Iterator[None]:
    """Around claiming a folder that held nothing a moment ago."""
    try:
        yield
    except Taken:
        if not resume:
            raise
        raise InputError(
            f"Another process started training in {path} meanwhile. If that one does not finish, "
            "repeat this command."
        ) from None


def part_of_run(file: Path) -> Path | None:
    """The run or study that keeps, or may come to keep, a file of its own at this path."""
    file = file.parent.resolve() / file.name
    ours = {MANIFEST, STUDY, WINNER, *_RUN_FILES, *_HIDDEN, *_FOLDERS, "wandb"}
    for folder in file.parents:
        is_ours = file.relative_to(folder).parts[0].lower() in ours
        if is_ours and (holds_run(folder) or (folder / STUDY).is_file()):
            return folder
    return None


def refuse_links(path: Path, names: Iterable[str] | None = None) -> None:
    """Writing through a link would change a file elsewhere, and reading could send one away.

    By default this covers all that jaxrl keeps in a run folder. The user's own links may stay.
    """
    for entry in _own_entries(path) if names is None else (path / name for name in names):
        if entry.is_symlink():
            raise InputError(
                f"{entry} is a link, and jaxrl follows none inside a run. Put a real copy in its "
                "place, or remove it."
            )


def refuse_unless_writable(path: Path) -> None:
    refuse_links(path)
    appended = [path / log for log in LOGS]
    for entry in (
        path,
        *appended,
        *(path / name for name in _FOLDERS),
        *path.glob("tensorboard/*"),
    ):
        if entry.exists() and not os.access(entry, os.W_OK):
            raise InputError(
                f"{entry} is read-only. Make it writable, or work on a copy of the run."
            )
        if entry in appended and entry.exists() and entry.stat().st_nlink > 1:
            raise InputError(
                f"{entry} is a hard link, so writing to it would change another file too. Put a "
                "real copy in its place."
            )


def _own_entries(path: Path) -> Iterator[Path]:
    yield from (path / name for name in (MANIFEST, *_RUN_FILES, *_HIDDEN, *_FOLDERS, "wandb"))
    for name in _FOLDERS:
        yield from (path / name).rglob("*")


@contextmanager
def _claiming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write a run in {path}: {error.strerror or error}.") from error


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def refuse_changed_logs(path: Path, checkpoint: Checkpoint) -> None:
    """Resuming cuts each log at the length that the checkpoint saw, so it must be that log."""
    for log in LOGS:
        if _size(path / log) and not _is_unchanged(path, log, checkpoint):
            raise InputError(
                f"{path / log} is not as the checkpoint saw it: it was cut, edited, saved by "
                "another program or replaced. Put back the original, or move it out of the folder "
                f"and resume without its earlier rows, or start a new run with init_from={path}."
            )


def refuse_incomplete_logs(path: Path) -> None:
    if (checkpoint := load_latest(path)) is not None:
        for log in LOGS:
            if not _is_unchanged(path, log, checkpoint):
                raise InputError(
                    f"{path / log} is not as the run wrote it, so the TensorBoard events may hold "
                    f"more than it does. Put it back, or move {path / 'tensorboard'} away."
                )


def refuse_unreadable_logs(path: Path) -> None:
    """Sinks read the logs in jaxrl's own layout. Of `episodes.csv`, both ends are tried."""
    for log in LOGS:
        reader = LogReader(path / log)
        try:
            length = reader.whole_length()
            if log != EPISODES:
                for block in reader.blocks(0, length):
                    _check_rows(log, block)
            elif length:
                _check_episodes(EpisodeReader(reader.path), length)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path / log} is not as jaxrl writes it ({error}). Put back the original."
            ) from error


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _is_unchanged(path: Path, log: str, checkpoint: Checkpoint) -> bool:
    reader, length = LogReader(path / log), checkpoint.notes.logs[log]
    if _size(path / log) < length:
        return False
    try:
        if checkpoint.notes.crcs is not None:
            return reader.crc(length) == checkpoint.notes.crcs[log]
        # A checkpoint without CRCs has only lengths, which must fall between whole rows.
        rows, last = 0, b""
        for block in reader.blocks(0, length):
            rows, last = rows + block.count(b"\n"), block.splitlines()[-1]
            if b"\r" in block:
                return False
            if log != EPISODES:
                _check_rows(log, block)
        if log == EPISODES:
            _check_episodes(EpisodeReader(reader.path), length)
            return rows == 1 + checkpoint.arrays["episodes"].sum() and (
                rows == 1 or int(last.partition(b",")[0]) <= checkpoint.notes.steps
            )
        return not last or json.loads(last)["step"] <= checkpoint.notes.steps
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _check_rows(log: str, block: bytes) -> None:
    keys = {METRICS: ("step", "update", "time"), SYSTEM: ("step", "time"), MEDIA: ("step", "kind")}
    for line in block.decode().splitlines():
        row = json.loads(line)
        if missing := [key for key in keys[log] if key not in row]:
            raise ValueError(f"a row has no {missing[0]!r}")


def _check_episodes(reader: EpisodeReader, length: int) -> None:
    names: Sequence[str] = reader.row_type.names or ()
    if list(names[: len(EPISODE_COLUMNS)]) != list(EPISODE_COLUMNS):
        raise ValueError(f"its header begins {names[0]!r:.40}")
    near_end = reader.line_after(max(length - BLOCK_BYTES, 0), length)[0]
    for start in {reader.header_length, near_end} - {length}:
        reader.parse(reader.block(start, length))

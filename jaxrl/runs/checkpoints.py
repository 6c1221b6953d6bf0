"""Checkpoint files: NumPy archives, whose members carry CRCs, written atomically."""

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

from jaxrl.errors import InputError
from jaxrl.messages import warn
from jaxrl.telemetry.logbook import writing

FOLDER = "checkpoints"
BEST = "best.npz"
_NOTES = "notes.json"


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    notes: dict[str, Any]


class DamagedCheckpoint(InputError):
    pass


def save_latest(run: Path, checkpoint: Checkpoint, keep: int) -> None:
    _write(run / FOLDER / f"step-{checkpoint.notes['steps']:015}.npz", checkpoint)
    with writing(run / FOLDER):
        for old in _newest_first(run)[keep:]:
            old.unlink()


def save_best(run: Path, checkpoint: Checkpoint) -> None:
    _write(run / FOLDER / BEST, checkpoint)


def load_best(run: Path) -> Checkpoint:
    if not (run / FOLDER / BEST).exists():
        raise InputError(f"{run} has no best checkpoint, as it was never evaluated. Use the last.")
    return _read(run / FOLDER / BEST)


def load_latest(run: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if the run never saved one."""
    files = _newest_first(run)
    for file in files:
        try:
            return _read(file)
        except DamagedCheckpoint as damage:
            if not os.path.lexists(file):  # The run is still going, and has replaced it.
                return load_latest(run)
            if file == files[-1]:
                raise InputError(f"{damage} {run} has no older checkpoint.") from None
            warn(f"{damage} Falling back to the one before.")
    return None


def latest_step(run: Path) -> int | None:
    return next(map(_steps, _newest_first(run)), None)


def set_aside_newer(run: Path, steps: int) -> None:
    """Keep damaged checkpoints, under a name that cannot push sound ones out."""
    with writing(run / FOLDER):
        for file in _newest_first(run):
            if _steps(file) > steps:
                file.replace(file.with_suffix(".damaged"))


def _newest_first(run: Path) -> list[Path]:
    files = (run / FOLDER).glob("step-*.npz")
    return sorted((file for file in files if file.stem[5:].isdigit()), key=_steps, reverse=True)


def _steps(file: Path) -> int:
    return int(file.stem[5:])


def _write(path: Path, checkpoint: Checkpoint) -> None:
    names = sorted(checkpoint.arrays)
    notes = json.dumps(checkpoint.notes | {"arrays": names}).encode()
    members: dict[str, Any] = {_NOTES: np.frombuffer(notes, np.uint8), **checkpoint.arrays}
    partial = path.with_name(".partial")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("wb") as file:
                np.savez(file, **members)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise


def _read(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            assert archive.zip is not None
            if (member := archive.zip.testzip()) is not None:
                raise ValueError(f"the checksum of {member} is wrong")
            notes = json.loads(archive[_NOTES].tobytes())
            # The archive's own index has no checksum, so the notes list the arrays.
            return Checkpoint({name: archive[name] for name in notes.pop("arrays")}, notes)
    except Exception as error:
        raise DamagedCheckpoint(f"Checkpoint {path} is damaged ({error}).") from error


class Saver:
    """Writes checkpoints off the training thread."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="jaxrl-saver")
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()
        self._writes: deque[Future[None]] = deque()

    def submit(self, queue: Hashable, depth: int, write: Callable[[], None]) -> None:
        """Never waits. A slow disk skips all but the latest `depth` writes of each queue."""
        with self._lock:
            waiting = self._queues.setdefault(queue, deque(maxlen=depth))
            was_full = len(waiting) == depth
            waiting.append(write)
        if not was_full:
            self._writes.append(self._pool.submit(self._write_next, waiting))

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def close(self) -> None:
        self._pool.shutdown()
        self.check()

    def _write_next(self, waiting: deque[Callable[[], None]]) -> None:
        with self._lock:
            write = waiting.popleft()
        write()

"""Checking that a run's logs are still the ones that it wrote, before anything relies on that."""

import json
from collections.abc import Sequence
from pathlib import Path

from jaxrl.runs.checkpoints import Checkpoint, load_latest
from jaxrl.support.errors import InputError
from jaxrl.telemetry.cursor import EpisodeReader
from jaxrl.telemetry.logbook import (
    BLOCK_BYTES,
    EPISODE_COLUMNS,
    EPISODES,
    LOGS,
    MEDIA,
    METRICS,
    SYSTEM,
    LogReader,
)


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

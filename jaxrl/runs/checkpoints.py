"""Checkpoint files: NumPy archives, whose members carry CRCs, written atomically."""

import json
import math
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxrl.runs.migration import upgraded_notes
from jaxrl.runs.reader import FORMAT_VERSION, MANIFEST, read_manifest
from jaxrl.support.errors import InputError
from jaxrl.support.files import publish, write_draft
from jaxrl.support.messages import warn
from jaxrl.telemetry.logbook import writing

FOLDER = "checkpoints"
BEST = "best.npz"
STORAGE = "buffer"
"""The name that a state's storage is saved under. It is large, and only resuming reads it."""
_NOTES = "notes.json"


@dataclass(frozen=True)
class Notes:
    """What a checkpoint holds beside its arrays. The names are part of the format.

    The defaults are those of a run that has not begun.
    """

    run_id: str | None = None
    config: dict[str, Any] | None = None
    """As plain data, for resuming to check the new config against."""
    steps: int = 0
    updates: int = 0
    seconds: float = 0.0
    score: float = math.nan
    """What the stop rule compares with `stop_at_return`."""
    solved_with_target: list[float | None] = field(default_factory=list)
    """Holds `stop_at_return` if the run is solved. With another target, it trains on."""
    stopped_with_budget: int | None = None
    """`total_steps`, if a callback stopped the run. With another budget, it trains on."""
    dropped_episodes: int = 0
    blow_ups: dict[str, int] = field(default_factory=dict)
    """Their count in all, and among the latest episodes."""
    stage: int = 1
    """Of the curriculum, in the latest update."""
    peak: dict[str, Any] | None = None
    """The `step` and the `return` of the highest training return."""
    lost_buffer: bool = False
    """The run has storage, but a failure left none to save."""

    logs: dict[str, int] = field(default_factory=dict)
    """The length of each log, to which resuming cuts it back."""
    crcs: dict[str, int] | None = None
    """The CRC-32 of each log up to that length."""
    unwritten: Sequence[tuple[str, str]] = ()
    """Each log's lines that the disk would not take."""
    rows: Sequence[dict[str, Any]] = ()
    """Rows of metrics that wait for an evaluation's scores."""
    window: dict[str, Any] = field(default_factory=dict)
    """The open logging window."""
    return_sample: dict[str, Any] = field(default_factory=dict)
    """The returns for the next histogram."""
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The same for each histogram of the callbacks."""

    evaluation: dict[str, Any] = field(default_factory=dict)
    """The scores, as `run.json` has them."""
    evaluated_at: int | None = None
    selection: Literal["greedy", "sampled", "random"] | None = None
    """How the policy was played in that evaluation."""
    recent_returns: Sequence[float] = ()
    selection_of_best: Literal["greedy", "sampled", "random"] | None = None
    scenario_of_best: int | None = None
    """A digest of the scenario by which the best policy was judged."""


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    notes: Notes


class DamagedCheckpoint(InputError):
    pass


def stage(run: Path, checkpoint: Checkpoint) -> str:
    """Write a checkpoint under a name that no reader looks for. `commit` finishes the job."""
    names = sorted(checkpoint.arrays)
    stored = vars(checkpoint.notes) | {"format_version": FORMAT_VERSION, "arrays": names}
    notes = json.dumps(stored).encode()
    members: dict[str, Any] = {_NOTES: np.frombuffer(notes, np.uint8), **checkpoint.arrays}
    with writing(run / FOLDER / _name(checkpoint.notes.steps)):
        (run / FOLDER).mkdir(exist_ok=True)
        return write_draft(run / FOLDER, lambda file: np.savez(file, **members)).name


def commit(run: Path, draft: str, steps: int, keep: int) -> None:
    _publish(run, draft, _name(steps))
    with writing(run / FOLDER):
        for old in _newest_first(run)[keep:]:
            old.unlink()


def save_best(run: Path, checkpoint: Checkpoint) -> None:
    _publish(run, stage(run, checkpoint), BEST)


def without_storage(checkpoint: Checkpoint) -> Checkpoint:
    arrays = {name: array for name, array in checkpoint.arrays.items() if not _is_storage(name)}
    return Checkpoint(arrays, checkpoint.notes)


def of_policy(checkpoint: Checkpoint, policy: str) -> Checkpoint:
    """One of several policies' arrays, under the names that a lone policy's have."""
    own = re.compile(rf"(params|optimizer|act_state|normalizers/\w+)/{re.escape(policy)}(/.*)?")
    matches = ((own.fullmatch(name), array) for name, array in checkpoint.arrays.items())
    return checkpoint._replace(arrays={x[1] + (x[2] or ""): array for x, array in matches if x})


def load_best(run: Path) -> Checkpoint:
    if not (run / FOLDER / BEST).exists():
        raise InputError(
            f"{run} has no best checkpoint, as no policy has a score yet. Use the last."
        )
    return _read(run / FOLDER / BEST, with_storage=False)


def load_latest(run: Path, with_storage: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint, or None if the run never saved one.

    `with_storage` prefers an older one to one whose storage was lost in a failure.
    """
    files = _newest_first(run)
    for file in files:
        try:
            checkpoint = _read(file, with_storage)
            if not (with_storage and checkpoint.notes.lost_buffer) or file == files[-1]:
                return checkpoint
        except DamagedCheckpoint as damage:
            if not os.path.lexists(file):  # The run is still going, and has replaced it.
                return load_latest(run, with_storage)
            if file == files[-1]:
                raise InputError(
                    f"{damage} {run} has no older checkpoint. Put back a sound copy."
                ) from None
            warn(f"{damage} Falling back to the one before.")
    return None


def kept_steps(run: Path) -> list[int]:
    """Oldest first, the best one's included."""
    steps = set(map(_steps, _newest_first(run)))
    if (run / FOLDER / BEST).exists():
        steps.add(load_best(run).notes.steps)
    return sorted(steps)


def load(run: Path, which: str | int) -> Checkpoint:
    """`which` is "last", "best" or a step."""
    if isinstance(which, str):
        if (checkpoint := load_best(run) if which == "best" else load_latest(run)) is None:
            raise InputError(f"{run} has no checkpoint yet.")
        return checkpoint
    if run / FOLDER / _name(which) in _newest_first(run):
        return _read(run / FOLDER / _name(which), with_storage=False)
    if which in (kept := kept_steps(run)):
        return load_best(run)
    listing = f"It has those of steps {', '.join(map(str, kept))}." if kept else "It has none yet."
    raise InputError(f"{run} has no checkpoint of step {which}. {listing}")


def latest_step(run: Path) -> int | None:
    return next(map(_steps, _newest_first(run)), None)


def set_aside_newer(run: Path, steps: int) -> None:
    """Keep damaged checkpoints, under a name that cannot push sound ones out."""
    with writing(run / FOLDER):
        for file in _newest_first(run):
            if _steps(file) > steps:
                file.replace(file.with_suffix(".damaged"))


def _newest_first(run: Path) -> list[Path]:
    """A copy that the user keeps under another name is none of ours."""
    files = (run / FOLDER).glob("step-*.npz")
    ours = (
        file for file in files if file.stem[5:].isdecimal() and file.name == _name(_steps(file))
    )
    return sorted(ours, key=_steps, reverse=True)


def _steps(file: Path) -> int:
    return int(file.stem[5:])


def _name(steps: int) -> str:
    return f"step-{steps:015}.npz"


def _is_storage(name: str) -> bool:
    return name.startswith(f"{STORAGE}/")


def _publish(run: Path, draft: str, name: str) -> None:
    with writing(run / FOLDER / name):
        publish(run / FOLDER / draft, run / FOLDER / name)


def _read(path: Path, with_storage: bool) -> Checkpoint:
    def member(name: str) -> np.ndarray:
        with archive.open(f"{name}.npy") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):  # Reaching the end is what checks the CRC.
                raise ValueError(f"{name} is longer than its header says")
        return array

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
                raise ValueError("it is compressed, and jaxrl reads only what it wrote")
            stored = json.loads(member(_NOTES).tobytes())
            # The archive's own index has no checksum, so the notes list the arrays.
            names = [name for name in stored["arrays"] if with_storage or not _is_storage(name)]
            arrays, notes = {name: member(name) for name in names}, _notes(stored)
    except Exception as error:
        raise DamagedCheckpoint(f"Checkpoint {path} is damaged ({error}).") from error
    run = path.parents[1]
    if notes.run_id is not None and notes.run_id != read_manifest(run)["id"]:
        raise InputError(
            f"{path} and {run / MANIFEST} come from different runs. Put back this run's own."
        )
    return Checkpoint(arrays, notes)


def _notes(stored: dict[str, Any]) -> Notes:
    if not isinstance(stored["steps"], int):
        raise ValueError("its notes have no step count")
    stored = upgraded_notes(stored)
    return Notes(**{each.name: stored[each.name] for each in fields(Notes) if each.name in stored})

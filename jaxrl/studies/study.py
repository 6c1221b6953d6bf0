"""A study's folder: `study.json`, and where its runs are."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config.arguments import as_text
from jaxrl.config.loading import load_config, to_plain, to_yaml
from jaxrl.config.schema import Config
from jaxrl.runs.folder import (
    RunFolder,
    next_free_folder,
    racing_to_start,
    refuse_if_taken,
    write_atomically,
)
from jaxrl.runs.reader import (
    FORMAT_VERSION,
    MANIFEST,
    STUDY,
    WINNER,
    holds_run,
    holds_study,
    read_study,
)
from jaxrl.studies.grid import Point
from jaxrl.support.errors import InputError
from jaxrl.support.files import digest, is_ours

_LONGEST_GROUP = 128  # W&B's limit.


class Study:
    """Nothing is written before `record`. From then, or from resuming, the folder is locked."""

    def __init__(self, run_dir: Path | None, name: str, resume: bool) -> None:
        self._path, self._lock, self._resume = run_dir, None, resume
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "id": os.urandom(8).hex(),
            "name": name,
            "seeds": [],
            "varied": [],
            "search": None,
            "trials": [],
            "points": [],
        }
        self.resumed = resume and run_dir is not None and holds_study(run_dir)
        if run_dir is None:
            return
        if self.resumed:
            self._lock = RunFolder(run_dir)
            try:
                self.manifest = read_study(run_dir)
            except InputError:
                self._lock.close()
                raise
        elif holds_run(run_dir):
            raise InputError(f"{run_dir} holds a single run. Give the study another folder.")
        else:
            refuse_if_taken(run_dir)

    @property
    def path(self) -> Path:
        assert self._path is not None
        return self._path if self._lock is None else self._lock.path

    def run_dir(self, point: Point, seed: int) -> Path | None:
        """None until the study has a folder."""
        return self._path and self.path / point.folder / f"seed-{seed}"

    def run_name(self, point: Point, seed: int) -> str:
        return "/".join(filter(None, [self.manifest["name"], point.folder, f"seed-{seed}"]))

    def group(self, point: Point) -> str:
        """Dashboards average a group's runs, so only the seeds of one point may share one."""
        study = f"{self.manifest['name'][:20]}-{self.manifest['id'][:6]}"
        return "/".join(filter(None, [study, point.folder]))[:_LONGEST_GROUP]

    def expect(self, varied: Sequence[str], search: dict[str, Any] | None = None) -> None:
        """Say what the study varies. One that is resumed must have varied the same."""
        before = self.manifest["varied"], self.manifest["search"]
        if self.resumed and before != (sorted(varied), search):
            raise InputError(
                f"{self.path} is {_describe(*before)}, and cannot go on as "
                f"{_describe(sorted(varied), search)}. Change it back, or choose another folder."
            )
        self.manifest |= {"varied": sorted(varied), "search": search}

    def record(self, points: Sequence[Point]) -> None:
        """Add these to `study.json`."""
        if self._lock is None:
            self._claim()
        entries = {entry["folder"]: entry for entry in self.manifest["points"]}
        for point in points:
            entries[point.folder] = {
                "folder": point.folder,
                "settings": point.settings,
                "config": to_plain(point.config),
            }
        self.manifest["points"] = list(entries.values())
        write_atomically(self.path / STUDY, json.dumps(self.manifest, indent=2) + "\n")

    def check_winner(self) -> None:
        """Refuse a search that would replace a `winner.yaml` which is not its own."""
        file = self._path and self.path / WINNER
        if file and os.path.lexists(file) and not is_ours(file, self.manifest.get("winners", ())):
            raise InputError(
                f"The search would overwrite {file}, which is not as jaxrl wrote it. Move it away."
            )

    def write_winner(self, config: Config) -> None:
        self.check_winner()
        text = to_yaml(config)
        self.manifest["winners"] = sorted(
            {*self.manifest.get("winners", ()), digest(text.encode())}
        )
        self.record([])
        write_atomically(self.path / WINNER, text)

    def close(self) -> None:
        if self._lock is None:
            return
        if not self.resumed and not any(self.path.rglob(MANIFEST)):
            with suppress(OSError):  # Nothing was trained, so the folder is free for another try.
                (self.path / STUDY).unlink()
        self._lock.close()

    def _claim(self) -> None:
        path = self._path or next_free_folder(self.manifest["name"])
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write in {path}: {error.strerror or error}.") from error
        lock = RunFolder(path)
        try:
            with racing_to_start(path, self._resume):
                refuse_if_taken(path)  # Another process may have got there before the lock.
        except InputError:
            lock.close()
            raise
        self._path, self._lock = path, lock


def stored_points(manifest: dict[str, Any], overrides: dict[str, Any]) -> list[Point]:
    for key in overrides.keys() & set(manifest["varied"]):
        raise InputError(f"{key} is varied by this study. To change its values, add --config.")
    return [
        Point(
            entry["settings"],
            load_config(as_text(entry["config"]), overrides, imports=False),
            entry["folder"],
        )
        for entry in manifest["points"]
    ]


def _describe(varied: Sequence[str], search: dict[str, Any] | None) -> str:
    if search is not None:
        return f"a search of {json.dumps(search)}"
    return f"a grid over {', '.join(varied)}" if varied else "a study of seeds alone"

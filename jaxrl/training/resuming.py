"""Deciding whether, and from where, a run in a folder goes on."""

import math
from dataclasses import dataclass
from typing import Any

from jaxrl.config.loading import flatten
from jaxrl.config.schema import Config
from jaxrl.config.writing import to_plain
from jaxrl.engine.agent import traced_keys
from jaxrl.errors import InputError
from jaxrl.runs.checkpoints import Checkpoint, load_latest
from jaxrl.runs.folder import CONFIG, RunFolder
from jaxrl.runs.stored_config import stored_config

_FREE = ("total_steps", "stop_at_return", "devices", "deterministic", "algorithm.schedule")
_FREE_BLOCKS = ("logging.", "monitor.", "evaluation.", "checkpoint.", "callbacks.", "env.workers")
_FIXED = ("logging.info",)  # It sets the columns of episodes.csv.


@dataclass(frozen=True)
class Earlier:
    """A run to go on with."""

    folder: RunFolder
    checkpoint: Checkpoint | None
    changes: dict[str, tuple[Any, Any]]

    @property
    def steps(self) -> int:
        return self.checkpoint.notes["steps"] if self.checkpoint else 0

    def reason_to_rest(self, config: Config) -> str | None:
        """Why there is nothing to do, if that is so."""
        manifest = self.folder.manifest
        if manifest["status"] != "finished":
            return None
        finished = f"{self.folder.path} finished at step {manifest['steps']:,}"
        if manifest["solved_at_step"] is not None:
            targets = self.changes.get("stop_at_return", (None, None))
            old, new = (math.inf if target is None else target for target in targets)
            if new <= old:
                return f"{finished}, solved. To train on, raise stop_at_return or set it to null."
            if config.total_steps > manifest["steps"]:
                return None
        before, _ = self.changes.get("total_steps", (config.total_steps, None))
        if config.total_steps > max(before, manifest["steps"]):
            return None
        if manifest["solved_at_step"] is None and manifest["steps"] < before:
            finished += ", stopped by a callback"
        return f"{finished}. To train on, raise total_steps."

    def notices(self, config: Config) -> list[str]:
        path = self.folder.path
        lines = [
            f"Resuming {path} from step {self.steps:,}."
            if self.checkpoint
            else f"{path} has no checkpoint, so it starts again from step 0."
        ]
        lines += [f"{key} changes from {old} to {new}." for key, (old, new) in self.changes.items()]
        if "total_steps" in self.changes:
            share = min(self.steps / config.total_steps, 1)
            schedule = config.algorithm.schedule
            effect = f"jumps to that point of its {schedule} schedule"
            effect = "stays constant" if schedule == "constant" else effect
            lines.append(
                f"Schedules follow steps done over total_steps, which is now {share:.0%}; "
                f"the learning rate {effect}."
            )
        return lines


def examine(folder: RunFolder, config: Config) -> Earlier:
    """Refuse a config that cannot continue the run. Nothing is changed."""
    if not (folder.path / CONFIG).exists():  # It was killed while being made.
        return Earlier(folder, None, {})
    stored = stored_config(folder.path)
    old, new = (flatten(to_plain(each)) for each in (stored, config))
    changes = {
        key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)
    }
    free = {*_FREE, *(f"algorithm.{key}" for each in (stored, config) for key in traced_keys(each))}
    for key, (before, after) in changes.items():
        if key in _FIXED or not (key in free or key.startswith(_FREE_BLOCKS)):
            raise InputError(
                f"{key} cannot change when resuming: {folder.path} has {before}, and this config "
                f"has {after}. Change it back, or start a new run in another folder."
            )
    earlier = Earlier(folder, None, changes)
    if earlier.reason_to_rest(config):
        return earlier
    checkpoint = load_latest(folder.path)
    if checkpoint is None and folder.manifest["status"] == "finished":
        raise InputError(
            f"{folder.path} cannot go on, as its checkpoints are gone, and starting again would "
            "overwrite its logs. Start a new run in another folder."
        )
    return Earlier(folder, checkpoint, changes)

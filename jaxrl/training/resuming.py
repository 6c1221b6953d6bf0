"""Where a run starts: afresh, from another run's policy, or from its own checkpoint."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxrl.config.fields import Role
from jaxrl.config.loading import load_config, to_plain, to_yaml
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, has_role
from jaxrl.config.secrets import is_withheld
from jaxrl.config.validation import AlgorithmName
from jaxrl.core.agent import Agent
from jaxrl.core.idle_keys import without_idle_keys
from jaxrl.core.state import State
from jaxrl.core.stored_state import from_arrays
from jaxrl.drivers.layout import Layout
from jaxrl.envs.info import own_entries
from jaxrl.policy.transfer import Source, TeamSource, load_source
from jaxrl.runs import checkpoints
from jaxrl.runs.checkpoints import Checkpoint, load_latest, without_storage
from jaxrl.runs.folder import (
    RunFolder,
    racing_to_start,
    refuse_changed_logs,
    refuse_unless_writable,
)
from jaxrl.runs.provenance import code_changes, code_of, suite_changes, versions
from jaxrl.runs.reader import CONFIG, StoredRun, holds_run
from jaxrl.runs.writer import Writers
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn
from jaxrl.support.redaction import is_secret
from jaxrl.telemetry.logbook import LOGS
from jaxrl.training.plan import Plan

_UNTRAINED: dict[str, Any] = {
    "steps": 0,
    "updates": 0,
    "solved_at_step": None,
    "seconds": 0.0,
    "evaluation": {},
    "peak": None,
    "error": None,
    "checkpoint_step": None,
}


@dataclass
class Start:
    """A run that has training left to do. Nothing of it has been written yet."""

    plan: Plan
    """Its config is resolved."""
    notices: list[str]
    """About the keys that were set aside."""
    earlier: "ResumePoint | None"
    source: Source | TeamSource | None
    """What `init_from` or `imitate.policy` names, unless the run has a checkpoint of its own."""
    state: State | None = None
    """The checkpoint's, after `read_state`."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.earlier.checkpoint if self.earlier else None

    def read_state(self, shapes: State) -> None:
        """Refuse a checkpoint that does not fit the program."""
        if self.earlier and (checkpoint := self.earlier.checkpoint):
            self.state = from_arrays(checkpoint.arrays, shapes)
            # Otherwise the storage would be in memory twice.
            self.earlier = replace(self.earlier, checkpoint=without_storage(checkpoint))


def find_start(
    plan: Plan, agent: Agent, writers: Writers, announce: Callable[[str], None]
) -> Start | None:
    """None if the run has finished. A run to resume is locked, but not changed."""
    config, notices = resolved(plan.config, agent)
    earlier = None
    if plan.resume and plan.run_dir is not None and holds_run(plan.run_dir):
        earlier = find_resume_point(writers.reopen_folder(plan.run_dir), config, with_storage=True)
        if reason := earlier.why_finished(config):
            announce(reason)
            return None
    source = None if earlier and earlier.checkpoint else find_source(config, agent)
    return Start(replace(plan, config=config), notices, earlier, source)


def find_source(config: Config, agent: Agent) -> Source | TeamSource | None:
    if config.imitate.policy is None:
        return load_source(config, agent)
    from jaxrl.policy.imitation import imitated

    return imitated(config, agent)


def resolved(config: Config, agent: Agent) -> tuple[Config, list[str]]:
    """Fill in what only the environment knows, and set aside idle keys, with notices of those."""
    config, notices = without_idle_keys(config, agent)
    env = config.env.model_copy(
        update={"time_limit_is_terminal": agent.task.time_limit_is_terminal}
    )
    config = config.changed(
        "logging", info_sum=tuple(own_entries(dict.fromkeys(agent.logged_info.summed)))
    )
    if agent.opponent_name is not None:
        config = config.changed("evaluation", opponent=agent.opponent_name)
    return config.model_copy(update={"env": env, "encoding": agent.encoding}), notices


def open_folder(start: Start, agent: Agent, layout: Layout, writers: Writers) -> RunFolder:
    """Claim a new folder, or record in the earlier one what has changed, and write the config."""
    plan, earlier = start.plan, start.earlier
    fields = {
        "status": "running",
        "devices": [device.device_kind for device in layout.devices],
        "trained_together": layout.members,
        "group": plan.group,
        "code": code_of(agent),
        **({} if start.checkpoint else _UNTRAINED),
        **(start.source.record if start.source else {}),
    }
    if earlier is None:
        with racing_to_start(plan.run_dir, plan.resume):
            folder = writers.create_folder(plan.run_dir, plan.name, **fields, changes=[])
    else:
        folder = earlier.folder
        edits = code_changes(folder.manifest.get("code"), code_of(agent))
        for part in (key.removeprefix("code.") for key in edits if start.checkpoint):
            warn(f"The code of the {part} is not what {folder.path} was trained with so far.")
        for name, (old, new) in suite_changes(folder.manifest, plan.config.env.id).items():
            warn(f"{folder.path} was trained with {name} {old}, and the task may differ in {new}.")
            edits[f"versions.{name}"] = old, new
        changes = folder.manifest.get("changes", []) + [
            {"step": earlier.steps, "key": key, "from": old, "to": new}
            for key, (old, new) in (earlier.changes | edits).items()
        ]
        folder.update(**fields, versions=versions(), changes=changes)
    folder.write_config(to_yaml(plan.config))
    return folder


@dataclass(frozen=True)
class ResumePoint:
    """A run to go on with."""

    folder: RunFolder
    checkpoint: Checkpoint | None
    changes: dict[str, tuple[Any, Any]]
    """Each changed key's old and new value."""

    @property
    def steps(self) -> int:
        return self.checkpoint.notes.steps if self.checkpoint else 0

    def why_finished(self, config: Config) -> str | None:
        """Why there is nothing to do, if that is so."""
        manifest = self.folder.manifest
        if manifest["status"] != "finished":
            return None
        if manifest.get("out_of_time") and manifest["steps"] < config.total_steps:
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
            effect = f"stays {schedule}" if schedule in ("constant", "adaptive") else effect
            lines.append(
                f"Schedules follow steps done over total_steps, which is now {share:.0%}; "
                f"the learning rate {effect}."
            )
        return lines


def find_resume_point(folder: RunFolder, config: Config, with_storage: bool = False) -> ResumePoint:
    """Refuse a config or a folder with which the run cannot go on. Nothing is changed."""
    path, manifest = folder.path, folder.manifest
    if not (path / CONFIG).exists():
        if any(os.path.lexists(path / name) for name in (checkpoints.FOLDER, *LOGS)):
            raise InputError(
                f"{path / CONFIG} is missing, so the run cannot be checked against this config. "
                "Put it back, or copy the config that the run was started with to that name."
            )
        return ResumePoint(folder, None, {})  # It was killed while being made.
    point = ResumePoint(folder, None, _changes(StoredRun(path).config, config, folder))
    if point.why_finished(config):
        return point
    refuse_unless_writable(path)
    if (checkpoint := load_latest(path, with_storage)) is None:
        # Where run.json does not say, a run with steps has saved them, unless it failed.
        saved = manifest.get(
            "checkpoint_step", manifest["status"] != "failed" and manifest["steps"]
        )
        if saved or manifest["status"] == "finished":
            raise InputError(
                f"{path} cannot go on, as its checkpoints are gone, and starting again would "
                "overwrite its logs. Put them back, or start a new run in another folder."
            )
        return point
    if checkpoint.notes.config is not None:  # config.yaml may be edited, or another run's.
        _changes(load_config(checkpoint.notes.config, imports=False), config, folder)
    refuse_changed_logs(path, checkpoint)
    return replace(point, checkpoint=checkpoint)


def _changes(stored: Config, config: Config, folder: RunFolder) -> dict[str, tuple[Any, Any]]:
    """From the run's stored config to this one. Those that resuming cannot allow are refused."""
    if stored.algorithm.name == config.algorithm.name:  # Its class knows the defaults of new keys.
        name = AlgorithmName(config.algorithm.name, type(config.algorithm))
        stored = load_config(stored, {"algorithm.name": name})
    old, new = (flatten(to_plain(each)) for each in (stored, config))
    changes = {
        key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)
    }
    for record in (
        "inputs",
        "critic_inputs",
        "actions",
        "policies",
    ):  # These only follow from other keys.
        changes.pop(f"encoding.{record}", None)
    traced = {f"algorithm.{key}" for each in (stored, config) for key in each.algorithm.traced()}
    for key, (before, after) in changes.items():
        if key in traced or has_role(key, Role.RESUMABLE):
            continue
        if not _differ_only_in_secrets(key, old, new):
            raise InputError(
                f"{key} cannot change when resuming: {folder.path} has {before}, and this config "
                f"has {after}. Change it back, or start a new run in another folder."
            )
    return changes


def _differ_only_in_secrets(key: str, old: Any, new: Any) -> bool:
    """A secret may be added or replaced, but never dropped."""
    if key not in new:
        return any(name.startswith(f"{key}.") for name in new) and is_withheld(old[key])
    if key not in old:
        return any(is_secret(part) for part in key.split("."))

    def agree(one: Any, other: Any) -> bool:
        if isinstance(one, dict) and isinstance(other, dict):
            return one.keys() <= other.keys() and all(
                agree(one[name], x) if name in one else is_secret(name) for name, x in other.items()
            )
        if isinstance(one, list) and isinstance(other, list):
            return len(one) == len(other) and all(map(agree, one, other))
        return one == other or is_withheld(one) or is_withheld(other)

    return agree(old[key], new[key])

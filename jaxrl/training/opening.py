"""From plans to members: claiming new run folders, and taking up earlier ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.config.writing import to_plain, to_yaml
from jaxrl.engine.agent import Agent
from jaxrl.runs import checkpoints
from jaxrl.runs.folder import RunFolder, holds_run, run_info
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.training.member import Member
from jaxrl.training.plan import Plan
from jaxrl.training.resuming import Earlier, examine
from jaxrl.training.stopwatch import Stopwatch

_UNTRAINED: dict[str, Any] = {
    "steps": 0,
    "updates": 0,
    "solved_at_step": None,
    "seconds": 0.0,
    "evaluation": {},
    "error": None,
}


def resolved(config: Config, agent: Agent) -> Config:
    """Fill in the default that only the environment knows."""
    env = config.env.model_copy(update={"time_limit_is_terminal": agent.time_limit_is_terminal})
    return config.model_copy(update={"env": env})


def unfinished(
    plans: Sequence[Plan],
    agent: Agent,
    resume: bool,
    announce: Callable[[str], None],
    cleanup: ExitStack,
) -> list[tuple[Plan, Earlier | None]]:
    """The plans that have training left to do. Earlier runs are locked, but not changed."""
    work = []
    for plan in plans:
        plan = replace(plan, config=resolved(plan.config, agent))
        earlier = None
        if resume and plan.run_dir is not None and holds_run(plan.run_dir):
            folder = RunFolder.reopen(plan.run_dir)
            cleanup.callback(folder.close)
            earlier = examine(folder, plan.config)
            if reason := earlier.reason_to_rest(plan.config):
                announce(reason)
                continue
        work.append((plan, earlier))
    return work


def open_member(
    plan: Plan,
    earlier: Earlier | None,
    devices: Sequence[Any],
    stopwatch: Stopwatch,
    cleanup: ExitStack,
) -> Member:
    checkpoint = earlier.checkpoint if earlier else None
    fields = {
        "status": "running",
        "devices": [device.device_kind for device in devices],
        "group": plan.group,
        **({} if checkpoint else _UNTRAINED),
    }
    if earlier is None:
        folder = RunFolder.create(plan.run_dir, plan.name, **fields, changes=[])
        cleanup.callback(folder.close)
    else:
        folder = earlier.folder
        changes = [
            {"step": earlier.steps, "key": key, "from": old, "to": new}
            for key, (old, new) in earlier.changes.items()
        ]
        folder.update(**fields, changes=folder.manifest.get("changes", []) + changes)
    folder.write_config(to_yaml(plan.config))
    member = Member(plan, folder, checkpoint, stopwatch)
    checkpoints.set_aside_newer(folder.path, member.position.steps)
    return member


def dispatcher_for(member: Member, resumed: bool) -> Dispatcher:
    info = run_info(member.folder.path, member.folder.manifest, to_plain(member.config))
    info = replace(info, start_step=member.position.steps, resumed=resumed)
    return Dispatcher(member.plan.sinks, info, member.journal.logbook)

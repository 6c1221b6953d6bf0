"""Starting a run from another run's parameters and normalisers: `init_from`."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.algorithms.parts.learner import pack, unpack
from jaxrl.config.fields import Role
from jaxrl.config.loading import to_plain
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, has_role
from jaxrl.config.secrets import is_withheld, reveal
from jaxrl.core.agent import Agent
from jaxrl.core.effects import idle_keys
from jaxrl.core.state import Hyperparameters, State
from jaxrl.envs.actions import Box
from jaxrl.networks.normalizers import Normalizers
from jaxrl.policy.stored_state import read_part
from jaxrl.runs.checkpoints import load_latest
from jaxrl.runs.provenance import code_changes, code_of
from jaxrl.runs.reader import StoredRun, read_manifest
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn

_SHAPING = (
    *(f"network.{key}" for key in ("kind", "hidden", "channels", "memory", "layer_norm")),
    *("algorithm.name", "algorithm.dueling"),
)


class Source(NamedTuple):
    """What a new run takes over."""

    params: dict[str, Any]
    normalizers: Normalizers
    record: dict[str, Any]
    """For `run.json`."""
    notice: str

    def applied(self, agent: Agent, state: State, numbers: Hyperparameters) -> State:
        """The state of a new run, with a learner made afresh from the source's parameters."""
        pairs = zip(self.normalizers, state.normalizers, strict=True)
        normalizers = Normalizers(*(own if theirs is None else theirs for theirs, own in pairs))
        params = pack(state.learner.params | self.params)
        now = state.for_acting(numbers)._replace(params=params, normalizers=normalizers)
        return state._replace(
            learner=agent.algorithm(now, "start")._new_learner(params), normalizers=normalizers
        )


def load_source(config: Config, agent: Agent) -> Source | None:
    if config.init_from is None:
        return None
    try:
        return _load(source_folder(config), config, agent)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None


def source_folder(config: Config) -> Path:
    return Path(reveal(config.init_from, "init_from")).expanduser()


def _load(path: Path, config: Config, agent: Agent) -> Source:
    theirs = StoredRun(path).config
    if (checkpoint := load_latest(path)) is None:
        raise InputError(f"{path} has no checkpoint.")
    idle = {each.key for each in idle_keys(config, agent)}
    old, new = (flatten(to_plain(each)) for each in (theirs, config))
    for key in sorted(new.keys() - idle):
        if has_role(key, Role.INTERPRETS) and old[key] != new[key]:
            raise InputError(
                f"{path} has {key}={old[key]}, and its parameters would mean something else with "
                f"{new[key]}. Set it the same."
            )
    arrays, steps = checkpoint.arrays, checkpoint.notes.steps
    wanted = jax.eval_shape(unpack, agent.param_shapes)
    stored = {name.split("/")[1] for name in arrays if name.startswith("params/")}
    # Another algorithm has other critics, so a whole one may be missing. The policy may not.
    fresh = sorted(name for name in wanted.keys() - stored if not name.startswith("policy"))
    if ("log_std" in wanted) != ("log_std" in stored):
        raise InputError(
            f"{path} was trained with {theirs.algorithm.name}, whose outputs stand for other "
            f"actions than those of {config.algorithm.name}. Set algorithm.name the same."
        )
    if box := agent.actions.reals:
        _check_bounds(path, box, config, is_squashed="log_std" not in wanted)
    is_reset = config.network.initial_std not in (None, theirs.network.initial_std)
    try:
        params = {
            name: read_part(arrays, f"params/{name}", shapes)
            for name, shapes in wanted.items()
            if name not in fresh and not (name == "log_std" and is_reset)
        }
    except InputError as error:
        keys = [key for key in _SHAPING if key in old and old[key] != new.get(key, old[key])]
        causes = "".join(f" {path} has {key}={old[key]}." for key in keys)
        raise InputError(f"{error}{causes}") from None
    if not params:
        raise InputError(f"{path} has none of the networks {', '.join(wanted)}.")
    shapes = jax.eval_shape(agent.initial_normalizers)
    normalizers = Normalizers(
        read_part(arrays, "normalizers/observations", shapes.observations),
        read_part(arrays, "normalizers/returns", shapes.returns)
        if theirs.normalize.rewards and config.normalize.rewards
        else None,
    )
    notice = f"Starting from {path} at its step {steps:,}."
    notice += f" It has no {' or '.join(fresh)}, so they start afresh." if fresh else ""
    manifest = read_manifest(path)
    if "code.network" in code_changes(manifest.get("code"), code_of(agent)):
        warn(f"init_from: the torso's code is not that of {path}, so it may compute otherwise.")
    if not theirs.encoding.inputs and len(agent.sees.every) > 1:
        notice += " It did not record its observation's names, so keep them as they were."
    named = to_plain(config)["init_from"]
    record = {
        "path": named if is_withheld(named) else str(path),
        "id": manifest["id"],
        "step": steps,
    }
    return Source(params, normalizers, record, notice)


def _check_bounds(path: Path, box: Box, config: Config, is_squashed: bool) -> None:
    """A squashed policy never leaves the source's bounds. One that is always clipped is stuck."""
    low, high, slack = box.centre - box.unit, box.centre + box.unit, 1e-5 * box.unit
    beyond = (box.low.ravel() < low - slack) | (box.high.ravel() > high + slack)
    apart = (box.low.ravel() > high) | (box.high.ravel() < low)
    for at in np.flatnonzero(beyond if is_squashed else apart)[:1]:
        raise InputError(
            f"{path} keeps an action within the bounds {low[at]:g} to {high[at]:g}, and here they "
            f"are {box.low.flat[at]:g} to {box.high.flat[at]:g}, so {config.algorithm.name} could "
            "not reach them all. Train both runs with bounds that cover both."
        )

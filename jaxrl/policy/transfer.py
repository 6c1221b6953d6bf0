"""What a run takes over: its own encoding on resuming, or another run's parameters."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.algorithms import BUILT_IN
from jaxrl.config.arguments import as_text, with_tags
from jaxrl.config.fields import Role
from jaxrl.config.loading import load_config, to_plain
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Config, Convention, EncodingConfig, has_role
from jaxrl.config.secrets import is_withheld, reveal
from jaxrl.core.agent import Agent
from jaxrl.core.idle_keys import idle_keys
from jaxrl.core.state import Hyperparameters, State
from jaxrl.core.stored_state import read_part
from jaxrl.core.team import Team, joined, part_of
from jaxrl.envs.actions import Box
from jaxrl.networks.normalizers import Normalizers
from jaxrl.numerics.packing import pack, unpack
from jaxrl.runs.checkpoints import Checkpoint, load_latest, of_policy
from jaxrl.runs.provenance import code_changes, code_of
from jaxrl.runs.reader import CONFIG, StoredRun, holds_run, read_manifest
from jaxrl.support.components import UserObjects, is_users, passed_name
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn

_SHAPING = (
    *(f"network.{key}" for key in ("kind", "hidden", "channels", "memory", "layer_norm")),
    *("network.critic_hidden", "algorithm.name", "algorithm.dueling"),
)


class Source(NamedTuple):
    """What a new run takes over."""

    params: dict[str, Any]
    normalizers: Normalizers
    act_state: Any
    keys: dict[str, Any]
    """Its values of those keys of the `algorithm` block that the new run changes."""
    record: dict[str, Any]
    """For `run.json`."""
    notice: str

    def applied(self, agent: Agent, state: State, hyperparameters: Hyperparameters) -> State:
        """The state of a new run, with a learner made afresh from the source's parameters."""
        pairs = zip(self.normalizers, state.normalizers, strict=True)
        normalizers = Normalizers(*(own if theirs is None else theirs for theirs, own in pairs))
        params = pack(state.learner.params | self.params)
        policy = state.for_acting(hyperparameters)._replace(params=params, normalizers=normalizers)
        learner = agent.new_learner(policy)
        if self.act_state is not None:
            # An array that a changed key starts otherwise is the user's choice, and not inherited.
            def choose(ours: Any, unchanged: Any, trained: Any) -> Any:
                return jnp.where((ours == unchanged).all(), trained, ours)

            arrays = learner.act_state, agent.first_act_state(policy, self.keys), self.act_state
            learner = learner.replace(act_state=jax.tree.map(choose, *arrays))
        return state.with_learner(learner)._replace(normalizers=normalizers)


class TeamSource(NamedTuple):
    """A `Source` for each policy."""

    sources: dict[str, Source]
    record: dict[str, Any]
    notice: str

    def applied(self, team: Any, state: State, hyperparameters: Hyperparameters) -> State:
        each = {}
        for name, source in self.sources.items():
            parts = {x: part_of(getattr(state, x), name) for x in ("learner", "normalizers")}
            each[name] = source.applied(
                team.members[name], state._replace(**parts), hyperparameters
            )
        state = state._replace(
            learner=joined({name: own.learner for name, own in each.items()}),
            normalizers=joined({name: own.normalizers for name, own in each.items()}),
        )
        return state.with_learner(
            team.with_earlier(state.learner, state.for_acting(hyperparameters))
        )


def load_source(config: Config, agent: Agent) -> Source | TeamSource | None:
    if config.init_from is None:
        return None
    try:
        path = source_folder(config)
        theirs = StoredRun(path).config
        if (checkpoint := load_latest(path)) is None:
            raise InputError(f"{path} has no checkpoint.")
        if bool(theirs.encoding.policies) != isinstance(agent, Team):
            raise InputError(f"one of this run and {path} has several agents, and the other one.")
        if not isinstance(agent, Team):
            return _load(path, checkpoint, config, agent)
        sources = {
            name: _load(path, of_policy(checkpoint, name), config, member)
            for name, member in agent.members.items()
        }
        first = next(iter(sources.values()))
        return TeamSource(sources, first.record, first.notice)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None


def source_folder(config: Config) -> Path:
    return Path(reveal(config.init_from, "init_from")).expanduser()


def _load(path: Path, checkpoint: Checkpoint, config: Config, agent: Agent) -> Source:
    theirs = StoredRun(path).config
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
    if not theirs.encoding.inputs and len(agent.task.groups.every) > 1:
        notice += " It did not record its observation's names, so keep them as they were."
    named = to_plain(config)["init_from"]
    where = named if is_withheld(named) else str(path)
    record = {"init_from": {"path": where, "id": manifest["id"], "step": steps}}
    act_state = None
    if any(name.partition("/")[0] == "act_state" for name in arrays):  # Its policy depends on it.
        act_state = read_part(arrays, "act_state", agent.act_state_shapes)
    own, others = dict(config.algorithm), dict(theirs.algorithm)
    changed = {
        key: others[key]
        for key in own.keys() & others.keys() - {"name", "optimizer", "anneal"}
        if isinstance(others[key], type(own[key])) and others[key] != own[key]
    }
    return Source(params, normalizers, act_state, changed, record, notice)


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


_PACE = ("algorithm.learning_rate", "algorithm.epochs")
_INPUTS = ("policy_inputs", "critic_inputs")
_CHOSEN_IF_NULL = {
    "network": ("channels", "initial_std"),
    "evaluation": ("greedy", "opponent"),
    "logging": ("info_sum",),
}
"""Null leaves these to jaxrl, and a stored run may have been given a value of its own."""
_FOR_INPUTS = (Convention.BYTE_IMAGES, Convention.INT32_OBSERVATIONS)


def inherit_encoding(config: Config, objects: UserObjects, resumed: Path | None) -> Config:
    """The config to train with. `resumed` is a folder that may hold its run."""
    if resumed is not None and holds_run(resumed) and (resumed / CONFIG).exists():
        stored = StoredRun(resumed).config
        if "algorithm.name" in config.left_out and stored.algorithm.name in BUILT_IN:
            config = load_config(config, {"algorithm.name": stored.algorithm.name})
        config = _with_earlier_choices(config, stored, "")
        return _marking_trained(_as_stored(config, objects, stored), stored, "")
    if config.init_from is not None:
        try:
            source = StoredRun(source_folder(config)).config
            config = _with_earlier_choices(config, source, "network.", "normalize.")
            if source.algorithm.name == config.algorithm.name:
                # The usual pace would undo a policy that began as a copy, for one.
                config = _with_earlier_choices(config, source, *_PACE)
            return _marking_trained(_as_source(config, source), source, "network.", "algorithm.")
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
    return config.model_copy(update={"encoding": EncodingConfig()})


def _with_earlier_choices(config: Config, earlier: Config, *blocks: str) -> Config:
    """A key that is left out stays as the parameters were trained with it."""
    known = flatten(earlier.model_dump()).keys() - {"algorithm.name"}
    if is_users(earlier.network.kind):  # A folder must not be able to have code imported.
        known.remove("network.kind")
    keys = {key for key in config.left_out & known if key.startswith(blocks)}
    config = config.with_values({key: earlier.value_of(key) for key in keys})
    return config.leaving_out(config.left_out - keys)


def _marking_trained(config: Config, earlier: Config, *blocks: str) -> Config:
    ours, theirs = (flatten(to_plain(each)) for each in (config, earlier))
    same = (key for key in ours.keys() & theirs.keys() if ours[key] == theirs[key])
    return config.marked(trained=[key for key in same if key.startswith(blocks)])


def _as_stored(config: Config, objects: UserObjects, stored: Config) -> Config:
    """A stored run may spell the same environment otherwise."""
    if stored.env.id == passed_name(objects.env, outermost=True):
        config = config.changed("env", id=stored.env.id)
    with suppress(InputError):  # A tuple, for one, may have been stored and passed on as a list.
        untyped = load_config({"env.params": as_text(config.env.params)}).env.params
        if with_tags(untyped) == with_tags(stored.env.params):
            config = config.changed("env", params=stored.env.params)
    config = config.model_copy(update={"encoding": stored.encoding})
    ours, theirs = (to_plain(each)["env"] for each in (config, stored))
    is_other = any(ours[key] != theirs[key] for key in ("id", "params", "wrappers"))
    if is_other or any(config.network[key] != stored.network[key] for key in _INPUTS):
        # Resuming refuses that change by its key, which says more than what follows from it.
        config = config.changed("encoding", inputs=(), critic_inputs=(), actions=(), policies=())
    for block, keys in _CHOSEN_IF_NULL.items():
        unset = (key for key in keys if not config.layer(f"{block}.{key}"))
        kept = {key: stored[block][key] for key in unset if config[block][key] is None}
        config = config.changed(block, **kept)
    return config


def _as_source(config: Config, source: Config) -> Config:
    for key in ("image_layout", "image_scale"):
        if config.env[key] not in (None, source.env[key]):
            raise InputError(
                f"env.{key} would give the parameters other inputs than they were trained on. "
                "Leave it out, and the source's reading is kept."
            )
    theirs, network = source.encoding, config.network
    keys = (*_INPUTS, "channels") if not (network.kernels or network.strides) else _INPUTS
    config = config.changed("network", **{x: source.network[x] for x in keys if network[x] is None})
    return config.model_copy(update={"encoding": theirs}).changed(
        "encoding",
        carried=None,
        privileged=None if theirs.inputs else (),  # With no record of its inputs, it read them all.
        conventions=tuple(each for each in theirs.conventions if each in _FOR_INPUTS),
    )

"""The training state as the named arrays of a checkpoint. The names are part of the format."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.replay import Rings, filled_part
from jaxrl.core.agent import Agent
from jaxrl.core.state import (
    EpisodeSums,
    Observers,
    PolicyState,
    Progress,
    State,
    Unfinished,
    to_words,
)
from jaxrl.core.stopping import Cohorts, Peak, Snapshot, StopScore
from jaxrl.core.turns import Waiting
from jaxrl.envs.spaces import View
from jaxrl.networks.normalizers import Moments, Normalizers
from jaxrl.numerics.packing import is_packed, pack, unpacked
from jaxrl.numerics.trees import Tree
from jaxrl.runs.checkpoints import STORAGE, Checkpoint
from jaxrl.runs.migration import upgraded_arrays
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn

Arrays = Mapping[str, np.ndarray]

# From each field to the name that it is stored under. Rename a field on the left only.
_LEARNER = {
    "_params": "params",
    "_optimizer": "optimizer",
    "extra": "extra",
    "act_state": "act_state",
    "_target": "target_params",
    "gradient_steps": "gradient_steps",
    "_rate_factor": "rate_factor",
    "_earlier": "earlier",
}
_STORED_NAMES: dict[type, dict[str, str]] = {
    Normalizers: {"observations": "observations", "returns": "returns"},
    Moments: {"seen": "seen", "mean": "mean", "variance": "variance"},
    Progress: {
        "steps": "steps",
        "updates": "updates",
        "status": "status",
        "stop_score": "standing",
        "stage": "stage",
    },
    StopScore: {
        "score": "score",
        "counts": "counts",
        "sums": "sums",
        "weight": "weight",
        "waiting": "waiting",
    },
    Cohorts: {"counts": "counts", "sums": "sums", "waited": "waited"},
    Peak: {"score": "score", "episodes": "episodes", "policy": "policy", "awaiting": "awaiting"},
    Snapshot: {
        "params": "params",
        "normalizers": "normalizers",
        "steps": "steps",
        "updates": "updates",
        "act_state": "act_state",
    },
    Unfinished: {"observers": "observers", "sums": "tally"},
    Observers: {
        "env_state": "env_state",
        "view": "percept",
        "memory": "memory",
        "length": "length",
        "params": "params",
    },
    View: {"observation": "observation", "mask": "mask"},
    EpisodeSums: {
        "total_reward": "total_reward",
        "length": "length",
        "discounted": "discounted",
        "remainder": "remainder",
        "info": "info",
        "stale": "stale",
        "waiting": "waiting",
    },
    Waiting: {
        "is_open": "is_open",
        "step": "step",
        "reward": "reward",
        "weight": "weight",
        "has_begun": "has_begun",
    },
    Rings: {
        "steps": "steps",
        "frames": "frames",
        "added": "added",
        "held": "held",
        "newest_frame": "newest_frame",
        "left_out": "left_out",
        "before": "before",
        "priorities": "priorities",
    },
    optax.ScaleByAdamState: {"count": "count", "mu": "mu", "nu": "nu"},
}


def to_arrays(state: State) -> dict[str, np.ndarray]:
    state = state.with_storage(state.storage and tuple(map(filled_part, state.storage)))
    return {name: np.asarray(leaf) for name, leaf in _named_state(state).items()}


def _named_state(state: State) -> dict[str, Any]:
    parts = {stored: getattr(state.learner, field) for field, stored in _LEARNER.items()}
    parts |= {"normalizers": state.normalizers, "progress": state.progress, "peak": state.peak}
    parts |= {_buffer_name(index): rings for index, rings in enumerate(state.storage or ())}
    return {
        name: leaf
        for prefix, part in (parts | {"rollout": state.unfinished}).items()
        for name, leaf in _named_leaves(prefix, unpacked(part)).items()
    }


def policy_arrays(policy: Snapshot) -> dict[str, np.ndarray]:
    """All that a checkpoint needs for acting."""
    parts = {"params": unpacked(policy.params), "normalizers": policy.normalizers}
    parts["act_state"] = policy.act_state
    parts["progress"] = {"steps": policy.steps, "updates": policy.updates}
    return {
        k: np.asarray(x) for at, part in parts.items() for k, x in _named_leaves(at, part).items()
    }


def stored_policy(agent: Agent, checkpoint: Checkpoint) -> PolicyState:
    arrays, steps = checkpoint.arrays, to_words([checkpoint.notes.steps])[0]
    params = read_part(arrays, "params", agent.param_shapes)
    normalizers = read_part(arrays, "normalizers", jax.eval_shape(agent.initial_normalizers))
    act_state = read_part(arrays, "act_state", agent.act_state_shapes)
    return PolicyState(params, normalizers, steps, agent.own_hyperparameters, act_state)


def from_arrays(arrays: Arrays, fresh: State) -> State:
    """Fill a state with the shapes of `fresh`. What must start afresh is None."""
    arrays = upgraded_arrays(arrays, _named_state(_without_memory(fresh)))
    # A run may take up an adaptive rate as it resumes, or give it up.
    factors = _named_leaves("rate_factor", fresh.learner._rate_factor)
    arrays = dict.fromkeys(factors, np.ones((), np.float32)) | {
        name: x for name, x in arrays.items() if factors or not name.startswith("rate_factor")
    }
    learner = {
        field: read_part(arrays, stored, getattr(fresh.learner, field))
        for field, stored in _LEARNER.items()
    }
    storage = None
    if fresh.storage and f"{STORAGE}/added" not in arrays:
        warn("The replay buffer was lost when the run failed, so it starts empty.")
    elif fresh.storage:
        buffers = enumerate(fresh.storage)
        storage = tuple(_read_rings(arrays, _buffer_name(at), like) for at, like in buffers)
    normalizers = read_part(arrays, "normalizers", fresh.normalizers)
    progress = read_part(arrays, "progress", fresh.progress)
    try:
        unfinished: Any = _read_unfinished(arrays, fresh.unfinished)
    except InputError:
        warn("The checkpoint's unfinished episodes do not fit this environment; they start again.")
        unfinished = None
    peak = read_part(arrays, "peak", fresh.peak)
    return State(Learner(**learner), normalizers, progress, unfinished, peak, storage)


def _buffer_name(index: int) -> str:
    return f"{STORAGE}/{index}" if index else STORAGE


def _read_rings(arrays: Arrays, prefix: str, like: Rings) -> Rings:
    wanted = _named_leaves(prefix, unpacked(_without_memory(like))).items()
    return read_part({x: _padded(arrays[x], own) for x, own in wanted if x in arrays}, prefix, like)


def _read_unfinished(arrays: Arrays, fresh: Unfinished) -> Unfinished:
    if fresh.observers is not None:
        return read_part(arrays, "rollout", fresh)
    # What restores a Python environment has no fixed shapes, so its driver checks it.
    prefix = "rollout/observers/"
    own: Any = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
    return Unfinished(own or None, read_part(arrays, "rollout/tally", fresh.sums))


def read_part(arrays: Arrays, prefix: str, like: Tree) -> Tree:
    """`like` has the shapes and dtypes that the part must have."""
    plain = unpacked(_without_memory(like))
    wanted = _named_leaves(prefix, plain)
    stored = {name for name in arrays if f"{name}/".startswith(f"{prefix}/")}
    if odd := sorted(stored ^ wanted.keys()):
        fault = "has an extra" if odd[0] in stored else "has no"
        raise InputError(f"The checkpoint does not fit this network: it {fault} {odd[0]}.")
    leaves = []
    for name, leaf in wanted.items():
        array = arrays[name]
        # NumPy stores a dtype that it does not know, such as bfloat16, as raw bytes.
        array = array.view(leaf.dtype) if array.dtype.kind == "V" else array
        if (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(
                f"The checkpoint does not fit this network and environment: {name} is "
                f"{array.dtype}{list(array.shape)}, not {leaf.dtype}{list(leaf.shape)}."
            )
        leaves.append(array)
    found = jax.tree.unflatten(jax.tree.structure(plain), leaves)
    return jax.tree.map(
        lambda a, b: pack(b, a.leading) if is_packed(a) else b, like, found, is_leaf=is_packed
    )


def _without_memory(shapes: Tree) -> Tree:
    """Arrays that take no memory, which can be unpacked where bare shapes cannot."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)


def _padded(stored: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A ring with the empty rows that were left out."""
    if stored.ndim < 2 or stored.shape[1] >= like.shape[1]:
        return stored
    whole = np.zeros((len(stored), like.shape[1], *stored.shape[2:]), stored.dtype)
    whole[:, : stored.shape[1]] = stored
    return whole


def _named_leaves(prefix: str, tree: Any) -> dict[str, Any]:
    """In the order of `jax.tree.leaves`."""
    if names := _STORED_NAMES.get(type(tree)):
        parts = [(names[field], part) for field, part in tree._asdict().items()]
    else:
        children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
        if children and not children[0][0]:
            return {prefix: tree}
        parts = [(jax.tree_util.keystr(path, simple=True), part) for path, part in children]
    return {
        name: leaf
        for key, part in parts
        for name, leaf in _named_leaves(f"{prefix}/{key}", part).items()
    }

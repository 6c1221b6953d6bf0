"""The training state as the named arrays of a checkpoint. The names are part of the format."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxrl.algorithms.optimizer import Learner
from jaxrl.engine.state import Normalizers, Observers, Progress, State, Tally, Unfinished
from jaxrl.engine.stopping import Standing
from jaxrl.envs.spaces import Percept
from jaxrl.errors import InputError
from jaxrl.messages import warn
from jaxrl.networks.normalizers import Moments
from jaxrl.trees import Tree

Arrays = Mapping[str, np.ndarray]

# From each field to the name that it is stored under. Rename a field on the left only.
_STORED_NAMES: dict[type, dict[str, str]] = {
    Normalizers: {"observations": "observations", "returns": "returns"},
    Moments: {"seen": "seen", "mean": "mean", "variance": "variance"},
    Progress: {"steps": "steps", "updates": "updates", "status": "status", "standing": "standing"},
    Standing: {"score": "score", "counts": "counts", "sums": "sums"},
    Unfinished: {"observers": "observers", "tally": "tally"},
    Observers: {
        "env_state": "env_state",
        "percept": "percept",
        "memory": "memory",
        "length": "length",
    },
    Percept: {"observation": "observation", "mask": "mask"},
    Tally: {"total_reward": "total_reward", "length": "length", "discounted": "discounted"},
    optax.ScaleByAdamState: {"count": "count", "mu": "mu", "nu": "nu"},
}


def to_arrays(state: State) -> dict[str, np.ndarray]:
    parts = _stable_parts(state) | {"rollout": state.unfinished}
    return {
        name: np.asarray(leaf)
        for prefix, part in parts.items()
        for name, leaf in _named_leaves(prefix, part).items()
    }


def from_arrays(arrays: Arrays, fresh: State) -> State:
    """Fill a state shaped like `fresh`, whose episodes stand in if the stored ones do not fit."""
    parts = {name: read_part(arrays, name, like) for name, like in _stable_parts(fresh).items()}
    try:
        unfinished = read_part(arrays, "rollout", fresh.unfinished)
    except InputError:
        warn("The checkpoint's unfinished episodes do not fit this environment; they start again.")
        unfinished = fresh.unfinished
    learner = Learner(parts["params"], parts["optimizer"], parts["extra"])
    return State(learner, parts["normalizers"], parts["progress"], unfinished)


def read_part(arrays: Arrays, prefix: str, like: Tree) -> Tree:
    wanted = _named_leaves(prefix, like)
    stored = {name for name in arrays if name.startswith(f"{prefix}/")}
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
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _stable_parts(state: State) -> dict[str, Any]:
    return {
        "params": state.learner.params,
        "optimizer": state.learner.optimizer,
        "extra": state.learner.extra,
        "normalizers": state.normalizers,
        "progress": state.progress,
    }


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

"""A greedy policy as an ONNX file, with its normaliser and action bounds inside."""

from pathlib import Path
from typing import Any

import jax

from jaxrl.envs.spaces import MASK_KEY, Percept
from jaxrl.errors import InputError
from jaxrl.runs.onnx import to_onnx
from jaxrl.runs.policy import act_greedily
from jaxrl.runs.trained import Trained


def export_onnx(trained: Trained, path: Path) -> tuple[list[str], list[str]]:
    """Write the file, and return the names of its inputs and outputs."""
    network = trained.agent.network
    observation, mask = network.spaces.percept_shapes(1)
    memory = jax.eval_shape(lambda: network.initial_memory(1))
    # The critic's memory, if it has its own, plays no part in acting.
    state = memory.get("policy")
    mask_is_inside = isinstance(observation, dict) and MASK_KEY in observation
    parts = {"observation": observation, "mask": None if mask_is_inside else mask, "state": state}
    inputs, structure = _named(parts), jax.tree.structure(parts)

    def act(**arrays: Any) -> tuple[Any, ...]:
        given = jax.tree.unflatten(structure, [arrays[name] for name in inputs])
        allowed = given["observation"][MASK_KEY] != 0 if mask_is_inside else given["mask"]
        percept = Percept(given["observation"], allowed)
        after, action = act_greedily(trained, dict.fromkeys(memory, given["state"]), percept)
        return action, *jax.tree.leaves(after.get("policy"))

    outputs = ["action", *_named({"next_state": state})]
    model = to_onnx(act, inputs, outputs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.SerializeToString())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    return list(inputs), outputs


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }

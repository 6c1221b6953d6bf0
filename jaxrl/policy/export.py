"""A greedy policy as an ONNX file, with its normaliser and action bounds inside."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.envs.spaces import Percept, as_mask, entry
from jaxrl.policy.acting import act_greedily
from jaxrl.policy.onnx import to_onnx
from jaxrl.policy.trained import Trained
from jaxrl.runs.outputs import write_output


def export_onnx(trained: Trained, path: Path) -> tuple[list[str], list[str]]:
    """Write the file, and return the names of its inputs and outputs."""
    agent = trained.agent
    observation, mask = agent.env.spaces.percept_shapes(1)
    memory = jax.eval_shape(lambda: agent.initial_memory(1))
    # The critic's memory, if it has its own, plays no part in acting.
    by_head = isinstance(memory, dict) and "policy" in memory
    state = memory["policy"] if by_head else memory
    key = agent.env.spaces.mask_key
    mask_is_inside = key is not None and entry(observation, key) is not None
    parts = {"observation": observation, "mask": None if mask_is_inside else mask, "state": state}
    inputs, structure = _named(parts), jax.tree.structure(parts)

    def act(**arrays: Any) -> tuple[Any, ...]:
        given = jax.tree.unflatten(structure, [arrays[name] for name in inputs])
        allowed = (
            as_mask(entry(given["observation"], key), jnp) if mask_is_inside else given["mask"]
        )
        percept = Percept(given["observation"], allowed)
        before = dict.fromkeys(memory, given["state"]) if by_head else given["state"]
        after, action = act_greedily(agent, trained.state, before, percept)
        return *jax.tree.leaves(action), *jax.tree.leaves(after["policy"] if by_head else after)

    outputs = list(_named({"action": agent.actions.env_shapes(), "next_state": state}))
    write_output(path, to_onnx(act, inputs, outputs).SerializeToString())
    return list(inputs), outputs


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }

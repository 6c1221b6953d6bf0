"""A policy as an ONNX file, with its normaliser and action bounds inside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxrl.config.schema import is_within
from jaxrl.envs.actions import as_member
from jaxrl.envs.spaces import View, as_mask, entry
from jaxrl.numerics import trees
from jaxrl.policy.onnx import to_onnx
from jaxrl.policy.policy import Trained, act, with_blanks
from jaxrl.runs.outputs import write_output


def export_onnx(
    trained: Trained, path: Path, run: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """Write the file, and return the names of its inputs and outputs. `run` is metadata."""
    agent, spaces, actions = trained.agent, trained.agent.task.spaces, trained.agent.actions
    every, mask = spaces.view_shapes(1)
    memory = jax.device_get(agent.initial_memory(1))
    # The critic's memory, if it has its own, plays no part in acting.
    by_head = isinstance(memory, dict) and "policy" in memory
    first = memory["policy"] if by_head else memory
    key = spaces.mask_key
    mask_is_inside = key is not None and entry(every, key) is not None
    inside = [x for x in agent.task.groups.every if is_within(x, f"observation.{key}")]
    wanted = {*agent.task.groups.policy, *(inside if mask_is_inside else ())}
    read = [name for name in agent.task.groups.every if name in wanted]
    observation = agent.task.groups.only(every, read)
    state = trees.shapes_of(first)
    parts = {"observation": observation, "mask": None if mask_is_inside else mask, "state": state}
    inputs, structure = _named(parts), jax.tree.structure(parts)
    draws = {"uniform": actions.noise_size - actions.deviations, "normal": actions.deviations}
    draws = {kind: size for kind, size in draws.items() if size and trained.selection == "sampled"}

    def policy(**arrays: Any) -> tuple[Any, ...]:
        parts = jax.tree.unflatten(structure, [arrays[name] for name in inputs])
        allowed = (
            as_mask(entry(parts["observation"], key), jnp) if mask_is_inside else parts["mask"]
        )
        given = dict(zip(read, jax.tree.leaves(parts["observation"]), strict=True))
        seen = with_blanks(agent, [given[name] for name in agent.task.groups.policy])
        before = _swapped(parts["state"], first)
        before = dict.fromkeys(memory, before) if by_head else before
        noise = jnp.concatenate([arrays[kind] for kind in draws], axis=1) if draws else None
        after, action = act(agent, trained.state, before, View(seen, allowed), noise)
        after = _swapped(after["policy"] if by_head else after, first)
        return *jax.tree.leaves(as_member(actions, action)), *jax.tree.leaves(after)

    outputs = list(_named({"action": actions.env_shapes(), "next_state": state}))
    model = to_onnx(policy, inputs, outputs, draws)
    facts = {**run, "step": trained.steps, "score": trained.score, "selection": trained.selection}
    for name, value in facts.items():
        if value is not None:
            model.metadata_props.add(key=name, value=str(value))
    write_output(path, model.SerializeToString())
    return list(inputs), outputs


def _swapped(state: PyTree[Array], first: PyTree[Array]) -> PyTree[Array]:
    """Zeros and an episode's `first` memory change places, so that a caller starts from zeros."""
    if not any(np.any(leaf) for leaf in jax.tree.leaves(first)):
        return state

    def rows_equal(other: Any) -> Array:
        same = jax.tree.map(lambda x, y: (x == y).all(tuple(range(1, x.ndim))), state, other)
        return jax.tree.reduce(jnp.logical_and, same)

    zeros = jax.tree.map(np.zeros_like, first)
    return trees.select(rows_equal(zeros), first, trees.select(rows_equal(first), zeros, state))


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }

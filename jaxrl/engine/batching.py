"""From a raw rollout to the batch that an algorithm learns from."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl import trees
from jaxrl.algorithms.base import Batch, Context
from jaxrl.engine.agent import Agent
from jaxrl.engine.rollout import Tick
from jaxrl.engine.state import Normalizers
from jaxrl.networks.network import Inputs, Params


def without_padding(
    rollout: Tick, whole_episodes: bool
) -> tuple[Tick, Bool[Array, "time observer"], Int[Array, ""] | int]:
    """Zero all that follows each observer's episode; also say which steps and rows are real."""
    ticks = rollout.reward.shape[0]
    if not whole_episodes:
        return rollout, jnp.ones(rollout.reward.shape, bool), ticks
    time = jnp.arange(ticks, dtype=jnp.int32)[:, None]
    last = jnp.where(rollout.done, time, ticks - 1).min(axis=0, keepdims=True)
    valid = time <= last
    return (
        trees.select(valid, rollout, jax.tree.map(jnp.zeros_like, rollout)),
        valid,
        last.max() + 1,
    )


def to_batch(
    agent: Agent,
    params: Params,
    normalizers: Normalizers,
    rollout: Tick,
    valid: Bool[Array, "time observer"],
    context: Context,
) -> Batch:
    """`normalizers` must standardise observations as they did when acting."""
    inputs = agent.inputs(normalizers, rollout.percept, rollout.memory)
    inputs = inputs._replace(dropout=rollout.dropout)
    if agent.network.recurrent:
        fresh = jnp.pad(rollout.done[:-1], ((1, 0), (0, 0)), constant_values=True)
        inputs = inputs._replace(fresh=fresh)
    terminated = rollout.done if agent.time_limit_is_terminal else rollout.terminated
    value = next_value = None
    if agent.network.has_value:

        def evaluate(inputs: Inputs) -> Any:
            return agent.network.step(params, inputs).value

        def value_after(step: Any) -> Array:
            before, percept = step
            memory = agent.network.step(params, before).memory if agent.network.recurrent else {}
            return evaluate(agent.inputs(normalizers, percept, memory))

        value = rollout.value
        if value is None:
            value = jnp.where(valid, _in_blocks(evaluate, inputs, context), 0)
        is_last = (jnp.arange(len(valid)) == len(valid) - 1)[:, None]
        cut_short = (rollout.truncated | is_last) & valid & ~terminated
        next_value = _next_values(value, cut_short, value_after, (inputs, rollout.next_percept))
    returns = normalizers.returns
    return Batch(
        inputs,
        rollout.action,
        rollout.behaviour.log_prob(rollout.action),
        rollout.reward if returns is None else returns.scale(rollout.reward),
        terminated,
        rollout.truncated & ~terminated,
        valid,
        value,
        next_value,
    )


def _next_values(
    value: Float[Array, "time observer"],
    cut_short: Bool[Array, "time observer"],
    value_after: Callable[[Any], Float[Array, " observer"]],
    steps: Any,
) -> Float[Array, "time observer"]:
    """The next row's value serves, except at the few steps after which play was cut short.

    Those are evaluated one for each observer at a time, which saves a pass over the batch.
    """
    time, observers = jnp.arange(value.shape[0])[:, None], jnp.arange(value.shape[1])

    def fill_earliest(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        missing, filled = loop
        earliest = jnp.where(missing, time, len(time) - 1).min(axis=0)
        found = value_after(trees.take(steps, (earliest, observers)))
        here = missing & (time == earliest[None])
        return missing & ~here, jnp.where(here, found[None], filled)

    shifted = jnp.pad(value[1:], ((0, 1), (0, 0)))
    return jax.lax.while_loop(lambda loop: loop[0].any(), fill_earliest, (cut_short, shifted))[1]


def _in_blocks(
    function: Callable[[Inputs], Array], inputs: Inputs, context: Context
) -> Float[Array, "time observer"]:
    ticks, observers = jax.tree.leaves(inputs)[0].shape[:2]
    flat, rows = trees.merge_leading_axes(inputs), ticks * observers
    if rows <= context.block:
        return function(flat).reshape(ticks, observers)

    def fill(results: Array, block: Inputs, start: Array, _: Array) -> Array:
        return jax.lax.dynamic_update_slice(results, function(block), (start,))

    size, used = trees.even_block(rows, context.block), context.ticks * observers
    results = trees.fold_blocks(fill, jnp.zeros(rows, "f4"), flat, size, used)
    return results.reshape(ticks, observers)

"""A critic's values for a rollout, and the advantages that follow from them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrl.algorithms.parts.context import Context
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch, DeviceAxis
from jaxrl.returns import gae

Critic = Callable[[Batch], Float[Array, " step"]]


def with_advantages(
    rollout: Batch, critic: Critic, gamma: ArrayLike, lam: ArrayLike, context: Context
) -> Batch:
    inputs = Batch(**{name: getattr(rollout, name) for name in vars(rollout.next)})
    value = rollout.value if "value" in rollout else _values(inputs, rollout.valid, critic, context)
    is_last = (jnp.arange(len(value)) == len(value) - 1)[:, None]
    cut_short = (rollout.truncated | is_last) & rollout.valid & ~rollout.terminated
    # A step's next value is the next row's value, except after a time limit and in the last row.
    later = jnp.pad(value[1:], ((0, 1), (0, 0)))
    if context.branches:
        later = _fill_in(later, cut_short, critic, rollout.next)
    else:
        later = jnp.where(cut_short, _values(rollout.next, rollout.valid, critic, context), later)
    advantage = gae(
        rollout.reward,
        value,
        later,
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        gamma=gamma,
        lam=lam,
    )
    return rollout.replace(value=value, advantage=advantage, target=value + advantage)


def explained_variance(steps: Batch, device_axis: DeviceAxis) -> Float[Array, ""]:
    *_, variance = device_axis.moments(steps.target, steps.valid)
    *_, unexplained = device_axis.moments(steps.target - steps.value, steps.valid)
    return jnp.where(variance > 0, 1 - unexplained / variance, 0)


def _values(
    inputs: Batch, valid: Bool[Array, "time observer"], critic: Critic, context: Context
) -> Float[Array, "time observer"]:
    inputs, rows = trees.merge_leading_axes(inputs), valid.size

    def fill(values: Array, block: Batch, start: Array, _: Array) -> Array:
        return jax.lax.dynamic_update_slice(values, critic(block), (start,))

    if rows <= context.block:
        values = critic(inputs)
    else:
        size, used = trees.even_block(rows, context.block), context.rows_used(valid.ravel())
        values = trees.fold_blocks(fill, jnp.zeros(rows, "f4"), inputs, size, used)
    return jnp.where(valid, values.reshape(valid.shape), 0)


def _fill_in(
    values: Float[Array, "time observer"],
    wanted: Bool[Array, "time observer"],
    critic: Critic,
    next_inputs: Batch,
) -> Float[Array, "time observer"]:
    """Evaluate only the few wanted rows, one for each observer at a time, to save a whole pass."""
    time, observers = jnp.arange(values.shape[0])[:, None], jnp.arange(values.shape[1])

    def fill_earliest(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        missing, filled = loop
        earliest = jnp.where(missing, time, len(time) - 1).min(axis=0)
        found = critic(trees.take(next_inputs, (earliest, observers)))
        here = missing & (time == earliest[None])
        return missing & ~here, jnp.where(here, found[None], filled)

    return jax.lax.while_loop(lambda loop: loop[0].any(), fill_earliest, (wanted, values))[1]

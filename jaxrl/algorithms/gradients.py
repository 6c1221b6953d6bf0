"""From a loss for each step to the gradient over the whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl import trees
from jaxrl.algorithms.base import Batch, Context
from jaxrl.algorithms.optimizer import Metrics
from jaxrl.networks.network import Inputs, Network, Params
from jaxrl.reductions import WholeBatch


class Samples(NamedTuple):
    """What a loss is computed from: [step], or [observer, time] for a network with memory."""

    inputs: Inputs
    action: Array
    log_prob: Float[Array, "*step"]
    valid: Bool[Array, "*step"]
    advantage: Any
    target: Any


StepLoss = Callable[[Params, Samples], dict[str, Float[Array, "*step"]]]
"""Gives each step's `loss`, and any other terms to log."""


def to_samples(
    network: Network, batch: Batch, advantage: Any = None, target: Any = None
) -> Samples:
    samples = Samples(batch.inputs, batch.action, batch.log_prob, batch.valid, advantage, target)
    return (trees.swap_leading_axes if network.recurrent else trees.merge_leading_axes)(samples)


def mean_gradient(
    step_loss: StepLoss,
    params: Params,
    samples: Samples,
    context: Context,
    used: Array | int | None = None,
) -> tuple[Params, Metrics]:
    """Average the loss's gradient, and each term, over the real steps on every device.

    Steps go through the network in blocks that fit the cache, and no further than row `used`.
    """

    def totals(block: Samples) -> tuple[Params, Metrics]:
        def loss(params: Params) -> tuple[Array, Metrics]:
            terms = step_loss(params, block)
            sums = {name: jnp.where(block.valid, term, 0).sum() for name, term in terms.items()}
            return sums["loss"], sums

        return jax.grad(loss, has_aux=True)(params)

    rows = trees.row_count(samples)
    if rows <= context.block or samples.valid.ndim > 1:
        sums = totals(samples)
    else:
        sums = _sum_blocks(totals, samples, context.block, rows if used is None else used)
    sums, count = context.whole.add((sums, samples.valid.sum()))
    return jax.tree.map(lambda total: total / count, sums)


def _sum_blocks(
    totals: Callable[[Samples], Any], samples: Samples, largest: int, used: Array | int
) -> Any:
    rows = trees.row_count(samples)
    size = trees.even_block(rows, largest)
    totals = jax.jit(totals)  # Traced once, for its shapes and for the loop.

    def block_at(index: Array) -> Samples:
        start = jnp.minimum(index * size, rows - size)
        block = trees.slice_rows(samples, start, size)
        # The last block may overlap the one before, whose steps must not count twice.
        return block._replace(valid=block.valid & (start + jnp.arange(size) >= index * size))

    def add(index: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, totals(block_at(index)))

    shapes = jax.eval_shape(totals, jax.eval_shape(block_at, 0))
    return jax.lax.fori_loop(0, -(-used // size), add, jax.tree.map(jnp.zeros_like, shapes))


def explained_variance(
    batch: Batch, target: Float[Array, "time observer"], whole: WholeBatch
) -> Float[Array, ""]:
    """1 for a perfect value function, 0 for a constant one, and 0 when the targets are equal."""
    *_, variance = whole.moments(target, batch.valid)
    *_, unexplained = whole.moments(target - batch.value, batch.valid)
    return jnp.where(variance > 0, 1 - unexplained / variance, 0)

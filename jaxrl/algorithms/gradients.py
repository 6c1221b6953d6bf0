"""From a loss for each step to the gradient over the whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl import trees
from jaxrl.algorithms.base import Batch, Context
from jaxrl.algorithms.optimizer import Metrics
from jaxrl.algorithms.packing import Packed, pack, unpack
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
    params: Params | Packed,
    samples: Samples,
    context: Context,
    used: Array | int | None = None,
) -> tuple[Any, Metrics]:
    """Average the loss's gradient, and each term, over the real steps on every device.

    Steps go through the network in blocks that fit the cache, and no further than row `used`.
    The gradient is packed if `params` is.
    """
    tree = unpack(params)

    def totals(block: Samples) -> tuple[Any, Packed]:
        def total(term: Array) -> Array:
            steps = tuple(range(-block.valid.ndim, 0))
            return jnp.where(jnp.broadcast_to(block.valid, term.shape), term, 0).sum(steps)

        def loss(params: Params) -> tuple[Array, Metrics]:
            terms = step_loss(params, block)
            return total(terms["loss"]), terms

        gradient, terms = jax.grad(loss, has_aux=True)(tree)
        sums = jax.tree.map(total, pack(terms, block.valid.shape))
        return pack(gradient) if isinstance(params, Packed) else gradient, sums

    rows = trees.row_count(samples)
    if rows <= context.block or samples.valid.ndim > 1:
        sums = totals(samples)
    else:
        sums = _sum_blocks(totals, samples, context.block, rows if used is None else used)
    sums, count = context.whole.add((sums, samples.valid.sum()))
    gradient, terms = jax.tree.map(lambda total: total / count, sums)
    return gradient, unpack(terms)


def _sum_blocks(
    totals: Callable[[Samples], Any], samples: Samples, largest: int, used: Array | int
) -> Any:
    totals = jax.jit(totals)  # Traced once, for its shapes and for the loop.

    def add(sums: Any, block: Samples, _: Array, unseen: Bool[Array, " step"]) -> Any:
        return jax.tree.map(jnp.add, sums, totals(block._replace(valid=block.valid & unseen)))

    size = trees.even_block(trees.row_count(samples), largest)
    shapes = jax.eval_shape(lambda: totals(trees.take(samples, slice(size))))
    return trees.fold_blocks(add, jax.tree.map(jnp.zeros_like, shapes), samples, size, used)


def explained_variance(
    batch: Batch, target: Float[Array, "time observer"], whole: WholeBatch
) -> Float[Array, ""]:
    """1 for a perfect value function, 0 for a constant one, and 0 when the targets are equal."""
    *_, variance = whole.moments(target, batch.valid)
    *_, unexplained = whole.moments(target - batch.value, batch.valid)
    return jnp.where(variance > 0, 1 - unexplained / variance, 0)

"""From a loss for each step to its gradient over the whole batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.networks.network import Params
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.packing import pack, unpack
from jaxrl.numerics.sums import count_true
from jaxrl.support.errors import InputError

Terms = dict[str, Float[Array, "*step"]]
StepLoss = Callable[[Params, Batch], Terms]

_SHORTEST_SEQUENCE = 16
_MOST_PADDED_OBSERVERS = 16
"""With more, the longest episode outlasts the usual one so far that dropping padding pays."""


def mean_gradient(
    step_loss: StepLoss, params: Params, steps: Batch, context: Context, divisor: Any = None
) -> tuple[Params, Metrics]:
    """Steps go through the network in blocks that fit the cache. Blocks of padding are skipped."""
    names: list[str] = []

    def totals(block: Batch) -> tuple[Params, Float[Array, " term"]]:
        def loss(params: Params) -> tuple[Array, Terms]:
            terms = _checked(step_loss(params, block), block.valid.shape, step_loss)
            return jnp.where(block.valid, terms["loss"], 0).sum(), terms

        gradient, terms = jax.grad(loss, has_aux=True)(params)
        names[:] = terms
        # As one array, so that a single kernel sums them all.
        table = jax.lax.optimization_barrier(jnp.stack([x.ravel() for x in terms.values()]))
        return gradient, jnp.where(block.valid.reshape(1, -1), table, 0).sum(axis=1)

    steps = flattened(steps)
    if steps.valid.ndim > 1:
        found = _sum_sequences(totals, steps, context), steps.valid.sum(dtype=jnp.int32)
    elif len(steps.valid) <= context.block:
        found = totals(steps), steps.valid.sum(dtype=jnp.int32)
    else:
        found = _sum_blocks(totals, steps, context)
    (gradient, terms), count = context.device_axis.sum(found)
    count = jnp.maximum(count, 1)  # With no real step, the gradient is zero.
    divisor = count if divisor is None else divisor
    means = terms / jnp.array([divisor if name == "loss" else count for name in names], jnp.float32)
    return jax.tree.map(lambda x: x / divisor, gradient), dict(zip(names, means, strict=True))


def _checked(terms: Any, shape: tuple[int, ...], step_loss: Any) -> Terms:
    name, code = (
        getattr(step_loss, "__qualname__", "The loss"),
        getattr(step_loss, "__code__", None),
    )
    source = name.rpartition("<locals>.")[2]
    source += f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
    if not isinstance(terms, Mapping) or "loss" not in terms:
        found = f"the terms {list(terms)}" if isinstance(terms, Mapping) else "no dict"
        raise InputError(f"{source} must return a dict with the term 'loss', and returned {found}.")
    for key, term in terms.items():
        if key in ("gradient_norm", "learning_rate"):
            raise InputError(f"{source} has a term {key!r}, which jaxrl logs itself. Rename it.")
        # A term that is only logged may be the same for all steps.
        if jnp.shape(term) != shape and (key == "loss" or jnp.ndim(term)):
            raise InputError(
                f"{source} must give one number for each step, which is shape {list(shape)}, and "
                f"its {key!r} has shape {list(jnp.shape(term))}. jaxrl takes the mean itself."
            )
    return {key: jnp.broadcast_to(jnp.asarray(x, jnp.float32), shape) for key, x in terms.items()}


def flattened(steps: Batch) -> Batch:
    """[time, observer] becomes [step], unless there is memory, which needs the sequences."""
    has_memory = "memory" in steps and jax.tree.leaves(steps.memory)
    return steps if has_memory or steps.valid.ndim == 1 else trees.merge_leading_axes(steps)


def _sum_sequences(totals: Callable[[Batch], Any], steps: Batch, context: Context) -> Any:
    """`totals` of the shortest of a few lengths that holds every episode.

    A loop that ends with the episodes cannot be differentiated, so each length is compiled.
    """
    rows = len(steps.valid)
    lengths = [rows // part for part in (36, 6) if rows // part >= _SHORTEST_SEQUENCE]
    if not (lengths and context.has_padding and context.branches):
        return totals(steps)
    used = context.device_axis.max(jnp.asarray(context.rows_used(steps.valid.any(axis=1))))
    cuts = [lambda n=n: totals(trees.take(steps, slice(n))) for n in (*lengths, rows)]
    return jax.lax.switch(sum(jnp.int32(used > n) for n in lengths), cuts)


def _sum_blocks(totals: Callable[[Batch], Any], steps: Batch, context: Context) -> Any:
    """The sum of `totals` over blocks of the real steps, and how many those are."""

    @jax.jit  # Traced once, for its shapes and for the loop.
    def packed_totals(block: Batch) -> Any:
        return pack(totals(block))

    def add(sums: Any, block: Batch, _: Array, unseen: Bool[Array, " step"]) -> Any:
        return jax.tree.map(jnp.add, sums, packed_totals(block.replace(valid=block.valid & unseen)))

    def add_listed(sums: Any, rows: Array, start: Array, unseen: Bool[Array, " step"]) -> Any:
        return add(
            sums, trees.gather(steps, rows), start, unseen & (start + jnp.arange(size) < count)
        )

    size = trees.even_block(len(steps.valid), context.block)
    shapes = jax.eval_shape(lambda: packed_totals(trees.take(steps, slice(size))))
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    is_sparse = context.is_largely_padding and context.observers_here > _MOST_PADDED_OBSERVERS
    if is_sparse and context.branches:
        rows, count = _true_rows(steps.valid, size, context.rows_used(steps.valid))
        return unpack(trees.fold_blocks(add_listed, zeros, rows, size, count)), count
    sums = trees.fold_blocks(add, zeros, steps, size, context.rows_used(steps.valid))
    return unpack(sums), count_true(steps.valid)


def _true_rows(flags: Bool[Array, " row"], size: int, used: Any) -> tuple[Array, Array]:
    """Like `jnp.nonzero`, with how many there are. It looks only at the first `used` rows."""

    def add(found: tuple[Array, Array], flags: Array, start: Array, unseen: Array) -> Any:
        (rows, count), flags = found, flags & unseen
        counts = count + jnp.cumsum(flags, dtype=jnp.int32)
        places, here = jnp.where(flags, counts - 1, len(rows)), start + jnp.arange(size, dtype="i4")
        return rows.at[places].set(here, mode="drop", wrap_negative_indices=False), counts[-1]

    return trees.fold_blocks(add, (jnp.zeros(len(flags), "i4"), jnp.int32(0)), flags, size, used)

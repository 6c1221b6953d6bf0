"""Trying a user's torso, for the faults that would train without a word."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.networks.torsos import SWITCHES, Torso
from jaxrl.numerics import jaxprs, streams, trees
from jaxrl.support.errors import InputError, describe_error


def check_contract(torso: Torso) -> None:
    params = jax.eval_shape(torso.init, jax.eval_shape(streams.library_keys, np.zeros(1, "u4")))
    problem = _idle_dropout(torso, params) or _unsteady(torso, params) or _mixed_rows(torso, params)
    if problem:
        raise InputError(f"network.kind: {torso.name} cannot be used: {problem}.")


def _first_step(torso: Torso, params: Any, row: Any) -> Any:
    return torso.apply(params, torso.initial_state(1), row, None, 0)


def _unsteady(torso: Torso, params: Any) -> str | None:
    if jaxprs.traced_alike(partial(_first_step, torso), params, torso.row):
        return None
    return "it computes something else each time that it is traced. Seed what it draws from NumPy"


def _idle_dropout(torso: Torso, params: Any) -> str | None:
    idle = []

    def watch(method: Any, arguments: Any, options: Any, context: Any) -> Any:
        layer = context.module
        rate = layer.rate if isinstance(layer, nn.Dropout) else 0
        if isinstance(layer, nn.MultiHeadDotProductAttention):
            rate = layer.dropout_rate
        if rate and context.method_name == "__call__":
            idle.append(layer.name)
        return method(*arguments, **options)

    if not torso.has_dropout:
        with nn.intercept_methods(watch):
            jax.eval_shape(partial(_first_step, torso), params, torso.row)
    if not idle:
        return None
    return (
        f"its {idle[0]} never drops anything. Switch it with an argument of __call__ that is "
        f"called {', '.join(SWITCHES)}, or give it a rate of 0"
    )


def _mixed_rows(torso: Torso, params: Any) -> str | None:
    """A row must give the same in any place of a batch, and among any others."""
    generator = np.random.default_rng(0)

    def drawn(like: Any, low: float, high: float, *shape: int) -> Any:
        if not jnp.issubdtype(like.dtype, jnp.floating):
            return np.zeros(shape or like.shape, like.dtype)
        return generator.uniform(low, high, shape or like.shape).astype(like.dtype)

    def weights(like: Any) -> Any:
        # Not its own first ones, since a layer that starts at zero would hide what feeds it.
        if like.ndim < 2:
            return drawn(like, 0.2, 1)
        bound = (like.shape[-1] / max(like.size, 1)) ** 0.5
        return drawn(like, -bound, bound)

    def apply(params: Any, state: Any, rows: Any) -> Any:
        return torso.apply(params, state, rows, None, 0)

    one = jax.eval_shape(lambda: torso.initial_state(1)), torso.row
    rows = jax.tree.map(lambda like: drawn(like, 0, 1, 5, *like.shape[1:]), one)
    params = jax.tree.map(weights, params)
    quickly = jax.jit(apply, compiler_options={"xla_backend_optimization_level": 0})
    try:
        with jax.ensure_compile_time_eval(), jax.debug_nans(False):
            first = quickly(params, *trees.take(rows, np.array([0, 1, 2])))
            second = quickly(params, *trees.take(rows, np.array([3, 4, 0])))
    except Exception as error:
        return f"on a batch of 3 it raised {describe_error(error)}"
    for ours, theirs in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        if len(ours) != 3:
            return f"it must return a row for each observation, and gave {len(ours)} for 3"
        margin = 1e-3 * np.nan_to_num(abs(ours[0]), posinf=0).max(initial=0)
        if not np.allclose(ours[0], theirs[2], 1e-3, margin, equal_nan=True):
            return (
                "a row's features depend on the other rows of the batch, or on its place there. "
                "Check that no layer works along axis 0, as attention does with no token axis"
            )
    return None

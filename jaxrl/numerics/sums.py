"""Sums over time: of many float32 rewards with their small terms kept, and as scans."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int


def add_exactly(total: Any, remainder: Any, term: Any) -> tuple[Any, Any]:
    """Add to a sum that is kept as its nearest float and what that leaves out (Knuth's TwoSum).

    It takes JAX's arrays or NumPy's.
    """
    rough = total + term
    taken = rough - total
    remainder = remainder + ((total - (rough - taken)) + (term - taken))
    total = rough + remainder
    return total, remainder - (total - rough)


def sum_over_time(terms: Float[Array, "time observer"]) -> Float[Array, " observer"]:
    """With no loop: the terms' leading bits add up without rounding, and the rest are tiny."""
    large = 4 * abs(terms).sum(axis=0, keepdims=True)
    leading = (terms + large) - large
    return leading.sum(axis=0) + (terms - leading).sum(axis=0)


def counting_dtype(most: int) -> str:
    """Floats where they are exact, as on a CPU XLA reduces them several times faster."""
    return "f4" if most <= 2**24 else "i4"


def count_true(flags: Bool[Array, "row *column"]) -> Int[Array, "*column"]:
    return flags.sum(axis=0, dtype=counting_dtype(len(flags))).astype("i4")


def scan_ticks(step: Callable[..., Any], first: Any, ticks: Any, reverse: bool = False) -> Any:
    """`lax.scan` for a few operations a tick. Off a CPU it is unrolled, to take few launches."""
    scan = partial(jax.lax.scan, step, reverse=reverse)
    # Unrolling further saves few launches, and compiling takes time as its square.
    rows = len(jax.tree.leaves(ticks)[0])
    unroll = min(1 << max(rows.bit_length() - 1, 0) // 2, 16)
    return jax.lax.platform_dependent(first, ticks, cpu=scan, default=partial(scan, unroll=unroll))

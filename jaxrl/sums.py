"""Sums of many float32 rewards that keep their small terms."""

from typing import Any

from jaxtyping import Array, Float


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

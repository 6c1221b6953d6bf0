"""A stand-in for `lax.mulhi`, which our random streams need and jaxlib 0.10 cannot shard.

Any program for several devices that holds one fails with "Unable to convert MHLO to StableHLO".
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jaxtyping import Array, Integer


def _by_widening(x: Integer[Array, "*#shape"], y: Integer[Array, "*#shape"]) -> Array:
    bits = 8 * x.dtype.itemsize
    wide = np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")
    with jax.enable_x64(True):
        product = lax.mul(lax.convert_element_type(x, wide), lax.convert_element_type(y, wide))
        return lax.convert_element_type(lax.shift_right_logical(product, wide.type(bits)), x.dtype)


def lower_without_mulhi(traced: Any) -> Any:
    """`traced.lower()`, with the same results. No other program is affected."""
    rules = ((lax.mulhi_p, mlir.lower_fun(_by_widening, multiple_results=False)),)
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))

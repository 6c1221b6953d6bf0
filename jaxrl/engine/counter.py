"""Step counts as two 32-bit words, high then low, since JAX has no 64-bit integers by default."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

Steps = UInt32[Array, "2"]


def to_words(counts: Sequence[int]) -> UInt32[np.ndarray, "count 2"]:
    return np.array([divmod(count, 2**32) for count in counts], np.uint32)


def add(steps: Steps, more: Int[Array, ""]) -> Steps:
    low = steps[1] + more.astype(jnp.uint32)
    return jnp.stack([steps[0] + (low < steps[1]), low])


def below(steps: Steps, limit: Steps) -> Bool[Array, ""]:
    return (steps[0] < limit[0]) | ((steps[0] == limit[0]) & (steps[1] < limit[1]))


def to_float(steps: Steps) -> Float[Array, ""]:
    high, low = steps.astype(jnp.float32)
    return high * 2.0**32 + low

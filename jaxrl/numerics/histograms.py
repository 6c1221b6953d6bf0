"""A metric that is a distribution: what a user returns for one, and binning it on the device."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxrl.numerics.batch import DeviceAxis
from jaxrl.numerics.trees import select
from jaxrl.support.errors import InputError

BINS = 30


@dataclass(frozen=True)
class Distribution:
    values: Any

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "A histogram cannot be averaged, as the metrics of `learn` and of a loss are. Add it "
            "to the metrics that `update` itself returns."
        )

    __jax_array__ = __array__


def histogram(values: ArrayLike) -> Distribution:
    """Return this as a metric of `update` or of a callback, to log how `values` are spread."""
    return Distribution(values)


def binned(
    values: Array, valid: Bool[Array, "time observer"], device_axis: DeviceAxis
) -> Float[Array, " entry"]:
    """The lowest and the highest finite value, and then the counts of equal bins between them."""
    values = jnp.asarray(values, jnp.float32)
    if values.shape[:2] == valid.shape:  # It has a row for each step, and so for padding too.
        values = select(valid, values, jnp.full_like(values, jnp.nan))
    values = values.ravel()
    counted = jnp.isfinite(values)
    low, high = (x * device_axis.max(jnp.where(counted, x * values, -jnp.inf)) for x in (-1, 1))
    share = jnp.where(counted & (high > low), (values - low) / (high - low), 0)
    bins = jnp.minimum((share * BINS).astype(jnp.int32), BINS - 1)
    counts = device_axis.sum(jnp.zeros(BINS, jnp.int32).at[bins].add(counted.astype(jnp.int32)))
    return jnp.concatenate([jnp.stack([low, high]), counts.astype(jnp.float32)])

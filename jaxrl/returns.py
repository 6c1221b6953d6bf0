"""Returns and advantages as reverse scans over [time] or [time, observer]."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped

from jaxrl.numerics.sums import scan_ticks

Series = ArrayLike | Sequence[Any]


def discounted_returns(
    rewards: Series, dones: Series, gamma: ArrayLike
) -> Float[Array, "time *observer"]:
    """Return `G[t] = rewards[t] + gamma * G[t + 1]`, with nothing after an episode's end.

    `dones[t]` says that the step which earned `rewards[t]` was its episode's last. Each column
    is one observer and is summed on its own. Nothing follows the last row.

    >>> discounted_returns([1, 2, 4], [0, 0, 1], 0.5).tolist()
    [3.0, 4.0, 4.0]
    """
    rewards, dones = _same_shape(rewards=rewards, dones=dones)
    return _sum_backwards(rewards, dones.astype(bool), gamma)


def gae(
    rewards: Series,
    values: Series,
    next_values: Series,
    *,
    terminated: Series,
    truncated: Series,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> Float[Array, "time *observer"]:
    """Return generalised advantage estimates; add `values` to get the critic's targets.

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * lam * A[t + 1]

    `next_values[t]` is the value of the observation that step t led to: at a time limit, the
    episode's final observation and not the next episode's first. It is dropped where
    `terminated[t]`, and `A[t + 1]` is dropped where either flag is set.
    """
    rewards, values, next_values, terminated, truncated = _same_shape(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    deltas = rewards + gamma * jnp.where(terminated, 0, next_values) - values
    return _sum_backwards(deltas, jnp.logical_or(terminated, truncated), gamma * lam)


def _sum_backwards(
    terms: Shaped[Array, "time *observer"], ends: Bool[Array, "time *observer"], decay: ArrayLike
) -> Float[Array, "time *observer"]:
    terms = terms.astype(jnp.result_type(terms, decay, jnp.float32))

    def add(later: Array, step: tuple[Any, ...]) -> tuple[Array, Array]:
        term, end = step
        # Selecting, where multiplying by zero would let a NaN into the episode before.
        total = term + decay * jnp.where(end, 0, later)
        return total, total

    nothing = jnp.zeros(terms.shape[1:], terms.dtype)
    return scan_ticks(add, nothing, (terms, ends), reverse=True)[1]


def _same_shape(**named: Series) -> list[Array]:
    arrays = {name: jnp.asarray(series) for name, series in named.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) > 1 or () in shapes:
        found = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"Expected one shape, [time] or [time, observer], but got {found}.")
    return list(arrays.values())

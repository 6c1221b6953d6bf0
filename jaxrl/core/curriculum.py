"""Moving a curriculum on, by the training return of episodes that began in its present stage."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxrl.core import stopping
from jaxrl.envs.variation import Variation


def without_stale(
    ended: Bool[Array, "row observer"], stale: Bool[Array, " observer"]
) -> tuple[Bool[Array, "row observer"], Bool[Array, " observer"]]:
    """The endings that count, and which observers are still in an episode of an earlier stage."""
    is_first = jnp.cumsum(ended, axis=0, dtype=jnp.int32) == 1
    return ended & ~(is_first & stale[None]), stale & ~ended.any(axis=0)


def next_stage(
    variation: Variation, stage: Int[Array, " param"], score: stopping.StopScore, observers: int
) -> Int[Array, " param"]:
    levels = np.array([part.level for part in variation], np.float32)
    passes = stopping.recent_mean(score, observers)[0] >= levels
    return stage + (passes & (stage < variation.moves))

"""The score that `stop_at_return` is compared with after each update."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl import trees
from jaxrl.reductions import WholeBatch

FEWEST_EPISODES = 100
SMOOTHING = 0.05


class Standing(NamedTuple):
    score: Float[Array, ""]
    """With the `mean` rule, NaN until enough episodes have ended."""
    counts: Int[Array, " update"]
    """Entry k counts the episodes of the latest k + 1 updates that ended any."""
    sums: Float[Array, " update"]
    """Their returns. With `smoothed_worst`, one entry: the weight of episodes in the score."""


def initial_standing(rule: str, observers: int, whole_episodes: bool) -> Standing:
    if rule == "smoothed_worst":
        return Standing(jnp.float32(0), jnp.zeros(0, "i4"), jnp.zeros(1, "f4"))
    needed = max(FEWEST_EPISODES, observers)
    depth = -(-needed // observers) if whole_episodes else needed
    return Standing(jnp.float32(jnp.nan), jnp.zeros(depth, "i4"), jnp.zeros(depth, "f4"))


def after_update(
    standing: Standing,
    rule: str,
    returns: Float[Array, "row observer"],
    ended: Bool[Array, "row observer"],
    whole: WholeBatch,
) -> Standing:
    count, total = whole.add((ended.sum(dtype="i4"), jnp.where(ended, returns, 0).sum()))
    if rule == "smoothed_worst":
        worst = -whole.max(jnp.where(ended, -returns, -jnp.inf))
        updated = standing._replace(
            score=SMOOTHING * worst + (1 - SMOOTHING) * standing.score,
            sums=SMOOTHING + (1 - SMOOTHING) * standing.sums,
        )
    else:
        counts = jnp.pad(standing.counts[:-1], (1, 0)) + count
        sums = jnp.pad(standing.sums[:-1], (1, 0)) + total
        # Whole updates, because the last episodes of an update to end are its longest.
        enough = counts >= max(FEWEST_EPISODES, ended.shape[1] * whole.shards)
        fewest = jnp.argmax(enough)
        mean = jnp.where(enough[-1], sums[fewest] / counts[fewest], jnp.nan)
        updated = Standing(mean, counts, sums)
    return trees.select(count > 0, updated, standing)


def is_solved(standing: Standing, rule: str, target: Float[Array, ""]) -> Bool[Array, ""]:
    if rule == "smoothed_worst":
        # The score starts from 0, above any negative target, so the episodes alone must pass too.
        return (standing.score > target) & (standing.score > target * standing.sums[0])
    return standing.score >= target

"""The score that `stop_at_return` is compared with after each update."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl import trees
from jaxrl.reductions import WholeBatch

FEWEST_EPISODES = 100
SMOOTHING = 0.05


class StopScore(NamedTuple):
    score: Float[Array, ""]
    """With the `mean` rule, NaN until enough episodes have ended."""
    counts: Int[Array, " update"]
    """Entry k counts the episodes of the latest k + 1 updates that ended any."""
    sums: Float[Array, " update"]
    """Their returns. With `smoothed_worst`, one entry: the weight of episodes in the score."""


def initial_score(rule: str, observers: int, whole_episodes: bool) -> StopScore:
    if rule == "smoothed_worst":
        return StopScore(jnp.float32(0), jnp.zeros(0, "i4"), jnp.zeros(1, "f4"))
    needed = max(FEWEST_EPISODES, observers)
    depth = -(-needed // observers) if whole_episodes else needed
    return StopScore(jnp.float32(jnp.nan), jnp.zeros(depth, "i4"), jnp.zeros(depth, "f4"))


def after_update(
    running: StopScore,
    rule: str,
    returns: Float[Array, "row observer"],
    ended: Bool[Array, "row observer"],
    whole: WholeBatch,
) -> StopScore:
    count, total = whole.add((ended.sum(dtype="i4"), jnp.where(ended, returns, 0).sum()))
    if rule == "smoothed_worst":
        worst = -whole.max(jnp.where(ended, -returns, -jnp.inf))
        updated = running._replace(
            score=SMOOTHING * worst + (1 - SMOOTHING) * running.score,
            sums=SMOOTHING + (1 - SMOOTHING) * running.sums,
        )
    else:
        counts = jnp.pad(running.counts[:-1], (1, 0)) + count
        sums = jnp.pad(running.sums[:-1], (1, 0)) + total
        # Whole updates, because the last episodes of an update to end are its longest.
        enough = counts >= max(FEWEST_EPISODES, ended.shape[1] * whole.shards)
        fewest = jnp.argmax(enough)
        mean = jnp.where(enough[-1], sums[fewest] / counts[fewest], jnp.nan)
        updated = StopScore(mean, counts, sums)
    return trees.select(count > 0, updated, running)


def is_solved(running: StopScore, rule: str, target: Float[Array, ""]) -> Bool[Array, ""]:
    if rule == "smoothed_worst":
        # The score starts from 0, above any negative target, so the episodes alone must pass too.
        return (running.score > target) & (running.score > target * running.sums[0])
    return running.score >= target

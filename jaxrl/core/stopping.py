"""The training return, which the stop rule goes by, and the policy for which it was the highest.

The first episodes to end are the shortest, so their mean is not the policy's. Episodes therefore
count by *cohort*: those that began between two moments count together, once the last has ended.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxrl.networks.normalizers import Normalizers
from jaxrl.numerics import trees
from jaxrl.numerics.batch import DeviceAxis

FEWEST_EPISODES = 100
SMOOTHING = 0.05
_LONGEST_WAIT = 2**30


class Cohorts(NamedTuple):
    """The ended episodes that do not count yet. The older cohort is closed, and the newer open."""

    counts: Int[Array, "2"]
    sums: Float[Array, "2"]
    waited: Int[Array, ""]
    """Ticks since the older one closed."""


class Cohort(NamedTuple):
    """The episodes that an update lets count."""

    is_complete: Bool[Array, ""]
    is_current: Bool[Array, ""]
    """No episode is still going, so this update's own are among them."""
    episodes: Int[Array, ""]
    total: Float[Array, ""]


class StopScore(NamedTuple):
    score: Float[Array, ""]
    """With the `mean` rule, NaN until enough episodes count."""
    counts: Int[Array, " cohort"]
    """Entry k counts the episodes of the latest k + 1 cohorts."""
    sums: Float[Array, " cohort"]
    """Their returns."""
    weight: Float[Array, ""] | None
    """With `smoothed_worst`: the share of the score that is from episodes, and not its start."""
    waiting: Cohorts | None
    """None if each update plays whole episodes."""


def initial_score(rule: str, observers: int, whole_episodes: bool) -> StopScore:
    needed = max(FEWEST_EPISODES, observers)
    depth = -(-needed // observers) if whole_episodes else needed
    is_smoothed = rule == "smoothed_worst"
    return StopScore(
        jnp.float32(0 if is_smoothed else jnp.nan),
        jnp.zeros(depth, "i4"),
        jnp.zeros(depth, "f4"),
        jnp.float32(0) if is_smoothed else None,
        None if whole_episodes else Cohorts(jnp.zeros(2, "i4"), jnp.zeros(2, "f4"), jnp.int32(0)),
    )


def score_after_update(
    running: StopScore,
    returns: Float[Array, "row observer"],
    lengths: Int[Array, "row observer"],
    ended: Bool[Array, "row observer"],
    unfinished: Int[Array, " observer"],
    device_axis: DeviceAxis,
) -> tuple[StopScore, Cohort]:
    """`unfinished` is the length so far of each observer's episode."""
    returns = jnp.where(ended, returns, 0)
    if running.waiting is None:
        yes = jnp.asarray(True)
        waiting, cohort = (
            None,
            Cohort(yes, yes, *device_axis.sum((ended.sum(dtype="i4"), returns.sum()))),
        )
    else:
        waiting, cohort = _sort(running.waiting, returns, lengths, ended, unfinished, device_axis)
    counted = running._replace(
        counts=jnp.pad(running.counts[:-1], (1, 0)) + cohort.episodes,
        sums=jnp.pad(running.sums[:-1], (1, 0)) + cohort.total,
    )
    if running.weight is None:
        counted = counted._replace(score=recent_mean(counted, ended.shape[1] * device_axis.size)[0])
    if waiting is not None:
        counted = trees.select(cohort.episodes > 0, counted, running)._replace(waiting=waiting)
    if running.weight is not None:
        worst = -device_axis.max(jnp.where(ended, -returns, -jnp.inf))
        smoothed = counted._replace(
            score=SMOOTHING * worst + (1 - SMOOTHING) * running.score,
            weight=SMOOTHING + (1 - SMOOTHING) * running.weight,
        )
        counted = trees.select(worst < jnp.inf, smoothed, counted)
    return counted, cohort


def recent_mean(
    running: StopScore, observers: int = 1, fewest: int = FEWEST_EPISODES
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """Over the fewest whole cohorts that hold enough episodes, and how many those hold."""
    enough = running.counts >= max(fewest, observers)
    index = jnp.argmax(enough)
    count = running.counts[index]
    return jnp.where(enough[-1], running.sums[index] / count, jnp.nan), count


def is_solved(running: StopScore, target: Float[Array, ""]) -> Bool[Array, ""]:
    if running.weight is None:
        return running.score >= target
    # The score starts from 0, above any negative target, so the episodes alone must pass too.
    passes = (running.score > target) & (running.score > target * running.weight)
    # With rollouts, the worst episode of an update may be one that has yet to end.
    return passes if running.waiting is None else passes & (recent_mean(running)[0] > target)


def _sort(
    waiting: Cohorts,
    returns: Float[Array, "tick observer"],
    lengths: Int[Array, "tick observer"],
    ended: Bool[Array, "tick observer"],
    unfinished: Int[Array, " observer"],
    device_axis: DeviceAxis,
) -> tuple[Cohorts, Cohort]:
    """Add each episode to its cohort. When the older is complete, the newer closes."""
    since = waiting.waited + 1 + jnp.arange(len(ended), dtype=jnp.int32)[:, None]
    is_older = lengths > since
    member = jnp.stack([is_older, ~is_older]) & ended[None]
    more = member.sum((1, 2), dtype="i4"), jnp.where(member, returns[None], 0).sum((1, 2))
    counts, sums = (old + new for old, new in zip(waiting[:2], device_axis.sum(more), strict=True))
    waited, longest = jnp.minimum(since[-1, 0], _LONGEST_WAIT), device_axis.max(unfinished)
    done = jnp.stack([longest <= waited, longest == 0])

    def left(column: Array) -> Array:
        return jnp.where(done[0], jnp.pad(jnp.where(done[1], 0, column[1:]), (0, 1)), column)

    cohort = Cohort(
        done[0], done[1], *(jnp.where(done, x, 0).sum(dtype=x.dtype) for x in (counts, sums))
    )
    return Cohorts(left(counts), left(sums), jnp.where(done[0], 0, waited)), cohort


_EPISODES_FOR_A_PEAK = 10


class Snapshot(NamedTuple):
    """A policy as it was after `steps` steps."""

    params: Any
    normalizers: Normalizers
    steps: UInt32[Array, "2"]
    updates: Int[Array, ""]
    act_state: Any = None


class Peak(NamedTuple):
    score: Float[Array, ""]
    """Minus infinity until enough episodes count."""
    episodes: Int[Array, ""]
    """How many the score is the mean of."""
    policy: Snapshot
    awaiting: Snapshot | None
    """The policy that was playing when the older cohort closed, and so awaits that one's score."""


def initial_peak(policy: Snapshot, whole_episodes: bool) -> Peak:
    return Peak(jnp.float32(-jnp.inf), jnp.int32(0), policy, None if whole_episodes else policy)


def peak_after_update(
    peak: Peak,
    played: Snapshot,
    running: StopScore,
    cohort: Cohort,
    is_sound: Bool[Array, ""],
    branches: bool,
) -> Peak:
    """`played` is the policy that played the update."""

    def judge(peak: Peak) -> Peak:
        score, episodes = recent_mean(running, fewest=_EPISODES_FOR_A_PEAK)
        scored = played
        if peak.awaiting is not None:
            scored = trees.select(cohort.is_current, played, peak.awaiting)
        # Of equal scores the later wins: it has trained for longer.
        is_higher = is_sound & (cohort.episodes > 0) & (score >= peak.score)
        best = trees.select(is_higher, (score, episodes, scored), peak[:3])
        return Peak(*best, None if peak.awaiting is None else played)

    if peak.awaiting is None:
        return judge(peak)
    is_due = cohort.is_complete & is_sound
    if not branches:
        return trees.select(is_due, judge(peak), peak)
    # Unlike a `cond`, a loop that runs once or not at all copies nothing that it leaves alone.
    return jax.lax.fori_loop(0, jnp.int32(is_due), lambda _, peak: judge(peak), peak)

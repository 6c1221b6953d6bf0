"""Keeping the policy whose training return was the highest, which costs no episode of its own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxrl.core.stopping import Cohort, StopScore, recent_mean
from jaxrl.networks.normalizers import Normalizers
from jaxrl.numerics import trees

_FEWEST_EPISODES = 10


class Snapshot(NamedTuple):
    """A policy as it was after `steps` steps."""

    params: Any
    normalizers: Normalizers
    steps: UInt32[Array, "2"]
    updates: Int[Array, ""]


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


def after_update(
    peak: Peak,
    played: Snapshot,
    running: StopScore,
    cohort: Cohort,
    is_sound: Bool[Array, ""],
    branches: bool,
) -> Peak:
    """`played` is the policy that played the update."""

    def judge(peak: Peak) -> Peak:
        score, episodes = recent_mean(running, fewest=_FEWEST_EPISODES)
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

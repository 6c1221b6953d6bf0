"""Steps on which a simulator blew up: it ended the episode, and gave a NaN that learning needs.

Such a step is left out, and its episode counts as cut short one step earlier.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.returns import discounted_returns


def find(rollout: Batch, reads_next: bool) -> Bool[Array, "time column"]:
    """Where an episode terminates, its last observation is never used, and so may be anything."""
    blown = (rollout.terminated | rollout.truncated) & ~jnp.isfinite(rollout.reward)
    for leaf in filter(_is_float, jax.tree.leaves(rollout.next.observation) if reads_next else ()):
        blown |= rollout.truncated & jnp.isnan((leaf * 0).sum(tuple(range(2, leaf.ndim))))
    return blown & rollout.valid


def without_reward(rollout: Batch, blown: Bool[Array, "time column"]) -> Batch:
    return rollout.replace(reward=jnp.where(blown, 0, rollout.reward))


def left_out(rollout: Batch, blown: Bool[Array, "time column"]) -> Batch:
    """No NaN is left in those steps, since even a gradient of zero would pass one on."""

    def stayed(reached: Array, seen: Array) -> Array:
        return trees.select(blown, seen, reached) if _is_float(reached) else reached

    reached = jax.tree.map(stayed, rollout.next.observation, rollout.observation)
    return rollout.replace(
        valid=rollout.valid & ~blown,
        terminated=rollout.terminated | blown,
        truncated=rollout.truncated & ~blown,
        next=rollout.next.replace(observation=reached),
    )


def come_next(steps: Batch, blown: Bool[Array, "time column"]) -> Bool[Array, "time column"]:
    """The steps that a blow-up follows."""
    return jnp.pad(blown[1:], ((0, 1), (0, 0))) & steps.valid


def led_to_one(rollout: Batch, blown: Bool[Array, "time column"]) -> Bool[Array, "time column"]:
    """The rollout's steps of the episodes that blew up."""
    return discounted_returns(blown, rollout.terminated | rollout.truncated, 1.0) > 0


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)

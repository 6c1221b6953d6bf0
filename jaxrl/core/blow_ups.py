"""Steps on which a simulator blew up: it ended the episode, and gave a NaN that learning needs.

Such a step is left out, and its episode counts as cut short one step earlier.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxrl.core.tuning import Tuning
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.returns import discounted_returns


def marked(reward: Any, truncated: Any, reached: PyTree[Any]) -> Any:
    """NaN where a truncated episode has no finite observation. It takes JAX's arrays or NumPy's.

    A terminated episode's last observation is never used, and so may be anything.
    """
    xp = truncated.__array_namespace__()
    for leaf in filter(_is_float, jax.tree.leaves(reached)):
        is_finite = xp.isfinite(leaf).all(axis=tuple(range(truncated.ndim, leaf.ndim)))
        reward = xp.where(truncated & ~is_finite, xp.nan, reward)
    return reward


def find(rollout: Batch, reads_next: bool) -> Bool[Array, "time column"]:
    reached = rollout.next.observation if reads_next else None
    reward = marked(rollout.reward, rollout.truncated, reached)
    return (rollout.terminated | rollout.truncated) & ~jnp.isfinite(reward) & rollout.valid


def without_reward(rollout: Batch, blown: Bool[Array, "time column"]) -> Batch:
    return rollout.replace(reward=jnp.where(blown, 0, rollout.reward))


def left_out(rollout: Batch, blown: Bool[Array, "time column"], tuning: Tuning) -> Batch:
    """No NaN is left in those steps, since even a gradient of zero would pass one on."""

    def stayed(reached: Array, seen: Array) -> Array:
        return trees.select(blown, seen, reached) if _is_float(reached) else reached

    # Selecting copies every observation, and blow-ups are rare.
    reached = tuning.only_if(
        blown.any(),
        lambda reached: jax.tree.map(stayed, reached, rollout.observation),
        rollout.next.observation,
    )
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


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)

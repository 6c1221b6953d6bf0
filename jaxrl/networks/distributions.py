"""Action distributions. Sampling takes ready-made noise, which rollouts draw in bulk."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Finite, so that a forbidden action's 0 * log(0) is 0 in the entropy and in its gradient.
FORBIDDEN = -1e30


class Categorical(NamedTuple):
    logits: Float[Array, "*batch action"]

    @classmethod
    def masked(
        cls, logits: Float[Array, "*batch action"], mask: Bool[Array, "*batch action"] | None
    ) -> "Categorical":
        return cls(logits if mask is None else jnp.where(mask, logits, FORBIDDEN))

    @staticmethod
    def noise(uniform: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        return -jnp.log(-jnp.log(uniform))  # Gumbel

    def sample(self, noise: Float[Array, "*batch action"]) -> Int[Array, "*batch"]:
        return Categorical(self.logits + noise).mode()

    def mode(self) -> Int[Array, "*batch"]:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        return pick(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> Float[Array, "*batch"]:
        log_probs = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum(-1)


class Gaussian(NamedTuple):
    mean: Float[Array, "*batch action"]
    log_std: Float[Array, "*batch action"]

    @staticmethod
    def noise(uniform: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)

    def sample(self, noise: Float[Array, "*batch action"]) -> Float[Array, "*batch action"]:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Float[Array, "*batch action"]:
        return self.mean

    def log_prob(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch"]:
        distance = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * distance**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


Distribution = Categorical | Gaussian


def pick(
    scores: Float[Array, "*batch action"], action: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Each action's score. A gather would make the gradient a scatter, which is slow."""
    return jnp.where(jax.nn.one_hot(action, scores.shape[-1], dtype=bool), scores, 0).sum(-1)

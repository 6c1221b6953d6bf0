"""The algorithms that the stored runs were trained with. They must never change."""

import jax.numpy as jnp

import jaxrl


class Centred(jaxrl.PPO):
    """Learns from rewards less their running mean, so a resume that lost `extra` would differ."""

    class Config(jaxrl.PPO.Config):
        inertia: float = 0.7

    def start(self, learner):
        return learner.replace(extra={"level": jnp.float32(0), "updates": jnp.int32(0)})

    def update(self, learner, rollout, key):
        extra, inertia = learner.extra, self.config.inertia
        level = inertia * extra["level"] + (1 - inertia) * 3 * rollout.reward.mean()
        learner = learner.replace(extra={"level": level, "updates": extra["updates"] + 1})
        learner, metrics = super().update(
            learner, rollout.replace(reward=rollout.reward - level), key
        )
        return learner, metrics | {"level": level}

"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017).

ratio = pi(a | s) / pi_old(a | s)
loss  = -min(ratio A, clamp(ratio, 1 - clip, 1 + clip) A)
        + value_weight (V - target)^2 - entropy_weight entropy
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from jaxrl import Algorithm, Batch, Learner
from jaxrl.config.algorithms import PPOConfig


class PPO(Algorithm):
    Config = PPOConfig

    def setup(self) -> None:
        self.network = self.make_network(policy=self.actions, value=())
        self.minibatches = self.make_minibatches(self.config.epochs, self.config.minibatches)

    def step_loss(self, params: PyTree[Array], steps: Batch) -> dict[str, Float[Array, "*step"]]:
        config, outputs = self.config, self.network.apply(params, steps)
        log_ratio = outputs.policy.log_prob(steps.action) - steps.log_prob
        ratio = jnp.exp(log_ratio)
        near_ratio = jnp.clip(ratio, 1 - config.clip, 1 + config.clip)
        policy_loss = -jnp.minimum(ratio * steps.advantage, near_ratio * steps.advantage)
        value_loss = (outputs.value - steps.target) ** 2
        entropy = outputs.policy.entropy()
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": (ratio != near_ratio).astype(jnp.float32),
        }

    def update(self, learner: Learner, rollout: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
        def critic(inputs: Batch) -> Float[Array, " step"]:
            return self.network.apply(learner.params, inputs).value

        def learn(learner: Learner, steps: Batch) -> tuple[Learner, Any]:
            if self.config.standardize_advantages:
                steps = steps.replace(advantage=self.standardize(steps.advantage, steps.valid))
            gradient, metrics = self.gradient(self.step_loss, learner.params, steps)
            learner, descent = self.descend(learner, gradient, kl=metrics.get("kl"))
            return learner, metrics | descent

        rollout = self.advantages(rollout, critic, self.config.gae_lambda)
        limit = self.config.target_kl
        until = None if limit is None else lambda metrics: metrics["kl"] > limit
        trained, metrics = self.minibatches.train(learn, learner, rollout, key, until)
        return trained, metrics | {"explained_variance": self.explained_variance(rollout)}

"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.algorithms.base import Algorithm, Batch, Context
from jaxrl.algorithms.gradients import Samples, explained_variance, mean_gradient, to_samples
from jaxrl.algorithms.minibatches import check_minibatches, train_on_minibatches
from jaxrl.algorithms.optimizer import Learner, Metrics, descend
from jaxrl.config.algorithms import PPOConfig
from jaxrl.networks.network import Heads, Network, Params


class PPO(Algorithm[PPOConfig]):
    @staticmethod
    def heads(config: PPOConfig) -> Heads:
        return "policy_and_value"

    @classmethod
    def check(cls, config: PPOConfig, network: Network, observers: int) -> None:
        check_minibatches(network, observers, config.rollout_steps, config.minibatches)

    def step_loss(self, params: Params, steps: Samples) -> dict[str, Float[Array, "*step"]]:
        config = self.config
        policy, value, _ = self.network.replay(params, steps.inputs)
        log_ratio = policy.log_prob(steps.action) - steps.log_prob
        ratio = jnp.exp(log_ratio)
        near_ratio = jnp.clip(ratio, 1 - config.clip, 1 + config.clip)
        policy_loss = -jnp.minimum(ratio * steps.advantage, near_ratio * steps.advantage)
        value_loss = (value - steps.target) ** 2
        entropy = policy.entropy()
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": (ratio != near_ratio).astype(jnp.float32),
        }

    def update(self, learner: Learner, batch: Batch, context: Context) -> tuple[Learner, Metrics]:
        config = self.config
        advantages = batch.advantages(config.gamma, config.gae_lambda)
        targets = batch.value + advantages

        def learn(learner: Learner, steps: Samples) -> tuple[Learner, Metrics]:
            if config.standardize_advantages:
                standard = context.whole.standardize(steps.advantage, steps.valid)
                steps = steps._replace(advantage=standard)
            gradient, metrics = mean_gradient(self.step_loss, learner.params, steps, context)
            learner, descent = descend(learner, gradient, config, context.progress)
            return learner, metrics | descent

        samples = to_samples(self.network, batch, advantages, targets)
        learner, metrics = train_on_minibatches(
            learn, learner, samples, context, epochs=config.epochs, minibatches=config.minibatches
        )
        metrics["explained_variance"] = explained_variance(batch, targets, context.whole)
        return learner, metrics

"""Parallelised Q-networks (Gallici et al., 2024): Q(lambda) with no replay or target network."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.algorithms.base import Algorithm, Batch, Context
from jaxrl.algorithms.gradients import Samples, explained_variance, mean_gradient, to_samples
from jaxrl.algorithms.minibatches import check_minibatches, train_on_minibatches
from jaxrl.algorithms.optimizer import Learner, Metrics, descend
from jaxrl.config.algorithms import PQNConfig
from jaxrl.errors import InputError
from jaxrl.networks.distributions import FORBIDDEN, Categorical, Distribution, pick
from jaxrl.networks.network import Heads, Network, Params


class PQN(Algorithm[PQNConfig]):
    @staticmethod
    def heads(config: PQNConfig) -> Heads:
        return "action_values"

    @classmethod
    def check(cls, config: PQNConfig, network: Network, observers: int) -> None:
        if not network.discrete:
            raise InputError("algorithm.name: pqn needs discrete actions. Use ppo or reinforce.")
        check_minibatches(network, observers, config.rollout_steps, config.minibatches)

    def epsilon(self, progress: Float[Array, ""]) -> Float[Array, ""]:
        config = self.config
        fallen = jnp.minimum(progress / config.epsilon_fraction, 1)
        return config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)

    def behaviour(self, policy: Distribution, progress: Float[Array, ""]) -> Distribution:
        """Epsilon-greedy over the allowed actions."""
        assert isinstance(policy, Categorical)
        allowed = policy.logits > FORBIDDEN
        best = jax.nn.one_hot(policy.mode(), allowed.shape[-1], dtype=jnp.float32)
        epsilon = self.epsilon(progress)
        chance = (1 - epsilon) * best + epsilon * allowed / allowed.sum(-1, keepdims=True)
        return Categorical.masked(jnp.log(chance), chance > 0)

    def step_loss(self, params: Params, steps: Samples) -> dict[str, Float[Array, "*step"]]:
        policy = self.network.replay(params, steps.inputs).policy
        assert isinstance(policy, Categorical)
        q_value = pick(policy.logits, steps.action)
        return {"loss": 0.5 * (q_value - steps.target) ** 2, "q_value": q_value}

    def update(self, learner: Learner, batch: Batch, context: Context) -> tuple[Learner, Metrics]:
        config = self.config
        # The values are max Q, which makes the lambda-return Peng's Q(lambda) target.
        targets = batch.value + batch.advantages(config.gamma, config.q_lambda)

        def learn(learner: Learner, steps: Samples) -> tuple[Learner, Metrics]:
            gradient, metrics = mean_gradient(self.step_loss, learner.params, steps, context)
            learner, descent = descend(learner, gradient, config, context.progress)
            return learner, metrics | descent

        samples = to_samples(self.network, batch, target=targets)
        learner, metrics = train_on_minibatches(
            learn, learner, samples, context, epochs=config.epochs, minibatches=config.minibatches
        )
        metrics["explained_variance"] = explained_variance(batch, targets, context.whole)
        return learner, metrics | {"epsilon": self.epsilon(context.progress)}

"""Parallelised Q-networks (Gallici et al., 2024): Q(lambda) with no replay or target network.

target[t] = r[t] + gamma ((1 - lambda) max Q(s'[t]) + lambda target[t + 1])
loss      = (Q(s[t], a[t]) - target[t])^2 / 2
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from jaxrl import Algorithm, Batch, InputError, Learner
from jaxrl.config.algorithms import PQNConfig


class PQN(Algorithm):
    Config = PQNConfig

    def setup(self) -> None:
        config = self.config
        if not self.actions.discrete:
            raise InputError(
                "algorithm.name: pqn needs discrete actions, as one choice. Use ppo or reinforce, "
                "which take any action space."
            )
        self.network = self.make_network(policy=(self.actions.size,), layer_norm=True)
        self.minibatches = self.make_minibatches(config.epochs, config.minibatches)

    def epsilon(self) -> Float[Array, ""]:
        config = self.config
        fallen = jnp.minimum(self.progress / config.epsilon_fraction, 1)
        return config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)

    def act(self, params: PyTree[Array], inputs: Batch) -> Batch:
        outputs = self.network.apply(params, inputs)
        policy = self.actions.epsilon_greedy(outputs.policy, inputs.mask, self.epsilon())
        return outputs.replace(policy=policy, value=policy.q_values.max(axis=-1))

    def step_loss(self, params: PyTree[Array], steps: Batch) -> dict[str, Float[Array, "*step"]]:
        q_value = self.act(params, steps).policy.q_value(steps.action)
        return {"loss": 0.5 * (q_value - steps.target) ** 2, "q_value": q_value}

    def update(self, learner: Learner, rollout: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
        def best_q_value(inputs: Batch) -> Float[Array, " step"]:
            return self.act(learner.params, inputs).value

        def learn(learner: Learner, steps: Batch) -> tuple[Learner, Any]:
            gradient, metrics = self.gradient(self.step_loss, learner.params, steps)
            learner, descent = self.descend(learner, gradient)
            return learner, metrics | descent

        # With max Q as the value, GAE's target is the one above.
        rollout = self.advantages(rollout, best_q_value, self.config.q_lambda)
        trained, metrics = self.minibatches.train(learn, learner, rollout, key)
        metrics["explained_variance"] = self.explained_variance(rollout)
        return trained, metrics | {"epsilon": self.epsilon()}

"""Deep Q-networks (Mnih et al., 2015), with double Q-learning and an optional duelling head.

a'     = the best allowed action in s', by the online network or else the target network
target = r + gamma Q_target(s', a')
loss   = Huber(Q(s, a) - target)
"""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Key, PyTree

from jaxrl import Algorithm, Batch, InputError, Learner
from jaxrl.config.algorithms import DQNConfig


class DQN(Algorithm):
    Config = DQNConfig

    def setup(self) -> None:
        config = self.config
        if not self.actions.discrete:
            raise InputError(
                "algorithm.name: dqn needs discrete actions, as one choice. Use sac or td3 for "
                "continuous actions, or ppo, which takes any action space."
            )
        self.network = self.make_network(policy=(self.actions.size + config.dueling,))
        self.buffer = self.make_buffer(**config.buffer_arguments())

    def start(self, learner: Learner, key: Key[Array, ""] | None = None) -> Learner:
        return learner.replace(target_params=learner.params)

    def epsilon(self) -> Float[Array, ""]:
        config = self.config
        fallen = jnp.minimum(self.progress / config.epsilon_fraction, 1)
        epsilon = config.epsilon_start + fallen * (config.epsilon_end - config.epsilon_start)
        return jnp.where(self.buffer.warming_up, 1, epsilon)

    def act(self, params: PyTree[Array], inputs: Batch) -> Batch:
        q_values = self.network.apply(params, inputs).policy
        if self.config.dueling:
            value, advantages = q_values[:, :1], q_values[:, 1:]
            q_values = value + advantages - advantages.mean(axis=1, keepdims=True)
        return Batch(policy=self.actions.epsilon_greedy(q_values, inputs.mask, self.epsilon()))

    def target(self, learner: Learner, steps: Batch, key: Key[Array, ""]) -> Float[Array, " step"]:
        later = self.act(learner.target_params, steps.next).policy
        chooser = self.act(learner.params, steps.next).policy if self.config.double_q else later
        value = later.q_value(chooser.mode())
        return steps.reward + jnp.where(steps.terminated, 0, steps.discount * value)

    def step_loss(self, params: PyTree[Array], steps: Batch) -> dict[str, Float[Array, " step"]]:
        q_value = self.act(params, steps).policy.q_value(steps.action)
        return {
            "loss": optax.huber_loss(q_value, steps.target),
            "q_value": q_value,
            "q_target": steps.target,
            "td_error": jnp.abs(q_value - steps.target),
        }

    def update(self, learner: Learner, rollout: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
        def learn(learner: Learner, steps: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
            steps = steps.replace(target=self.target(learner, steps, key))
            gradient, metrics = self.gradient(self.step_loss, learner.params, steps)
            learner, descent = self.descend(learner, gradient)
            is_due = learner.gradient_steps % self.config.target_period == 0
            return learner.move_target(is_due * self.config.tau), metrics | descent

        learner, metrics = self.buffer.train(learn, learner, rollout, key)
        return learner, metrics | {"epsilon": self.epsilon()}

"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature alpha.

    target           = r + gamma (min Q_target(s', a') - alpha log pi(a' | s')),  a' drawn from pi
    value_loss       = ((Q1(s, a) - target)^2 + (Q2(s, a) - target)^2) / 2
    policy_loss      = alpha log pi(b | s) - min Q(s, b),  b drawn from pi
    temperature_loss = -log(alpha) (log pi(b | s) + target_entropy)

Each loss reaches only its own parameters, so one step on their sum trains all three. Actions and
their log-probabilities are on a scale where the bounds are -1 and 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Key, PyTree

from jaxrl import Algorithm, Batch, Learner
from jaxrl.config.algorithms import SACConfig


class SAC(Algorithm):
    Config = SACConfig

    def setup(self) -> None:
        self.box = self.actions.bounded_box("sac")
        self.noise_color = self.config.noise_color
        self.network = self.make_network(policy=(2 * self.box.size,))
        self.critics = self.make_network(q1=(), q2=(), takes_action=True)
        self.buffer = self.make_buffer(**self.config.buffer_arguments())

    def init(self, key: Key[Array, ""]) -> PyTree[Array]:
        actor_key, critic_key = jax.random.split(key)
        params = self.network.init(actor_key) | self.critics.init(critic_key)
        if self.config.learn_temperature:
            params["log_temperature"] = jnp.log(self.config.temperature)
        return params

    def start(self, learner: Learner, key: Key[Array, ""] | None = None) -> Learner:
        return learner.replace(target_params=learner.params)

    def act(self, params: PyTree[Array], inputs: Batch) -> Batch:
        policy = self._policy(params, inputs)
        return Batch(policy=self.box.uniform_while(self.buffer.warming_up, policy))

    def target(self, learner: Learner, steps: Batch, key: Key[Array, ""]) -> Float[Array, " step"]:
        noise = jax.random.normal(key, steps.action.shape, jnp.float32)
        action, log_prob = self._policy(learner.params, steps.next).unit_sample(noise)
        q = self.critics.apply(learner.target_params, steps.next.replace(action=action))
        value = jnp.minimum(q.q1, q.q2) - self._temperature(learner.params) * log_prob
        return steps.reward + jnp.where(steps.terminated, 0, steps.discount * value)

    def step_loss(self, params: PyTree[Array], steps: Batch) -> dict[str, Float[Array, " step"]]:
        config, temperature = self.config, stop_gradient(self._temperature(params))
        q = self.critics.apply(params, steps.replace(action=self.box.to_unit(steps.action)))
        value_loss = ((q.q1 - steps.target) ** 2 + (q.q2 - steps.target) ** 2) / 2

        action, log_prob = self._policy(params, steps).unit_sample(steps.noise)
        tried = self.critics.apply(stop_gradient(params), steps.replace(action=action))
        policy_loss = temperature * log_prob - jnp.minimum(tried.q1, tried.q2)

        loss = value_loss + policy_loss
        if config.learn_temperature:
            wanted = -self.box.size if config.target_entropy is None else config.target_entropy
            loss -= params["log_temperature"] * stop_gradient(log_prob + wanted)
        return {
            "loss": loss,
            "value_loss": value_loss,
            "policy_loss": policy_loss,
            "entropy": -log_prob,
            "temperature": temperature,
            "q_value": q.q1,
            "q_target": steps.target,
            "td_error": jnp.abs(q.q1 - steps.target),
            "action_saturation": (jnp.abs(action) > 0.99).mean(axis=1),
        }

    def update(self, learner: Learner, rollout: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
        def learn(learner: Learner, steps: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
            target_key, noise_key = jax.random.split(key)
            noise = jax.random.normal(noise_key, steps.action.shape, jnp.float32)
            steps = steps.replace(target=self.target(learner, steps, target_key), noise=noise)
            gradient, metrics = self.gradient(self.step_loss, learner.params, steps)
            learner, descent = self.descend(learner, gradient)
            return learner.move_target(self.config.tau), metrics | descent

        return self.buffer.train(learn, learner, rollout, key)

    def _policy(self, params: PyTree[Array], inputs: Batch) -> Any:
        outputs, size = self.network.apply(params, inputs).policy, self.box.size
        return self.box.squashed(outputs[:, :size], outputs[:, size:].clip(-20, 2))

    def _temperature(self, params: PyTree[Array]) -> Float[Array, ""]:
        learned = self.config.learn_temperature
        return jnp.exp(params["log_temperature"]) if learned else self.config.temperature

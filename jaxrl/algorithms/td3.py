"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018).

    a'          = clip(pi_target(s') + clipped noise)
    target      = r + gamma min Q_target(s', a')
    value_loss  = (Q1(s, a) - target)^2 + (Q2(s, a) - target)^2
    policy_loss = -Q1(s, pi(s))

Each loss reaches only its own parameters. The policy and the target networks move on every
`policy_delay`-th step. Actions and noise are on a scale where the bounds are -1 and 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from jaxrl import Algorithm, Batch, Learner
from jaxrl.config.algorithms import TD3Config


class TD3(Algorithm):
    Config = TD3Config

    def setup(self) -> None:
        self.box = self.actions.bounded_box("td3")
        self.noise_color = self.config.noise_color
        self.network = self.make_network(policy=(self.box.size,))
        self.critics = self.make_network(q1=(), q2=(), takes_action=True)
        self.buffer = self.make_buffer(**self.config.buffer_arguments())

    def init(self, key: Key[Array, ""]) -> PyTree[Array]:
        actor_key, critic_key = jax.random.split(key)
        return self.network.init(actor_key) | self.critics.init(critic_key)

    def start(self, learner: Learner, key: Key[Array, ""] | None = None) -> Learner:
        return learner.replace(target_params=learner.params)

    def act(self, params: PyTree[Array], inputs: Batch) -> Batch:
        policy = self.box.noisy(self._action(params, inputs), self.config.exploration_noise)
        return Batch(policy=self.box.uniform_while(self.buffer.warming_up, policy))

    def target(self, learner: Learner, steps: Batch, key: Key[Array, ""]) -> Float[Array, " step"]:
        config, params = self.config, learner.target_params
        noise = config.target_noise * jax.random.normal(key, steps.action.shape, jnp.float32)
        noise = noise.clip(-config.target_noise_clip, config.target_noise_clip)
        action = (self._action(params, steps.next) + noise).clip(-1, 1)
        q = self.critics.apply(params, steps.next.replace(action=action))
        value = jnp.minimum(q.q1, q.q2)
        return steps.reward + jnp.where(steps.terminated, 0, steps.discount * value)

    def step_loss(self, params: PyTree[Array], steps: Batch) -> dict[str, Float[Array, " step"]]:
        q = self.critics.apply(params, steps.replace(action=self.box.to_unit(steps.action)))
        value_loss = (q.q1 - steps.target) ** 2 + (q.q2 - steps.target) ** 2
        action, frozen = self._action(params, steps), jax.lax.stop_gradient(params)
        policy_loss = -self.critics.apply(frozen, steps.replace(action=action)).q1
        return {
            "loss": value_loss + policy_loss,
            "value_loss": value_loss,
            "policy_loss": policy_loss,
            "q_value": q.q1,
            "q_target": steps.target,
            "td_error": jnp.abs(q.q1 - steps.target),
            "action_saturation": (jnp.abs(action) > 0.99).mean(axis=1),
        }

    def update(self, learner: Learner, rollout: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
        def learn(learner: Learner, steps: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
            steps = steps.replace(target=self.target(learner, steps, key))
            gradient, metrics = self.gradient(self.step_loss, learner.params, steps)
            waits = learner.gradient_steps % self.config.policy_delay != 0
            learner, descent = self.descend(learner, gradient, skip={"policy": waits})
            return learner.move_target(~waits * self.config.tau), metrics | descent

        return self.buffer.train(learn, learner, rollout, key)

    def _action(self, params: PyTree[Array], inputs: Batch) -> Float[Array, "step action"]:
        return jnp.tanh(self.network.apply(params, inputs).policy)

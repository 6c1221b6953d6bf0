"""Algorithms as a user writes them."""

import jax
import jax.numpy as jnp

import jaxrl


class PenalisedPPO(jaxrl.PPO):
    class Config(jaxrl.PPO.Config):
        kl_weight: float = 0.1

    def step_loss(self, params, steps):
        terms = super().step_loss(params, steps)
        penalty = self.config.kl_weight * terms["kl"]
        return terms | {"loss": terms["loss"] + penalty, "penalty": penalty}


class A2C(jaxrl.Algorithm):
    class Config(jaxrl.Algorithm.Config):
        rollout_steps: int = 8
        value_weight: float = 0.5

    def setup(self):
        self.network = self.make_network(policy=self.actions, value=())

    def step_loss(self, params, steps):
        outputs = self.network.apply(params, steps)
        policy_loss = -steps.advantage * outputs.policy.log_prob(steps.action)
        value_loss = (outputs.value - steps.target) ** 2
        return {"loss": policy_loss + self.config.value_weight * value_loss}

    def update(self, learner, rollout, key):
        params = learner.params
        steps = self.advantages(rollout, lambda x: self.network.apply(params, x).value, lam=1.0)
        gradient, metrics = self.gradient(self.step_loss, params, steps)
        learner, descent = self.descend(learner, gradient)
        return learner, metrics | descent


class Table(jaxrl.Algorithm):
    """No part of ours: its own parameters, its own step, and state with a PRNG key in it."""

    def setup(self):
        pass

    def init(self, key):
        return {"weights": 0.1 * jax.random.normal(key, (4, self.actions.size))}

    def start(self, learner):
        return learner.replace(extra={"key": jax.random.key(0), "updates": 0})

    def act(self, params, inputs):
        logits = self.encode(inputs.observation) @ params["weights"]
        return jaxrl.Batch(policy=self.actions.distribution(logits, inputs.mask))

    def update(self, learner, rollout, key):
        kept, used = jax.random.split(learner.extra["key"])
        weights = learner.params["weights"] + 0.1 * jax.random.normal(used, (4, 2))
        extra = {"key": kept, "updates": learner.extra["updates"] + 1}
        metrics = {"updates": extra["updates"], "size": jnp.abs(weights).sum()}
        return learner.replace(params={"weights": weights}, extra=extra), metrics

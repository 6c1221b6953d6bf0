"""REINFORCE (Williams, 1992): make each action likelier in proportion to its return."""

from typing import Any

import optax
from jaxtyping import Array, Float

from jaxrl.algorithms.base import Algorithm, Batch, Context
from jaxrl.algorithms.gradients import Samples, explained_variance, mean_gradient, to_samples
from jaxrl.algorithms.optimizer import Learner, Metrics, descend
from jaxrl.config.algorithms import ReinforceConfig
from jaxrl.networks.network import Heads, Params
from jaxrl.reductions import WholeBatch
from jaxrl.returns import discounted_returns


class Reinforce(Algorithm[ReinforceConfig]):
    @staticmethod
    def heads(config: ReinforceConfig) -> Heads:
        return "policy_and_value" if config.baseline == "value" else "policy"

    def step_loss(self, params: Params, steps: Samples) -> dict[str, Float[Array, "*step"]]:
        policy, value, _ = self.network.replay(params, steps.inputs)
        terms = {
            "policy_loss": -policy.log_prob(steps.action) * steps.advantage,
            "entropy": policy.entropy(),
        }
        loss = terms["policy_loss"] - self.config.entropy_weight * terms["entropy"]
        if value is not None:
            terms["value_loss"] = (value - steps.target) ** 2
            loss += self.config.value_weight * terms["value_loss"]
        return {"loss": loss, **terms}

    def advantages(self, batch: Batch, whole: WholeBatch) -> Float[Array, "time observer"]:
        if self.config.baseline == "value":
            return batch.advantages(self.config.gamma, self.config.gae_lambda)
        dones = batch.terminated | batch.truncated
        returns = discounted_returns(batch.reward, dones, self.config.gamma)
        if self.config.baseline == "standardize":
            return whole.standardize(returns, batch.valid)
        if self.config.baseline == "leave_one_out":
            # An observer whose episode has ended has a return of 0 from then on.
            others = whole.add(returns.sum(axis=1, keepdims=True)) - returns
            return returns - others / max(returns.shape[1] * whole.shards - 1, 1)
        return returns

    def gradient(self, params: Params, batch: Batch, context: Context) -> tuple[Params, Metrics]:
        advantages = self.advantages(batch, context.whole)
        targets = None if batch.value is None else batch.value + advantages
        samples = to_samples(self.network, batch, advantages, targets)
        observers = batch.valid.shape[1]
        gradient, metrics = mean_gradient(
            self.step_loss, params, samples, context, used=context.ticks * observers
        )
        if targets is not None:
            metrics["explained_variance"] = explained_variance(batch, targets, context.whole)
        steps = context.whole.add(batch.valid.sum())
        scale: Any = {
            "mean_over_steps": 1,
            "mean_over_observers": steps / (observers * context.whole.shards),
            "sum": steps,
        }[self.config.reduction]
        return optax.tree.scale(scale, gradient), metrics | {"loss": scale * metrics["loss"]}

    def update(self, learner: Learner, batch: Batch, context: Context) -> tuple[Learner, Metrics]:
        gradient, metrics = self.gradient(learner.params, batch, context)
        learner, descent = descend(learner, gradient, self.config, context.progress)
        return learner, metrics | descent

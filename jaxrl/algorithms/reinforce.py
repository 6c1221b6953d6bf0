"""REINFORCE (Williams, 1992): make each action likelier in proportion to its return.

    loss = sum over observers and steps of -A[t] log pi(a[t] | s[t]), divided by N

A is the return from step t on, less a baseline, and `reduction` chooses N.
"""

from typing import Any

from jaxtyping import Array, Float, Key, PyTree

from jaxrl import Algorithm, Batch, Learner, discounted_returns
from jaxrl.config.algorithms import ReinforceConfig


class Reinforce(Algorithm):
    Config = ReinforceConfig

    def setup(self) -> None:
        critic: Any = {"value": ()} if self.config.baseline == "value" else {}
        self.network = self.make_network(policy=self.actions, **critic)

    def step_loss(self, params: PyTree[Array], steps: Batch) -> dict[str, Float[Array, "*step"]]:
        outputs = self.network.apply(params, steps)
        terms = {
            "policy_loss": -steps.advantage * outputs.policy.log_prob(steps.action),
            "entropy": outputs.policy.entropy(),
        }
        loss = terms["policy_loss"] - self.config.entropy_weight * terms["entropy"]
        if "value" in outputs:
            terms["value_loss"] = (outputs.value - steps.target) ** 2
            loss += self.config.value_weight * terms["value_loss"]
        return {"loss": loss, **terms}

    def update(self, learner: Learner, rollout: Batch, key: Key[Array, ""]) -> tuple[Learner, Any]:
        rollout = self._with_advantages(learner.params, rollout)
        divisors = {"mean_over_observers": self.num_observers, "mean_over_steps": None, "sum": 1}
        divisor = divisors[self.config.reduction]
        gradient, metrics = self.gradient(self.step_loss, learner.params, rollout, divisor)
        if "target" in rollout:
            metrics["explained_variance"] = self.explained_variance(rollout)
        learner, descent = self.descend(learner, gradient)
        return learner, metrics | descent

    def _with_advantages(self, params: PyTree[Array], rollout: Batch) -> Batch:
        config = self.config
        if config.baseline == "value":
            return self.advantages(
                rollout, lambda inputs: self.network.apply(params, inputs).value, config.gae_lambda
            )
        dones = rollout.terminated | rollout.truncated
        returns = discounted_returns(rollout.reward, dones, config.gamma)
        if config.baseline == "standardize":
            returns = self.standardize(returns, rollout.valid)
        elif config.baseline == "leave_one_out":
            # An observer whose episode has ended has a return of 0 from then on.
            returns -= self.mean_of_others(returns)
        return rollout.replace(advantage=returns)

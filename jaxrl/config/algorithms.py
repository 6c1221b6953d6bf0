"""The `algorithm` block. Real-valued keys are traced, so changing one compiles nothing."""

from typing import Literal, Self

from pydantic import Field, model_validator

from jaxrl.config.fields import Count, Fraction, NonNegative, Positive, Section


class AlgorithmConfig(Section):
    name: str
    gamma: Fraction = 0.99
    """Discount for each step."""
    learning_rate: NonNegative = 1e-3
    """Adam's step size at the start."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 as steps done approach `total_steps`."""
    max_grad_norm: Positive | None = None
    """Scale the gradient down to this global norm. Null never clips."""
    adam_epsilon: Positive = 1e-8
    """Added to Adam's denominator."""
    rollout_steps: Count | None = None
    """Steps of each observer for each update."""

    def traced(self) -> dict[str, float]:
        return {name: value for name, value in self if isinstance(value, float)}


class ReinforceConfig(AlgorithmConfig):
    name: Literal["reinforce"] = "reinforce"
    rollout_steps: Count | None = None
    """Null plays one whole episode for each update. A number needs `baseline: value`."""
    baseline: Literal["none", "standardize", "leave_one_out", "value"] = "leave_one_out"
    """What is subtracted from the returns."""
    reduction: Literal["mean_over_observers", "mean_over_steps", "sum"] = "mean_over_observers"
    """The loss is summed over steps and divided by the observers, by the steps or by nothing."""
    entropy_weight: NonNegative = 0.0
    """Weight of the entropy bonus."""
    value_weight: NonNegative = 0.5
    """Weight of the value loss, with `baseline: value`."""
    gae_lambda: Fraction = 1.0
    """With `baseline: value`: 1 uses whole returns, and less leans on the value function."""

    @model_validator(mode="after")
    def _needs_value_to_bootstrap(self) -> Self:
        if self.baseline != "value":
            if self.rollout_steps is not None:
                raise ValueError("rollout_steps cuts episodes short, so it needs baseline: value")
            if self.gae_lambda != 1:
                raise ValueError("gae_lambda has no effect without baseline: value")
        return self


class PPOConfig(AlgorithmConfig):
    name: Literal["ppo"] = "ppo"
    learning_rate: NonNegative = 3e-4
    max_grad_norm: Positive | None = 0.5
    adam_epsilon: Positive = 1e-5
    rollout_steps: Count = 128
    epochs: Count = 4
    """Passes over each batch."""
    minibatches: Count = 4
    """Gradient steps in each pass."""
    gae_lambda: Fraction = 0.95
    """1 uses whole returns, and less leans on the value function."""
    clip: Positive = 0.2
    """How far the probability ratio may leave 1 before its gradient is dropped."""
    entropy_weight: NonNegative = 0.01
    """Weight of the entropy bonus."""
    value_weight: NonNegative = 0.5
    """Weight of the value function's mean squared error."""
    standardize_advantages: bool = True
    """Give each minibatch's advantages mean 0 and deviation 1."""


class PQNConfig(AlgorithmConfig):
    name: Literal["pqn"] = "pqn"
    learning_rate: NonNegative = 5e-4
    max_grad_norm: Positive | None = 10.0
    rollout_steps: Count = 32
    epochs: Count = 2
    """Passes over each batch."""
    minibatches: Count = 4
    """Gradient steps in each pass."""
    q_lambda: Fraction = 0.65
    """0 uses one-step targets, and 1 whole returns."""
    epsilon_start: Fraction = 1.0
    """Chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """Chance of a random action once it has finished falling."""
    epsilon_fraction: Fraction = Field(default=0.1, gt=0)
    """Share of `total_steps` over which that chance falls."""

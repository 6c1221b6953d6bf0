"""The `algorithm` block. Real-valued keys are traced, so changing one compiles nothing."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from jaxrl.config.fields import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Positive,
    Real,
    Role,
    Section,
    as_number,
    kinds_of,
)
from jaxrl.support.components import is_users
from jaxrl.support.errors import did_you_mean

OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
ADAPTIVE_RATES = (1e-5, 1e-2)
"""The bounds that Brax and rsl_rl keep an adaptive learning rate within."""


class AlgorithmConfig(Section):
    model_config = ConfigDict(validate_default=True, allow_inf_nan=False)

    name: str = ""
    """A built-in algorithm, or your own as `my_module:MyAlgorithm`."""
    gamma: Fraction = 0.99
    """The discount: a reward that comes one step later counts this many times as much."""
    learning_rate: NonNegative = 1e-3
    """The optimiser's step size at the start."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], Role.RESUMABLE] = "constant"
    """Whether the learning rate stays as it is, or falls to 0 by `total_steps` along a line or a
    cosine."""
    max_grad_norm: Positive | None = None
    """A gradient with a larger norm is scaled down to this one. Null never clips it."""
    adam_epsilon: Positive = 1e-8
    """The small number that Adam, AdamW and RMSprop add to their denominator."""
    optimizer: str = "adam"
    """`adam`, `adamw`, `sgd` or `rmsprop`. For any other, name a function that takes the learning
    rate and returns an Optax optimiser, as `my_module:make`."""
    weight_decay: NonNegative = 0.0
    """Each gradient step shrinks the parameters by this times the learning rate. It needs `adamw`,
    `sgd` or `rmsprop`."""
    anneal: Annotated[dict[str, Real], Role.RESUMABLE] = Field(default_factory=dict)
    """Keys of this block that change steadily during training, each with its final value, as in
    `{entropy_weight: 0}`. They must be real numbers."""
    rollout_steps: Count | None = None
    """How many steps each observer plays for each update."""

    def traced(self) -> dict[str, float]:
        """The hyperparameters that a compiled program takes as arguments."""
        return self._real_keys() | {f"anneal.{name}": end for name, end in self.anneal.items()}

    def _real_keys(self) -> dict[str, float]:
        return {name: value for name, value in self if isinstance(value, float)}

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """So that a user's plain `float` or `int` key is read as ours are."""
        kinds = kinds_of(cls.model_fields[info.field_name or ""].annotation)
        return as_number(value) if kinds <= {int, float, type(None)} else value

    @field_validator("optimizer")
    @classmethod
    def _known_optimizer(cls, name: str) -> str:
        if not is_users(name) and (name := name.strip().lower()) not in OPTIMIZERS:
            raise ValueError(f"expected {', '.join(OPTIMIZERS)} or my_module:make")
        return name

    @model_validator(mode="after")
    def _keeps_our_limits(self) -> Self:
        """A user's class may give one of our keys another default, but not a wider range."""
        if (ours := built_in_base(type(self))) is not type(self):
            ours.model_validate({key: self[key] for key in ours.model_fields if key != "anneal"})
        return self

    @model_validator(mode="after")
    def _decays_where_it_can(self) -> Self:
        if self.weight_decay and self.optimizer not in OPTIMIZERS[1:]:
            raise ValueError("weight_decay needs the optimizer adamw, sgd or rmsprop")
        return self

    @model_validator(mode="after")
    def _anneals_real_numbers(self) -> Self:
        starts = self._real_keys()
        for name, end in self.anneal.items():
            if name not in starts:
                known = name in dict(self)
                hint = "Give it one to start from." if known and self[name] is None else ""
                hint = hint if known else did_you_mean(name, starts)
                raise ValueError(
                    f"anneal.{name}: only a key with a real value can be annealed. {hint}"
                )
            try:  # The end itself is never used in training, so `clip` may fall to 0.
                near_end = end + 1e-9 * (starts[name] - end)
                self.model_validate(dict(self) | {name: near_end, "anneal": {}})
            except ValidationError as error:
                rule = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"anneal.{name} cannot end at {end:g}: {rule}") from None
        return self


class UnimportedConfig(AlgorithmConfig):
    """The stored keys of a user's algorithm whose class is not at hand."""

    model_config = ConfigDict(extra="allow")


def built_in_base(section: type[AlgorithmConfig]) -> Any:
    return next(base for base in section.__mro__ if base.__module__ == __name__)


class ReinforceConfig(AlgorithmConfig):
    name: str = "reinforce"
    rollout_steps: Count | None = None
    """How many steps each observer plays for each update. Null plays one whole episode. A number
    needs `baseline: value`."""
    baseline: Literal["none", "standardize", "leave_one_out", "value"] = "leave_one_out"
    """What is subtracted from the returns, to make the gradient less noisy."""
    reduction: Literal["mean_over_observers", "mean_over_steps", "sum"] = "mean_over_observers"
    """What the summed loss is divided by: the number of observers, the number of steps, or
    nothing."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus. More keeps the policy random for longer."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss. It applies only with `baseline: value`."""
    gae_lambda: Fraction = 1.0
    """With `baseline: value`, 1 uses whole returns. Less relies more on the value function, which
    lowers noise and adds bias."""

    @model_validator(mode="after")
    def _needs_value_to_bootstrap(self) -> Self:
        if self.baseline != "value":
            if self.rollout_steps is not None:
                raise ValueError("rollout_steps cuts episodes short, so it needs baseline: value")
            if self.gae_lambda != 1:
                raise ValueError("gae_lambda has no effect without baseline: value")
        return self


class PPOConfig(AlgorithmConfig):
    name: str = "ppo"
    learning_rate: NonNegative = 3e-4
    schedule: Annotated[Literal["constant", "linear", "cosine", "adaptive"], Role.RESUMABLE] = (
        "constant"  # type: ignore[assignment]
    )
    """As for the others. With `adaptive`, the rate follows `desired_kl`."""
    desired_kl: Positive = 0.01
    """Before each gradient step, an adaptive rate is divided by 1.5 if the minibatch's `train/kl`
    is over twice this, and multiplied by 1.5 if it is under half."""
    max_grad_norm: Positive | None = 0.5
    adam_epsilon: Positive = 1e-5
    rollout_steps: Count = 128
    epochs: Count = 4
    """How many times each rollout is learned from."""
    minibatches: Count = 4
    """How many parts the rollout is split into in each epoch. Each gets one gradient step."""
    gae_lambda: Fraction = 0.95
    """1 uses whole returns. Less relies more on the value function, which lowers noise and adds
    bias."""
    clip: Positive = 0.2
    """How far an action's probability may move in one update, as a share of what it was, before
    that step stops adding to the gradient."""
    entropy_weight: NonNegative = 0.01
    """The weight of the entropy bonus. More keeps the policy random for longer."""
    value_weight: NonNegative = 0.5
    """The weight of the value function's mean squared error."""
    standardize_advantages: bool = True
    """Give each minibatch's advantages a mean of 0 and a standard deviation of 1."""
    target_kl: Positive | None = None
    """End an update early once a minibatch's `train/kl` is above this. With null, every epoch is
    finished."""

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.schedule != "adaptive":
            return self
        if not ADAPTIVE_RATES[0] <= self.learning_rate <= ADAPTIVE_RATES[1]:
            raise ValueError("an adaptive learning_rate must start from 1e-5 to 1e-2")
        if "learning_rate" in self.anneal:
            raise ValueError("an adaptive learning_rate cannot be annealed too")
        if self.epochs * self.minibatches < 2:
            raise ValueError("an adaptive rate needs a second minibatch or epoch, to measure a KL")
        return self


class PQNConfig(AlgorithmConfig):
    name: str = "pqn"
    learning_rate: NonNegative = 5e-4
    max_grad_norm: Positive | None = 10.0
    rollout_steps: Count = 32
    epochs: Count = 2
    """How many times each rollout is learned from."""
    minibatches: Count = 4
    """How many parts the rollout is split into in each epoch. Each gets one gradient step."""
    q_lambda: Fraction = 0.65
    """0 uses one-step targets, 1 uses whole returns, and numbers between blend the two."""
    epsilon_start: Fraction = 1.0
    """The chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """The chance of a random action once it has finished falling."""
    epsilon_fraction: Fraction = Field(default=0.1, gt=0)
    """The share of `total_steps` over which that chance falls."""


class ReplayConfig(AlgorithmConfig):
    rollout_steps: Count = 1
    """How many steps each observer plays for each update."""
    buffer_size: Count = 1_000_000
    """How many steps the replay buffer holds, over all observers."""
    learning_starts: Annotated[Integer, Field(ge=0, lt=2**31)] = 1000
    """Until this many steps have been taken, actions are random and nothing is learned."""
    gradient_steps: Count | None = None
    """How many gradient steps each update takes. Null takes one for each step that was played."""
    batch_size: Count = 256
    """How many steps are drawn from the buffer for each gradient step."""
    n_step: Annotated[Count, Field(le=1000)] = 1
    """How many rewards a target sums before it uses the critic."""
    tau: Fraction = 0.005
    """How far the target networks move towards the trained ones each time. 1 copies them."""

    def buffer_arguments(self) -> dict[str, Any]:
        keys = ("batch_size", "n_step", "learning_starts", "gradient_steps")
        return {"size": self.buffer_size} | {key: self[key] for key in keys}


class DQNConfig(ReplayConfig):
    name: str = "dqn"
    learning_rate: NonNegative = 3e-4
    max_grad_norm: Positive | None = 10.0
    tau: Fraction = 1.0
    target_period: Count = 250
    """The target network moves once in this many gradient steps."""
    double_q: bool = True
    """Let the online network choose the next action, and the target network value it."""
    dueling: bool = False
    """Estimate Q as a value of the state plus an advantage for each action."""
    epsilon_start: Fraction = 1.0
    """The chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """The chance of a random action once it has finished falling."""
    epsilon_fraction: Fraction = Field(default=0.1, gt=0)
    """The share of `total_steps` over which that chance falls."""


class SACConfig(ReplayConfig):
    name: str = "sac"
    learning_rate: NonNegative = 3e-4
    temperature: Positive = 1.0
    """The weight of the entropy bonus. If it is learned, this is where it starts."""
    learn_temperature: bool = True
    """Adjust the temperature so that the policy's entropy stays near `target_entropy`."""
    target_entropy: Real | None = None
    """The entropy to aim for, with actions scaled to run from -1 to 1. Null uses minus the number
    of actions."""
    noise_color: Literal["white", "pink", "red"] = "white"
    """`white` exploration noise is new at each step. `pink` keeps its direction for a while, and
    `red` for longer."""


class TD3Config(ReplayConfig):
    name: str = "td3"
    exploration_noise: Positive = 0.1
    """The standard deviation of the noise on actions in training, as a share of half their
    range."""
    noise_color: Literal["white", "pink", "red"] = "white"
    """`white` exploration noise is new at each step. `pink` keeps its direction for a while, and
    `red` for longer."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on the target's action, on the same scale."""
    target_noise_clip: NonNegative = 0.5
    """The largest size of that noise."""
    policy_delay: Count = 2
    """The policy and the target networks move once in this many gradient steps."""


BUILT_IN: dict[str, type[AlgorithmConfig]] = {
    "reinforce": ReinforceConfig,
    "ppo": PPOConfig,
    "pqn": PQNConfig,
    "dqn": DQNConfig,
    "sac": SACConfig,
    "td3": TD3Config,
}

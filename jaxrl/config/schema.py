"""Every config key, with its type, range and default."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator

from jaxrl.config.algorithms import AlgorithmConfig, ReinforceConfig
from jaxrl.config.fields import Count, Fraction, Integer, Positive, Real, Section, Steps
from jaxrl.config.telemetry import LoggingConfig, MonitorConfig


class EnvConfig(Section):
    id: str = "CartPole-v1"
    """A gymnax id, `brax:NAME`, `gymnasium:ID` or `my_module:MyEnv`."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Fields of the environment's parameters; for Brax and Gymnasium, keyword arguments."""
    time_limit: Count | None = None
    """Truncate episodes after this many steps, if the environment has not by then."""
    time_limit_is_terminal: bool | None = None
    """Learn as if nothing follows the time limit. Null: only where the horizon is the task."""
    mask_layout: Literal["parts", "combinations"] | None = None
    """Says what an action mask has entries for, where its shape fits both readings."""
    workers: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None
    """With Gymnasium: processes that share the observers. 0 uses none, and null chooses."""


class NetworkConfig(Section):
    kind: str = "mlp"
    """`mlp`, `cnn`, `gru` or a Flax module as `my_module:MyTorso`."""
    hidden: tuple[Count, ...] = (64, 64)
    """Widths of the dense layers."""
    activation: Literal["relu", "tanh", "gelu", "silu", "elu"] = "tanh"
    """Follows each layer."""
    channels: tuple[Count, ...] = (16,)
    """With `cnn`: the 3x3 convolutions before the dense layers."""
    memory: Count = 64
    """With `gru`: the width of the recurrent layer after the dense layers."""
    layer_norm: bool | None = None
    """Normalise each layer before its activation. Null: only for PQN, which relies on it."""
    dropout: Fraction = Field(default=0.0, lt=1)
    """Share of each dense layer's units dropped in training."""
    shared: bool = False
    """Let the policy and the value function share one torso."""
    initial_std: Positive = 1.0
    """With continuous actions: the policy's standard deviation at the start."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """What the torso computes in. Parameters, heads and losses stay float32."""


class NormalizeConfig(Section):
    observations: bool = False
    """Standardise observations by their running mean and deviation."""
    rewards: bool = False
    """Divide rewards by the running deviation of the discounted return. Logs stay raw."""


class EvaluationConfig(Section):
    every_steps: Steps | None = None
    """Evaluate at the first update past each multiple of this. Null: only at the end."""
    episodes: Annotated[Integer, Field(ge=0, lt=2**31)] = 100
    """Episodes in each evaluation. 0 turns evaluation off."""
    greedy: bool = True
    """Take the likeliest action; false samples from the policy."""
    gif: bool = False
    """Draw one episode of the final policy into `media/` and the sinks."""


class CheckpointConfig(Section):
    every_steps: Steps | None = None
    """Save at the first update past each multiple of this."""
    every_seconds: Positive | None = 300.0
    """Save this often."""
    keep: Count = 3
    """How many of the latest checkpoints stay, besides the best."""


class CallbacksConfig(Section):
    on_episode: tuple[str, ...] = ()
    """Functions to call for each finished episode, as `my_module:name`."""
    on_step: tuple[str, ...] = ()
    """Functions to call for each step, as `my_module:name`."""


class Config(Section):
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """Every random stream derives from it."""
    total_steps: Steps = 500_000
    """Train until the first update that reaches this many steps."""
    stop_at_return: Real | None = None
    """Stop once `stop_rule` reaches this. Null never stops early."""
    stop_rule: Literal["mean", "smoothed_worst"] = "mean"
    """The mean return of the latest episodes, or a running average of each update's worst."""
    num_observers: Count = 16
    """Copies of the environment that act at once."""
    devices: Count | Literal["all"] = 1
    """How many devices share the observers, or the seeds."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits each time. A CPU always does."""
    init_from: str | None = None
    """A run's folder. Training starts from that run's policy, critics and normalisers."""
    env: EnvConfig = Field(default_factory=EnvConfig)
    algorithm: SerializeAsAny[AlgorithmConfig] = Field(default_factory=ReinforceConfig)
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    normalize: NormalizeConfig = Field(default_factory=NormalizeConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    callbacks: CallbacksConfig = Field(default_factory=CallbacksConfig)

    @field_validator("algorithm", mode="plain")
    @classmethod
    def _by_its_own_keys(cls, block: Any, info: ValidationInfo) -> Any:
        """The context is the class that holds the keys of the algorithm that the block names."""
        return (info.context or ReinforceConfig).model_validate(block)

"""Every config key, with its type, range and default."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum, StrEnum, auto
from functools import lru_cache, reduce
from operator import getitem
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from jaxrl.config.algorithms import AlgorithmConfig, PPOConfig
from jaxrl.config.arguments import with_tags
from jaxrl.config.fields import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Positive,
    Real,
    Role,
    Section,
    Steps,
)
from jaxrl.config.variation import Ramps, Ranges
from jaxrl.support.components import Origin, is_function_name, is_users, origin_of
from jaxrl.support.errors import did_you_mean

Arguments = Annotated[dict[str, Any], PlainSerializer(with_tags)]
_FREE = Role.UNCOMPILED | Role.RESUMABLE


class Layer(IntEnum):
    """Where a key was set. Each overrules those before it."""

    INHERITED = 0
    """By a default, a preset or an earlier release, and not by the user."""
    CONFIG = 1
    OVERRIDE = 2
    GRID = 3


def is_within(name: str, key: str) -> bool:
    """Whether a dotted name is `key` or lies under it."""
    return f"{name}.".startswith(f"{key}.")


class EnvConfig(Section):
    id: str = "CartPole-v1"
    """The environment: a gymnax id such as `CartPole-v1`, your own as `my_module:MyEnv`, or an id
    that starts with `gymnasium:`, `brax:`, `jumanji:`, `navix:`, `playground:`, `jaxmarl:`,
    `pettingzoo:` or `pgx:`. A command needs it or `--config`."""
    params: Arguments = Field(default_factory=dict)
    """Keyword arguments for the environment. With gymnax, they also set the fields of its
    parameters."""
    randomize: Ranges = Field(default_factory=dict)
    """Keys of `params`, each with a range, as in `{gravity: [8, 12]}`. Every episode of every
    observer draws its own values, uniformly."""
    randomize_model: bool | str = False
    """Give each observer of a Playground or Brax task a model of its own. True uses the task's
    randomiser, and `my_module:function` yours."""
    curriculum: Ramps = Field(default_factory=dict)
    """Keys of `params` that move by stages, each time that the training return reaches a level, as
    in `{slope: {from: 0, to: 0.3, stages: 4, when_return: 35}}`. Evaluation plays the last one."""
    wrappers: tuple[Any, ...] = ()
    """Gymnasium wrappers, the innermost first. Write each as `my_module:Name` or `{my_module:Name:
    {its: arguments}}`."""
    time_limit: Count | None = None
    """Cut an episode off after this many steps, up to the environment's own limit. Null keeps
    that limit."""
    time_limit_is_terminal: bool | None = None
    """True learns as if the task ended at the time limit, and false as if it would have gone on.
    Null means false, except in the few built-in tasks whose length is part of the task."""
    mask_layout: Literal["parts", "combinations"] | None = None
    """Whether an action mask has an entry for each choice of each part of the action, or for each
    combination. You need it only if jaxrl asks for it."""
    image_layout: Annotated[Literal["channels_first", "channels_last"] | None, Role.FIXED] = None
    """Where an image's channels are, for `cnn`. With null, jaxrl tells from the image's shape."""
    image_scale: Annotated[Positive | None, Role.FIXED] = None
    """Images and grids are divided by this. With null, jaxrl chooses from their bounds and from the
    values that it sees in random play."""
    workers: Annotated[
        Annotated[Integer, Field(ge=0, lt=2**31)] | None, Role.RESUMABLE | Role.OVERRIDABLE
    ] = None
    """How many processes run a Gymnasium environment. 0 runs it in the training process. With null,
    jaxrl times a step, and uses more processes for a slower environment."""

    @field_validator("randomize_model")
    @classmethod
    def _flag_or_function(cls, value: bool | str) -> bool | str:
        if isinstance(value, str) and not is_users(value):
            raise ValueError("expected true, false or my_module:function")
        return value

    @model_validator(mode="after")
    def _varies_each_in_one_way(self) -> Self:
        for name in sorted(self.randomize.keys() & self.curriculum.keys()):
            raise ValueError(
                f"{name} is in both randomize and curriculum. To widen a range by stages, give "
                "the curriculum's `from` and `to` as ranges"
            )
        return self

    @field_validator("wrappers")
    @classmethod
    def _one_name_each(cls, wrappers: tuple[Any, ...]) -> tuple[Any, ...]:
        for wrapper in wrappers:
            entries = list(wrapper.items()) if isinstance(wrapper, dict) else [(wrapper, None)]
            name, arguments = entries[0] if len(entries) == 1 else (None, None)
            if not (
                isinstance(name, str) and is_users(name) and isinstance(arguments, dict | None)
            ):
                raise ValueError("expected my_module:Name or {my_module:Name: {its: arguments}}")
        return wrappers

    @field_serializer("wrappers")
    def _wrappers_with_tags(self, wrappers: tuple[Any, ...]) -> list[Any]:
        return [
            {name: with_tags(arguments)} if arguments else name
            for name, arguments in self.named_wrappers()
        ]

    def named_wrappers(self) -> list[tuple[str, dict[str, Any]]]:
        entries = (each if isinstance(each, dict) else {each: None} for each in self.wrappers)
        return [(name, arguments or {}) for entry in entries for name, arguments in entry.items()]


class Convention(StrEnum):
    """A way in which a stored run was read, and a new one is not. Its parameters rely on it."""

    BYTE_IMAGES = auto()
    """Images of bytes are divided by 255, and no others. Their first axis is their height."""
    INT32_OBSERVATIONS = auto()
    """64-bit integers are narrowed to 32 bits, whatever their bounds."""
    ONE_MASK_NAME = auto()
    """A mask is found only as `action_mask`: in a dict observation, `info` or a JAX method."""
    DECLARED_LIMIT = auto()
    """A JAX environment's limit field is believed without being tried."""
    INNER_LIMIT = auto()
    """`max_episode_steps` adds to a Gymnasium environment's own limit, and does not replace it."""
    TRAIN_SWITCH = auto()
    """Only an argument called `train` turns a torso's dropout on."""
    SHARED_CRITICS = auto()
    """Twin critics have one torso."""
    GREEDY_POLICY = auto()
    """The policy that is handed over is greedy, though the one that was scored sampled."""


class EncodingConfig(Section):
    scales: tuple[Positive, ...] = ()
    """What each array of the observation is divided by."""
    image_axes: tuple[Annotated[Integer, Field(ge=0)], ...] = ()
    """For each image, which axis is its height. The next axis is its width."""
    action_centres: tuple[Real, ...] = ()
    """The middle of each continuous action's bounds. A single number applies to all of them."""
    action_units: tuple[Positive, ...] = ()
    """Half of each continuous action's range."""
    scaled_means: bool | None = None
    """If true, network outputs of -1 and 1 stand for an action's bounds. If false, the output is
    the action itself."""
    inputs: Annotated[tuple[str, ...], Role.INCIDENTAL] = ()
    """Each array that the policy reads, with its shape or its range."""
    critic_inputs: Annotated[tuple[str, ...], Role.INCIDENTAL] = ()
    """The same for the critics."""
    actions: Annotated[tuple[str, ...], Role.INCIDENTAL] = ()
    """The same for each part of the action."""
    policies: Annotated[tuple[str, ...], Role.INCIDENTAL] = ()
    """With several agents, the name of each one's policy."""
    privileged: tuple[str, ...] | None = None
    """The entries of the observation that only critics read. Null until they are chosen."""
    carried: tuple[str, ...] | None = None
    """The parts of a JAX environment's state that outlast an episode. Null until it is probed."""
    conventions: tuple[Convention, ...] = ()
    """The ways in which a run from an earlier release is still read as it was then."""

    @field_serializer("conventions")
    def _as_words(self, conventions: tuple[Convention, ...]) -> list[str]:
        return list(map(str, conventions))

    @property
    def is_new(self) -> bool:
        """No run has trained with it yet, so it is not too late to refuse one."""
        return self.carried is None


class NetworkConfig(Section):
    kind: str = "mlp"
    """`mlp` for vectors, `cnn` for images, `gru` for tasks that need memory, or your own Flax
    module as `my_module:MyTorso`."""
    hidden: tuple[Count, ...] = (64, 64)
    """The width of each dense layer."""
    critic_hidden: tuple[Count, ...] | None = None
    """The same for the critics. Null uses `hidden`."""
    activation: Annotated[Literal["relu", "tanh", "gelu", "silu", "elu"], Role.INTERPRETS] = "tanh"
    """The function that follows each layer."""
    channels: tuple[Count, ...] | None = None
    """The number of channels in each convolution of `cnn`. With null, jaxrl chooses layers that
    suit the image's size."""
    kernels: Annotated[tuple[Count, ...] | None, Role.INTERPRETS] = None
    """The side of each convolution's kernel. If you set only `channels` or `strides`, it is 3."""
    strides: Annotated[tuple[Count, ...] | None, Role.INTERPRETS] = None
    """The stride of each convolution. If you set `kernels`, the default is 1. If you set only
    `channels`, it is 2 while both sides of the image exceed 16, and then 1."""
    memory: Count = 64
    """The width of the recurrent layer of `gru`, which follows the dense layers."""
    layer_norm: bool | None = None
    """Normalise each layer before its activation. If you set it to null, it is on for PQN, which
    relies on it, and off for the others."""
    dropout: Fraction = Field(default=0.0, lt=1)
    """The share of each dense layer's units that is dropped in training."""
    shared: Annotated[bool, Role.INTERPRETS] = False
    """Let the policy and the value function share their hidden layers, and so their inputs."""
    policy_inputs: tuple[str, ...] | None = None
    """The entries of a dict observation that the policy reads. Null is all but those called
    `privileged_state`, `world_state` or `critic`."""
    critic_inputs: tuple[str, ...] | None = None
    """The entries that the critics read. Null is all of them."""
    initial_std: Positive | None = None
    """The standard deviation of continuous actions at the start, in the actions' own units. Null
    uses half of their range."""
    unscaled_means: Annotated[bool, Role.INTERPRETS] = False
    """Take the network's output for a continuous action's mean as it is. By default, outputs of -1
    and 1 stand for the action's bounds."""
    dtype: Literal["float32", "tensorfloat32", "bfloat16"] = "float32"
    """The precision of the hidden layers. `tensorfloat32` lets a recent NVIDIA GPU use its faster
    ten-bit products, and changes nothing on a CPU. Parameters, heads and losses stay float32."""

    @model_validator(mode="after")
    def _one_entry_for_each_convolution(self) -> Self:
        lists = (self.channels, self.kernels, self.strides)
        if len({len(entries) for entries in lists if entries is not None}) > 1:
            raise ValueError("channels, kernels and strides each need one entry for each layer")
        return self


class AgentsConfig(Section):
    policies: Literal["by_role", "shared", "separate"] | tuple[tuple[str, ...], ...] = "by_role"
    """Who shares a policy. `by_role` joins the agents that have the same spaces, and the same name
    but for its number. Or list each policy's agents, as in `[[red_0, red_1], ["blue_*"]]`."""
    earlier_share: Fraction = 0.0
    """In a turn-based game, the share of the observers that play against the run's earlier
    policies. In the others, the present policy takes every seat."""
    shaping: str | None = None
    """An entry of `info` that is added to each agent's reward for learning. Logged returns are
    without it."""
    shaping_steps: Steps | None = None
    """The weight of `shaping` falls from 1 to 0 over this many steps. With null, it stays at 1."""

    @field_validator("policies", mode="before")
    @classmethod
    def _one_name_needs_no_list(cls, value: Any) -> Any:
        is_list = isinstance(value, list | tuple)
        return [x if isinstance(x, list | tuple) else [x] for x in value] if is_list else value


class ImitateConfig(Section):
    policy: str | None = None
    """What to copy before training: a rule as `my_module:function`, or a run's folder."""
    steps: Annotated[Count, Role.UNCOMPILED] = 30_000
    """How many steps are played to copy it. They come before `total_steps`, and are not logged."""
    warm_up_updates: Annotated[Integer, Field(ge=0, lt=2**31)] = 20
    """For this many updates only the critic learns, and the copy stays as it is."""

    @field_validator("policy")
    @classmethod
    def _names_no_passed_object(cls, name: str | None) -> str | None:
        if name is not None and origin_of(name) is Origin.PASSED:
            raise ValueError("expected my_module:function or a run's folder")
        return name


class NormalizeConfig(Section):
    observations: Annotated[bool, Role.INTERPRETS] = False
    """Subtract each input's running mean, and divide by its standard deviation."""
    rewards: bool = False
    """Divide rewards by the running standard deviation of the discounted return. Logged returns are
    not scaled."""


class ConsoleConfig(Section):
    interval: Positive = 5.0
    """The seconds between progress lines, when they go to a file or a pipe."""


class DashboardConfig(Section):
    episodes_per_second: NonNegative = 50.0
    """The most single episodes to show for each second of training. 0 shows none. Means always
    cover every episode."""


class WandbConfig(Section):
    episodes_per_second: NonNegative = 4.0
    """The most single episodes to send for each second of training. It is low because W&B advises
    at most 1,000 rows a minute."""
    project: str | None = None
    """The W&B project. Null uses `WANDB_PROJECT`, or else `jaxrl`."""
    entity: str | None = None
    """The W&B user or team. Null uses W&B's own default."""
    mode: Literal["online", "offline"] | None = None
    """Whether to send the run now or keep it on disk. With null, `WANDB_MODE` and W&B's own
    settings decide."""
    tags: tuple[str, ...] = ()
    """Tags for the W&B run."""


class MlflowConfig(DashboardConfig):
    tracking_uri: str | None = None
    """Where MLflow stores runs. Null uses `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`."""
    experiment: str | None = None
    """The MLflow experiment. Null uses `MLFLOW_EXPERIMENT_NAME`, or else `jaxrl`."""


class TrackioConfig(DashboardConfig):
    project: str = Field(default="jaxrl", min_length=1)
    """The Trackio project. Each is one SQLite file in the folder `TRACKIO_DIR`."""


class LoggingConfig(Section):
    sinks: tuple[str, ...] = ("console", "tensorboard")
    """Where the logs go besides the run folder: `console`, `tensorboard`, `wandb`, `mlflow`,
    `trackio`, a name that another package registers, or `my_module:MySink`."""
    every_steps: Steps | None = None
    """Write a row of metrics each time that this many more steps are done. Null uses a thousandth
    of `total_steps`, or 100 steps for each of `max_seconds` if that is less."""
    episode_share: Fraction = 1.0
    """The share of episodes that `episodes.csv` keeps. Statistics and callbacks still get all."""
    info: Annotated[tuple[str, ...], Role.INCIDENTAL] = ()
    """Names of numbers in the environment's `info`. Each is logged from the last step of every
    episode."""
    info_sum: Annotated[tuple[str, ...] | None, Role.INCIDENTAL] = None
    """Names of numbers in `info`, or patterns such as `reward/*`. Each is summed over every
    episode. Null sums the reward terms of a Brax or Playground task."""
    console: ConsoleConfig = Field(default_factory=ConsoleConfig)
    tensorboard: DashboardConfig = Field(default_factory=DashboardConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    mlflow: MlflowConfig = Field(default_factory=MlflowConfig)
    trackio: TrackioConfig = Field(default_factory=TrackioConfig)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Keyword arguments for your own sinks, under each one's registered name or class name."""


class MonitorConfig(Section):
    enabled: bool = True
    """Record how busy the GPUs and the host are, and how much memory they use."""
    interval: Positive = 1.0
    """The seconds between two samples."""
    flush_interval: Positive = 5.0
    """The seconds between two writes of the samples to disk."""


class EvaluationConfig(Section):
    every_steps: Annotated[Steps | None, _FREE] = None
    """Evaluate each time that this many more steps are done. With null, the only evaluation is at
    the end, but a turn-based game has one after its first update, and then 20."""
    episodes: Annotated[Integer, Field(ge=0, lt=2**31)] = 100
    """How many episodes each evaluation plays. 0 turns evaluation off."""
    greedy: Annotated[bool | None, _FREE | Role.OVERRIDABLE] = None
    """True takes the likeliest action, and false samples from the policy, in evaluation and in the
    policy that you get. Null is greedy unless sampling scores far higher."""
    gif: Annotated[bool, _FREE | Role.INCIDENTAL] = False
    """Film one episode of the final policy, for `media/` and the sinks."""
    opponent: Annotated[str | None, Role.RESUMABLE | Role.OVERRIDABLE] = None
    """Whom a turn-based game is scored against: `random`, a rule as `my_module:function`, or a
    run's folder. With `self`, the policy takes every seat. Null is `random`, unless the players are
    partners."""
    baseline: Annotated[str | None, _FREE | Role.INCIDENTAL] = None
    """A rule, as `my_module:function`, that plays the episodes of every evaluation too. It is
    logged as `eval/baseline/return_mean`."""
    scenarios: dict[str, Arguments] = Field(default_factory=dict)
    """Other conditions to evaluate in. Each has a name and some changes to `env.params`, as in
    `{storm: {demand: 8}}`, and is logged as `eval/storm/return_mean`."""
    best_by: str | None = None
    """The scenario whose score chooses the best checkpoint. Null uses the score in the training
    environment."""

    @field_validator("opponent")
    @classmethod
    def _names_no_passed_object(cls, name: str | None) -> str | None:
        if name is not None and origin_of(name) is Origin.PASSED:
            raise ValueError("expected random, self, my_module:function or a run's folder")
        return name

    @field_validator("baseline")
    @classmethod
    def _names_a_function(cls, name: str | None) -> str | None:
        if name is not None and not (is_function_name(name) and origin_of(name) is Origin.IMPORTED):
            raise ValueError("expected my_module:function")
        return name

    @model_validator(mode="after")
    def _names_its_scenarios(self) -> Self:
        if self.baseline is not None and "baseline" in self.scenarios:
            raise ValueError("a scenario called baseline would be logged as the rule is. Rename it")
        for name in self.scenarios:
            if name == "info" or not re.fullmatch(r"\w[\w -]{0,63}", name):
                rule = "up to 64 letters, digits, spaces, - and _, and not `info`"
                raise ValueError(f"a scenario's name must be {rule}, which {name!r:.80} is not")
        if self.best_by is not None and self.best_by not in self.scenarios:
            hint = did_you_mean(self.best_by, self.scenarios)
            raise ValueError(f"best_by must name one of the scenarios. {hint}".rstrip("? "))
        return self


class CheckpointConfig(Section):
    every_steps: Steps | None = None
    """Also save each time that this many more steps are done."""
    every_seconds: Positive | None = 300.0
    """Save each time that this many seconds have passed. A large replay buffer is saved less
    often, so that saving takes at most 4% of the time."""
    keep: Count = 3
    """How many of the latest checkpoints to keep. The best one is kept as well."""


class CallbacksConfig(Section):
    on_episode: tuple[str, ...] = ()
    """Functions to call for each finished episode, as `my_module:name`."""
    on_step: tuple[str, ...] = ()
    """Functions to call for each step, as `my_module:name`."""


class Config(Section):
    label: Annotated[Annotated[str, Field(min_length=1)] | None, _FREE] = None
    """The run's name in reports and lists. Runs with different labels are never merged."""
    seed: Annotated[
        Annotated[Integer, Field(ge=0, lt=2**32)],
        Role.UNCOMPILED | Role.INCIDENTAL | Role.OVERRIDABLE,
    ] = 0
    """The seed of all the run's random numbers."""
    total_steps: Annotated[Steps, _FREE] = 500_000
    """How long to train. The last update is finished, so a run may take a few more steps."""
    max_seconds: Annotated[Positive | None, _FREE | Role.INCIDENTAL] = None
    """End after this much training time, if `total_steps` has not come first. The run is evaluated
    and saved, and each resume gets as long again."""
    stop_at_return: Annotated[Real | None, _FREE] = None
    """Stop early once the training return reaches this or, in a turn-based game, the evaluation
    does. With null, training never stops early."""
    stop_rule: Literal["mean", "smoothed_worst"] = "mean"
    """Which return `stop_at_return` looks at. `mean` is the mean of the last 100 or so episodes,
    and `smoothed_worst` is a running average of each update's worst episode."""
    num_observers: Count = 16
    """How many copies of the environment are played at once."""
    devices: Annotated[Count | Literal["all"], Role.RESUMABLE] = 1
    """How many devices to train on. They divide the observers or, in a study, the runs."""
    deterministic: Annotated[bool, Role.RESUMABLE] = False
    """Make a run on a GPU repeat bit for bit, which may slow it. A run on a CPU always does."""
    init_from: Annotated[str | None, Role.UNCOMPILED] = None
    """The folder of an earlier run. Training starts from its policy, critics and normalisers."""
    env: Annotated[EnvConfig, Role.OVERRIDABLE] = Field(default_factory=EnvConfig)
    algorithm: SerializeAsAny[AlgorithmConfig] = Field(default_factory=PPOConfig)
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    normalize: NormalizeConfig = Field(default_factory=NormalizeConfig)
    imitate: ImitateConfig = Field(default_factory=ImitateConfig)
    agents: AgentsConfig = Field(default_factory=AgentsConfig)
    logging: Annotated[LoggingConfig, _FREE | Role.INCIDENTAL] = Field(
        default_factory=LoggingConfig
    )
    monitor: Annotated[MonitorConfig, _FREE | Role.INCIDENTAL] = Field(
        default_factory=MonitorConfig
    )
    evaluation: Annotated[EvaluationConfig, Role.RESUMABLE] = Field(
        default_factory=EvaluationConfig
    )
    checkpoint: Annotated[CheckpointConfig, _FREE | Role.INCIDENTAL] = Field(
        default_factory=CheckpointConfig
    )
    callbacks: Annotated[CallbacksConfig, _FREE] = Field(default_factory=CallbacksConfig)
    encoding: EncodingConfig = Field(default_factory=EncodingConfig)
    _layers: dict[str, Layer] = PrivateAttr(default_factory=dict)
    """Where each dotted key was set. It is not stored, and no part of equality."""
    _trained: frozenset[str] = PrivateAttr(frozenset())
    """The keys whose values the parameters have been trained with, and which therefore stay."""
    _left_out: frozenset[str] = PrivateAttr(frozenset())

    @property
    def left_out(self) -> frozenset[str]:
        """The dotted keys that nobody set, and that are chosen from the task."""
        return self._left_out

    def leaving_out(self, keys: Iterable[str]) -> Self:
        copy = self.model_copy()
        copy._left_out = frozenset(keys)
        return copy

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values of these dotted keys. They are not checked."""
        config = self
        for key, value in values.items():
            block, _, name = key.rpartition(".")
            change = {name: value}
            config = config.changed(block, **change) if block else config.model_copy(update=change)
        return config

    def value_of(self, key: str) -> Any:
        return reduce(getitem, key.split("."), self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and dict(self) == dict(other)

    def layer(self, key: str) -> Layer:
        """Of a key or of anything within it."""
        found = (x for name, x in self._layers.items() if is_within(name, key))
        return max(found, default=Layer.INHERITED)

    def is_trained(self, key: str) -> bool:
        return any(is_within(name, key) for name in self._trained)

    def changed(self, block: str, **keys: Any) -> Self:
        """A copy with other values in one block. They are not checked."""
        return self.model_copy(update={block: self[block].model_copy(update=keys)})

    def marked(self, layers: Mapping[str, Layer] = {}, trained: Iterable[str] = ()) -> Self:
        copy = self.model_copy()
        copy._layers, copy._trained = self._layers | dict(layers), self._trained.union(trained)
        return copy

    @model_validator(mode="after")
    def _starts_from_one_policy(self) -> Self:
        if self.init_from is not None and self.imitate.policy is not None:
            raise ValueError("init_from and imitate.policy both say where to start. Remove one")
        return self

    @field_validator("algorithm", mode="plain")
    @classmethod
    def _by_its_own_keys(cls, block: Any, info: ValidationInfo) -> Any:
        """The context is the class that holds the keys of the algorithm that the block names."""
        return (info.context or PPOConfig).model_validate(block)


@lru_cache(4096)
def has_role(key: str, role: Role) -> bool:
    """Of a dotted key. The real-valued keys of `algorithm` also have those of `_FREE`."""
    section: Any = Config
    found = Role.FIXED
    for name in key.split("."):
        if (field := getattr(section, "model_fields", {}).get(name)) is None:
            break
        found = next((each for each in field.metadata if isinstance(each, Role)), found)
        section = field.annotation
    return role in found

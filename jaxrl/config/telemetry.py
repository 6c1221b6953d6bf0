"""The `logging` and `monitor` blocks."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jaxrl.config.fields import Fraction, NonNegative, Positive, Role, Section, Steps


class ConsoleConfig(Section):
    interval: Positive = 5.0
    """The seconds between progress lines, when they go to a file or a pipe."""


class DashboardConfig(Section):
    episodes_per_second: NonNegative = 50.0
    """The most single episodes to show for each second of training. 0 shows none. Means always
    cover every episode."""


class WandbConfig(Section):
    episodes_per_second: NonNegative = 20.0
    """The most single episodes to send for each second of training. It is low because W&B's client
    is slow."""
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
    of `total_steps`."""
    episode_share: Fraction = 1.0
    """The share of episodes that `episodes.csv` keeps. Statistics and callbacks still get all."""
    info: Annotated[tuple[str, ...], Role.INCIDENTAL] = ()
    """Names of numbers in the environment's `info`. Each is logged from the last step of every
    episode."""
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

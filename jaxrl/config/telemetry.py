"""The `logging` and `monitor` blocks."""

from typing import Any, Literal

from pydantic import Field

from jaxrl.config.fields import Fraction, NonNegative, Positive, Section, Steps


class ConsoleConfig(Section):
    interval: Positive = 5.0
    """Seconds between progress lines when stderr is not a terminal."""


class DashboardConfig(Section):
    episodes_per_second: NonNegative = 50.0
    """Thin the series of single episodes to this rate. 0 leaves the series out."""


class WandbConfig(Section):
    episodes_per_second: NonNegative = 20.0
    """Thin the series of single episodes to this rate. W&B's client is slow for each row."""
    project: str | None = None
    """Null: `WANDB_PROJECT`, or else `jaxrl`."""
    entity: str | None = None
    """The user or team. Null: W&B's own default."""
    mode: Literal["online", "offline"] | None = None
    """Null: `WANDB_MODE` and W&B's own settings decide."""
    tags: tuple[str, ...] = ()
    """Tags for the W&B run."""


class MlflowConfig(DashboardConfig):
    tracking_uri: str | None = None
    """Null: `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`."""
    experiment: str | None = None
    """Null: `MLFLOW_EXPERIMENT_NAME`, or else `jaxrl`."""


class TrackioConfig(DashboardConfig):
    project: str = Field(default="jaxrl", min_length=1)
    """Each project is one SQLite file in Trackio's folder, which `TRACKIO_DIR` chooses."""


class LoggingConfig(Section):
    sinks: tuple[str, ...] = ("console", "tensorboard")
    """Built-in sinks, sinks that other packages register, or `my_module:MySink`."""
    every_steps: Steps | None = None
    """Length of a logging window. Null: a thousandth of `total_steps`."""
    episode_share: Fraction = 1.0
    """The share of episodes that `episodes.csv` keeps. Statistics and callbacks still get all."""
    info: tuple[str, ...] = ()
    """Numeric entries of the last step's `info` to log for each episode."""
    console: ConsoleConfig = Field(default_factory=ConsoleConfig)
    tensorboard: DashboardConfig = Field(default_factory=DashboardConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    mlflow: MlflowConfig = Field(default_factory=MlflowConfig)
    trackio: TrackioConfig = Field(default_factory=TrackioConfig)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Keyword arguments for other sinks, under the registered name or the class's name."""


class MonitorConfig(Section):
    enabled: bool = True
    """Sample the GPUs and the host."""
    interval: Positive = 1.0
    """Seconds between samples."""
    flush_interval: Positive = 5.0
    """Seconds between writes of the samples."""

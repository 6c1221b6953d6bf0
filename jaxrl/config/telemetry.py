"""The `logging` and `monitor` blocks."""

from jaxrl.config.fields import Positive, Section, Steps


class LoggingConfig(Section):
    sinks: tuple[str, ...] = ("console", "tensorboard")
    """Built-in sinks, sinks that other packages register, or `my_module:MySink`."""
    every_steps: Steps | None = None
    """Length of a logging window. Null: a thousandth of `total_steps`."""
    info: tuple[str, ...] = ()
    """Numeric entries of the last step's `info` to log for each episode."""


class MonitorConfig(Section):
    enabled: bool = True
    """Sample the GPUs and the host."""
    interval: Positive = 1.0
    """Seconds between samples."""
    flush_interval: Positive = 5.0
    """Seconds between writes of the samples."""

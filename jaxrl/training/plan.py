"""A run that is wanted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxrl.config.schema import Config
from jaxrl.telemetry.sink import Sink
from jaxrl.training.callbacks import Callbacks


@dataclass(frozen=True)
class Plan:
    config: Config
    run_dir: Path | None
    """None takes the next free `runs/<name>-001`."""
    name: str
    sinks: Sequence[Sink] = ()
    callbacks: Callbacks = field(default_factory=Callbacks)
    group: str | None = None

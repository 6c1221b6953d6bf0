"""Find sinks by name."""

import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxrl.config.telemetry import LoggingConfig
from jaxrl.errors import InputError, did_you_mean
from jaxrl.imports import import_object
from jaxrl.messages import warn
from jaxrl.telemetry.redaction import describe_error
from jaxrl.telemetry.sink import Sink

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "jaxrl.sinks"
# Each is in the module of its name, and takes the block of its name in `logging`.
BUILT_IN = {
    "console": "ConsoleSink",
    "tensorboard": "TensorBoardSink",
    "wandb": "WandbSink",
    "mlflow": "MlflowSink",
    "trackio": "TrackioSink",
}


def prepare_sinks(logging: LoggingConfig, extra: Sequence[Sink] = ()) -> list[Sink]:
    """New instances of the sinks that the config names, then `extra`. Nothing is opened yet."""
    if isinstance(extra, Sink | str | type):
        raise InputError("sinks must be a list of jaxrl.Sink instances, as in sinks=[MySink()].")
    for sink in extra:
        if not isinstance(sink, Sink):
            raise InputError(
                f"sinks: {sink!r} is not an instance of jaxrl.Sink. Pass instances, as in"
                " sinks=[MySink()], and put names in the config's logging.sinks."
            )
    if os.environ.get("WANDB_SWEEP_ID") and "wandb" not in logging.sinks:
        _warn_of_unheard_sweep()
    return [*(_make_sink(name, logging) for name in dict.fromkeys(logging.sinks)), *extra]


def sink_name(sink: Sink) -> str:
    """The name by which a config or `jaxrl sync` would ask for this sink."""
    kind = type(sink)
    package, _, module = kind.__module__.rpartition(".")
    return module if package == __package__ else f"{kind.__module__}:{kind.__qualname__}"


@cache
def _warn_of_unheard_sweep() -> None:
    warn("This is a trial of a W&B sweep, which gets no metrics unless logging.sinks has wandb.")


def _make_sink(name: str, logging: LoggingConfig) -> Sink:
    if name in BUILT_IN:
        module = import_module(f"{__package__}.{name}")
        return getattr(module, BUILT_IN[name])(getattr(logging, name))
    kind = import_object(name, "logging.sinks") if ":" in name else _load_registered(name)
    if not (isinstance(kind, type) and issubclass(kind, Sink)):
        raise InputError(f"logging.sinks: {name!r} is not a subclass of jaxrl.Sink.")
    key = name if name in logging.options else kind.__name__
    try:
        return kind(**logging.options.get(key, {}))
    except Exception as error:
        raise InputError(
            f"logging.sinks: cannot create {name!r} ({describe_error(error)})."
            f" Its arguments go in logging.options.{key}."
        ) from error


def _load_registered(name: str) -> Any:
    if name not in _registered():
        hint = did_you_mean(name, [*BUILT_IN, *_registered()])
        raise InputError(f"logging.sinks: there is no sink {name!r}. {hint}")
    try:
        return _registered()[name].load()
    except Exception as error:
        cause = describe_error(error)
        raise InputError(f"logging.sinks: cannot load {name!r} ({cause}).") from error


@cache
def _registered() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}

"""Find sinks by name."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxrl.config.raw import flatten
from jaxrl.config.schema import LoggingConfig
from jaxrl.config.secrets import is_reference, is_withheld, reveal, reveal_section, texts_in
from jaxrl.support.components import (
    import_object,
    is_users,
)
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.redaction import note_held_text, scrubbed_error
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
        note_held_text(sink)
    return [*(_make_sink(name, logging) for name in dict.fromkeys(logging.sinks)), *extra]


def sink_name(sink: Sink) -> str:
    """The name by which a config or `jaxrl sync` would ask for this sink."""
    kind = type(sink)
    package, _, module = kind.__module__.rpartition(".")
    return module if package == __package__ else f"{kind.__module__}:{kind.__qualname__}"


def with_sweeps_sink(logging: LoggingConfig) -> LoggingConfig:
    """A W&B sweep waits for its trial's metrics, unless the user's script runs the trial itself."""
    is_taken = getattr(sys.modules.get("wandb"), "run", None) is not None
    if os.environ.get("WANDB_SWEEP_ID") and not is_taken:
        return logging.model_copy(update={"sinks": (*logging.sinks, "wandb")})
    return logging


def options_to_name(sink: str, stored: Mapping[str, Any]) -> dict[str, str]:
    """The stored `logging` keys that a sink may have only from the user, each with an example.

    The run may be someone else's. Text could send the user's credentials to their server, or have
    a file written anywhere, and a dashboard would be sent the value of a variable.
    """
    found = {}
    if sink in BUILT_IN:
        for key, value in (stored.get(sink) or {}).items():
            is_address = key == "tracking_uri" and value != os.environ.get("MLFLOW_TRACKING_URI")
            if (is_address and value) or any(map(is_withheld, texts_in(value))):
                found[f"logging.{sink}.{key}"] = value
    else:
        options = stored.get("options") or {}
        name = sink if sink in options else _class_name(sink)
        for key, value in flatten(options.get(name) or {}).items():
            if not all(map(is_reference, texts_in(value))):
                found[f"logging.options.{name}.{key}"] = value
    return {key: _example(value) for key, value in found.items()}


def sync_command(path: os.PathLike[str], sink: str, stored: Mapping[str, Any]) -> str:
    """The command that sends a run to a sink. `stored` is the run's `logging` block."""
    options = [f"{key}={value}" for key, value in options_to_name(sink, stored).items()]
    return shlex.join(["jaxrl", "sync", os.fspath(path), "--to", sink, *options])


def _example(value: Any) -> str:
    return value if isinstance(value, str) and not value.startswith("${left_out") else "VALUE"


def _class_name(sink: str) -> str:
    entry = None if is_users(sink) else _registered().get(sink)
    return (entry.value if entry else sink).rpartition(":")[2].rpartition(".")[2]


def _make_sink(name: str, logging: LoggingConfig) -> Sink:
    if name in BUILT_IN:
        module = import_module(f"{__package__}.{name}")
        return getattr(module, BUILT_IN[name])(reveal_section(logging[name], f"logging.{name}"))
    kind = import_object(name, "logging.sinks") if is_users(name) else _load_registered(name)
    if not (isinstance(kind, type) and issubclass(kind, Sink)):
        raise InputError(f"logging.sinks: {name!r} is not a subclass of jaxrl.Sink.")
    key = name if name in logging.options else kind.__name__
    options = reveal(logging.options.get(key, {}), f"logging.options.{key}")
    try:
        return kind(**options)
    except Exception as error:
        raise InputError(
            f"logging.sinks: cannot create {name!r} ({scrubbed_error(error)})."
            f" Its arguments go in logging.options.{key}."
        ) from error


def _load_registered(name: str) -> Any:
    if name not in _registered():
        hint = did_you_mean(name, [*BUILT_IN, *_registered()])
        raise InputError(f"logging.sinks: there is no sink {name!r}. {hint}")
    try:
        return _registered()[name].load()
    except Exception as error:
        cause = scrubbed_error(error)
        raise InputError(f"logging.sinks: cannot load {name!r} ({cause}).") from error


@cache
def _registered() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}

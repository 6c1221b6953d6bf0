"""A run to train: its config, its folder, its sinks and its callbacks.

Making a plan checks all of these. It imports no JAX, so bad input is answered at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from jaxrl.config.schema import CallbacksConfig, Config
from jaxrl.runs.folder import refuse_if_taken
from jaxrl.support.components import UserObjects, import_object
from jaxrl.support.errors import InputError
from jaxrl.telemetry.sink import Sink
from jaxrl.telemetry.sinks.registry import prepare_sinks, with_sweeps_sink

Function = Callable[[Any], Mapping[str, float] | None]


@dataclass(frozen=True)
class Plan:
    """Build one with `make_plan`."""

    config: Config
    name: str
    run_dir: Path | None
    """None takes the next free `runs/<name>-001`."""
    resume: bool
    """Go on with the run in `run_dir`, if there is one."""
    objects: UserObjects
    sinks: Sequence[Sink]
    callbacks: "Callbacks"
    group: str | None
    """Shared by the seeds of one setting in a study. None for a lone run."""
    profile: bool


def make_plan(
    config: Config,
    name: str,
    run_dir: str | PathLike[str] | None = None,
    *,
    resume: bool = False,
    objects: UserObjects | None = None,
    sinks: Sequence[Sink] = (),
    config_sinks: bool = True,
    on_episode: Function | Sequence[Function] | None = None,
    on_step: Function | Sequence[Function] | None = None,
    group: str | None = None,
    profile: bool = False,
) -> Plan:
    """`sinks` and the callbacks are added to those that the config names.

    Without `config_sinks`, the run has only `sinks`.
    """
    return Plan(
        config=config,
        name=name,
        run_dir=checked_run_dir(run_dir, resume),
        resume=resume,
        objects=objects or UserObjects(),
        sinks=prepare_sinks(with_sweeps_sink(config.logging), sinks) if config_sinks else sinks,
        callbacks=resolve_callbacks(config.callbacks, on_episode, on_step),
        group=group,
        profile=profile,
    )


def checked_run_dir(run_dir: str | PathLike[str] | None, resume: bool) -> Path | None:
    if run_dir is None:
        if resume:
            raise InputError("Resuming needs the run's folder: pass --run-dir, or run_dir to fit.")
        return None
    path = Path(run_dir).expanduser()
    if not resume:
        refuse_if_taken(path)
    return path


@dataclass(frozen=True)
class Callback:
    function: Function
    takes_batches: bool = False
    wants_trajectory: bool = False

    def __call__(self, argument: Any) -> Mapping[str, float] | None:
        return self.function(argument)


def batched(function: Function) -> Callback:
    """Mark a callback to be called once for each update, with arrays."""
    return replace(_as_callback(function, "batched"), takes_batches=True)


def with_trajectory(function: Function) -> Callback:
    """Mark an episode callback to be given `episode.trajectory`."""
    return replace(_as_callback(function, "with_trajectory"), wants_trajectory=True)


@dataclass(frozen=True)
class Callbacks:
    on_episode: tuple[Callback, ...] = ()
    on_step: tuple[Callback, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.on_episode or self.on_step)

    @property
    def want_trajectories(self) -> bool:
        return any(callback.wants_trajectory for callback in self.on_episode)

    @property
    def want_transitions(self) -> bool:
        return bool(self.on_step) or self.want_trajectories


def resolve_callbacks(
    config: CallbacksConfig, on_episode: Any = None, on_step: Any = None
) -> Callbacks:
    """Those that the config names, then those passed in: None, a function or several."""

    def resolve(key: str, passed: Any) -> tuple[Callback, ...]:
        named = [import_object(name, f"callbacks.{key}") for name in getattr(config, key)]
        passed = [] if passed is None else passed if isinstance(passed, Sequence) else [passed]
        return tuple(_as_callback(function, key) for function in [*named, *passed])

    callbacks = Callbacks(resolve("on_episode", on_episode), resolve("on_step", on_step))
    if any(callback.wants_trajectory for callback in callbacks.on_step):
        raise InputError("on_step: with_trajectory is only for episode callbacks.")
    return callbacks


def _as_callback(function: Any, key: str) -> Callback:
    if not callable(function):
        raise InputError(f"{key}: expected a function, and got a {type(function).__name__}.")
    return function if isinstance(function, Callback) else Callback(function)

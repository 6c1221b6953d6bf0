"""What callbacks are given, and how they ask for more."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrl.config.schema import CallbacksConfig
from jaxrl.support.components import import_object
from jaxrl.support.errors import InputError

Function = Callable[[Any], Mapping[str, float] | None]


@dataclass(frozen=True, slots=True)
class Step:
    """One real transition. In a batch or a trajectory, each field has a leading axis of steps."""

    observer: Any
    episode: Any
    index: Any
    """Within the episode, from 0."""
    observation: Any
    action: Any
    """As the environment got it, clipped to its bounds."""
    reward: Any
    next_observation: Any
    """At an episode's end, its final observation."""
    terminated: Any
    truncated: Any
    log_prob: Any
    """Of the action as it was drawn, before clipping."""
    info: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Episode:
    """A row of `episodes.csv`. In a batch, each field has a leading axis of episodes."""

    step: Any
    update: Any
    observer: Any
    episode: Any
    total_reward: Any
    length: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]
    """Of the last step."""
    trajectory: Any = None
    """With `with_trajectory`: the episode's steps as one `Step`; in a batch, a list of those."""


@dataclass(frozen=True)
class Callback:
    function: Function
    takes_batches: bool = False
    wants_trajectory: bool = False

    def __call__(self, argument: Any) -> Mapping[str, float] | None:
        return self.function(argument)


def batched(function: Function) -> Callback:
    """Mark a callback to be called once for each update, with arrays."""
    return dataclasses.replace(_as_callback(function, "batched"), takes_batches=True)


def with_trajectory(function: Function) -> Callback:
    """Mark an episode callback to be given `episode.trajectory`."""
    return dataclasses.replace(_as_callback(function, "with_trajectory"), wants_trajectory=True)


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


def gather_callbacks(
    config: CallbacksConfig, on_episode: Any = None, on_step: Any = None
) -> Callbacks:
    """Those that the config names, then those passed in: None, a function or several."""

    def gather(key: str, given: Any) -> tuple[Callback, ...]:
        named = [import_object(name, f"callbacks.{key}") for name in getattr(config, key)]
        given = [] if given is None else given if isinstance(given, Sequence) else [given]
        return tuple(_as_callback(function, key) for function in [*named, *given])

    callbacks = Callbacks(gather("on_episode", on_episode), gather("on_step", on_step))
    if any(callback.wants_trajectory for callback in callbacks.on_step):
        raise InputError("on_step: with_trajectory is only for episode callbacks.")
    return callbacks


def _as_callback(function: Any, key: str) -> Callback:
    if not callable(function):
        raise InputError(f"{key}: expected a function, and got a {type(function).__name__}.")
    return function if isinstance(function, Callback) else Callback(function)

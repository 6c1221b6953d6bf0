"""Ordinary Python environments, which run on the host."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from jaxrl import trees
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.actions import Actions
from jaxrl.envs.composite import describe_actions
from jaxrl.envs.interface import HostEnvironment, shorter_limit
from jaxrl.envs.spaces import MASK_KEY, Percept, Spaces, as_mask, describe_observation
from jaxrl.envs.suites.gymnasium.pool import Pool
from jaxrl.envs.suites.gymnasium.worker import Recipe, in_space
from jaxrl.errors import InputError
from jaxrl.imports import import_object

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_MESSAGE_SECONDS = 5e-5
"""Roughly what one more worker adds to a tick, when each tick needs a message."""
_POLICY_SECONDS = 5e-4
"""Roughly what it costs to send one more worker a policy, with which it plays many ticks."""


class GymnasiumEnvironment(HostEnvironment):
    def __init__(self, name: str, config: EnvConfig) -> None:
        self.numbers = {}
        self._workers = config.workers
        with contextlib.closing(make_gymnasium_env(name, config)) as env:
            assert env.spec is not None
            self._spec = gymnasium.spec(env.spec.id)
            self.limit = shorter_limit(env.spec.max_episode_steps, config.time_limit)
            self._options = _options(config) | {"max_episode_steps": self.limit or -1}  # -1: none
            self._inspect(env, config.mask_layout)

    def pool(self, observers: int, info: Sequence[str] = (), ticks_at_once: int = 1) -> Pool:
        leaves = jax.tree.leaves_with_path(tuple(self.spaces.percept_shapes()))
        percept = [(str(i), leaf.dtype, leaf.shape) for i, (_, leaf) in enumerate(leaves)]
        columns = [
            ("reward", "f4"),
            ("info", [(name, "f4") for name in info]),
            ("next", percept),
            ("now", percept),
            ("terminated", bool),
            ("done", bool),
        ]
        paths = tuple(
            tuple(key.key if hasattr(key, "key") else key.idx for key in path) for path, _ in leaves
        )
        recipe = Recipe(self._spec, self._options, np.dtype(columns, align=True), paths, MASK_KEY)
        workers = (
            self._best_workers(observers, ticks_at_once) if self._workers is None else self._workers
        )
        return Pool(recipe, observers, workers)

    def percept(self, column: np.ndarray) -> Percept:
        parts = [column[str(index)] for index in range(self._structure.num_leaves)]
        return self._structure.unflatten(parts)

    def _best_workers(self, observers: int, ticks_at_once: int) -> int:
        """A tick lasts about `observers * step / workers + workers * message`."""
        message = min(_MESSAGE_SECONDS, _POLICY_SECONDS / ticks_at_once)
        best = round(math.sqrt(observers * self._step_seconds / message))
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        return max(min(best, len(usable) or os.cpu_count() or 1), 1)

    def _inspect(self, env: gymnasium.Env, mask_layout: str | None) -> None:
        """Take a few steps, since no space declares a mask or what `info` holds."""
        check_spaces(env)
        sample = jax.tree.map(lambda part: part[0], create_empty_array(env.observation_space, 1))
        observation = describe_observation(sample, env.observation_space)

        seen, info = env.reset(seed=0)
        mask = trees.shapes_of(find_mask(seen, info))
        actions = describe_actions(env.action_space, mask, mask_layout)
        self.spaces, random = Spaces(observation, actions, mask), np.random.default_rng(0)
        self._structure: Any = jax.tree.structure(Percept(observation, mask))

        self.info_shapes, self._step_seconds = {}, math.inf
        for _ in range(2):  # The first step is slower than the rest.
            action = random_action(
                env, actions, random, None if mask is None else find_mask(seen, info)
            )
            began = time.perf_counter()
            seen, _, terminated, truncated, info = env.step(action)
            self._step_seconds = min(self._step_seconds, time.perf_counter() - began)
            self.info_shapes |= {
                name: jax.ShapeDtypeStruct((), np.float32)
                for name, entry in info.items()
                if isinstance(name, str) and name and _is_number(entry)
            }
            if terminated or truncated:
                break


def make_gymnasium_env(name: str, config: EnvConfig) -> gymnasium.Env:
    if ":" in name:  # Gymnasium would import it too, but not from the current folder.
        import_object(f"{name.partition(':')[0]}:__name__", "env.id")
    try:
        return gymnasium.make(name, **_options(config))
    except Exception as error:
        key = "env.params" if config.params and isinstance(error, TypeError) else "env.id"
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        raise InputError(f"{key}: Gymnasium cannot make {name!r} ({cause}).") from error


def check_spaces(env: gymnasium.Env) -> None:
    describe_actions(env.action_space)
    for space in _array_spaces(env.observation_space):
        if not isinstance(space, _ARRAY_SPACES):
            raise InputError(
                f"The observation space holds a {type(space).__name__}; jaxrl needs arrays of "
                "fixed shape: Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple."
            )


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    holder = observation if isinstance(observation, Mapping) and MASK_KEY in observation else info
    return as_mask(holder.get(MASK_KEY))


def random_action(
    env: gymnasium.Env, actions: Actions, random: np.random.Generator, mask: Any
) -> Any:
    action = actions.for_env(actions.random_on_host(random, actions.flat_mask(mask)))
    batch = in_space(env.action_space, (np.asarray(leaf)[None] for leaf in jax.tree.leaves(action)))
    return trees.take(batch, 0)


def _options(config: EnvConfig) -> dict[str, Any]:
    # The checker would repeat its warnings for every observer; `jaxrl check-env` does its work.
    return {"disable_env_checker": True} | config.params


def _array_spaces(space: Any) -> Iterator[Any]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _array_spaces(part)
    else:
        yield space


def _is_number(entry: Any) -> bool:
    if isinstance(entry, np.ndarray | np.generic):
        return entry.shape == () and entry.dtype.kind in "biuf"
    return isinstance(entry, int | float)

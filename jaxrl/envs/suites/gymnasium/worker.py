"""Stepping a worker's share of the observers. Nothing here imports JAX."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from jaxrl.envs.suites.gymnasium.numpy_function import NumpyFunction
from jaxrl.errors import describe_error

Path = tuple[str | int, ...]


class Recipe(NamedTuple):
    """How to make an environment, and what to record of each step."""

    spec: Any
    options: dict[str, Any]
    record: np.dtype
    paths: tuple[Path, ...]
    """Where each array is in the pair of an observation and a mask."""
    mask_key: str

    def make(self) -> gymnasium.Env:
        return gymnasium.make(self.spec, **self.options)


class _Observer(gymnasium.Wrapper):
    """Can sit out the ticks after its episode, which a vector environment cannot arrange."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.resting = False
        self.info: dict[str, Any] = {}
        self._seen: Any = None

    # Info is kept here because a vector environment casts each entry to the first one's type.
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if not self.resting:
            self._seen, self.info = self.env.reset(seed=seed)
        return self._seen, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.resting:
            return self._seen, 0.0, False, False, {}
        self._seen, reward, terminated, truncated, self.info = self.env.step(action)
        return self._seen, reward, terminated, truncated, {}


class _Group:
    """Observers in a vector environment whose own auto-reset is off, so every step is real."""

    def __init__(self, recipe: Recipe, size: int) -> None:
        self._recipe = recipe
        self.envs: Any = SyncVectorEnv(
            [lambda: _Observer(recipe.make())] * size,
            copy=False,
            autoreset_mode=AutoresetMode.DISABLED,
        )
        self._observers: list[Any] = self.envs.envs
        self._records = np.zeros(size, recipe.record)
        self._columns = {name: self._records[name] for name in recipe.record.names or ()}
        self._info = self._columns["info"].dtype.names or ()
        self._parts = {
            column: [(self._columns[column][str(i)], path) for i, path in enumerate(recipe.paths)]
            for column in ("now", "next")
        }

    def start(self, seeds: list[Any], restarts: bool, playing: int) -> bytes:
        self._restarts = restarts
        for observer in self._observers:
            observer.resting = False
        self._note("now", self.envs.reset(seed=seeds)[0])
        for observer in self._observers[playing:]:
            observer.resting = True
        self._columns["done"][:] = True
        return self._records.tobytes()

    def play(self, policy: Callable[..., Any], noises: np.ndarray) -> tuple[np.ndarray, bytes]:
        """Each tick's actions and records, until the noise runs out or every observer rests."""
        now, actions, records = self._columns["now"], [], []
        percept = [now[name] for name in now.dtype.names or ()]
        for noise in noises:
            if not self._restarts and all(observer.resting for observer in self._observers):
                break
            drawn, *for_env = policy(*percept, noise)
            actions.append(drawn.copy())  # It may be a view of the records.
            records.append(self.step(for_env))
        return np.array(actions), b"".join(records)

    def step(self, actions: Sequence[np.ndarray]) -> bytes:
        columns, chosen = self._columns, in_space(self.envs.single_action_space, iter(actions))
        seen, reward, terminated, truncated, _ = self.envs.step(chosen)
        done = terminated | truncated
        columns["reward"][:] = reward
        columns["terminated"][:] = terminated
        columns["done"][:] = done
        for name in self._info:
            columns["info"][name] = [each.info.get(name, np.nan) for each in self._observers]
        self._note("next", seen)
        if np.count_nonzero(done):
            for index in np.flatnonzero(done):
                self._observers[index].resting = not self._restarts
            seen, _ = self.envs.reset(options={"reset_mask": done})
        self._note("now", seen)
        return self._records.tobytes()

    def _note(self, column: str, seen: Any) -> None:
        key = self._recipe.mask_key
        for part, (is_mask, *path) in self._parts[column]:
            if not is_mask:
                part[:] = _part_at(seen, path)
            elif isinstance(seen, dict) and key in seen:
                part[:] = _part_at(seen[key], path)
            else:
                for row, observer in zip(part, self._observers, strict=True):
                    row[:] = _part_at(observer.info[key], path) if key in observer.info else True


class Worker:
    """Each member of a study has a group of observers, and so has evaluation."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._groups: dict[Hashable, _Group] = {}

    def start(self, group: Hashable, seeds: Sequence[int], restarts: bool, playing: int) -> bytes:
        if group not in self._groups:
            self._groups[group] = _Group(self._recipe, len(seeds))
        return self._groups[group].start(list(seeds), restarts, playing)

    def step(self, group: Hashable, actions: Sequence[np.ndarray]) -> bytes:
        return self._groups[group].step(actions)

    def play(
        self,
        group: Hashable,
        policy: NumpyFunction,
        fixed: Sequence[np.ndarray],
        noises: np.ndarray,
    ) -> tuple[np.ndarray, bytes]:
        return self._groups[group].play(policy.given(fixed), noises)

    def close(self) -> None:
        for group in self._groups.values():
            with contextlib.suppress(Exception):  # It may be the one that broke.
                group.envs.close()


def in_space(space: Any, arrays: Iterator[np.ndarray]) -> Any:
    """Actions with the structure and dtypes of `space`, from their arrays in JAX's order."""
    if isinstance(space, gymnasium.spaces.Dict):
        parts = {key: in_space(space[key], arrays) for key in sorted(space.keys())}
        return {key: parts[key] for key in space.spaces}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(in_space(part, arrays) for part in space)
    batch = next(arrays).astype(space.dtype)
    # A bound that was rounded to float32 may lie just outside the space.
    return batch.clip(space.low, space.high) if space.dtype == np.float64 else batch


def _part_at(observation: Any, path: Sequence[str | int]) -> Any:
    for key in path:
        observation = observation[key]
    return observation


def serve() -> None:
    """Answer requests until the trainer hangs up: with text only if something raised."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer ends its update, then saves.
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not land among the answers.
    worker = None
    with contextlib.suppress(EOFError, BrokenPipeError), answers:
        recipe = pickle.load(requests)
        while True:
            method, *arguments = pickle.load(requests)
            try:
                worker = worker or Worker(pickle.loads(recipe))
                answer = getattr(worker, method)(*arguments)
            except Exception as error:
                answer = describe_error(error)
            pickle.dump(answer, answers)
            answers.flush()
    if worker:
        worker.close()

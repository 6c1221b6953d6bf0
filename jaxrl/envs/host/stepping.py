"""Stepping copies of a Gymnasium environment, and recording their steps.

What an environment returns is checked against its spaces as it is read. Nothing here imports JAX.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.envs.info import info_entry
from jaxrl.support.errors import InputError


class Part(NamedTuple):
    """One array of an observation or of a mask."""

    is_mask: bool
    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    categories: range | None
    space: str

    @property
    def name(self) -> str:
        kind = "action mask" if self.is_mask else "observation"
        return kind + "".join(f"[{key!r}]" for key in self.path)

    def find(self, tree: Any) -> Any:
        try:
            for key in self.path:
                tree = tree[key]
        except (LookupError, TypeError):
            raise InputError(f"There is no {self.name}, which should be {self.space}.") from None
        return tree

    def read(self, tree: Any, terminal: bool = False) -> Any:
        """A value that can be stored with no change of meaning."""
        value = self.find(tree) if self.path else tree
        if self.categories is not None:
            if isinstance(value, int | np.integer) and int(value) in self.categories:
                return value
        elif type(value) is np.ndarray and value.shape == self.shape:
            is_float = value.dtype.kind == self.dtype.kind == "f"
            if is_float or value.dtype == self.dtype:
                return value
        return self._converted(value, terminal)

    def _converted(self, value: Any, terminal: bool) -> np.ndarray:
        try:
            array = np.asarray(value)
            array = array.astype(float) if array.dtype == object and value is not None else array
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise self._misfit(value, "it is not an array of numbers")
        # Axes of length 1 may come and go. Any other change would put numbers in other places.
        if [n for n in array.shape if n != 1] != [n for n in self.shape if n != 1]:
            raise self._misfit(value, f"its shape is {array.shape}, not {self.shape}")
        with np.errstate(invalid="ignore", over="ignore"):
            stored = array.astype(self.dtype)
        if self.dtype.kind != "f" and (lost := array[stored != array]).size:
            wanted = "true or false" if self.dtype == bool else f"a whole number in {self.dtype}"
            raise self._misfit(value, f"{lost[0]} is not {wanted}")
        # Nothing is learned from where a terminated episode ends.
        if self.categories is not None and not terminal and stored.item() not in self.categories:
            first, last = self.categories[0], self.categories[-1]
            raise self._misfit(value, f"it is not from {first} to {last}")
        return stored.reshape(self.shape)

    def _misfit(self, value: Any, how: str) -> InputError:
        return InputError(f"The {self.name} {_shown(value)} does not fit {self.space}: {how}.")


class MaskSource(NamedTuple):
    holder: str
    """`observation`, `info` or `environment`."""
    name: str

    def read(self, env: gymnasium.Env, observation: Any, info: Mapping[str, Any]) -> Any:
        """None if it gives none."""
        if self.holder == "environment":
            mask = env.get_wrapper_attr(self.name)
            return mask() if callable(mask) else mask
        holder = observation if self.holder == "observation" else info
        return holder.get(self.name) if isinstance(holder, Mapping) else None


def checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
    start: Any = env.reset(seed=seed)
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise InputError("The reset must return two values: (observation, info).")
    return start


def checked_step(
    env: gymnasium.Env, action: Any
) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    five = "The step must return (observation, reward, terminated, truncated, info)."
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:  # A wrapper may be the first to unpack them.
        if "values to unpack (expected 5" in str(error):
            raise InputError(five) from error
        raise
    if type(info) is not dict and not isinstance(info, Mapping):
        raise InputError(five)
    if type(reward) is not float:
        reward = _number("reward", reward)
    if type(terminated) is not bool or type(truncated) is not bool:
        terminated = bool(_number("terminated", False if terminated is None else terminated))
        truncated = bool(_number("truncated", False if truncated is None else truncated))
    return observation, reward, terminated, truncated, info


def as_number(value: Any) -> float | None:
    """The one number that a value holds, in however many brackets. None for anything else."""
    if isinstance(value, int | float | np.number | np.bool_):
        return float(value)
    if value is None or isinstance(value, str | bytes | Mapping):
        return None
    try:
        array = np.asarray(value)
        is_one = array.size == 1 and array.dtype.kind in "biufO"
        return float(array.item()) if is_one else None
    except (TypeError, ValueError):
        return None


def as_info(value: Any) -> float:
    return math.nan if (number := as_number(value)) is None else number


def _number(name: str, value: Any) -> float:
    if (number := as_number(value)) is None:
        raise InputError(f"The step's {name} must be one number, and is {_shown(value)}.")
    return number


def _shown(value: Any) -> str:
    with np.printoptions(threshold=8, edgeitems=2):
        text = " ".join((repr(value) if isinstance(value, str) else str(value)).split())
    return text if len(text) <= 70 else f"{text[:67]}..."


class Recipe(NamedTuple):
    """How to make an environment, and what to record of each step."""

    make: Callable[[], gymnasium.Env]
    parts: tuple[Part, ...]
    mask: MaskSource | None
    limit: int | None
    action: np.dtype
    info: tuple[str, ...] = ()
    vector: Callable[["Recipe"], "Recorder"] | None = None
    """If `make` gives a vector of environments: makes what steps it."""
    stages: int = 0
    """With a curriculum: how many numbers its stage has."""

    @property
    def move(self) -> np.dtype:
        """All that a replay needs of a tick: the action, and the stage of any episode it begins."""
        stage = [("stage", "i4", (self.stages,))] if self.stages else []
        return np.dtype([*((name, self.action[name]) for name in self.action.names or ()), *stage])

    @property
    def record(self) -> np.dtype:
        view = [(str(index), part.dtype, part.shape) for index, part in enumerate(self.parts)]
        columns = [
            ("now", view),
            ("reward", "f4"),
            ("terminated", bool),
            ("done", bool),
            ("check", "u4"),  # A running CRC of the columns above.
            ("action", self.move),
            ("next", view),
            ("info", [(name, "f4") for name in self.info]),
            ("is_gap", bool),  # The tick was only a reset, and no step.
        ]
        return np.dtype(columns, align=True)


class Recorder(ABC):
    """Steps some observers, and keeps a record of each one's latest tick."""

    envs: Sequence[gymnasium.Env] = ()
    stage: Sequence[int] | None = None
    """Of the curriculum, for the episodes that begin from now on. None is the final one."""

    def __init__(self, recipe: Recipe, size: int) -> None:
        self._recipe, self.records = recipe, np.zeros(size, recipe.record)
        self._columns = {name: self.records[name] for name in recipe.record.names or ()}
        self._now, self._next = (
            [self._columns[column][str(index)] for index in range(len(recipe.parts))]
            for column in ("now", "next")
        )

    @abstractmethod
    def start(self, seeds: Sequence[int], restarts: bool, playing: Sequence[bool] = ()) -> bytes:
        """With no `playing`, all of them play. Without `restarts`, each plays one episode."""

    @abstractmethod
    def step(self, actions: Sequence[np.ndarray]) -> bytes:
        """An observer whose only episode has ended rests, with no reward."""

    @abstractmethod
    def observation(self, index: int) -> Any:
        """The latest, as its environment gave it."""

    @abstractmethod
    def info(self, index: int) -> Mapping[str, Any]:
        """Of its latest step."""

    @abstractmethod
    def close(self) -> None: ...

    def play(self, policy: Callable[..., Any], noises: np.ndarray) -> tuple[np.ndarray, bytes]:
        """Each tick's actions and records, until the noise runs out or every observer rests."""
        actions, records = [], []
        for noise in noises:
            if self._is_over():
                break
            drawn, *for_env = policy(*self._now, noise)
            actions.append(drawn.copy())  # It may be a view of the records.
            records.append(self.step(for_env))
        return np.array(actions), b"".join(records)

    @abstractmethod
    def _is_over(self) -> bool: ...

    def _write(self, columns: list[Any], index: int, seen: Any, mask: Any, terminal: bool) -> None:
        for column, part in zip(columns, self._recipe.parts, strict=True):
            if part.is_mask:
                column[index] = True if mask is None else part.read(mask)
            else:
                column[index] = part.read(seen, terminal)


class Copies(Recorder):
    """Plain environments, stepped in turn. They reset only between steps, so every step is real."""

    def __init__(self, recipe: Recipe, size: int, envs: Sequence[gymnasium.Env] = ()) -> None:
        super().__init__(recipe, size)
        self.envs = list(envs) or [recipe.make() for _ in range(size)]
        self._observations: list[Any] = [None] * size
        self._infos: list[Mapping[str, Any]] = [{}] * size
        self._space, self._lengths = self.envs[0].action_space, [0] * size

    def start(self, seeds: Sequence[int], restarts: bool, playing: Sequence[bool] = ()) -> bytes:
        self._restarts = restarts
        self._playing = [i for i in range(len(seeds)) if not playing or playing[i]]
        for index, seed in enumerate(seeds):
            self._reset(index, seed)
        self._columns["done"][:] = True
        return self.records.tobytes()

    def step(self, actions: Sequence[np.ndarray]) -> bytes:
        recipe, chosen, size = self._recipe, in_space(self._space, iter(actions)), len(self.envs)
        rewards, terminations, ended = [0.0] * size, [False] * size, []
        for index in self._playing:
            seen, rewards[index], terminated, truncated, info = checked_step(
                self.envs[index], chosen[index]
            )
            self._lengths[index] += 1
            if terminated or truncated:
                terminations[index] = terminated
                ended.append(index)
            elif self._lengths[index] == recipe.limit:
                raise outlasted(recipe.limit)
            self._record(self._next, index, seen, info, terminated, truncated)
            self._infos[index] = info
            for name in recipe.info:
                self._columns["info"][name][index] = as_info(info_entry(info, name))
        columns = self._columns
        columns["reward"][:], columns["terminated"][:] = rewards, terminations
        columns["done"][:] = False
        for now, after in zip(self._now, self._next, strict=True):
            now[:] = after
        for index in ended:
            columns["done"][index] = True
            if self._restarts:
                self._infos[index] = dict(self._infos[index])  # A reset may clear it in place.
                self._restart(index)
            else:
                self._playing.remove(index)
        self._end_tick(actions)
        return self.records.tobytes()

    def observation(self, index: int) -> Any:
        return self._observations[index]

    def info(self, index: int) -> Mapping[str, Any]:
        return self._infos[index]

    def close(self) -> None:
        for env in self.envs:
            with contextlib.suppress(Exception):  # It may be the one that broke.
                env.close()

    def _is_over(self) -> bool:
        return not self._playing

    def _end_tick(self, actions: Sequence[np.ndarray]) -> None:
        """Only a group that is traced has more to record."""

    def _restart(self, index: int) -> None:
        self._reset(index, None)

    def _reset(self, index: int, seed: int | None) -> None:
        self._lengths[index] = 0
        if self._recipe.stages:
            self.envs[index].set_wrapper_attr("_curriculum_stage", self.stage)
        self._record(self._now, index, *checked_reset(self.envs[index], seed), False, False)

    def _record(
        self, columns: list[Any], index: int, seen: Any, info: Any, terminal: bool, cut: bool
    ) -> None:
        self._observations[index], source, mask = seen, self._recipe.mask, None
        # Once the task has ended, a method that gives the mask may well fail.
        if source is not None and not (terminal and source.holder == "environment"):
            mask = source.read(self.envs[index], seen, info)
            if mask is None and not (terminal or cut):
                raise missing_mask(source)
        self._write(columns, index, seen, mask, terminal)


def outlasted(limit: int | None) -> InputError:
    return InputError(
        f"An episode outlasted the time limit of {limit:,} steps, so a wrapper hides that limit. "
        "Remove it, and set env.time_limit."
    )


def missing_mask(source: MaskSource) -> InputError:
    return InputError(
        f"The {source.holder} has an {source.name} at first, and later has none. Return one from "
        "the reset and from every step."
    )


class OneInstance(InputError):
    pass


def refuse_one_instance(envs: Sequence[gymnasium.Env]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise OneInstance(
            "The environment's function returns the same instance each time, and each observer "
            "needs its own. Make a new one in it, or pass the instance as env=."
        )


def in_space(space: Any, arrays: Iterator[np.ndarray]) -> Any:
    """Each observer's action, as a member of `space`. The arrays are in JAX's order."""
    if isinstance(space, gymnasium.spaces.Dict):
        parts = {key: in_space(space[key], arrays) for key in sorted(space.keys())}
        rows = zip(*(parts[key] for key in space.spaces), strict=True)
        return [dict(zip(space.spaces, row, strict=True)) for row in rows]
    if isinstance(space, gymnasium.spaces.Tuple):
        return list(zip(*(in_space(part, arrays) for part in space), strict=True))
    batch = in_dtype(space, next(arrays))
    if space.shape == () and isinstance(space, gymnasium.spaces.Box):
        return [np.asarray(number) for number in batch]
    return batch


def in_dtype(space: Any, actions: np.ndarray) -> np.ndarray:
    actions = actions.astype(space.dtype)
    # A bound that was rounded to float32 may lie just outside.
    return actions.clip(space.low, space.high) if space.dtype == np.float64 else actions

"""Stepping some observers, and recording their steps. Nothing here imports JAX."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.envs.host import reading
from jaxrl.envs.info import info_entry
from jaxrl.support.errors import InputError


class Recipe(NamedTuple):
    """How to make an environment, and what to record of each step."""

    make: Callable[[], gymnasium.Env]
    parts: tuple[reading.Part, ...]
    mask: reading.MaskSource | None
    limit: int | None
    action: np.dtype
    info: tuple[str, ...] = ()

    @property
    def record(self) -> np.dtype:
        view = [(str(index), part.dtype, part.shape) for index, part in enumerate(self.parts)]
        columns = [
            ("now", view),
            ("reward", "f4"),
            ("terminated", bool),
            ("done", bool),
            ("check", "u4"),  # A running CRC of the columns above.
            ("action", self.action),
            ("next", view),
            ("info", [(name, "f4") for name in self.info]),
        ]
        return np.dtype(columns, align=True)


class Group:
    """Observers that are stepped in turn, and reset only between steps, so every step is real."""

    def __init__(self, recipe: Recipe, size: int, envs: Sequence[gymnasium.Env] = ()) -> None:
        self._recipe = recipe
        self.envs = list(envs) or [recipe.make() for _ in range(size)]
        self._observations: list[Any] = [None] * size
        self.infos: list[Mapping[str, Any]] = [{}] * size
        """Of each one's latest step."""
        self.records = np.zeros(size, recipe.record)
        self._space, self._lengths = self.envs[0].action_space, [0] * size
        self._columns = {name: self.records[name] for name in recipe.record.names or ()}
        self._now, self._next = (
            [self._columns[column][str(index)] for index in range(len(recipe.parts))]
            for column in ("now", "next")
        )

    def start(self, seeds: Sequence[int], restarts: bool, playing: Sequence[bool] = ()) -> bytes:
        """With no `playing`, all of them play."""
        self._restarts = restarts
        self._playing = [i for i in range(len(seeds)) if not playing or playing[i]]
        for index, seed in enumerate(seeds):
            self._reset(index, seed)
        self._columns["done"][:] = True
        return self.records.tobytes()

    def play(self, policy: Callable[..., Any], noises: np.ndarray) -> tuple[np.ndarray, bytes]:
        """Each tick's actions and records, until the noise runs out or every observer rests."""
        actions, records = [], []
        for noise in noises:
            if not self._playing:
                break
            drawn, *for_env = policy(*self._now, noise)
            actions.append(drawn.copy())  # It may be a view of the records.
            records.append(self.step(for_env))
        return np.array(actions), b"".join(records)

    def step(self, actions: Sequence[np.ndarray]) -> bytes:
        """An observer whose only episode has ended rests, with no reward."""
        recipe, chosen, size = self._recipe, in_space(self._space, iter(actions)), len(self.envs)
        rewards, terminations, ended = [0.0] * size, [False] * size, []
        for index in self._playing:
            seen, rewards[index], terminated, truncated, info = reading.step(
                self.envs[index], chosen[index]
            )
            self._lengths[index] += 1
            if terminated or truncated:
                terminations[index] = terminated
                ended.append(index)
            elif self._lengths[index] == recipe.limit:
                raise InputError(
                    f"An episode outlasted the time limit of {recipe.limit:,} steps, so a wrapper "
                    "hides that limit. Remove it, and set env.time_limit."
                )
            self._record(self._next, index, seen, info, terminated, truncated)
            self.infos[index] = info
            for name in recipe.info:
                self._columns["info"][name][index] = reading.as_info(info_entry(info, name))
        columns = self._columns
        columns["reward"][:], columns["terminated"][:] = rewards, terminations
        columns["done"][:] = False
        for now, after in zip(self._now, self._next, strict=True):
            now[:] = after
        for index in ended:
            columns["done"][index] = True
            if self._restarts:
                self.infos[index] = dict(self.infos[index])  # A reset may clear it in place.
                self._restart(index)
            else:
                self._playing.remove(index)
        self._end_tick(actions)
        return self.records.tobytes()

    def observation(self, index: int) -> Any:
        """The latest, as its environment gave it."""
        return self._observations[index]

    def close(self) -> None:
        for env in self.envs:
            with contextlib.suppress(Exception):  # It may be the one that broke.
                env.close()

    def _end_tick(self, actions: Sequence[np.ndarray]) -> None:
        """Only a group that is traced has more to record."""

    def _restart(self, index: int) -> None:
        self._reset(index, None)

    def _reset(self, index: int, seed: int | None) -> None:
        self._lengths[index] = 0
        self._record(self._now, index, *reading.reset(self.envs[index], seed), False, False)

    def _record(
        self, columns: list[Any], index: int, seen: Any, info: Any, terminal: bool, cut: bool
    ) -> None:
        self._observations[index], source, mask = seen, self._recipe.mask, None
        # Once the task has ended, a method that gives the mask may well fail.
        if source is not None and not (terminal and source.holder == "environment"):
            mask = source.read(self.envs[index], seen, info)
            if mask is None and not (terminal or cut):
                raise InputError(
                    f"The {source.holder} has an {source.name} at first, and later has none. "
                    "Return one from the reset and from every step."
                )
        for column, part in zip(columns, self._recipe.parts, strict=True):
            if part.is_mask:
                column[index] = True if mask is None else part.read(mask)
            else:
                column[index] = part.read(seen, terminal)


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
    batch = next(arrays).astype(space.dtype)
    if space.dtype == np.float64:  # A bound that was rounded to float32 may lie just outside.
        batch = batch.clip(space.low, space.high)
    if space.shape == () and isinstance(space, gymnasium.spaces.Box):
        return [np.asarray(number) for number in batch]
    return batch

"""Reading what a Gymnasium environment returns, or saying how it does not fit its spaces.

Nothing here imports JAX.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.support.errors import InputError

Path = tuple[str | int, ...]


class Part(NamedTuple):
    """One array of an observation or of a mask."""

    is_mask: bool
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    categories: range | None
    space: str

    @property
    def name(self) -> str:
        whole = "action mask" if self.is_mask else "observation"
        return whole + "".join(f"[{key!r}]" for key in self.path)

    def find(self, whole: Any) -> Any:
        try:
            for key in self.path:
                whole = whole[key]
        except (LookupError, TypeError):
            raise InputError(f"There is no {self.name}, which should be {self.space}.") from None
        return whole

    def read(self, whole: Any, terminal: bool = False) -> Any:
        """A value that can be stored with no change of meaning."""
        value = self.find(whole) if self.path else whole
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


def reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
    start: Any = env.reset(seed=seed)
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
        raise InputError("The reset must return two values: (observation, info).")
    return start


def step(env: gymnasium.Env, action: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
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

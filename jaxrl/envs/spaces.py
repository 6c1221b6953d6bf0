"""What an environment shows, and how that is encoded for a network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxrl.envs.actions import Actions

MASK_KEY = "action_mask"


class Percept(NamedTuple):
    """All that an agent gets from the environment before it acts."""

    observation: PyTree[Array]
    mask: PyTree[Bool[Array, "..."]] = None
    """True where an action is allowed, laid out as the environment gives it."""


@dataclass(frozen=True)
class Field:
    """One array of an observation."""

    shape: tuple[int, ...]
    dtype: np.dtype
    categories: range | None = None
    """The values of an integer that names something rather than measures it."""

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (len(self.categories),) if self.categories else self.shape or (1,)

    def encode(self, raw: Array) -> Array:
        if self.categories:
            return jax.nn.one_hot(raw - self.categories.start, len(self.categories), dtype="f4")
        encoded = raw.astype(jnp.float32)
        if self.dtype == np.uint8 and len(self.shape) >= 2:
            return encoded / 255
        return encoded if self.shape else encoded[..., None]


@dataclass(frozen=True)
class Spaces:
    observation: PyTree[Field]
    actions: Actions
    mask: PyTree[jax.ShapeDtypeStruct] = None

    def encode(self, observation: PyTree[Array]) -> PyTree[Array]:
        """Make raw observations, with any leading axes, into float32 features."""
        return jax.tree.map(Field.encode, self.observation, observation)

    @property
    def feature_count(self) -> int:
        return sum(math.prod(field.encoded_shape) for field in jax.tree.leaves(self.observation))

    def percept_shapes(self, *leading: int) -> Percept:
        return jax.tree.map(
            lambda part: jax.ShapeDtypeStruct((*leading, *part.shape), part.dtype),
            Percept(self.observation, self.mask),
        )


def as_mask(raw: Any, xp: Any = np) -> Any:
    """Dicts and tuples of boolean arrays, from whatever an environment gave. `xp` makes arrays."""
    if isinstance(raw, Mapping):
        return {key: as_mask(part, xp) for key, part in raw.items()}
    if isinstance(raw, tuple | list) and not all(map(_is_number, raw)):
        return tuple(as_mask(part, xp) for part in raw)
    return None if raw is None else xp.asarray(raw, bool)


def _is_number(entry: Any) -> bool:
    return isinstance(entry, int | float) or getattr(entry, "shape", None) == ()


def describe_observation(sample: PyTree[Any], space: Any) -> PyTree[Field]:
    """Trust a real observation for shapes and dtypes, which declared spaces often get wrong.

    `space`, from gymnax or Gymnasium, only tells which integers are categories.
    """
    parts = getattr(space, "spaces", None)
    if isinstance(sample, Mapping):
        parts = parts if isinstance(parts, Mapping) else {}
        return {key: describe_observation(part, parts.get(key)) for key, part in sample.items()}
    if type(sample) in (tuple, list) and parts is not None:
        return type(sample)(map(describe_observation, sample, parts))

    def describe(leaf: Any) -> Field:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        if leaf.shape == () and dtype.kind in "iu" and hasattr(space, "n"):
            start = int(getattr(space, "start", 0))
            return Field((), dtype, range(start, start + int(space.n)))
        return Field(tuple(leaf.shape), dtype)

    return jax.tree.map(describe, sample)

"""What an environment shows, and how that is encoded for a network."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxrl.envs.actions import Actions
from jaxrl.support.errors import InputError

_LARGEST_PIXEL = 2**16 - 1


class View(NamedTuple):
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
    bound: float | None = None
    """The largest magnitude that an image is declared to hold."""
    scale: float = 1
    height_axis: int | None = None
    """Of an image that a CNN convolves. The next axis is its width."""

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return (len(self.categories),) if self.categories else self.shape or (1,)

    def encode(self, raw: Array) -> Array:
        if self.categories:
            index = raw.astype(jnp.int32) - self.categories.start
            return jax.nn.one_hot(index, len(self.categories), dtype="f4")
        encoded = raw.astype(jnp.float32)
        encoded = encoded if self.scale == 1 else encoded / self.scale
        return encoded if self.shape else encoded[..., None]


@dataclass(frozen=True)
class Spaces:
    observation: PyTree[Field]
    actions: Actions
    mask: PyTree[jax.ShapeDtypeStruct] = None
    mask_key: str | None = None
    """The entry of the observation that holds the mask, if one does."""
    left_out: tuple[str, ...] = ()
    """Entries of a dict observation that the network does not get."""

    @property
    def fields(self) -> dict[str, Field]:
        """By names such as `observation.image`, in the order of the tree's leaves."""
        return {
            jax.tree_util.keystr(path, simple=True, separator="."): field
            for path, field in jax.tree.leaves_with_path({"observation": self.observation})
        }

    @property
    def height_axes(self) -> tuple[tuple[tuple[int, ...], int], ...]:
        fields = self.fields.values()
        return tuple((f.shape, f.height_axis) for f in fields if f.height_axis is not None)

    def encode(self, observation: PyTree[Array]) -> PyTree[Array]:
        """Make raw observations, with any leading axes, into float32 features."""
        return jax.tree.map(Field.encode, self.observation, observation)

    @property
    def feature_count(self) -> int:
        return sum(math.prod(field.encoded_shape) for field in jax.tree.leaves(self.observation))

    def view_shapes(self, *leading: int) -> View:
        return jax.tree.map(
            lambda part: jax.ShapeDtypeStruct((*leading, *part.shape), part.dtype),
            View(self.observation, self.mask),
        )


def refuse_twin_names(spaces: Spaces) -> None:
    """Configs and ONNX join a nested entry's keys with dots, and checkpoints with slashes."""
    paths = [path for path, _ in jax.tree.leaves_with_path(spaces.observation)]
    for separator in "./":
        names = Counter(jax.tree_util.keystr(x, simple=True, separator=separator) for x in paths)
        for name in (name for name, count in names.items() if count > 1):
            raise InputError(
                f"Two entries of the observation would both be called {name!r}: one is nested, "
                f"and the other has a {separator!r} in its key. Rename one."
            )


def entry(holder: Any, name: Any) -> Any:
    """An item of a mapping, or a field of a named tuple or a dataclass. None if it has none."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, str(name), None)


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

    `space`, from gymnax or Gymnasium, only tells which integers are categories, and the bounds
    of images. It may also be the fields themselves, from an adapter that knows better.
    """
    if space is not None and all(isinstance(leaf, Field) for leaf in jax.tree.leaves(space) or [0]):
        return space
    if not hasattr(sample, "dtype"):
        parts = getattr(space, "spaces", None)

        def describe(path: Any, part: Any) -> PyTree[Field]:
            if isinstance(parts, Mapping):
                key = getattr(path[0], "key", getattr(path[0], "name", None))
                return describe_observation(part, parts.get(key))
            index = getattr(path[0], "idx", None)
            declared = parts is not None and index is not None and index < len(parts)
            return describe_observation(part, parts[index] if parts and declared else None)

        return jax.tree.map_with_path(describe, sample, is_leaf=lambda node: node is not sample)
    shape, dtype = tuple(sample.shape), np.dtype(jax.dtypes.canonicalize_dtype(sample.dtype))
    if shape == () and dtype.kind in "iu" and hasattr(space, "n"):
        start = int(getattr(space, "start", 0))
        return Field((), dtype, range(start, start + int(space.n)))
    return Field(shape, dtype, bound=_image_bound(dtype, space) if len(shape) >= 2 else None)


def _image_bound(dtype: np.dtype, space: Any) -> float | None:
    """None for an array that is no image, such as a table of signed or unbounded readings."""
    if not hasattr(space, "low") or dtype.kind == "b":
        return 255 if dtype == np.uint8 else None
    low, high = (np.asarray(end, float) for end in (space.low, space.high))
    bound = float(np.maximum(-low, high).max(initial=0))
    if dtype == np.uint8:
        return min(bound, 255)
    alike = high.size and (high == high.max()).all() and (low >= 0).all()
    return bound if bound <= _LARGEST_PIXEL and (dtype.kind in "iu" or alike) else None

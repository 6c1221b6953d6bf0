"""How programs carry raw observations, and how networks get features from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl.config.schema import Config
from jaxrl.envs.spaces import Field
from jaxrl.envs.task import Task
from jaxrl.networks.normalizers import Moments, Normalizers
from jaxrl.numerics.batch import DeviceAxis
from jaxrl.numerics.packing import Packed, is_packed, pack
from jaxrl.support.components import is_users

MOST_APART = 8
"""With more arrays than this, an observation is packed if it can be."""
_LARGEST_EXACT = 2**24
"""Of the integers in a float32."""


def features_for(task: Task, config: Config) -> "Features":
    """Packing needs code that only ever joins the arrays, which users' code and a CNN do not."""
    fields = jax.tree.leaves(task.spaces.observation)
    packs = (
        len(fields) > MOST_APART
        and config.network.kind in ("mlp", "gru")
        and not (is_users(config.algorithm.name) or task.env.roster)
        and all(abs(x) < _LARGEST_EXACT for field in fields for x in _ends(field))
    )
    return PackedFeatures(task, fields) if packs else Features(task, fields)


@dataclass(frozen=True)
class Features:
    """Each array of the observation on its own. `names` are as in `Spaces.fields`."""

    task: Task
    fields: Sequence[Field]

    @property
    def rank(self) -> int:
        """Of the first array that is carried for one observation."""
        return len(self.fields[0].shape)

    def carried(self, observation: PyTree[Array], barrier: bool = False) -> PyTree[Array]:
        """Ask for a `barrier` where the same program has computed the observation."""
        return observation

    def row(self, names: Sequence[str]) -> PyTree[jax.ShapeDtypeStruct]:
        """What `encode` gives for a batch of one."""
        return jax.tree.map(
            lambda field: jax.ShapeDtypeStruct((1, *field.encoded_shape), np.float32),
            self.task.groups.only(self.task.spaces.observation, names),
        )

    def encode(
        self, observation: PyTree[Array], normalizers: Normalizers, names: Sequence[str]
    ) -> PyTree[Float[Array, "..."]]:
        encoded = normalizers.standardize(self.task.spaces.encode(observation))
        return self.task.groups.only(encoded, names)

    def categories(self, observation: PyTree[Array]) -> Int[Array, "*batch part"]:
        """The values of the Discrete parts, of which there must be one."""
        pairs = zip(self.fields, jax.tree.leaves(observation), strict=True)
        return jnp.stack([x.astype(jnp.int32) for field, x in pairs if field.categories], axis=-1)

    def initial_moments(self) -> PyTree[Array]:
        fields = self.task.spaces.observation
        return jax.tree.map(lambda field: Moments.initial(field.encoded_shape), fields)

    def including(
        self,
        moments: PyTree[Array],
        observation: PyTree[Array],
        valid: Bool[Array, "time observer"],
        device_axis: DeviceAxis,
    ) -> PyTree[Array]:
        return jax.tree.map(
            lambda features, own: own.including(features, valid, device_axis),
            self.task.spaces.encode(observation),
            moments,
        )


class PackedFeatures(Features):
    """Observations and their moments as `Packed`, and features as one vector.

    Each array would otherwise cost its own operations to trace and compile. The features are
    those that an MLP would join, and a checkpoint holds the same arrays either way.
    """

    rank = 1

    def carried(self, observation: PyTree[Array], barrier: bool = False) -> Packed:
        if is_packed(observation):
            return observation
        leading = jax.tree.leaves(observation)[0].ndim - len(self.fields[0].shape)
        return pack(observation, leading, barrier)

    def row(self, names: Sequence[str]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, len(self._columns(names))), np.float32)

    def encode(
        self, observation: Packed, normalizers: Normalizers, names: Sequence[str]
    ) -> Float[Array, "*batch feature"]:
        features = self._features(observation)
        if normalizers.observations is not None:
            features = self._joined(normalizers.observations).standardize(features)
        return _take(features, self._columns(names))

    def categories(self, observation: Packed) -> Int[Array, "*batch part"]:
        raw, places = _as_floats(observation)
        pairs = zip(self.fields, places, strict=True)
        return _take(raw, np.concatenate([x for f, x in pairs if f.categories])).astype(jnp.int32)

    def initial_moments(self) -> Packed:
        def initial(field: Field) -> Moments:
            zeros: Any = np.zeros(field.encoded_shape, "f4")
            return Moments(zeros.sum(), zeros, zeros + 1)

        return jax.tree.map(jnp.asarray, pack(jax.tree.map(initial, self.task.spaces.observation)))

    def including(
        self,
        moments: Packed,
        observation: Packed,
        valid: Bool[Array, "time observer"],
        device_axis: DeviceAxis,
    ) -> Packed:
        after = self._joined(moments).including(self._features(observation), valid, device_axis)
        entries = jnp.concatenate([jnp.full(len(self.fields), after.seen), *after[1:]])
        order = np.argsort(np.concatenate(self._moment_places))
        return replace(moments, arrays={"float32": _take(entries, order)})

    @cached_property
    def _sizes(self) -> Int[np.ndarray, " field"]:
        return np.array([math.prod(field.encoded_shape) for field in self.fields])

    def _columns(self, names: Sequence[str]) -> Int[np.ndarray, " feature"]:
        return np.flatnonzero(np.isin(self.task.groups.every, names).repeat(self._sizes))

    def _features(self, observation: Packed) -> Float[Array, "*batch feature"]:
        raw, places = _as_floats(observation)
        pairs = zip(self.fields, places, strict=True)
        features = _take(
            raw, np.concatenate([x.repeat(len(f.categories or [0])) for f, x in pairs])
        )
        leading = tuple(range(raw.ndim - 1))

        def by_feature(values: list[Any]) -> np.ndarray:
            each = [np.broadcast_to(x, n) for x, n in zip(values, self._sizes, strict=True)]
            return np.expand_dims(np.concatenate(each).astype("f4"), leading)

        if any(field.scale != 1 for field in self.fields):
            features /= by_feature([1 if x.categories else x.scale for x in self.fields])
        if any(field.categories for field in self.fields):
            named = by_feature([field.categories or np.nan for field in self.fields])
            features = jnp.where(np.isnan(named), features, (features == named).astype("f4"))
        return features

    @cached_property
    def _moment_places(self) -> tuple[Int[np.ndarray, " entry"], ...]:
        """Where the counts, the means and the variances are among the packed moments."""
        runs = np.stack([np.ones_like(self._sizes), self._sizes, self._sizes], axis=1)
        parts = np.tile(np.arange(3), len(runs)).repeat(runs.ravel())
        return tuple(np.flatnonzero(parts == part) for part in range(3))

    def _joined(self, moments: Packed) -> Moments:
        entries, (_, means, variances) = moments.arrays["float32"], self._moment_places
        return Moments(entries[0], _take(entries, means), _take(entries, variances))


def _ends(field: Field) -> tuple[int, ...]:
    return (field.categories[0], field.categories[-1]) if field.categories else ()


def _as_floats(packed: Packed) -> tuple[Float[Array, "*batch entry"], list[np.ndarray]]:
    """All its entries, and where each leaf's are among them."""
    ends, places, so_far = {}, [], 0
    for dtype, array in packed.arrays.items():
        ends[dtype], so_far = so_far, so_far + array.shape[-1]
    for dtype, shape in packed.leaves:
        places.append(ends[dtype] + np.arange(math.prod(shape)))
        ends[dtype] += math.prod(shape)
    return jnp.concatenate([x.astype("f4") for x in packed.arrays.values()], axis=-1), places


def _take(array: Float[Array, "*batch entry"], places: np.ndarray) -> Float[Array, "*batch place"]:
    if np.array_equal(places, np.arange(array.shape[-1])):
        return array
    return (
        jnp.asarray(array)
        .at[..., places.astype("i4")]
        .get(mode="clip", wrap_negative_indices=False)
    )

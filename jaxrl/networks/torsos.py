"""Torsos, which turn observations into features: the built-in ones, and calling any.

A torso is called as `torso(observations)`. One with memory has `initial_state(batch)`, and is
called as `torso(state, observations)` to return `(state, features)`. Either may take a switch such
as `train`.
"""

import inspect
import math
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PyTree, UInt32

from jaxrl.config.schema import NetworkConfig
from jaxrl.networks.products import convolution, dense
from jaxrl.numerics import streams, trees
from jaxrl.support.components import Component
from jaxrl.support.errors import InputError, describe_error, did_you_mean

_KEEP_SCALE = nn.initializers.orthogonal(math.sqrt(2))

HeightAxes = tuple[tuple[tuple[int, ...], int], ...]
"""The shape of each image, with the axis of its height. The next axis is its width."""
SWITCHES = dict.fromkeys(("train", "training", "is_training", "is_train"), True) | {
    "deterministic": False
}
"""The arguments that turn dropout on, each with the value that it has in training."""


class MLP(nn.Module):
    config: NetworkConfig

    @nn.compact
    def __call__(self, observations: PyTree[Array], train: bool) -> Float[Array, "batch feature"]:
        parts = [part.reshape(part.shape[0], -1) for part in jax.tree.leaves(observations)]
        features = jnp.concatenate(parts, axis=-1)
        for width in self.config.hidden:
            layer = dense(width, kernel_init=_KEEP_SCALE, dtype=_dtype(self.config))
            features = _activate(layer(features), self.config)
            features = nn.Dropout(self.config.dropout, deterministic=not train)(features)
        return features


class CNN(nn.Module):
    """Convolves each image over its height and width. The other arrays go past."""

    config: NetworkConfig
    height_axes: HeightAxes

    @nn.compact
    def __call__(self, observations: PyTree[Array], train: bool) -> Float[Array, "batch feature"]:
        parts, axes = [], dict(self.height_axes)
        for part in jax.tree.leaves(observations):
            if (axis := axes.get(part.shape[1:])) is not None:
                part = jnp.moveaxis(part, (axis + 1, axis + 2), (1, 2))
                part = part.reshape(*part.shape[:3], -1)
                for channels, side, stride in _convolutions(self.config, min(part.shape[1:3])):
                    part = self._layer(part, channels, side, stride)
            parts.append(part)
        return MLP(self.config)(parts, train)

    def _layer(self, images: Array, channels: int, side: int, stride: int | None) -> Array:
        sizes = images.shape[1:3]
        if stride is None:
            stride, missing = 2 if min(sizes) > 16 else 1, [max(side - n, 0) for n in sizes]
        else:  # Enough that the kernel reaches the last row and column.
            missing = [max(side - n, (side - n) % stride) for n in sizes]
        if any(missing):
            images = jnp.pad(images, [(0, 0), *((0, after) for after in missing), (0, 0)])
        options = {"kernel_init": _KEEP_SCALE, "dtype": _dtype(self.config)}
        maps = convolution(channels, side, stride, **options)(images)
        # Flat, so that layer normalisation takes in the whole map.
        return _activate(maps.reshape(len(maps), -1), self.config).reshape(maps.shape)


def _convolutions(config: NetworkConfig, shorter_side: int) -> list[tuple[int, int, int | None]]:
    """Each layer's channels, kernel and stride. A stride of None follows the size of its input."""
    chosen = [
        each for each in (config.channels, config.kernels, config.strides) if each is not None
    ]
    if not chosen and shorter_side < 36:
        return [(16, 3, None)]
    if not chosen:
        # The layers of Mnih et al. (2015), and one more for each doubling of their 84 pixels.
        doublings = max(int(math.log2(shorter_side / 84) + 0.5), 0)
        return [(32, 8, 4), (64, 4, 2), *[(64, 4, 2)] * doublings, (64, 3, 1)]
    count = len(chosen[0])
    channels = config.channels or [32, *[64] * count][:count]
    strides: Any = config.strides or [1 if config.kernels else None] * count
    return list(zip(channels, config.kernels or [3] * count, strides, strict=True))


class GRU(nn.Module):
    config: NetworkConfig

    @nn.nowrap
    def initial_state(self, batch: int) -> Float[Array, "batch memory"]:
        return jnp.zeros((batch, self.config.memory), jnp.float32)

    @nn.compact
    def __call__(
        self, state: Float[Array, "batch memory"], observations: PyTree[Array], train: bool
    ) -> tuple[Float[Array, "batch memory"], Float[Array, "batch memory"]]:
        cell = nn.GRUCell(self.config.memory, dtype=_dtype(self.config))
        return cell(state, MLP(self.config)(observations, train))


class WithAction(nn.Module):
    """A critic on a user's torso, which takes only observations. The action joins afterwards."""

    torso: nn.Module
    config: NetworkConfig
    switches: Mapping[str, bool]

    @nn.compact
    def __call__(self, inputs: tuple[PyTree[Array], Array], train: bool) -> Array:
        options = switched(self.torso, self.switches, train)
        return MLP(self.config)((self.torso(inputs[0], **options), inputs[1]), train)


def switched(module: Any, switches: Mapping[str, bool], train: bool) -> dict[str, bool]:
    taken = inspect.signature(module.__call__).parameters
    return {name: value == train for name, value in switches.items() if name in taken}


_BUILT_IN: dict[str, Any] = {"mlp": MLP, "cnn": CNN, "gru": GRU}


def _dtype(config: NetworkConfig) -> str:
    return config.dtype.removeprefix("tensor")


def _activate(features: Array, config: NetworkConfig) -> Array:
    if config.layer_norm:
        features = nn.LayerNorm(dtype=_dtype(config))(features)
    return getattr(nn, config.activation)(features)


class Torso:
    """The module that the config names, or the user's own, behind one way of calling it."""

    def __init__(
        self,
        config: NetworkConfig,
        component: Component,
        row: PyTree[Any],
        takes_action: bool = False,
        height_axes: HeightAxes = (),
        switches: Mapping[str, bool] = SWITCHES,
    ) -> None:
        """`row` has the shapes of a batch of one input: observations, or a pair with actions."""
        self._module, self.row = _find_module(config, component, height_axes), row
        self.name, self._switches = config.kind, switches
        self.recurrent = hasattr(self._module, "initial_state")
        if takes_action and component.is_users and not self.recurrent:
            self._module = WithAction(self._module, config, switches)
        self.has_dropout = False
        self._precision = config.dtype if config.dtype == "tensorfloat32" else None
        if config.kind == "cnn" and not height_axes:
            raise InputError("network.kind: cnn needs an observation that is a grid or an image.")
        check_sizes(config, max((max(shape[at : at + 2]) for shape, at in height_axes), default=0))
        self.init = jax.jit(self._init)  # Traced once, however many heads and programs use it.
        try:
            key = jax.eval_shape(streams.library_keys, np.zeros(1, "u4"))
            shape = jax.eval_shape(self._try_out, key).shape
            if shape[:1] != (1,):
                raise ValueError(f"it must return a row for each observation, not {shape} for 1")
        except Exception as error:
            cause = describe_error(error)
            raise InputError(f"network.kind: {config.kind} cannot be used: {cause}.") from error
        self.width = math.prod(shape[1:])

    def initial_state(self, batch: int) -> PyTree[Array]:
        return self._module.initial_state(batch) if self.recurrent else None

    def apply(
        self,
        params: Any,
        state: Any,
        inputs: Any,
        dropout: UInt32[Array, "batch 1"] | None,
        salt: int,
    ) -> tuple[Any, Float[Array, "batch feature"]]:
        """Each row's dropout mask follows from its own bits and `salt`, whatever batch it is in."""

        def apply_to_row(state: Any, inputs: Any, bits: Array) -> tuple[Any, Array]:
            rngs = {"dropout": jax.random.fold_in(streams.library_keys(bits), salt)}
            return trees.take(self._apply(params, *trees.take((state, inputs), None), rngs), 0)

        if dropout is None or not self.has_dropout:
            state, features = self._apply(params, state, inputs, {})
        else:
            state, features = jax.vmap(apply_to_row)(state, inputs, dropout)
        return state, features.reshape(features.shape[0], -1).astype(jnp.float32)

    def _apply(self, params: Any, state: Any, inputs: Any, rngs: dict[str, Array]) -> Any:
        with jax.default_matmul_precision(self._precision or jax.default_matmul_precision.value):
            found = self._call(self._module.apply, {"params": params}, state, inputs, rngs)
        return found if self.recurrent else (None, found)

    def _call(self, method: Any, first: Any, state: Any, inputs: Any, rngs: dict[str, Any]) -> Any:
        options: dict[str, Any] = {"rngs": rngs} if rngs else {}
        options |= switched(self._module, self._switches, train=bool(rngs))
        return method(first, *([state] if self.recurrent else []), inputs, **options)

    def _example(self) -> tuple[Any, Any]:
        return self.initial_state(1), jax.tree.map(jnp.zeros_like, self.row)

    def _init(self, key: Key[Array, ""]) -> Any:
        variables = self._call(self._module.init, key, *self._example(), {})
        if others := sorted(variables.keys() - {"params"}):
            raise ValueError(f"it keeps {others[0]}, and only parameters are trained")
        return variables.get("params", {})

    def _try_out(self, key: Key[Array, ""]) -> Array:
        """Return features, and note whether the module draws dropout masks."""
        arguments = self.init(key), *self._example()
        try:
            return self._apply(*arguments, {"unused": key})[1]
        except flax.errors.InvalidRngError:
            self.has_dropout = True
            self._apply(*arguments, {"dropout": key})
        try:
            return self._apply(*arguments, {})[1]
        except flax.errors.InvalidRngError:
            raise ValueError("it must take `train`, and drop nothing when false") from None


def _find_module(config: NetworkConfig, component: Component, height_axes: HeightAxes) -> Any:
    if not component.is_users:
        if config.kind not in _BUILT_IN:
            hint = did_you_mean(config.kind, _BUILT_IN)
            raise InputError(f"network.kind: there is no network {config.kind!r}. {hint}")
        return CNN(config, height_axes) if config.kind == "cnn" else _BUILT_IN[config.kind](config)
    module = component.object
    if isinstance(module, nn.Module):
        return module
    try:
        if not _is_for_nnx(module):
            module = module()
    except TypeError as error:
        raise InputError(f"network.kind: cannot make {config.kind} ({error}).") from error
    if _is_for_nnx(module):
        from jaxrl.networks.from_nnx import as_linen

        return as_linen(module, config.kind, partial(switched, switches=SWITCHES))
    if not isinstance(module, nn.Module):
        raise InputError(f"network.kind: {config.kind} is not a Flax module, of Linen or of NNX.")
    return module


def _is_for_nnx(thing: Any) -> bool:
    """Whether it is an NNX module, or makes one from `rngs`."""
    if "flax.nnx" not in sys.modules:
        return False
    if isinstance(thing, sys.modules["flax.nnx"].Module):
        return True
    inner = thing.func if isinstance(thing, partial) else thing
    maker = inner.__init__ if isinstance(inner, type) else inner  # type: ignore[misc]
    return inspect.isfunction(maker) and "rngs" in inspect.signature(maker).parameters


_MOST_LAYERS = 256
_SMALL_IMAGE = 32
"""A kernel or a stride of up to this is allowed on any image, which is padded to suit it."""


def check_sizes(config: NetworkConfig, longest_side: int) -> None:
    """`longest_side` is that of the observation's images. Memory is checked once it is traced."""
    convolutions = ("channels", "kernels", "strides") if config.kind == "cnn" else ()
    for key in ("critic_hidden", "hidden", *convolutions):
        sizes = config[key] or ()
        if len(sizes) > _MOST_LAYERS:
            raise InputError(
                f"network.{key} has {len(sizes):,} layers, and at most {_MOST_LAYERS} are allowed. "
                "Give one number for each layer, as in [64, 64]."
            )
        largest = max(sizes, default=0)
        if key in ("kernels", "strides") and largest > max(longest_side, _SMALL_IMAGE):
            raise InputError(
                f"network.{key}: {largest:,} is more than the image's side, {longest_side}."
            )

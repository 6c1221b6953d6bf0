"""The built-in torsos, which turn observations into features.

A torso is called as `torso(observations)`. One with memory has `initial_state(batch)`, and is
called as `torso(state, observations)` to return `(state, features)`. Either may take `train`.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxrl.config.schema import NetworkConfig
from jaxrl.networks.products import convolution, dense

_KEEP_SCALE = nn.initializers.orthogonal(math.sqrt(2))


class MLP(nn.Module):
    config: NetworkConfig

    @nn.compact
    def __call__(self, observations: PyTree[Array], train: bool) -> Float[Array, "batch feature"]:
        parts = [part.reshape(part.shape[0], -1) for part in jax.tree.leaves(observations)]
        features = jnp.concatenate(parts, axis=-1)
        for width in self.config.hidden:
            layer = dense(width, kernel_init=_KEEP_SCALE, dtype=self.config.dtype)
            features = _activate(layer(features), self.config)
            features = nn.Dropout(self.config.dropout, deterministic=not train)(features)
        return features


class CNN(nn.Module):
    """Convolves each [height, width] or [height, width, channel] array; the rest go past."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, observations: PyTree[Array], train: bool) -> Float[Array, "batch feature"]:
        parts = []
        for part in jax.tree.leaves(observations):
            if part.ndim in (3, 4):
                part = part if part.ndim == 4 else part[..., None]
                for channels in self.config.channels:
                    part = self._layer(part, channels)
            parts.append(part)
        return MLP(self.config)(parts, train)

    def _layer(self, images: Array, channels: int) -> Array:
        missing = [(0, max(3 - side, 0)) for side in images.shape[1:3]]
        if any(after for _, after in missing):
            images = jnp.pad(images, [(0, 0), *missing, (0, 0)])
        stride = 2 if min(images.shape[1:3]) > 16 else 1
        layer = convolution(channels, stride, kernel_init=_KEEP_SCALE, dtype=self.config.dtype)
        maps = layer(images)
        # Flat, so that layer normalisation takes in the whole map.
        return _activate(maps.reshape(len(maps), -1), self.config).reshape(maps.shape)


class GRU(nn.Module):
    config: NetworkConfig

    @nn.nowrap
    def initial_state(self, batch: int) -> Float[Array, "batch memory"]:
        return jnp.zeros((batch, self.config.memory), jnp.float32)

    @nn.compact
    def __call__(
        self, state: Float[Array, "batch memory"], observations: PyTree[Array], train: bool
    ) -> tuple[Float[Array, "batch memory"], Float[Array, "batch memory"]]:
        cell = nn.GRUCell(self.config.memory, dtype=self.config.dtype)
        return cell(state, MLP(self.config)(observations, train))


TORSOS: dict[str, Any] = {"mlp": MLP, "cnn": CNN, "gru": GRU}


def _activate(features: Array, config: NetworkConfig) -> Array:
    if config.layer_norm:
        features = nn.LayerNorm(dtype=config.dtype)(features)
    return getattr(nn, config.activation)(features)

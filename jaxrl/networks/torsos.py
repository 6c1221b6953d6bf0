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

_KEEP_SCALE = nn.initializers.orthogonal(math.sqrt(2))


class MLP(nn.Module):
    config: NetworkConfig

    @nn.compact
    def __call__(self, observations: PyTree[Array], train: bool) -> Float[Array, "batch feature"]:
        parts = [part.reshape(part.shape[0], -1) for part in jax.tree.leaves(observations)]
        features = jnp.concatenate(parts, axis=-1)
        for width in self.config.hidden:
            dense = nn.Dense(width, kernel_init=_KEEP_SCALE, dtype=self.config.dtype)
            features = _activate(dense(features), self.config)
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
                    part = _activate(self._convolution(channels, part)(part), self.config)
            parts.append(part)
        return MLP(self.config)(parts, train)

    def _convolution(self, channels: int, images: Array) -> nn.Conv:
        size = min(images.shape[1:3])
        return nn.Conv(
            channels,
            (3, 3),
            strides=2 if size > 16 else 1,
            padding="VALID" if size >= 3 else "SAME",
            kernel_init=_KEEP_SCALE,
            dtype=self.config.dtype,
        )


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

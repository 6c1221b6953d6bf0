"""Dense and convolutional layers whose gradients suit XLA's CPU kernels. Other devices are
left with the plain operations."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_NARROW = 12


@jax.custom_jvp
def matmul(
    inputs: Float[Array, "row input"], kernel: Float[Array, "input output"]
) -> Float[Array, "row output"]:
    return inputs @ kernel


def _narrow_side_first(inputs: Array, kernel: Array) -> Array:
    """`inputs @ kernel`, written so that the kernel's gradient is a product with few rows.

    One with few columns wastes most of each vector register, and is up to ten times slower.
    The barriers keep XLA from folding the transposes back in.
    """
    barrier = lax.optimization_barrier
    if kernel.shape[0] < kernel.shape[1]:
        return lax.dot_general(barrier(inputs.T), kernel, (((0,), (0,)), ((), ())))
    return barrier(lax.dot_general(barrier(kernel.T), inputs, (((1,), (1,)), ((), ())))).T


matmul.defjvps(
    lambda change, _, inputs, kernel: change @ kernel,
    lambda change, _, inputs, kernel: lax.platform_dependent(
        inputs, change, cpu=_narrow_side_first, default=jnp.matmul
    ),
)


def dense(width: int, **options: Any) -> nn.Dense:
    """A Dense layer for [row, input] arrays."""
    return nn.Dense(width, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel), **options)


def convolution(channels: int, stride: int, **options: Any) -> nn.Conv:
    """A 3x3 Conv layer without padding, for [row, height, width, channel] arrays."""

    def plain(images: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(images, kernel, (stride,) * 2, "VALID", None, None, layout)

    def as_product(images: Array, kernel: Array) -> Array:
        if stride == 1 and images.shape[2] <= _NARROW:
            return _convolve_by_rows(images, kernel)
        return _convolve_by_patches(images, kernel, stride)

    def convolve(images: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        # Inside a loop, XLA's own convolution is several times slower on a CPU.
        return lax.platform_dependent(images, kernel, cpu=as_product, default=plain)

    return nn.Conv(channels, (3, 3), padding="VALID", conv_general_dilated=convolve, **options)


def _convolve_by_patches(images: Array, kernel: Array, stride: int) -> Array:
    _, height, width, _ = images.shape
    shifted = [
        images[:, down : height - 2 + down : stride, right : width - 2 + right : stride]
        for down in range(3)
        for right in range(3)
    ]
    patches = jnp.concatenate(shifted, axis=-1)
    flat = matmul(patches.reshape(-1, patches.shape[-1]), kernel.reshape(patches.shape[-1], -1))
    return flat.reshape(*patches.shape[:-1], -1)


def _convolve_by_rows(images: Array, kernel: Array) -> Array:
    """Multiply three whole rows by a banded matrix: more arithmetic, but far less copying."""
    count, height, width, _ = images.shape
    rows = images.reshape(count, height, -1)
    triples = jnp.concatenate([rows[:, down : height - 2 + down] for down in range(3)], axis=-1)
    placed = [
        jnp.pad(kernel, [(0, 0), (left, width - 3 - left), (0, 0), (0, 0)])
        for left in range(width - 2)
    ]
    band = jnp.stack(placed, axis=3).reshape(triples.shape[-1], -1)
    return matmul(triples.reshape(-1, len(band)), band).reshape(count, height - 2, width - 2, -1)

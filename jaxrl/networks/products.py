"""Dense and convolutional layers, each written in the form that suits the device."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_NARROW = 12
_FEW = 8


def matmul(
    inputs: Float[Array, "row input"], kernel: Float[Array, "input output"]
) -> Float[Array, "row output"]:
    # Looked up now, as a derivative may be traced later, under another default.
    return _product(jax.default_matmul_precision.value)(inputs, kernel)


@functools.cache
def _product(precision: Any) -> Callable[[Array, Array], Array]:
    plain = functools.partial(jnp.matmul, precision=precision)

    def by_device(inputs: Array, kernel: Array, **forms: Any) -> Array:
        if min(kernel.shape) <= _FEW:
            forms["cuda"] = _multiply_and_sum
        if not forms:
            return plain(inputs, kernel)
        return lax.platform_dependent(inputs, kernel, **forms, default=plain)

    product = jax.custom_jvp(lambda inputs, kernel: by_device(inputs, kernel))
    product.defjvps(
        lambda change, _, inputs, kernel: by_device(change, kernel),
        lambda change, _, inputs, kernel: by_device(inputs, change, cpu=_narrow_side_first),
    )
    return product


def _multiply_and_sum(inputs: Array, kernel: Array) -> Array:
    """A GPU fuses this with its neighbours, where a product takes a launch of its own."""
    if len(kernel) <= _FEW:
        terms = (inputs[:, row, None] * kernel[None, row] for row in range(len(kernel)))
        return functools.reduce(jnp.add, terms)
    return (inputs[:, None] * kernel.T[None]).sum(axis=2)


def _narrow_side_first(inputs: Array, kernel: Array) -> Array:
    """`inputs @ kernel`, written so that the kernel's gradient is a product with few rows.

    One with few columns wastes most of each vector register, and is up to ten times slower.
    The barriers keep XLA from folding the transposes back in.
    """
    barrier = lax.optimization_barrier
    if kernel.shape[0] < kernel.shape[1]:
        return lax.dot_general(barrier(inputs.T), kernel, (((0,), (0,)), ((), ())))
    return barrier(lax.dot_general(barrier(kernel.T), inputs, (((1,), (1,)), ((), ())))).T


def dense(width: int, **options: Any) -> nn.Dense:
    """A Dense layer for [row, input] arrays."""
    return nn.Dense(width, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel), **options)


def convolution(channels: int, side: int, stride: int, **options: Any) -> nn.Conv:
    """A Conv layer with a square kernel and no padding, for [row, height, width, channel]."""

    def plain(images: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(images, kernel, (stride,) * 2, "VALID", None, None, layout)

    def as_product(images: Array, kernel: Array) -> Array:
        if (side, stride) == (3, 1) and images.shape[2] <= _NARROW:
            return _convolve_by_rows(images, kernel)
        if stride > 1 and not any(size % stride for size in (side, *images.shape[1:3])):
            return _convolve_by_tiles(images, kernel, stride)
        return _convolve_by_patches(images, kernel, stride)

    def convolve(images: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        # Inside a loop, XLA's own convolution is several times slower on a CPU.
        return lax.platform_dependent(images, kernel, cpu=as_product, default=plain)

    return nn.Conv(
        channels, (side, side), padding="VALID", conv_general_dilated=convolve, **options
    )


def _windows(images: Array, side: int, stride: int) -> list[Array]:
    """For each place in a kernel, the pixels that it meets."""
    rows, columns = (size - side + 1 for size in images.shape[1:3])
    return [
        images[:, down : rows + down : stride, right : columns + right : stride]
        for down in range(side)
        for right in range(side)
    ]


def _convolve_by_patches(images: Array, kernel: Array, stride: int) -> Array:
    patches = jnp.concatenate(_windows(images, len(kernel), stride), axis=-1)
    flat = matmul(patches.reshape(-1, patches.shape[-1]), kernel.reshape(patches.shape[-1], -1))
    return flat.reshape(*patches.shape[:-1], -1)


def _convolve_by_tiles(images: Array, kernel: Array, stride: int) -> Array:
    """Multiply each stride-sized tile by every tile of the kernel, so no pixel is copied twice."""

    def tiled(maps: Array) -> Array:
        count, rows, columns = len(maps), maps.shape[1] // stride, maps.shape[2] // stride
        split = maps.reshape(count, rows, stride, columns, -1)
        return split.swapaxes(2, 3).reshape(count, rows, columns, -1)

    tiles, weights = tiled(images), tiled(jnp.moveaxis(kernel, 3, 0))
    side, size = weights.shape[1], tiles.shape[-1]
    products = tiles.reshape(-1, size) @ weights.transpose(3, 1, 2, 0).reshape(size, -1)
    windows = _windows(products.reshape(*tiles.shape[:-1], side * side, -1), side, 1)
    return functools.reduce(jnp.add, (w[..., place, :] for place, w in enumerate(windows)))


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


@contextmanager
def full_precision() -> Iterator[None]:
    """Trace inside this. A `jax_default_matmul_precision` that the user has set still holds."""
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "float32"):
        yield

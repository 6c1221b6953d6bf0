"""Random streams, addressed by seed, purpose, update and observer, so none is ever stored.

Ours are Philox, which on a CPU compiles and runs several times faster than JAX's default.
Environments get the default kind of key, because some samplers (Poisson) take no other.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Key, UInt32

_OWN = "philox4x32"


class Purpose(IntEnum):
    PARAMETERS = 0
    TRAINING = 1
    EVALUATION = 2
    SHUFFLING = 3
    FIRST_EPISODES = 4


class Draw(IntEnum):
    ACTION = 0
    STEP = 1
    RESET = 2
    DROPOUT = 3


def root(seed: ArrayLike, purpose: Purpose = Purpose.PARAMETERS) -> Key[Array, ""]:
    # Philox is a cipher: any two different keys give unrelated streams, with no hashing first.
    return own_keys(jnp.stack([jnp.asarray(seed, jnp.uint32), jnp.uint32(purpose)]))


def for_update(seed: ArrayLike, purpose: Purpose, update: ArrayLike) -> Key[Array, ""]:
    return jax.random.fold_in(root(seed, purpose), update)


def draw(
    key: Key[Array, ""],
    observers: Int[Array, " observer"],
    what: Draw,
    sampler: Callable[..., Any],
    shape: tuple[int, ...],
) -> Array:
    """Draw [time, observer, ...] for a `shape` of [time, ...], each observer from its own stream."""

    def for_one(observer: Array) -> Array:
        return sampler(jax.random.fold_in(key, observer * len(Draw) + what), shape)

    return jax.vmap(for_one, out_axes=1)(observers.astype(jnp.uint32))


def key_bits(
    key: Key[Array, ""], observers: Int[Array, " observer"], what: Draw, ticks: int
) -> UInt32[Array, "time observer 2"]:
    return draw(key, observers, what, lambda key, shape: jax.random.bits(key, shape, "u4"), (ticks, 2))


def own_keys(bits: UInt32[Array, "*batch 2"]) -> Key[Array, "*batch"]:
    return jax.random.wrap_key_data(bits, impl=_OWN)


def env_keys(bits: UInt32[Array, "*batch 2"]) -> Key[Array, "*batch"]:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")

"""Random numbers addressed by seed, purpose, update, observer and tick, so none is ever stored.

Each number is one Philox-4x32-10 block (Salmon et al., 2011) with its address as the counter.
Reaching the same address through a chain of `jax.random.fold_in` calls takes several times as
long to compile, because XLA copies the whole chain into every kernel that uses it.
"""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Key, UInt32

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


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


class Stream(NamedTuple):
    seed: ArrayLike
    purpose: Purpose
    update: ArrayLike = 0

    def bits(
        self, what: Draw, ticks: Int[Array, " time"], observers: Int[Array, " observer"], lanes: int
    ) -> UInt32[Array, "time observer lane"]:
        # Lanes share an axis with observers, as XLA vectorises along the last axis alone.
        columns = jnp.repeat(observers, lanes), jnp.tile(jnp.arange(lanes), len(observers))
        address = (self.update, ticks[:, None], *columns)
        shape = (len(ticks), len(observers) * lanes)
        counter = [jnp.broadcast_to(jnp.asarray(part, jnp.uint32), shape) for part in address]
        key = jnp.uint32(self.seed), jnp.uint32(self.purpose * len(Draw) + what)
        return philox(*key, *counter)[0].reshape(len(ticks), len(observers), lanes)

    def key(self, shard: ArrayLike = 0) -> Key[Array, ""]:
        """A key for libraries that want one."""
        bits = self.bits(Draw.ACTION, jnp.zeros(1, "i4"), jnp.reshape(shard, 1), 1)
        # The barrier is what stops XLA from copying the cipher into each user of the key.
        return library_keys(lax.optimization_barrier(bits[0, 0]))


@jax.jit
def philox(k0: Array, k1: Array, x0: Array, x1: Array, x2: Array, x3: Array) -> tuple[Array, ...]:
    first, second = _MULTIPLIERS
    for round_ in range(10):
        key0, key1 = (
            lax.add(word, np.uint32(step * round_ % 2**32))
            for word, step in zip((k0, k1), _KEY_STEPS, strict=True)
        )
        x0, x1, x2, x3 = (
            lax.bitwise_xor(lax.bitwise_xor(lax.mulhi(second, x2), x1), key0),
            lax.mul(second, x2),
            lax.bitwise_xor(lax.bitwise_xor(lax.mulhi(first, x0), x3), key1),
            lax.mul(first, x0),
        )
    return x0, x1, x2, x3


def to_uniform(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def library_keys(bits: UInt32[Array, "*batch 1"]) -> Key[Array, "*batch"]:
    """The kind of key that is quickest to compile and to draw from."""
    return jax.random.wrap_key_data(bits, impl="philox2x32")


def env_keys(bits: UInt32[Array, "*batch 2"]) -> Key[Array, "*batch"]:
    """JAX's default kind of key, because some samplers (Poisson) take no other."""
    return jax.random.wrap_key_data(bits, impl="threefry2x32")

"""Random numbers addressed by seed, purpose, update, observer and tick, so none is ever stored.

Each number is one Philox-4x32-10 block (Salmon et al., 2011) with its address as the counter.
Reaching the same address through a chain of `jax.random.fold_in` calls takes several times as
long to compile, because XLA copies the whole chain into every kernel that uses it.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.random import define_prng_impl
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike, Float, Integer, Key, UInt32

KEY_TAG = "jaxrl"
_MULTIPLIERS = {2: (0xD256D193,), 4: (0xD2511F53, 0xCD9E8D57)}
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


class Purpose(IntEnum):
    PARAMETERS = 0
    TRAINING = 1
    EVALUATION = 2
    LEARNING = 3
    FIRST_EPISODES = 4
    START = 5
    OPPONENTS = 6
    IMITATION = 7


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
        self,
        what: Draw,
        ticks: Integer[Array, " time"],
        observers: Integer[Array, " observer"],
        lanes: int,
    ) -> UInt32[Array, "time observer lane"]:
        # Lanes share an axis with observers, as XLA vectorises along the last axis alone.
        columns = jnp.repeat(observers, lanes), jnp.tile(jnp.arange(lanes), len(observers))
        address = (self.update, ticks[:, None], *columns)
        shape = (len(ticks), len(observers) * lanes)
        counter = [jnp.broadcast_to(jnp.asarray(part, jnp.uint32), shape) for part in address]
        key = jnp.uint32(self.seed), jnp.uint32(self.purpose * len(Draw) + what)
        return philox(key, counter)[0].reshape(len(ticks), len(observers), lanes)

    def key(self, shard: ArrayLike = 0) -> Key[Array, ""]:
        """A key for libraries that want one."""
        bits = self.bits(Draw.ACTION, jnp.zeros(1, "i4"), jnp.reshape(shard, 1), 1)
        # The barrier is what stops XLA from copying the cipher into each user of the key.
        return library_keys(lax.optimization_barrier(bits[0, 0]))

    def ordinary_key(self, shard: ArrayLike = 0) -> Key[Array, ""]:
        """One of JAX's default kind, for a user's code. Its `short_key` is `key`."""
        bits = self.bits(Draw.ACTION, jnp.zeros(1, "i4"), jnp.reshape(shard, 1), 2)
        return env_keys(lax.optimization_barrier(bits[0, 0]))


def _high_word(x: UInt32[Array, "*shape"], *, factor: int) -> UInt32[Array, "*shape"]:
    with jax.enable_x64(True):
        product = lax.mul(lax.convert_element_type(x, np.uint64), np.uint64(factor))
        return lax.convert_element_type(lax.shift_right_logical(product, np.uint64(32)), np.uint32)


# In place of `lax.mulhi`, which jaxlib 0.10 cannot compile for several devices.
_high_word_p = Primitive("high_word")
_high_word_p.def_impl(_high_word)
_high_word_p.def_abstract_eval(lambda x, factor: x)
batching.defvectorized(_high_word_p)
mlir.register_lowering(_high_word_p, mlir.lower_fun(_high_word, multiple_results=False))


@jax.jit
def philox(key: Sequence[Array], words: Sequence[Array]) -> Sequence[Array]:
    """Encrypt two words with a key of one, or four with a key of two."""
    for round_ in range(10):
        pairs = list(zip(words[::2], _MULTIPLIERS[len(words)], strict=True))[::-1]
        mixed = []
        for (word, factor), other, part, step in zip(pairs, words[1::2], key, _KEY_STEPS):  # noqa: B905
            high = lax.bitwise_xor(_high_word_p.bind(word, factor=factor), other)
            round_key = lax.add(part, np.uint32(step * round_ % 2**32))
            mixed += [lax.bitwise_xor(high, round_key), lax.mul(np.uint32(factor), word)]
        words = mixed
    return words


def _encrypted(key: UInt32[Array, "1"], counts: Any) -> Sequence[Array]:
    return philox([key[0]], [jnp.zeros_like(counts), counts])


def _counting(shape: Sequence[int]) -> UInt32[Array, "*shape"]:
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _random_bits(key: UInt32[Array, "1"], width: int, shape: Sequence[int]) -> Array:
    first, second = (word.astype(f"uint{width}") for word in _encrypted(key, _counting(shape)))
    return first << 32 | second if width == 64 else first ^ second


# The numbers of JAX's own "philox2x32" keys, which need `lax.mulhi`.
_PHILOX_KEYS = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: seed.astype(np.uint32)[None],
    split=lambda key, shape: _encrypted(key, _counting(shape))[0][..., None],
    fold_in=lambda key, data: _encrypted(key, data)[0][None],
    random_bits=_random_bits,
    name="jaxrl_philox2x32",
    tag=KEY_TAG,
)


def to_uniform(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def library_keys(bits: UInt32[Array, "*batch 1"]) -> Key[Array, "*batch"]:
    """The kind of key that is quickest to compile and to draw from."""
    return jax.random.wrap_key_data(bits, impl=_PHILOX_KEYS)


def short_key(key: Array) -> Key[Array, ""]:
    """A library key from one of any kind."""
    return library_keys(jax.random.key_data(key)[:1])


def call_with_key(function: Callable[[Key[Array, ""]], Any], key: Key[Array, ""]) -> Any:
    """Trace `function(key)`, with JAX's default kind of key if a sampler in it takes no other."""
    try:
        return function(key)
    except NotImplementedError as error:
        if "threefry" not in str(error):
            raise
    return function(env_keys(jax.random.bits(key, (2,), jnp.uint32)))


def env_keys(bits: UInt32[Array, "*batch 2"]) -> Key[Array, "*batch"]:
    """JAX's default kind of key, because some samplers (Poisson) take no other."""
    return jax.random.wrap_key_data(bits, impl="threefry2x32")

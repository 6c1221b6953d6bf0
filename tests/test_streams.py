import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl.numerics.streams import Draw, Purpose, Stream, library_keys, philox, to_uniform

# Key, counter and result of Philox-4x32-10, from the kat_vectors file of Random123.
KNOWN_ANSWERS = [
    ("0 0", "0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 2, "ffffffff " * 4, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "a4093822 299f31d0",
        "243f6a88 85a308d3 13198a2e 03707344",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return [np.uint32(int(word, 16)) for word in text.split()]


def bits(seed=0, purpose=Purpose.TRAINING, update=0, what=Draw.ACTION, observers=range(16)):
    stream = Stream(np.uint32(seed), purpose, update)
    return np.array(stream.bits(what, np.arange(16), np.array(observers), 4))


@pytest.mark.parametrize(("key", "counter", "result"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(key, counter, result):
    assert [int(word) for word in philox(words(key), words(counter))] == words(result)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.normal(jax.random.split(key, (2, 3))[1, 2], (4, 5)),
        lambda key: jax.random.bits(jax.random.fold_in(key, 7), (3,), "u1"),
        lambda key: jax.random.permutation(key, 9),
    ],
)
def test_our_keys_draw_what_jaxs_philox_keys_draw(draw):
    data = np.array([0xDEADBEEF], "u4")
    theirs = jax.random.wrap_key_data(data, impl="philox2x32")
    assert (jax.jit(lambda: draw(library_keys(data)))() == jax.jit(draw)(theirs)).all()


def test_every_part_of_an_address_gives_other_independent_numbers():
    addresses = itertools.product([0, 1, 2**32 - 1], Purpose, [0, 1], Draw)
    blocks = np.stack([bits(*address) for address in addresses])
    # About 2 of 120,000 random words coincide; one shared address would repeat hundreds.
    assert blocks.size - len(np.unique(blocks)) < 15
    uniform = blocks / 2**32
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-4
    for axis in range(uniform.ndim):
        along = np.moveaxis(uniform, axis, 0)
        assert abs(np.corrcoef(along[1:].ravel(), along[:-1].ravel())[0, 1]) < 0.015


def test_an_observers_numbers_do_not_depend_on_its_company():
    assert (bits(observers=range(8, 24))[:, :8] == bits()[:, 8:]).all()


def test_uniform_numbers_never_reach_either_end():
    low, middle, high = to_uniform(jax.numpy.array([0, 2**31, 2**32 - 1], "u4")).tolist()
    assert 0 < low < 1e-6
    assert middle == pytest.approx(0.5)
    assert 1 - 1e-6 < high < 1


def test_keys_differ_by_seed_update_and_shard():
    @jax.jit
    def draw(seed, update, shard):
        return jax.random.bits(Stream(seed, Purpose.LEARNING, update).key(shard))

    assert len({int(draw(*address)) for address in itertools.product([0, 1], repeat=3)}) == 8

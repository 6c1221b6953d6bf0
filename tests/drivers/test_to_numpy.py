"""NumPy's function of a function, against JAX running the function itself."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.drivers.host.actors import to_numpy
from jaxrl.envs.host.numpy_function import RULES

RANDOM = np.random.default_rng(0)


def everything(weights, x):
    hidden = jax.nn.standardize(x @ weights["kernel"] + 2 * weights["bias"][None])
    ways = [getattr(jax.nn, name) for name in ("relu", "tanh", "gelu", "silu", "elu")]
    wide = jnp.concatenate([way(hidden) for way in ways], axis=-1)
    best = jax.nn.one_hot(wide[:, 1::2].argmax(-1), 3)
    first, second, *_ = jnp.unstack(x, axis=-1)
    orders = [first < second, first <= second, first >= 0, (first != 1) & (second > 0)]
    narrow = (wide @ np.ones((wide.shape[1], 1), "f4"))[:, 0]
    numbers = [jnp.sqrt(abs(-first)), jnp.square(first).clip(0.1, 1), narrow / 3]
    whole = (9 * first).astype(int)
    numbers += [whole // 4, whole % 4, jax.lax.div(whole, -2), (1e30 * first).astype(int)]
    numbers += [x.at[:, np.array([3, 0, 3])].get(mode="clip", wrap_negative_indices=False)]
    return [jax.nn.log_softmax(wide).reshape(len(x), 5, -1), best, *orders, *numbers]


WEIGHTS = {
    "bias": RANDOM.normal(size=64).astype("f4"),
    "kernel": RANDOM.normal(size=(5, 64)).astype("f4"),
}
ROWS = RANDOM.normal(size=(7, 5)).astype("f4")


def in_numpy(rows):
    function = pickle.loads(pickle.dumps(to_numpy(everything, WEIGHTS, rows)))
    return function.bind(jax.tree.leaves(WEIGHTS))(rows)


def test_every_rule_gives_what_jax_gives():
    function = to_numpy(everything, WEIGHTS, ROWS)
    assert {step.primitive for step in function.once + function.each_call} == RULES.keys()
    assert "mul" in {step.primitive for step in function.once}
    assert b"jax." not in pickle.dumps(function)
    for found, expected in zip(in_numpy(ROWS), jax.jit(everything)(WEIGHTS, ROWS), strict=True):
        np.testing.assert_allclose(found, np.asarray(expected), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("share", [slice(0, 1), slice(3, 5), slice(2, 7)])
def test_a_row_has_the_same_bits_among_any_others(share):
    for part, whole in zip(in_numpy(ROWS[share]), in_numpy(ROWS), strict=True):
        assert part.tobytes() == whole[share].tobytes()


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: x.astype(jnp.bfloat16),
        lambda x: jnp.einsum("ij,kj->ik", x, x),
        lambda x: jax.lax.select_n(x.argmax() * 0, x, x, -x),
        lambda x: jax.lax.reshape(x, (35,), (1, 0)),
        lambda x: x + jax.random.normal(jax.random.key(0)),
    ],
)
def test_what_numpy_would_do_otherwise_is_declined(function):
    assert to_numpy(lambda _, x: function(x), (), ROWS) is None

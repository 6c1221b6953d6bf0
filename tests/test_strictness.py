"""The checks that every other test runs under can fail."""

import jax.numpy as jnp
import pytest

from jaxrl.numerics.batch import DeviceAxis


def test_arrays_of_different_ranks_are_not_broadcast():
    with pytest.raises(ValueError, match="jax_numpy_rank_promotion"):
        jnp.ones((2, 3)) + jnp.ones(3)


def test_an_argument_of_the_wrong_shape_is_refused():
    with pytest.raises(TypeError, match=r"standardize's valid is bool\[2\]"):
        DeviceAxis().standardize(jnp.ones((2, 3)), jnp.ones(2, bool))

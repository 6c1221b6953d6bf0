import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl.numerics.batch import DeviceAxis

standardize = jax.jit(DeviceAxis().standardize)


def test_standardising_ignores_padding_and_how_observers_are_split():
    random = np.random.default_rng(0)
    valid = random.random((2, 5, 3)) < 0.7
    values = np.where(valid, random.normal(3, 2, valid.shape), np.nan)
    expected = (values - np.nanmean(values)) / np.nanstd(values, ddof=1)
    split = jax.jit(jax.vmap(DeviceAxis("shard", 2).standardize, axis_name="shard"))
    for function in (standardize, split):
        assert_allclose(np.array(function(values, valid))[valid], expected[valid], atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (500, 1024), (100_003,)])
def test_equal_values_standardise_to_zero(shape):
    for value in (0, 1, 0.1, -99.34, 1e-3, 12345.678):
        assert not np.any(standardize(np.full(shape, value, "f4"), np.ones(shape, bool))), value

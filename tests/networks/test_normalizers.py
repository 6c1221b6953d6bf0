import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxrl.networks.normalizers import Moments, discounted_so_far
from jaxrl.numerics.batch import DeviceAxis

including = jax.jit(lambda moments, values, valid: moments.including(values, valid, DeviceAxis()))


@given(st.lists(st.tuples(st.integers(-1000, 1000), st.integers(1, 12)), min_size=1, max_size=8))
def test_moments_are_those_of_every_real_step_so_far(batches):
    random, moments, seen = np.random.default_rng(0), Moments.initial((2,)), []
    for centre, real in batches:
        valid = np.arange(12).reshape(4, 3) < real
        values = random.normal(centre, [1, 10], (4, 3, 2)).astype("f4")
        values[~valid] = np.nan
        moments = including(moments, values, valid)
        seen.extend(values[valid].astype(float))
    assert_allclose(moments.mean, np.mean(seen, axis=0), atol=1e-3)
    assert_allclose(moments.variance, np.var(seen, axis=0), rtol=1e-3, atol=1e-4)


def test_the_variance_is_not_forgotten():
    moments = Moments.initial(())
    for _ in range(100):
        moments = including(moments, np.array([[-1.0], [1.0]]), np.ones((2, 1), bool))
    assert_allclose(moments.variance, 1, 1e-5)


def test_observations_are_centred_and_rewards_only_scaled():
    moments = Moments(np.float32(9), np.float32(100), np.float32(100))
    assert_allclose(moments.standardize(np.array([110.0, 1e6])), [1, 10], 1e-5)
    assert_allclose(moments.scale(np.array([20.0, -1e6])), [2, -10], 1e-5)


def test_a_feature_that_never_varied_stays_finite():
    moments = Moments(np.float32(9), np.float32(3), np.float32(0))
    assert moments.standardize(np.array([3.0, 4.0])).tolist() == [0, 10]


def test_the_discounted_sum_starts_anew_with_each_episode():
    dones = np.array([[0], [1], [0], [1], [0]], bool)
    carried, sums = discounted_so_far(np.zeros(1), np.ones((5, 1)), dones, 0.5)
    assert (sums.ravel().tolist(), carried.tolist()) == ([1, 1.5, 1, 1.5, 1], [1])

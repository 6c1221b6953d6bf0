import numpy as np
from gymnasium import spaces
from numpy.testing import assert_allclose

from jaxrl.envs.actions import Discrete
from jaxrl.envs.composite import describe_actions
from jaxrl.envs.spaces import Spaces, describe_observation


def test_each_kind_of_observation_becomes_floats():
    sample = {
        "door": np.int64(6),
        "count": np.int32(6),
        "flag": np.bool_(True),
        "image": np.full((2, 2), 51, "u1"),
        "bytes": np.full(2, 51, "u1"),
    }
    fields = describe_observation(sample, spaces.Dict(door=spaces.Discrete(3, start=5)))
    encoded = Spaces(fields, Discrete(2)).encode(sample)
    expected = {"door": [0, 1, 0], "count": [6], "flag": [1], "bytes": [51, 51]}
    for name, features in (expected | {"image": np.full((2, 2), 0.2)}).items():
        assert encoded[name].shape == fields[name].encoded_shape == np.shape(features)
        assert_allclose(encoded[name], features, 1e-6)


def test_flat_draws_take_the_shape_and_bounds_of_the_box():
    high = np.array([[1, 2], [3, np.inf]], "f4")
    actions = describe_actions(spaces.Box(-high, high))
    assert actions.for_env(np.array([[9, -9, 0.5, 9]])).tolist() == [[[1, -2], [0.5, 9]]]

import numpy as np
from gymnasium import spaces
from numpy.testing import assert_allclose

from jaxrl.envs.actions import Discrete, describe_actions
from jaxrl.envs.spaces import Spaces, describe_observation


def test_each_kind_of_observation_becomes_floats():
    sample = {
        "door": np.int64(6),
        "count": np.int32(6),
        "flag": np.bool_(True),
        "bytes": np.full(2, 51, "u1"),
    }
    fields = describe_observation(sample, spaces.Dict(door=spaces.Discrete(3, start=5)))
    encoded = Spaces(fields, Discrete(2)).encode(sample)
    for name, features in {"door": [0, 1, 0], "count": [6], "flag": [1], "bytes": [51, 51]}.items():
        assert encoded[name].shape == fields[name].encoded_shape == np.shape(features)
        assert_allclose(encoded[name], features, 1e-6)


def test_a_new_policy_starts_in_the_middle_and_explores_in_proportion():
    largest = np.finfo("f4").max
    low, high = np.array(
        [[5, 35], [-1, 1], [3, 3], [5, np.inf], [-np.inf, 9], [-largest, largest]], "f4"
    ).T
    box = describe_actions(spaces.Box(low, high))
    policy = box.distribution(np.array([[0] * 6, [1] * 6], "f4"), None, box.initial_log_std(None))
    assert policy.mean.tolist() == [[20, 0, 3, 6, 0, 0], [35, 1, 4, 7, 1, 1]]
    assert_allclose(np.exp(policy.log_std[0]), [15, 1, 1, 1, 1, 1], 1e-6)
    assert_allclose(np.exp(box.initial_log_std(0.5)), 0.5, 1e-6)


def test_flat_draws_take_the_shape_and_bounds_of_the_box():
    high = np.array([[1, 2], [3, np.inf]], "f4")
    actions = describe_actions(spaces.Box(-high, high))
    assert actions.for_env(np.array([[9, -9, 0.5, 9]])).tolist() == [[[1, -2], [0.5, 9]]]


def test_q_values_stay_sound_where_the_mask_allows_nothing():
    q_values, mask = np.array([[9.0, 1.0]] * 2, "f4"), np.array([[False, True], [False, False]])
    assert Discrete(2).epsilon_greedy(q_values, mask, 0.1).q_values.max(-1).tolist() == [1, 9]

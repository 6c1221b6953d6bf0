import doctest

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import returns
from jaxrl.returns import discounted_returns, gae

# Few shapes, since each is compiled.
SHAPES = st.sampled_from([(1, 1), (7, 3)])
FRACTIONS = st.floats(0, 1, width=32, allow_subnormal=False)
jit_returns, jit_gae = jax.jit(discounted_returns), jax.jit(gae)


@st.composite
def rollouts(draw):
    shape = draw(SHAPES)
    numbers = arrays("f4", shape, elements=st.floats(-10, 10, width=32), fill=st.nothing())
    flags = arrays(bool, shape, fill=st.nothing())
    names = ("rewards", "values", "next_values", "terminated", "truncated")
    return {name: draw(flags if name.endswith("ed") else numbers) for name in names}


def sums_to_episode_end(terms, ends, decay):
    """The definition, as a forward sum from each step."""
    sums = np.zeros(terms.shape)
    for start, observer in np.ndindex(terms.shape):
        for time in range(start, len(terms)):
            sums[start, observer] += decay ** (time - start) * float(terms[time, observer])
            if ends[time, observer]:
                break
    return sums


@given(rollouts(), FRACTIONS)
def test_returns_match_their_definition(rollout, gamma):
    rewards, dones = rollout["rewards"], rollout["terminated"]
    expected = sums_to_episode_end(rewards, dones, gamma)
    assert_allclose(jit_returns(rewards, dones, gamma), expected, atol=1e-4)


@given(rollouts(), FRACTIONS, FRACTIONS)
def test_advantages_match_their_definition(rollout, gamma, lam):
    rewards, values, next_values, terminated, truncated = rollout.values()
    deltas = rewards + gamma * next_values * ~terminated - values
    expected = sums_to_episode_end(deltas, terminated | truncated, gamma * lam)
    assert_allclose(jit_gae(**rollout, gamma=gamma, lam=lam), expected, atol=1e-4)


@given(rollouts(), FRACTIONS, st.sampled_from([1e6, np.inf, np.nan]))
def test_one_observers_rewards_never_change_anothers_results(rollout, gamma, poison):
    changed = rollout | {"rewards": rollout["rewards"].copy()}
    changed["rewards"][:, 0] = poison
    for compute in (
        lambda given: jit_returns(given["rewards"], given["terminated"], gamma),
        lambda given: jit_gae(**given, gamma=gamma, lam=0.9),
    ):
        assert_array_equal(np.array(compute(changed))[:, 1:], np.array(compute(rollout))[:, 1:])


def test_a_later_episode_never_reaches_an_earlier_one():
    assert discounted_returns([1, 2, np.nan], [0, 1, 0], 0.5).tolist()[:2] == [2, 2]


def test_returns_do_not_leak_between_observers():
    found = discounted_returns([[1, 10], [1, 0]], [[0, 1], [1, 0]], 0.5)
    assert found.tolist() == [[1.5, 10], [1, 0]]


@pytest.mark.parametrize("kind", [list, tuple, np.array, jax.numpy.array])
def test_each_step_gets_what_follows_it(kind):
    assert discounted_returns(kind([1, 2, 4]), kind([0, 0, 1]), 0.5).tolist() == [3, 4, 4]


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1), (0, 0, 1 + 0.9 * 100)]
)
def test_only_a_time_limit_bootstraps_from_the_final_observation(terminated, truncated, target):
    # The second row is worth 100, and belongs to the next episode if either flag is set.
    flags = {"terminated": [terminated, 0], "truncated": [truncated, 0]}
    next_values = [10 if terminated or truncated else 100, 0]
    found = gae([1, 100], [0, 100], next_values, **flags, gamma=0.9, lam=1)
    assert found[0] == pytest.approx(target)


def test_done_flags_belong_to_the_step_that_earned_the_reward():
    flags = {"terminated": [0, 1, 0], "truncated": [0, 0, 0]}
    assert gae([1, 4, 2], [0, 0, 0], [0, 0, 8], **flags, gamma=0.5, lam=1).tolist() == [3, 4, 6]


def test_vmap_over_gamma():
    found = jax.vmap(lambda gamma: discounted_returns([1, 2, 4], [0, 0, 1], gamma))
    assert found(np.array([0, 0.5, 1])).tolist() == [[1, 2, 4], [3, 4, 4], [7, 6, 4]]


def test_vmap_over_observers_equals_columns():
    random = np.random.default_rng(0)
    numbers, flags = random.normal(size=(3, 7, 3)), random.random((2, 7, 3)) < 0.3

    def advantages(numbers, flags):
        return gae(*numbers, terminated=flags[0], truncated=flags[1], gamma=0.9, lam=0.8)

    by_column = jax.jit(jax.vmap(advantages, in_axes=2, out_axes=1))(numbers, flags)
    assert_allclose(by_column, jax.jit(advantages)(numbers, flags), atol=1e-6)


def test_gradients_match_the_closed_form():
    def first_return(rewards, gamma):
        return discounted_returns(rewards, [0, 0, 1, 0], gamma)[0]

    by_reward, by_gamma = jax.jit(jax.grad(first_return, (0, 1)))(np.array([1.0, 2, 4, 8]), 0.5)
    assert by_reward.tolist() == [1, 0.5, 0.25, 0]
    assert by_gamma == 2 + 2 * 0.5 * 4

    def first_advantage(values, next_values):
        flags = {"terminated": [0, 1], "truncated": [0, 0]}
        return gae([1, 1], values, next_values, **flags, gamma=0.5, lam=0.5)[0]

    by_value, by_next = jax.jit(jax.grad(first_advantage, (0, 1)))(np.ones(2), np.ones(2))
    assert (by_value.tolist(), by_next.tolist()) == ([-1, -0.25], [0.5, 0])


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match=r"rewards \(3,\), dones \(3, 1\)"):
        discounted_returns(np.ones(3), np.zeros((3, 1)), 0.5)
    with pytest.raises(ValueError, match="Expected one shape"):
        discounted_returns(1, 0, 0.5)


def test_docstring_example():
    assert doctest.testmod(returns) == (0, 1)

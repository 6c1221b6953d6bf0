import jax
import numpy as np
import pytest

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.errors import InputError

envs = pytest.importorskip("brax.envs")


def test_the_pendulum_moves_as_in_brax_and_a_fall_is_no_time_limit():
    params = {"backend": "spring"}  # The quickest to compile.
    env = make_env(EnvConfig(id="brax:inverted_pendulum", params=params))
    assert (env.limit, env.spaces.actions.high.tolist()) == (1000, [1])
    key, push = jax.random.key(0, impl="threefry2x32"), np.ones(1, np.float32)
    state, percept = env.reset(key, {})
    other = env.reset(jax.random.key(1, impl="threefry2x32"), {})[1]
    assert (percept.observation != other.observation).any()
    own_step = jax.jit(envs.get_environment("inverted_pendulum", **params).step)
    for length in range(1, 50):
        expected, outcome = own_step(state, push), env.step(key, state, push, np.int32(length), {})
        np.testing.assert_allclose(outcome.percept.observation, expected.obs, atol=1e-4)
        assert (outcome.reward, outcome.terminated, outcome.truncated) == (1, expected.done, False)
        if outcome.terminated:
            break
        state = outcome.state
    assert outcome.terminated


def test_episode_length_is_a_time_limit():
    env = make_env(EnvConfig(id="brax:fast", params={"episode_length": 2}))
    key, idle = jax.random.key(0, impl="threefry2x32"), np.zeros(1, np.float32)
    state, _ = env.reset(key, {})
    ends = [env.step(key, state, idle, np.int32(length), {}).truncated for length in (1, 2)]
    assert ends == [False, True]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"id": "brax:hoper"}, "Did you mean 'hopper'"),
        ({"id": "brax:inverted_pendulum", "params": {"mass": 2}}, "env.params: .*mass"),
        ({"id": "brax:fast", "params": {"episode_length": 0}}, "episode_length"),
    ],
)
def test_bad_input_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        make_env(EnvConfig(**keys))

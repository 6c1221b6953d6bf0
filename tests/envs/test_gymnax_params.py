import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from numpy.testing import assert_allclose

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.jax.params import Found, checked_overrides
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError
from tests.envs.jax_envs import Corridor, Params


def make(env_id, **params):
    return make_env(EnvConfig(id=env_id, params=params))


@pytest.mark.parametrize("params", [{}, {"masscart": 3}, {"masspole": 0.5, "length": 1.5}])
def test_cartpoles_masses_take_effect_as_in_gymnasium(params):
    env, key = make("CartPole-v1", **params), jax.random.key(0)

    @jax.jit
    def push(numbers):
        state, view = env.reset_one(key, numbers)
        return view, env.step_one(key, state, np.int32(1), np.int32(1), numbers).view

    before, after = push(env.traced_params)
    reference = gymnasium.make("CartPole-v1").unwrapped
    vars(reference).update(params, state=np.array(before.observation))
    reference.total_mass = reference.masscart + reference.masspole
    reference.polemass_length = reference.masspole * reference.length
    assert_allclose(after.observation, reference.step(1)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("env_id", "name"),
    [
        ("Acrobot-v1", "link_length_2"),
        ("Asterix-MinAtar", "shot_cool_down"),
        ("Seaquest-MinAtar", "ramp_interval"),
    ],
)
def test_a_parameter_that_nothing_reads_is_refused(env_id, name):
    with pytest.raises(InputError, match=f"env.params.{name}: the environment never reads"):
        make(env_id, **{name: 3})


def test_a_mass_that_the_total_overrules_is_refused():
    with pytest.raises(InputError, match="masscart: the environment never reads"):
        make("CartPole-v1", masscart=3, total_mass=2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"gravty": 1}, "gravty: the environment has no such parameter.*gravity"),
        ({"gravity": "strong"}, "gravity: expected a number"),
        ({"gravity": True}, "gravity: expected a number"),
        ({"gravity": None}, "gravity: expected a number"),
        ({"gravity": [1, 2]}, "gravity: expected a number"),
        ({"gravity": float("nan")}, "gravity: expected a number"),
        ({"gravity": 1e60}, "gravity: expected a number"),
        ({"max_steps_in_episode": 2.5}, "expected a whole number"),
        ({"max_steps_in_episode": 0}, "must be from 1"),
        ({"max_steps_in_episode": 2**31}, "must be from 1"),
    ],
)
def test_wrong_values_are_refused(params, message):
    with pytest.raises(InputError, match=message):
        make("CartPole-v1", **params)


def test_numbers_are_read_as_people_write_them():
    env = make("CartPole-v1", gravity="1e1", force_mag=5, max_steps_in_episode=1e2)
    assert (env.traced_params, env.limit) == ({"gravity": 10, "force_mag": 5}, 100)


def test_a_parameter_that_bounds_the_actions_is_not_shared_across_a_sweep():
    env = make("Pendulum-v1", max_torque=3.0, g=5.0)
    assert env.traced_params == {"g": 5.0}
    assert env.spaces.actions.high.tolist() == [3.0]


@struct.dataclass
class ShopParams(Params):
    demand: float = 1.0
    prices: tuple[int, ...] = (1, 2)
    spare: tuple[int, ...] = (1, 2)


class Shop(Corridor):
    """Reads `demand` and `prices` in Python, and `goal` in JAX."""

    default_params = ShopParams()

    def step_env(self, key, state, action, params):
        seen, state, _, done, info = super().step_env(key, state, action, params)
        return seen, state, jnp.float32(np.sqrt(params.demand) * max(params.prices)), done, info


def test_parameters_that_are_read_in_python_can_be_changed():
    env = make_env(EnvConfig(params={"demand": 9, "prices": [5, 4], "goal": 2}), Shop)
    state, _ = env.reset_one(key := jax.random.key(0), env.traced_params)
    assert env.step_one(key, state, np.int32(0), np.int32(1), env.traced_params).reward == 3 * 5
    assert env.traced_params == {"goal": 2}


@pytest.mark.parametrize(
    ("given", "params", "message"),
    [
        (Shop, {"prices": [1.5, 2]}, r"list of shape \[2\], each a whole number"),
        (Shop, {"spare": [3, 4]}, "spare: the environment never reads"),
        ((Shop(), {"goal": 1}), {"goal": 2}, "must be a dataclass to be changed, and is a dict"),
    ],
)
def test_wrong_changes_to_a_users_parameters_are_refused(given, params, message):
    with pytest.raises(InputError, match=message):
        make_env(EnvConfig(params=params), given)


def test_params_reach_the_constructor_too():
    assert make("DeepSea-bsuite", size=5).spaces.observation.shape == (5, 5)
    env = make("Breakout-MinAtar", use_minimal_action_set=False, max_steps_in_episode=7)
    assert (env.spaces.actions.size, env.limit) == (6, 7)
    with pytest.raises(InputError, match=r"env\.params\.sise: .* Did you mean 'size'"):
        make("DeepSea-bsuite", sise=5)


def test_a_field_goes_to_the_parameters_and_the_rest_to_a_users_function():
    class Wide(Corridor):
        def __init__(self, width=2):
            self.action_space = lambda params: gymnasium.spaces.Discrete(width)

    for given in (Wide, lambda **keywords: Wide(**keywords)):
        params = {"goal": 2.5} | ({"width": 5} if given is Wide else {})
        env = make_env(EnvConfig(params=params), given)
        assert (env.traced_params, env.spaces.actions.size) == (
            {"goal": 2.5},
            params.get("width", 2),
        )


def test_only_a_field_that_holds_a_number_reads_quoted_text_as_one():
    @struct.dataclass
    class Labelled(Params):
        gain: float = 1.0
        lit: tuple = (False, False)
        dataset: str = struct.field(pytree_node=False, default="latest")

    fields = {"gain": "1e3", "lit": ["true", "false"], "dataset": "2024.10"}
    found = checked_overrides(Found(Corridor(), Labelled(), fields))
    assert found == {"gain": 1000, "lit": (True, False), "dataset": "2024.10"}

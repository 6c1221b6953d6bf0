import sys
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from gymnax.environments.environment import Environment, EnvParams
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import (
    FlattenObservationWrapper,
    GymnaxWrapper,
    LogWrapper,
    StickyActionWrapper,
)

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError
from tests.envs.jax_envs import (
    Branching,
    Cornered,
    Corridor,
    Counting,
    Growing,
    LikeCraftax,
    Older,
    Params,
)

KEY = jax.random.key(0, impl="threefry2x32")


def play(given, actions, **keys):
    """The outcomes up to the episode's end."""
    env = make_env(EnvConfig(id="given:env", **keys), given)
    (state, _), outcomes = env.reset_one(KEY, env.traced_params), []
    for length, action in enumerate(actions, 1):
        outcome = env.step_one(KEY, state, np.int32(action), np.int32(length), env.traced_params)
        state, outcomes = outcome.state, [*outcomes, outcome]
        if outcome.terminated or outcome.truncated:
            break
    return outcomes


def ending(given, actions, **keys):
    """Length, how it ended, and the whole part of the final observation."""
    *earlier, last = play(given, actions, **keys)
    how = {(True, False): "terminated", (False, True): "truncated"}
    flags = bool(last.terminated), bool(last.truncated)
    return len(earlier) + 1, how.get(flags), int(np.asarray(last.view.observation)[0])


@pytest.mark.parametrize(
    "given",
    [
        Corridor,
        lambda: LogWrapper(FlattenObservationWrapper(StickyActionWrapper(Corridor()))),
        (LegacyStepAPIWrapper(Corridor()), Params()),
        LikeCraftax(),
    ],
    ids=["class", "function", "pair", "instance"],
)
def test_time_limits_are_told_from_termination(given):
    assert ending(given, [1, 1, 1, 1]) == (3, "terminated", 3)
    assert ending(given, [1, 0, 0, 1, 1]) == (4, "truncated", 2)
    assert ending(given, [1, 1, 1], time_limit=2) == (2, "truncated", 2)


@pytest.mark.parametrize("given", [Corridor(), LegacyStepAPIWrapper(Corridor())])
def test_termination_wins_on_the_last_step(given):
    assert ending(given, [0, 1, 1, 1]) == (4, "terminated", 3)


def test_nothing_is_bootstrapped_from_a_final_observation_that_is_hidden():
    assert ending(Older, [1, 0, 0, 1])[:2] == (4, "terminated")
    assert ending(Older, [1, 1, 1], time_limit=2) == (2, "truncated", 2)


def test_an_environments_own_truncation_rule_holds_whatever_its_parameters():
    class Tiring(Corridor):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, Params())

        def is_truncated(self, state, params):
            return state.place >= 2

    assert ending((Tiring(), None), [1, 0, 1, 1]) == (3, "truncated", 2)


class Drifting(Corridor):
    """Starts from integers that become floats one after the other, and keeps a key."""

    default_params = None

    def reset_env(self, key, params):
        return jnp.zeros(2), {"place": 0, "speed": 0, "key": key}

    def step_env(self, key, state, action, params):
        key, draw = jax.random.split(state["key"])
        state = {"place": state["place"] + state["speed"], "speed": state["speed"] + 0.25}
        seen = jnp.array([state["place"], jax.random.uniform(draw)])
        return seen, state | {"key": key}, 0, False, {}


def test_dtypes_widen_and_keys_in_the_state_are_kept_as_plain_arrays():
    outcomes = play(Drifting, [0, 0, 0])
    places, draws = np.array([outcome.view.observation for outcome in outcomes]).T
    assert places.tolist() == [0, 0.25, 0.75]
    assert len(set(draws)) == 3
    assert np.asarray(outcomes[-1].state["key"]).dtype == np.uint32


def test_a_wrapper_hides_neither_a_mask_nor_what_is_known_of_a_built_in():
    masks = [outcome.view.mask.tolist() for outcome in play(LogWrapper(Cornered()), [0, 0])]
    assert masks == [[False, False], [True, True]]
    bandit = LogWrapper(gymnax.make("BernoulliBandit-misc")[0])
    assert make_env(EnvConfig(), bandit).horizon_is_task


def test_a_module_in_the_current_folder_is_found_and_takes_parameters(tmp_path, monkeypatch):
    (tmp_path / "users_own_env.py").write_text("from tests.envs.jax_envs import Corridor as Mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    env = make_env(EnvConfig(id="users_own_env:Mine", params={"max_steps_in_episode": 9}))
    assert env.limit == 9


def test_an_integer_observation_needs_no_declared_space():
    class Undeclared(Counting):
        observation_space = Environment.observation_space

    assert make_env(EnvConfig(), Counting).spaces.encode(np.int32(2)).tolist() == [0, 0, 1, 0, 0]
    assert make_env(EnvConfig(), Undeclared).spaces.encode(np.int32(2)).tolist() == [2]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (Growing, r"shape \(\) after reset is \(2,\)"),
        (Branching, r"jax_envs.py, line \d+"),
        (Environment, "action_space is not defined"),
    ],
)
def test_a_faulty_environment_is_refused_with_a_pointer(given, cause):
    with pytest.raises(InputError, match=f"{cause}.*check-env"):
        make_env(EnvConfig(), given)


@struct.dataclass
class Limited:
    max_steps_in_episode: int = 3


class OwnEnding:
    """The older interface, whose `done` is all that ends an episode."""

    def __init__(self, params, ends):
        self.default_params, self._ends = params, ends

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step_env(self, key, clock, action, params):
        return jnp.zeros(1), clock + 1, 1.0, self._ends(clock + 1, params.max_steps_in_episode), {}


@pytest.mark.parametrize(
    ("params", "ends", "expected", "warns"),
    [
        (EnvParams(), lambda time, limit: time >= 6, (6, "terminated"), False),
        (EnvParams(), lambda time, limit: time >= 2, (2, "terminated"), False),
        (Limited(), lambda time, limit: time >= 6, (6, "terminated"), True),
        (Limited(), lambda time, limit: time > limit, (4, "truncated"), False),
        (Limited(), lambda time, limit: time / 3 >= limit, (9, "terminated"), True),
    ],
)
def test_episodes_are_as_long_as_in_the_environments_own_step(params, ends, expected, warns):
    assert ending(OwnEnding(params, ends), [0] * 12)[:2] == expected
    assert bool(make_env(EnvConfig(), OwnEnding(params, ends)).warnings) == warns


def test_an_inherited_limit_that_gymnax_enforces_is_pointed_out():
    class Forgetful(Corridor):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, Params())

    env = make_env(EnvConfig(), (Forgetful(), EnvParams()))
    assert env.limit == 1 and "inherit max_steps_in_episode = 1" in env.warnings[0]


def test_a_mask_is_found_by_its_usual_names_and_any_other_is_pointed_out():
    class Seen(NamedTuple):
        place: jax.Array
        action_mask: jax.Array

    class InATuple(Corridor):
        def see(self, state):
            return Seen(super().see(state), jnp.array([True, False]))

    class Plural(Corridor):
        def action_masks(self, state, params):
            return jnp.array([True, False])

    class InInfo(Corridor):
        def step_env(self, *given):
            return *super().step_env(*given)[:4], {"action_mask": jnp.ones(2)}

    for kind in (InATuple, Plural):
        assert play(kind, [0])[0].view.mask.tolist() == [True, False]
    (warning,) = make_env(EnvConfig(), InInfo).warnings
    assert "`action_mask`" in warning and "action_mask(state, params)" in warning


def test_a_wrapper_with_running_statistics_is_refused():
    class NormalizeReward(GymnaxWrapper):
        def reset(self, key, params):
            seen, state = self._env.reset(key, params)
            return seen, {"inner": state, "count": 0}

        def step(self, key, state, action, params):
            seen, inner, *rest = self._env.step(key, state["inner"], action, params)
            return seen, {"inner": inner, "count": state["count"] + 1}, *rest

    with pytest.raises(InputError, match=r"set normalize\.rewards to true"):
        make_env(EnvConfig(), NormalizeReward(Corridor()))

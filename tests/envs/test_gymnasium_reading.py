"""Gymnasium environments as people write them: read as they are meant, or refused by name."""

import functools
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from jaxrl.config.schema import Convention, EncodingConfig, EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError, TrainingError

ONE = spaces.Box(0, 100, (1,))


class Scripted(gymnasium.Env):
    """Returns what it is given from its fourth step on, which is after jaxrl's first look."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=ONE, **late):
        self.observation_space, self.late = space, late

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.outcome()[::4]

    def step(self, action):
        self.time += 1
        return self.outcome()

    def outcome(self):
        self.observation_space.seed(0)
        sound = {"seen": self.observation_space.sample(), "reward": 1.0, "terminated": False}
        sound |= {"truncated": False, "info": self.late.get("always", {})}
        return tuple(self.late.get(k, x) if self.time > 3 else x for k, x in sound.items())


def adapted(given, **keys):
    return make_env(EnvConfig(workers=0, **keys), given)


def records(env, ticks=4, info=(), observers=1):
    with closing(env.pool(observers, info)) as pool:
        pool.start(0, np.arange(observers), restarts=True)
        return [pool.step(0, [np.zeros(observers, "i4")]) for _ in range(ticks)][-1]


@pytest.mark.parametrize(
    ("space", "seen", "expected"),
    [
        (ONE, 7, [7]),
        (ONE, [[7.5]], [7.5]),
        (spaces.Box(0, 9, (2,)), (1, np.float64(2)), [1, 2]),
        (spaces.Box(0, 9, (2, 2, 1), "u1"), np.eye(2), [[[1], [0]], [[0], [1]]]),
        (spaces.Discrete(3, start=5), np.array([6.0]), 6),
        (spaces.Box(0, 2**62, (1,), "i8"), np.array([2**40]), [2**40]),
    ],
)
def test_an_observation_whose_meaning_is_plain_is_taken(space, seen, expected):
    env = adapted(functools.partial(Scripted, space, seen=seen))
    assert env.view(records(env)["next"]).observation[0].tolist() == expected


@pytest.mark.parametrize("reward", [2, np.array([2.0]), [[2]], np.float16(2)])
def test_a_reward_and_flags_are_taken_in_any_brackets(reward):
    (last,) = records(adapted(lambda: Scripted(reward=reward, terminated=np.array([1]))))
    assert (last["reward"], last["terminated"], last["done"]) == (2, True, True)


MASKED = {"action_mask": [1, 0, 1]}


@pytest.mark.parametrize(
    ("space", "late", "message"),
    [
        (spaces.Box(0, 9, (3,)), {"seen": 4}, r"observation 4 .*Box\(0.0, 9.0, \(3,\).*is \(\)"),
        (spaces.Box(0, 9, (2, 3)), {"seen": np.ones((3, 2))}, r"is \(3, 2\), not \(2, 3\)"),
        (spaces.Box(0, 255, (1,), "u1"), {"seen": np.array([300])}, "300 is not a whole number in"),
        (spaces.Box(0, 9, (1,), "i8"), {"seen": np.array([2**32])}, "4294967296 is not a whole"),
        (spaces.Box(0, 9, (1,), "i4"), {"seen": [0.5]}, "0.5 is not a whole number"),
        (spaces.Discrete(3, start=1), {"seen": 0}, r"observation 0 .*Discrete.*not from 1 to 3"),
        (spaces.Discrete(3), {"seen": 3, "truncated": True}, "not from 0 to 2"),
        (spaces.Dict(a=ONE), {"seen": {"b": 1}}, r"no observation\['a'\]"),
        (ONE, {"seen": None}, "observation None .* not an array of numbers"),
        (ONE, {"reward": np.ones(2)}, r"reward must be one number, and is \[1. 1.\]"),
        (ONE, {"reward": None}, "reward must be one number, and is None"),
        (ONE, {"always": MASKED, "info": {}}, "has an action_mask at first, and later has none"),
        (ONE, {"always": MASKED, "info": {"action_mask": [0, -np.inf, 0]}}, "-inf is not true or"),
        (ONE, {"always": MASKED, "info": {"action_mask": [2]}}, r"mask \[2\] does not fit"),
    ],
)
def test_anything_else_is_named_with_its_space(space, late, message):
    with pytest.raises(TrainingError, match=message):
        records(adapted(lambda: Scripted(space, **late)))


def test_a_terminated_episode_may_end_outside_its_categories():
    assert records(adapted(lambda: Scripted(spaces.Discrete(3), seen=3, terminated=True)))["done"]


class Doors(Scripted):
    def action_masks(self):
        return np.arange(3) != self.time % 3


class Attribute(Scripted):
    action_mask = property(Doors.action_masks)


@pytest.mark.parametrize(
    "given",
    [
        Doors,
        lambda: wrappers.TimeLimit(Doors(), 9),
        Attribute,
        lambda: Scripted(always={"action_masks": [1, 0, 1]}),
    ],
)
def test_a_mask_is_found_wherever_it_is_usually_put(given):
    env = adapted(given)
    assert env.view(records(env)["now"]).mask.tolist() == [[True, False, True]]
    assert (
        make_env(
            EnvConfig(), given, EncodingConfig(conventions=[Convention.ONE_MASK_NAME])
        ).spaces.mask
        is None
    )


def test_a_mask_that_cannot_be_followed_is_pointed_out():
    class Late(Scripted):
        def step(self, action):
            return *super().step(action)[:4], MASKED

    with pytest.raises(InputError, match="the reset's does not"):
        adapted(Late)
    (warning,) = adapted(lambda: Scripted(always={"legal_actions": [0]})).warnings
    assert "`legal_actions`" in warning and "action_masks()" in warning


def test_info_may_be_nested_or_come_only_at_the_end(capsys):
    info = {"is_success": np.array([True]), "costs": {"fuel": 2.5}, "text": "7"}
    env = adapted(lambda: Scripted(info=info, terminated=True))
    assert list(env.info_shapes) == ["is_success", "costs/fuel"]
    names = ["is_success", "costs/fuel", "costs.fuel"]
    env.check_info(names)
    assert records(env, info=names)["info"].tolist() == [(1, 2.5, 2.5)]
    assert np.isnan(records(env, 5, names)["info"].tolist()).all()
    for name, message in {"is_sucess": "Did you mean 'is_success'", "text": "not a single"}.items():
        with pytest.raises(InputError, match=message):
            env.check_info([name])
    assert not capsys.readouterr().err
    env.check_info(["jackpot"])
    assert "random play met no 'jackpot'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Observation", "Reward"])
def test_a_wrapper_with_running_statistics_is_refused(name):
    with pytest.raises(InputError, match=f"set normalize.{name.lower()}s to true"):
        adapted(Scripted, wrappers=[f"gymnasium.wrappers:Normalize{name}"])


def test_wrappers_apply_in_order_and_the_time_limit_counts_the_agents_steps():
    skip = {"gymnasium.wrappers:MaxAndSkipObservation": {"skip": 3}}
    stack = {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}
    env = adapted(Scripted, wrappers=[skip, stack], time_limit=2)
    assert env.spaces.observation.shape == (2, 1)
    assert [records(env, n)[["reward", "done"]].item() for n in (1, 2)] == [(3, False), (3, True)]


class Consumer(Scripted):
    def __init__(self, settings):
        super().__init__(reward=settings.pop("wage", 1.0))


@pytest.mark.parametrize("given", [Consumer, lambda settings: Consumer(settings)])
def test_each_observer_gets_its_own_copy_of_the_arguments(given):
    config = EnvConfig(workers=0, params={"settings": {"wage": 7.0}, "max_episode_steps": 4})
    last = records(make_env(config, given), observers=3)
    assert last["reward"].tolist() == [7] * 3 and last["done"].all()
    assert config.params["settings"] == {"wage": 7}


def test_an_instance_is_copied_as_it_is_or_refused():
    instance = Scripted()
    instance.late["reward"] = 5.0
    env = adapted(instance)
    assert records(env, observers=2)["reward"].tolist() == [5, 5]
    assert not env.warnings and not hasattr(instance, "time")
    with pytest.raises(InputError, match="returns the same instance"):
        records(adapted(lambda: instance), observers=2)
    with pytest.raises(InputError, match=r"env\.params\.size: an instance"):
        adapted(instance, params={"size": 1})
    instance.lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be copied .* Pass its class"):
        adapted(instance)


def test_text_is_left_out_only_if_it_tells_nothing():
    class Mission(Scripted):
        def outcome(self):
            order = self.np_random.choice(self.late["orders"])
            return {"level": np.ones(1, "f4"), "mission": order}, 0.0, False, False, {}

    space = spaces.Dict(level=ONE, mission=spaces.Text(9))
    assert adapted(lambda: Mission(space, orders=["go"])).spaces.left_out == ("mission",)
    with pytest.raises(InputError, match="'mission' is text that differs"):
        adapted(lambda: Mission(space, orders=["left", "right"]))

"""Copies of an environment: each is what the user gave, and each draws numbers of its own."""

import itertools
import random
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from gymnasium.utils import EzPickle

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError


class Base(gymnasium.Env):
    """Episodes of two steps, each of which pays `draw()`."""

    observation_space = spaces.Box(-9, 9, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(seed)
        return np.zeros(1, "f4"), {}

    def begin(self, seed):
        pass

    def step(self, action):
        self.time += 1
        return np.zeros(1, "f4"), float(self.draw()), self.time == 2, False, {}


def rewards(given, seeds=(5, 6, 7), workers=0):
    """Of three episodes, as [observer, time]."""
    with closing(make_env(EnvConfig(workers=workers), given).pool(len(seeds))) as pool:
        pool.start(0, np.array(seeds), restarts=True)
        ticks = [pool.step(0, [np.zeros(len(seeds), "i4")])["reward"] for _ in range(6)]
    return np.array(ticks).T.tolist()


def by_hand(env, seed):
    env.reset(seed=seed)
    paid = []
    for _ in range(6):
        _, reward, terminated, truncated, _ = env.step(0)
        paid.append(float(np.float32(reward)))
        if terminated or truncated:
            env.reset()
    return paid


class Engine:
    """Cannot be pickled, as a simulator cannot."""

    def __init__(self, env):
        self.env, self.lock, self.drag = env, threading.Lock(), 1.0

    def force(self):
        return self.env.gravity * self.drag


DEFAULTS = {"wind": 0.0}


class Sim(Base, EzPickle):
    def __init__(self, gravity=9.8):
        EzPickle.__init__(self, gravity)
        self.gravity, self.engine, self.weather = gravity, Engine(self), DEFAULTS
        self.masses = np.ones(3)
        self.last_mass, self.started = self.masses[-1:], False

    def begin(self, seed):
        if not self.started:
            self.started, self.body = True, threading.Lock()

    def bonus(self):
        return 0

    def draw(self):
        with self.body:
            return self.engine.force() + self.last_mass[0] + self.weather["wind"] + self.bonus()


CHANGES = {
    "none": lambda env: None,
    "number": lambda env: setattr(env, "gravity", 1.6),
    "helper": lambda env: setattr(env.engine, "drag", 3.0),
    "array with a view": lambda env: env.masses.fill(4),
    "shared default": lambda env: setattr(env, "weather", {"wind": 2.0}),
    "method": lambda env: setattr(env, "bonus", lambda: 100 * env.time),
}


@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_rebuilt_instance_keeps_its_changes(change, used):
    env = gymnasium.wrappers.TimeLimit(Sim(3.7), 9)
    if used:
        by_hand(env, 0)
    CHANGES[change](env.unwrapped)
    found = rewards(env)
    assert env.unwrapped.started == used and DEFAULTS == {"wind": 0}
    assert found == [by_hand(env, 0)] * 3
    assert (found[0] == by_hand(Sim(3.7), 0)) == (change == "none")


@pytest.mark.slow
def test_changes_reach_a_worker(monkeypatch):
    env = Sim()
    monkeypatch.setitem(env.weather, "wind", 5.0)
    env.gravity = 1.6
    assert rewards(env, workers=1) == [by_hand(env, 0)] * 3


def test_a_class_that_pickles_in_its_own_way_keeps_its_changes():
    class Forgetful(Base):
        wage = 1.0

        def __reduce__(self):
            return Forgetful, ()

        def draw(self):
            return self.wage

    env = Forgetful()
    env.wage = 7.0
    assert rewards(env) == [[7] * 6] * 3


class Connected(Base, EzPickle):
    clients = itertools.count()

    def __init__(self):
        EzPickle.__init__(self)
        self.client_id, self.side = next(self.clients), random.randrange(2)

    def draw(self):
        return 2 * self.client_id + self.side


def test_copies_keep_their_own_handles_and_take_what_the_constructor_drew():
    env = Connected()
    client, side = np.divmod(np.array(rewards(env, range(20)))[:, 0], 2)
    assert len(set(client)) == 20 and set(side) == {env.side}


def test_a_change_that_cannot_be_copied_is_refused_by_name():
    env = Sim()
    env.engine.motor = Engine(env)
    with pytest.raises(InputError, match=r"lack the change to its engine\.motor .* a function"):
        make_env(EnvConfig(), env)


@pytest.mark.slow
@pytest.mark.parametrize("used", [False, True], ids=["new", "used"])
@pytest.mark.parametrize(
    ("package", "name", "change"),
    [
        ("mujoco", "Hopper-v5", lambda env: env.model.opt.gravity.__setitem__(2, -1.6)),
        ("Box2D", "BipedalWalker-v3", lambda env: setattr(env.world, "gravity", (0, -1.6))),
        ("Box2D", "LunarLanderContinuous-v3", lambda env: setattr(env, "gravity", -1.6)),
    ],
)
@pytest.mark.filterwarnings("ignore:builtin type")
def test_real_simulators_keep_their_gravity(package, name, change, used):
    def last(env):
        env.reset(seed=1)
        return [env.step(np.zeros(env.action_space.shape, "f4"))[0] for _ in range(5)][-1].tolist()

    pytest.importorskip(package)
    env = gymnasium.make(name)
    if used:
        last(env)
    change(env.unwrapped)
    copy = make_env(EnvConfig(), env).recipe.make()
    assert last(copy) == last(env) != last(gymnasium.make(name))


MODULE_DICE = np.random.default_rng(0)


class Market:
    __slots__ = ("dice",)

    def __init__(self):
        self.dice = [{"demand": np.random.RandomState(0)}]


def kind(draw, make=lambda env: None, begin=lambda env, seed: None, **members):
    def __init__(env):
        env.own = make(env)

    return type("Shop", (Base,), {"__init__": __init__, "draw": draw, "begin": begin, **members})


def own_draw(env):
    return env.own.random()


def make_once(env, seed=None):
    env.own = env.own or np.random.default_rng(0)
    return env.own


class Noisy(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.dice = random.Random(0)

    def reward(self, reward):
        return self.dice.gauss()


class Deaf(Base):
    def __init__(self):
        self.np_random = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def draw(self):
        return self.np_random.random()


RANDOM = {
    "Generator": kind(own_draw, lambda env: np.random.default_rng(0)),
    "from entropy": kind(own_draw, lambda env: np.random.default_rng()),
    "instance": kind(own_draw, lambda env: random.Random(0))(),
    "helper": kind(lambda env: env.own.dice[0]["demand"].normal(), lambda env: Market()),
    "wrapper": lambda: Noisy(kind(lambda env: 0)()),
    "method": kind(lambda env: env.own(), lambda env: np.random.default_rng(0).normal),
    "spawned": kind(lambda env: env.own.spawn(1)[0].random(), lambda env: np.random.default_rng(0)),
    "class": kind(lambda env: type(env).dice.random(), dice=np.random.default_rng(0)),
    "module": kind(lambda env: MODULE_DICE.random()),
    "np.random": kind(lambda env: np.random.normal()),
    "random": kind(lambda env: random.random()),
    "scipy": kind(lambda env: env.own.rvs(), lambda env: scipy.stats.norm()),
    "space": kind(lambda env: env.observation_space.sample()[0]),
    "made in a reset": kind(own_draw, begin=make_once),
    "made in a step": kind(lambda env: make_once(env).random()),
    "each reset": kind(own_draw, begin=lambda env, s: setattr(env, "own", random.Random(s))),
    "default seed": kind(own_draw, begin=lambda env, s: setattr(env, "own", random.Random(s or 0))),
    "np_random unseeded": Deaf,
}


@pytest.mark.parametrize("name", RANDOM)
def test_an_observers_numbers_are_its_own_and_follow_from_its_seed(name):
    found = rewards(RANDOM[name])
    assert len(np.unique(found)) == 18
    assert rewards(RANDOM[name], seeds=(7, 5)) == [found[2], found[0]]


@pytest.mark.slow
def test_workers_change_nothing_and_the_process_keeps_its_own_generators():
    def draw(env):
        return MODULE_DICE.random() + random.random() + np.random.rand() + env.own.random()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    shop = kind(draw, lambda env: random.Random(0))
    assert rewards(shop, workers=2) == rewards(shop)
    with closing(make_env(EnvConfig(workers=0), shop).pool(1)) as pool:
        before = states()
        pool.start(0, np.ones(1, int), restarts=True)
        pool.step(0, [np.zeros(1, "i4")])
        assert states() == before


def test_a_maze_from_the_constructor_and_np_random_are_left_as_they_are():
    class Maze(Base):
        def __init__(self):
            self.dice = np.random.default_rng(3)
            self.walls = self.dice.random()

        def draw(self):
            return self.walls + self.np_random.random()

    assert rewards(Maze) == [by_hand(Maze(), seed) for seed in (5, 6, 7)]

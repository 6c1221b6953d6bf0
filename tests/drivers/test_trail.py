"""Resuming Gymnasium's episodes: a stopped run ends as one never stopped, or says it cannot."""

import itertools
import random
from collections import deque
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.config.schema import EnvConfig
from jaxrl.drivers.host.trail import Trail, from_stored
from jaxrl.envs.host import replay
from jaxrl.envs.host.replay import Replay
from jaxrl.envs.registry import make_env
from tests.small_runs import PPO, REINFORCE, SMALL, assert_identical


class Curriculum:
    def __init__(self):
        self.level, self.recent = 0, deque(maxlen=3)


class School(gymnasium.Env):
    """It carries a level, results and visits from one episode to the next, and has its own dice."""

    observation_space = spaces.Box(-99, 99, (1,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, lengths=(3, 40)):
        self.lengths, self.dice = lengths, random.Random(0)
        self.course, self.visits, self.place = Curriculum(), np.zeros(2), 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.course.level += 1
        self.course.recent.append(self.place)
        self.left, self.place = self.np_random.choice(self.lengths), 0.0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.left -= 1
        self.place = 0.9 * self.place + float(action[0]) + self.dice.random()
        self.visits[int(action[1] > 0)] += 1
        reward = self.course.level + sum(self.course.recent) + self.visits[0] / 100
        return np.array([self.place], "f4"), reward, bool(self.left == 0), False, {}


def stop_and_go_on(make, ticks):
    """What is stored after `ticks`, whose replay failed, and the rewards of 50 more ticks."""
    env, seeds = make_env(EnvConfig(workers=0), make), np.array([3, 4])
    actions = np.random.default_rng(0).uniform(-1, 1, (ticks + 50, 2, 2)).astype("f4")
    with closing(env.pool(2)) as pool:
        pool.start(0, seeds, restarts=True, traced=True)
        trail = Trail([Replay(3), Replay(4)], env.recipe.action, 0, None)
        for update, action in enumerate(actions[:ticks]):
            trail.forget_before(update)
            trail.add((records := pool.step(0, [action]))[None])
            trail.mark(update + 1, records, None, pool.new_anchors(0))
        stored = trail.stored(ticks)
    with closing(env.pool(2)) as pool:
        _, failed = pool.restore(0, from_stored(stored, 2, None)[0], seeds, restarts=True)
        paid = [pool.step(0, [action])["reward"][0] for action in actions[ticks:]]
    own, expected = env.recipe.make(), []
    own.reset(seed=3)
    for action in actions[:, 0]:
        _, reward, done, _, _ = own.step(action)
        expected.append(np.float32(reward))
        if done:
            own.reset()
    return stored, failed.tolist(), paid == expected[ticks:]


@pytest.mark.parametrize("ticks", [1, 100, 1500])
@pytest.mark.parametrize("lengths", [(3, 40), (1,), (-1,)], ids=["mixed", "bandit", "endless"])
def test_a_replay_leads_to_where_a_plain_loop_is_and_stays_short(lengths, ticks, monkeypatch):
    monkeypatch.setattr(replay, "_LONGEST_REPLAY", 400)
    stored, failed, is_same = stop_and_go_on(lambda: School(lengths), ticks)
    assert failed == [False, False] and is_same
    assert len(stored["actions"]) <= 2 * 8 * (400 + 256)


def test_state_that_no_anchor_holds_is_noticed_in_rewards_alone():
    class Hidden(gymnasium.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.steps = itertools.count()

        def reward(self, reward):
            return next(self.steps)

    assert stop_and_go_on(lambda: Hidden(School()), 900)[1] == [True, True]


FUSE = []


class Fused(gymnasium.Wrapper):
    def step(self, action):
        if FUSE and not FUSE.pop():
            raise RuntimeError("the fuse blew")
        return self.env.step(action)


def wrapped():
    env = gymnasium.wrappers.RecordEpisodeStatistics(School())
    return Fused(gymnasium.wrappers.FrameStackObservation(env, 3))


GRU = {"network": {"kind": "gru", "hidden": [8], "memory": 4}}
SAC = {"name": "sac", "buffer_size": 500, "batch_size": 8, "learning_starts": 64, "n_step": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [PPO | GRU | {"normalize": {"rewards": True}}, SMALL | {"algorithm": SAC}],
    ids=["memory", "buffer"],
)
def test_a_run_that_fails_in_mid_rollout_or_stops_ends_as_one_that_did_not(config, tmp_path):
    def fit(folder, steps, workers):
        keys = {"total_steps": steps, "env.workers": workers, "algorithm.schedule": "constant"}
        return jaxrl.fit(config, keys, env=wrapped, run_dir=tmp_path / folder, resume=True)

    whole = fit("whole", 4096, 0)
    FUSE[:] = [False, *[True] * 3333]
    with pytest.raises(jaxrl.TrainingError, match="the fuse blew"):
        fit("parts", 4096, 0)
    assert 0 < jaxrl.load_run(tmp_path / "parts").summary["steps"] < 3333
    parts = fit("parts", 4096, 2)
    assert_identical(whole, parts)
    assert parts.summary["dropped_episodes"] == 0


def test_whole_episodes_resume_at_their_level(tmp_path):
    config = REINFORCE | {"env": {"workers": 0, "time_limit": 40}}
    for folder, steps in (("whole", 900), ("parts", 400), ("parts", 900)):
        keys = {"total_steps": steps}
        run = jaxrl.fit(config, keys, env=School, run_dir=tmp_path / folder, resume=True)
    assert_identical(jaxrl.load_run(tmp_path / "whole"), run)


def test_episodes_that_cannot_be_restored_are_counted_and_the_next_are_whole(tmp_path, capsys):
    outside = itertools.count()

    class Live(School):
        def step(self, action):
            _, _, *rest = super().step(action)
            return np.array([next(outside) / 1000], "f4"), 1.0, *rest

    def fit(steps):
        keys, seen = {"total_steps": steps, "env.workers": 0}, []
        given = {"env": lambda: Live([40]), "run_dir": tmp_path, "on_step": seen.append}
        return jaxrl.fit(PPO, keys, resume=True, **given), seen

    fit(4 * 48)
    run, steps = fit(4 * 96)
    assert capsys.readouterr().err.count("could not be restored") == 1
    assert run.summary["dropped_episodes"] == 4 and [step.index for step in steps[:4]] == [0] * 4
    assert run.episodes["return"].tolist() == run.episodes["length"].tolist() == [40] * 8

"""Vector environments whose episodes are known beforehand."""

import threading
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import TimeLimit

COUNT, LIMIT = 4, 5
NEXT, SAME, DISABLED = AutoresetMode


def natural_length(observer, episode):
    return 1 + (2 * observer + 3 * episode) % 7


def known_episode(observer, episode, limit=LIMIT):
    """Its length, its return and whether it terminated. Step t pays t."""
    length = min(natural_length(observer, episode), limit)
    return length, sum(range(1, length + 1)), length == natural_length(observer, episode)


class Known(gymnasium.Env):
    """It shows its step, its length and the last action. Step t forbids the action t % 3."""

    observation_space, action_space = spaces.Box(-1, 9, (3,)), spaces.Discrete(3)

    def __init__(self, observer=0, mask_in="info"):
        self.observer, self.mask_in = observer, mask_in
        if mask_in == "method":
            self.action_masks = self.allowed
        if mask_in == "observation":
            mask = spaces.MultiBinary(3)
            self.observation_space = spaces.Dict(own=Known.observation_space, action_mask=mask)

    def allowed(self):
        assert self.mask_in != "method" or self.time < self.length
        return np.arange(3) != self.time % 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = 0 if seed is not None else self.episode + 1
        self.time, self.length = 0, natural_length(self.observer, self.episode)
        return self.shown(-1, {"time": 0, "at_reset": 1})

    def step(self, action):
        assert self.allowed()[action] and self.time < self.length
        self.time += 1
        won = self.time == self.length
        info = {"time": self.time} | ({"prize": {"size": 10.0 * self.time}} if won else {})
        seen, info = self.shown(action, info)
        return seen, float(self.time), won, False, info

    def shown(self, action, info):
        seen = np.array([self.time, self.length, action], np.float32)
        if self.mask_in == "observation":
            return {"own": seen, "action_mask": self.allowed().astype(np.int8)}, info
        return seen, info | ({"action_mask": self.allowed()} if self.mask_in == "info" else {})

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)


def limited(observer, limit=LIMIT, **keywords):
    return TimeLimit(Known(observer, **keywords), limit)


def sync(mode=NEXT, kind=SyncVectorEnv, options=(), **keywords):
    makers = [partial(limited, observer, **keywords) for observer in range(COUNT)]
    return kind(makers, copy=False, autoreset_mode=mode, **dict(options))


def in_processes(mode=NEXT, **options):
    return sync(mode, AsyncVectorEnv, options)


class Own(VectorEnv):
    """The same episodes, written with arrays that it reuses. It `claims` a mode, or has none."""

    single_observation_space, single_action_space = Known.observation_space, Known.action_space
    num_envs, max_episode_steps = COUNT, LIMIT

    def __init__(self, mode=NEXT, claims="the truth", pays=1.0):
        self.mode, self.pays = mode, pays
        self.metadata = {"autoreset_mode": mode if claims == "the truth" else claims}
        self.observation_space = batch_space(self.single_observation_space, COUNT)
        self.action_space = batch_space(self.single_action_space, COUNT)
        self.seen, self.episodes = np.zeros((COUNT, 3), np.float32), np.zeros(COUNT, int)
        self.ended = np.zeros(COUNT, bool)

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("reset_mask", np.ones(COUNT, bool))
        self.episodes[rows] = -1 if seed is not None else self.episodes[rows]
        self.begin(rows)
        return self.seen, {}

    def begin(self, rows):
        self.episodes[rows] += 1
        self.seen[rows], self.ended[rows] = (0, 0, -1), False
        self.seen[:, 1] = natural_length(np.arange(COUNT), self.episodes)

    def step(self, actions):
        self.seen[:, 0] += 1
        self.seen[:, 2] = actions
        if self.mode is NEXT:
            self.begin(self.ended.copy())
        time, info = self.seen[:, 0].copy(), {}
        terminated, truncated = time >= self.seen[:, 1], time >= LIMIT
        self.ended = terminated | truncated
        if self.mode is SAME:
            info = {"final_obs": self.seen.copy(), "_final_obs": self.ended.copy()}
            self.begin(self.ended.copy())
        return self.seen, self.pays * time, terminated, truncated, info


def uncopyable(mode=NEXT):
    env = Own(mode)
    env.lock = threading.Lock()
    return env

"""Gymnasium environments, sound and faulty. Importing this registers each under its name."""

import os
import sys

import gymnasium
import numpy as np
from gymnasium import spaces


class Recall(gymnasium.Env):
    """A bit is shown at the start. Naming it on the last step pays 1, and action 2 is forbidden.

    An episode terminates after 2 or 3 steps, or else runs into the time limit of 4.
    """

    observation_space = spaces.Dict(
        cue=spaces.Discrete(3), clock=spaces.Tuple([spaces.Box(0, 9, (2,), np.float64)])
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.length = self.np_random.integers(2), self.np_random.choice([2, 3, 9])
        self.time, self.clock = 0, np.zeros(2)
        return self.see()

    def see(self):
        self.clock[:] = self.time, self.length  # In place, as many environments do.
        observation = {"cue": 2 if self.time else self.bit, "clock": (self.clock,)}
        info = {"action_mask": np.array([1, 1, 0], np.int8), "text": "ignored"}
        return observation, info | {"half_time": self.time / 2 if self.time % 2 else self.time // 2}

    def step(self, action):
        assert action != 2, "a forbidden action"
        assert self.time < min(self.length, 4), "a step after the episode's end"
        self.time += 1
        observation, info = self.see()
        reward = float(self.time == min(self.length, 4) and action == self.bit)
        return observation, reward, self.time == self.length, False, info


class Walk(gymnasium.Env):
    """Pays its action, from -1 to 1, for 2 to 6 steps. Breaks when the file `fuse` says how."""

    observation_space = spaces.Box(-9, 9, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, fuse=None):
        self.fuse = fuse

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.tag = 0, self.draw()
        return self.see(), {}

    def draw(self):
        return self.np_random.random()

    def see(self):
        return np.array([self.tag, self.time], np.float32)

    def reward(self, action):
        return float(action[0])

    def ends(self):
        return self.time >= 2 + int(5 * self.tag)

    def step(self, action):
        assert self.action_space.contains(action)
        if self.fuse and os.path.exists(self.fuse):  # noqa: PTH110
            with open(self.fuse) as fuse:  # noqa: PTH123
                if fuse.read() == "exit":
                    os._exit(7)
            print("What an environment prints is no answer.")
            raise RuntimeError("the fuse blew")
        self.time += 1
        info = {"has_jax": "jax" in sys.modules, "process": os.getpid()}
        return self.see(), self.reward(action), self.ends(), False, info


class SameStart(Walk):
    def draw(self):
        return 0.5


class Unseeded(Walk):
    def draw(self):
        return np.random.default_rng().random()


class Growing(Walk):
    def see(self):
        return np.zeros(2 + self.time, np.float32)


class Widening(Walk):
    def see(self):
        return super().see().astype(np.float64 if self.time else np.float32)


class NanReward(Walk):
    def reward(self, action):
        return np.nan if self.time == 2 else 1.0


class Endless(Walk):
    def ends(self):
        return False


class OldStep(Walk):
    def step(self, action):
        return self.see(), 0.0, False, {}


class OldReset(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class Wordy(Walk):
    observation_space = spaces.Text(5)


def env_id(name):
    return f"gymnasium:{__name__}:{name}-v0"


for kind, limit in {Recall: 4, Walk: 5, **dict.fromkeys(Walk.__subclasses__())}.items():
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=limit)

"""Environments for worker processes, which would be slow to import a module with JAX in it."""

import os
import sys

import gymnasium
import numpy as np
from gymnasium import spaces

ENGINE = {"clock": 0}
WAGE = 1.0


class Task(gymnasium.Env):
    """Episodes of three steps, each of which pays `draw()`."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return np.zeros(1, "f4"), {}

    def begin(self):
        pass

    def draw(self):
        return WAGE

    def step(self, action):
        self.time += 1
        return np.zeros(1, "f4"), float(self.draw()), self.time == 3, False, {}


class Traffic(Task):
    def begin(self):
        ENGINE["clock"] = 0

    def draw(self):
        ENGINE["clock"] += 1
        return ENGINE["clock"]


PRIZE, STARTED, STEPS = 1.0, os.getpid(), [0]


class Quest(Task):
    odds = (0.5, 0.5)

    def prize(self):
        return PRIZE * self.odds[1]

    def draw(self):
        STEPS[0] += 1
        return self.prize() if self.time > 50 and STARTED and sys.argv else 0.0

"""Environments for worker processes, which would be slow to import a module with JAX in it."""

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

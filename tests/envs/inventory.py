"""A Gymnasium simulator as an applied user writes one. Nothing here imports JAX."""

import ctypes
import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Shop(gymnasium.Env):
    """Four days, each of which loses the distance between the order and `demand[0]`."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, demand, most=35.0):
        assert type(demand) is tuple
        self.demand, self.action_space = demand[0], spaces.Box(5, most, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.luck = 0, self.np_random.random()
        return self.luck, {}

    def step(self, order):
        self.day += 1
        info = {"last": {"order": order, "luck": self.luck}} if self.day == 4 else {}
        return self.luck, -abs(order - self.demand), self.day == 4, False, info

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((30, 800, 3), 50 * self.day, np.uint8)
        return None


class Stuck(gymnasium.Env):
    """Hangs in compiled code, holding the interpreter, on its 808th step. Says so in a file."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, file):
        self.file, self.steps = Path(file), 0

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f4"), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 808:
            self.file.with_suffix(".partial").write_text(str(os.getpid()))
            self.file.with_suffix(".partial").rename(self.file)
            ctypes.PyDLL(None).sleep(600)
        return np.ones(1, "f4"), 1.0, self.steps % 5 == 0, False, {}

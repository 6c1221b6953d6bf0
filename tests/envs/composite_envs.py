"""One-step tasks with composite actions. The best-paid action of each is forbidden."""

import gymnasium
import numpy as np
from gymnasium import spaces

ORDERS = spaces.Dict(
    [
        ("shelf", spaces.MultiDiscrete([3, 4], start=[1, -2])),
        ("flags", spaces.MultiBinary(2)),
        ("rest", spaces.Tuple((spaces.Box(0, 0.7, (2,), np.float64), spaces.Discrete(3, start=5)))),
    ]
)
ORDER_MASK = {
    "shelf": (np.array([1, 1, 0]), np.ones(4)),
    "rest": (None, np.array([0, 1, 1])),
}
BEST_ORDER = {"shelf": [2, 1], "flags": [1, 0], "rest": ([0.7, 0], 6)}


def order_reward(action):
    (size, kind), flags = action["rest"], action["flags"]
    return action["shelf"].sum() + flags[0] - flags[1] + 4 * (size[0] - size[1]) - kind


class Orders(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), ORDERS

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f4"), {"action_mask": ORDER_MASK}

    def step(self, action):
        assert ORDERS.contains(action) and action["shelf"][0] != 3 and action["rest"][1] != 5
        return np.ones(1, "f4"), float(order_reward(action)), True, False, self.reset()[1]


# Cell (2, 3) is taken, though its row and its column are each open.
PAY = np.array([[0, 0, 0, 1], [0, 3, 0, 1], [1, 1, 1, 9]], "f4")
BOARD = {"open": np.ones(1, "f4"), "action_mask": PAY < 9}


class Board(gymnasium.Env):
    action_space = spaces.MultiDiscrete([3, 4])
    observation_space = spaces.Dict(
        open=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary((3, 4))
    )

    def reset(self, *, seed=None, options=None):
        return BOARD, {}

    def step(self, action):
        return BOARD, float(PAY[tuple(action)]), True, False, {}


for env in (Orders, Board):
    gymnasium.register(f"{env.__name__}-v0", env, max_episode_steps=1)

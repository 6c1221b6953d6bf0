"""Which environments can be drawn, by what, and how fast their episodes play."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jaxrl.envs.drawing import classic, grids
from jaxrl.envs.drawing.canvas import (
    BLUE,
    CYAN,
    GREEN,
    GREY,
    ORANGE,
    PAPER,
    PURPLE,
    RED,
    YELLOW,
    Color,
    Frame,
)
from jaxrl.envs.drawing.grids import faded
from jaxrl.support.errors import InputError

Painter = Callable[[Any, Any, Any], Frame]
"""Takes one step's gymnax state, the gymnax parameters and the raw observation."""


def _channels(colors: Mapping[int, Color]) -> Painter:
    return partial(grids.channels, colors)


# Each game's channels in the order of painting: trails first, the player last.
_ASTERIX = {2: faded(GREY), 1: RED, 3: YELLOW, 0: CYAN}
_BREAKOUT = {2: faded(GREY), 3: ORANGE, 0: CYAN, 1: PAPER}
_FREEWAY_TRAILS = dict(enumerate(map(faded, (RED, ORANGE, GREEN, BLUE, PURPLE)), start=2))
_FREEWAY = {**_FREEWAY_TRAILS, 1: RED, 0: YELLOW}
_SEAQUEST_GAUGES = {7: BLUE, 8: faded(GREEN)}
_SEAQUEST_OTHERS = {3: faded(GREY), 9: GREEN, 5: ORANGE, 6: PURPLE, 4: RED, 2: PAPER}
_SEAQUEST = {**_SEAQUEST_GAUGES, **_SEAQUEST_OTHERS, 1: faded(CYAN), 0: CYAN}
_SPACE_INVADERS = {1: GREEN, 4: PAPER, 5: RED, 0: CYAN}

# Each with its frames per second.
_PAINTERS: dict[str, tuple[Painter, int]] = {
    "Acrobot-v1": (classic.acrobot, 10),
    "CartPole-v1": (classic.cart_pole, 50),
    "MountainCar-v0": (classic.mountain_car, 25),
    "MountainCarContinuous-v0": (classic.mountain_car, 25),
    "Pendulum-v1": (classic.pendulum, 20),
    "Asterix-MinAtar": (_channels(_ASTERIX), 20),
    "Breakout-MinAtar": (_channels(_BREAKOUT), 10),
    "Freeway-MinAtar": (_channels(_FREEWAY), 20),
    "Seaquest-MinAtar": (_channels(_SEAQUEST), 20),
    "SpaceInvaders-MinAtar": (_channels(_SPACE_INVADERS), 10),
    "Catch-bsuite": (grids.catch, 5),
    "DeepSea-bsuite": (grids.deep_sea, 5),
    "FourRooms-misc": (partial(grids.maze, "FourRooms-misc"), 10),
    "FrozenLake-misc": (grids.frozen_lake, 5),
    "MetaMaze-misc": (partial(grids.maze, "MetaMaze-misc"), 10),
    "Pong-misc": (_channels({2: faded(GREY), 0: CYAN, 1: PAPER}), 25),
    "Snake-misc": (_channels({2: RED, 0: GREEN, 1: YELLOW}), 10),
}


def painter_for(env_id: str) -> Painter:
    return _look_up(env_id)[0]


def frame_rate(env_id: str) -> int:
    """Frames per second at which an episode is easy to follow."""
    return _look_up(env_id)[1]


def _look_up(env_id: str) -> tuple[Painter, int]:
    if env_id not in _PAINTERS:
        raise InputError(f"{env_id} cannot be drawn. These can: {', '.join(_PAINTERS)}.")
    return _PAINTERS[env_id]

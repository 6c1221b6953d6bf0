"""Boards of coloured tiles: the MinAtar games and the grid tasks."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Shaped
from PIL import Image, ImageDraw

from jaxrl.envs.drawing.canvas import CYAN, GREEN, INK, ORANGE, PAPER, YELLOW, Color, Frame

Layer = tuple[Shaped[np.ndarray, "row column"], Color]

_NIGHT = (22, 26, 38)
_EMPTY = (30, 36, 51)
_WALL = (92, 104, 128)
_LONG_SIDE = 320


def faded(color: Color) -> Color:
    """The colour of a trail."""
    red, green, blue = (
        (2 * bright + 3 * dark) // 5 for bright, dark in zip(color, INK, strict=True)
    )
    return red, green, blue


def channels(colors: Mapping[int, Color], state: Any, params: Any, observation: Any) -> Frame:
    """Colour the given channels of a [row, column, channel] observation, the last on top."""
    planes = np.asarray(observation)
    return _board((planes[..., channel], color) for channel, color in colors.items())


def catch(state: Any, params: Any, observation: Any) -> Frame:
    shape = np.shape(observation)
    paddle = _spot(shape, state.paddle_y, state.paddle_x)
    return _board([(paddle, CYAN), (_spot(shape, state.ball_y, state.ball_x), PAPER)])


def deep_sea(state: Any, params: Any, observation: Any) -> Frame:
    diver = np.asarray(observation)
    reachable = np.tri(len(diver))
    return _board([(reachable, faded(CYAN)), (_spot(diver.shape, -1, -1), YELLOW), (diver, ORANGE)])


def maze(env_id: str, state: Any, params: Any, observation: Any) -> Frame:
    walls = _layout(env_id, "occupied_map")
    goal, agent = _spot(walls.shape, *state.goal), _spot(walls.shape, *state.pos)
    return _board([(walls, _WALL), (goal, GREEN), (agent, ORANGE)])


def frozen_lake(state: Any, params: Any, observation: Any) -> Frame:
    from gymnax.environments.misc.frozen_lake import GOAL, HOLE

    lake = _layout("FrozenLake-misc", "desc")
    agent = _spot(lake.shape, *divmod(int(state.position), lake.shape[1]))
    return _board([(lake != HOLE, (190, 222, 240)), (lake == GOAL, GREEN), (agent, ORANGE)])


@cache
def _layout(env_id: str, attribute: str) -> Shaped[np.ndarray, "row column"]:
    """A map that the environment keeps in itself, not in its state."""
    import gymnax

    return np.asarray(getattr(gymnax.make(env_id)[0], attribute))


def _spot(shape: tuple[int, ...], row: Any, column: Any) -> Shaped[np.ndarray, "row column"]:
    layer = np.zeros(shape, bool)
    layer[int(row), int(column)] = True
    return layer


def _board(layers: Iterable[Layer]) -> Frame:
    masks, colors = zip(*layers, strict=True)
    rows, columns = masks[0].shape
    cells = np.zeros((rows, columns), np.intp)
    for index, mask in enumerate(masks, start=1):
        cells[mask != 0] = index
    side = max(10, _LONG_SIDE // max(rows, columns))
    tiles = np.stack([_tile(color, side) for color in (_EMPTY, *colors)])
    return tiles[cells].swapaxes(1, 2).reshape(rows * side, columns * side, 3)


@cache
def _tile(color: Color, side: int) -> Frame:
    large = Image.new("RGB", (4 * side, 4 * side), _NIGHT)
    gap = max(2, side // 8)
    corners = (gap, gap, 4 * side - 1 - gap, 4 * side - 1 - gap)
    ImageDraw.Draw(large).rounded_rectangle(corners, radius=0.7 * side, fill=color)
    return np.asarray(large.reduce(4))

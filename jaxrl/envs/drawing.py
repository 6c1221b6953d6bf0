"""Pictures of the suites' tasks, drawn with Pillow and no display, and saving them as a GIF."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageDraw

from jaxrl.support.errors import InputError

Frame = UInt8[np.ndarray, "height width 3"]
Color = tuple[int, int, int]
Point = tuple[float, float]

PAPER = (248, 247, 243)
MIST = (222, 224, 222)
GREY = (150, 158, 168)
INK = (40, 48, 64)
BLUE = (58, 118, 208)
CYAN = (96, 200, 228)
GREEN = (72, 178, 120)
YELLOW = (246, 200, 70)
ORANGE = (240, 138, 54)
RED = (224, 76, 76)
PURPLE = (166, 120, 226)

_OVERSAMPLING = 2  # Pillow does not smooth edges, so draw larger and shrink.


class Canvas:
    def __init__(self, size: tuple[int, int], centre: Point, span: float) -> None:
        """`size` is in pixels, and `span` is the width in the world's units."""
        self._image = Image.new("RGB", (size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING), PAPER)
        self._draw = ImageDraw.Draw(self._image)
        self._centre = centre
        self._scale = self._image.width / span

    def _pixel(self, point: Point) -> Point:
        return (
            self._image.width / 2 + float(point[0] - self._centre[0]) * self._scale,
            self._image.height / 2 - float(point[1] - self._centre[1]) * self._scale,
        )

    def disc(self, centre: Point, radius: float, color: Color) -> None:
        (x, y), reach = self._pixel(centre), radius * self._scale
        self._draw.ellipse((x - reach, y - reach, x + reach, y + reach), color)

    def line(self, points: Sequence[Point], width: float, color: Color) -> None:
        """A line with round ends."""
        pixels = [self._pixel(point) for point in points]
        self._draw.line(pixels, color, max(1, round(width * self._scale)))
        for end in points[0], points[-1]:
            self.disc(end, width / 2, color)

    def polygon(self, points: Sequence[Point], color: Color) -> None:
        self._draw.polygon([self._pixel(point) for point in points], color)

    def frame(self) -> Frame:
        return np.asarray(self._image.reduce(_OVERSAMPLING))


def cart_pole(state: Any, params: Any, observation: Any) -> Frame:
    x, theta = float(state.x), float(state.theta)
    edge, length = float(params.x_threshold), 2 * float(params.length)
    span = max(2 * edge + 0.8, 3 * length + 1.5)
    canvas = Canvas((560, 240), (0, span * 0.07), span)
    canvas.polygon([(-span, -0.24), (span, -0.24), (span, -span), (-span, -span)], MIST)
    canvas.line([(-span, -0.25), (span, -0.25)], 0.02, GREY)
    for limit in -edge, edge:
        canvas.line([(limit, -0.27), (limit, -0.42)], 0.04, RED)
    canvas.polygon([(x - 0.32, -0.15), (x + 0.32, -0.15), (x + 0.32, 0.06), (x - 0.32, 0.06)], BLUE)
    for wheel in x - 0.19, x + 0.19:
        canvas.disc((wheel, -0.16), 0.08, INK)
    canvas.line(
        [(x, 0.04), (x + length * math.sin(theta), 0.04 + length * math.cos(theta))], 0.08, ORANGE
    )
    canvas.disc((x, 0.04), 0.05, INK)
    return canvas.frame()


def pendulum(state: Any, params: Any, observation: Any) -> Frame:
    theta = float(state.theta)
    canvas = Canvas((320, 320), (0, 0), 2.6)
    canvas.line(_arc(1, 0, 2 * math.pi), 0.012, MIST)
    canvas.line([(0, 1.16), (0, 1.24)], 0.03, GREEN)
    # The arc's length and direction show the torque.
    if effort := float(np.squeeze(state.last_u)) / (float(params.max_torque) or 1):
        canvas.line(_arc(0.3, theta, theta + 2 * effort), 0.04, BLUE)
    tip = (-math.sin(theta), math.cos(theta))
    canvas.line([(0, 0), tip], 0.09, ORANGE)
    canvas.disc(tip, 0.11, ORANGE)
    canvas.disc((0, 0), 0.07, INK)
    return canvas.frame()


def acrobot(state: Any, params: Any, observation: Any) -> Frame:
    first = float(state.joint_angle1)
    second = first + float(state.joint_angle2)
    upper, lower = float(params.link_length_1), float(params.link_length_2)
    reach = upper + lower
    canvas = Canvas((320, 320), (0, 0), 2.25 * reach)
    canvas.line([(-2 * reach, reach / 2), (2 * reach, reach / 2)], 0.01 * reach, GREEN)
    elbow = (upper * math.sin(first), -upper * math.cos(first))
    tip = (elbow[0] + lower * math.sin(second), elbow[1] - lower * math.cos(second))
    canvas.line([(0, 0), elbow], 0.08 * reach, BLUE)
    canvas.line([elbow, tip], 0.08 * reach, ORANGE)
    for joint in (0, 0), elbow:
        canvas.disc(joint, 0.05 * reach, INK)
    return canvas.frame()


def mountain_car(state: Any, params: Any, observation: Any) -> Frame:
    left, right = float(params.min_position) - 0.1, float(params.max_position) + 0.1
    canvas = Canvas((480, 320), ((left + right) / 2, 0.08), max(right - left, 2))
    hill = [(x, _height(x)) for x in np.linspace(left - 1, right + 1, 160)]
    canvas.polygon([*hill, (right + 1, -right + left - 2), (left - 1, -right + left - 2)], MIST)
    canvas.line(hill, 0.008, GREY)
    goal = float(params.goal_position)
    top = _height(goal) + 0.2
    canvas.polygon([(goal, top), (goal + 0.1, top - 0.035), (goal, top - 0.07)], GREEN)
    canvas.line([(goal, _height(goal)), (goal, top)], 0.008, INK)
    x = float(np.squeeze(state.position))
    tilt = math.atan(3 * _HILL * math.cos(3 * x))

    def on_car(points: Sequence[Point]) -> list[Point]:
        cos, sin = math.cos(tilt), math.sin(tilt)
        return [(x + a * cos - b * sin, _height(x) + a * sin + b * cos) for a, b in points]

    half = [(0.085, 0.025), (0.085, 0.062), (0.05, 0.07), (0.032, 0.105)]
    canvas.polygon(on_car(half + [(-a, b) for a, b in reversed(half)]), ORANGE)
    for wheel in on_car([(-0.048, 0.025), (0.048, 0.025)]):
        canvas.disc(wheel, 0.022, INK)
    return canvas.frame()


_HILL = 0.42


def _height(x: float) -> float:
    return _HILL * math.sin(3 * x)


def _arc(radius: float, start: float, end: float) -> list[Point]:
    """Angles are anticlockwise from straight up."""
    return [(-radius * math.sin(a), radius * math.cos(a)) for a in np.linspace(start, end, 64)]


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


def stones(planes: Shaped[np.ndarray, "row column plane"], first_moves: bool) -> Frame:
    """A board whose first two planes are the mover's stones and the other player's."""
    colors = (ORANGE, CYAN) if first_moves else (CYAN, ORANGE)
    return _board((planes[..., index], color) for index, color in enumerate(colors))


def kitchen(planes: Shaped[np.ndarray, "row column plane"]) -> Frame:
    """Overcooked: counters, piles, the hatch and pots, the cooks, and then what they carry."""
    places = {11: _WALL, 12: faded(YELLOW), 14: faded(PAPER), 15: GREEN, 10: faded(RED)}
    things = {16: faded(ORANGE), 20: RED, 0: BLUE, 1: PURPLE, 23: YELLOW, 22: PAPER, 21: ORANGE}
    return channels(places | things, None, None, planes)


def particles(
    places: Shaped[np.ndarray, "time particle 2"],
    radii: Shaped[np.ndarray, " particle"],
    colors: Sequence[Color],
) -> Iterator[Frame]:
    """The view holds all that happens. The agents come first, and are drawn on top."""
    span = 2 * max(abs(places).max() + max(radii), 1)
    for moment in places:
        canvas = Canvas((320, 320), (0, 0), span)
        for place, radius, color in reversed(list(zip(moment, radii, colors, strict=False))):
            canvas.disc(place, float(radius), color)
        yield canvas.frame()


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


Painter = Callable[[Any, Any, Any], Frame]
"""Takes one step's gymnax state, the gymnax parameters and the raw observation."""


def _channels(colors: Mapping[int, Color]) -> Painter:
    return partial(channels, colors)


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
PAINTERS: dict[str, tuple[Painter, int]] = {
    "Acrobot-v1": (acrobot, 10),
    "CartPole-v1": (cart_pole, 50),
    "MountainCar-v0": (mountain_car, 25),
    "MountainCarContinuous-v0": (mountain_car, 25),
    "Pendulum-v1": (pendulum, 20),
    "Asterix-MinAtar": (_channels(_ASTERIX), 20),
    "Breakout-MinAtar": (_channels(_BREAKOUT), 10),
    "Freeway-MinAtar": (_channels(_FREEWAY), 20),
    "Seaquest-MinAtar": (_channels(_SEAQUEST), 20),
    "SpaceInvaders-MinAtar": (_channels(_SPACE_INVADERS), 10),
    "Catch-bsuite": (catch, 5),
    "DeepSea-bsuite": (deep_sea, 5),
    "FourRooms-misc": (partial(maze, "FourRooms-misc"), 10),
    "FrozenLake-misc": (frozen_lake, 5),
    "MetaMaze-misc": (partial(maze, "MetaMaze-misc"), 10),
    "Pong-misc": (_channels({2: faded(GREY), 0: CYAN, 1: PAPER}), 25),
    "Snake-misc": (_channels({2: RED, 0: GREEN, 1: YELLOW}), 10),
}


_SHORTEST_MS = 20  # Browsers play anything shorter slowly.
_LAST_FRAME_MS = 800  # A pause shows where the episode ends.
_LONGEST_SIDE = 400


def as_frame(rendered: Any, first: Frame | None = None) -> Frame:
    """What an environment's `render` gave, at a size that a thousand of can be kept."""
    pixels = np.asarray(rendered)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if (
        pixels.ndim < 2
        or pixels.shape[2:] not in ((), (3,), (4,))
        or pixels.dtype.kind not in "biuf"
    ):
        found = f"shape {pixels.shape}" if pixels.ndim else f"a {type(rendered).__name__}"
        raise InputError(
            "The environment's render must return an array of shape (height, width, 3), as with "
            f"render_mode 'rgb_array', and it returned {found}."
        )
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
    if first is None:
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.asarray(image if first is None else image.resize(first.shape[1::-1]))


def encode_gif(frames: Iterable[Frame], frames_per_second: float) -> bytes:
    """Give a generator for a long episode: each frame is then held only as a byte a pixel."""
    images = [Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    if not images:
        raise ValueError("A GIF needs at least one frame.")
    duration = max(_SHORTEST_MS, 10 * round(100 / frames_per_second))  # GIFs count in 10 ms.
    durations = [duration] * (len(images) - 1) + [max(duration, _LAST_FRAME_MS)]
    encoded = io.BytesIO()
    images[0].save(
        encoded, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0
    )
    return encoded.getvalue()

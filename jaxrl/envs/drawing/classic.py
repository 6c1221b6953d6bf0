"""The classic-control tasks. Angles turn the way they do in Gymnasium's pictures."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.envs.drawing.canvas import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MIST,
    ORANGE,
    RED,
    Canvas,
    Frame,
    Point,
)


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

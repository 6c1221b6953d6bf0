"""Smooth shapes in the world's own units, with y pointing up."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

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

"""A small SVG of a growing curve, cheap enough to redraw while training."""

import math

import numpy as np

from jaxrl.telemetry.even_sample import EvenSample

_WIDTH, _HEIGHT, _MARGIN = 480, 120, 60
_MOST_POINTS = 400


class Sketch:
    def __init__(self) -> None:
        self._points = EvenSample(_MOST_POINTS)

    def add(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self._points.add(np.array([(step, value)]))

    def svg(self) -> str:
        """Empty until there are two points."""
        if len(self._points.values) < 2:
            return ""
        steps, values = zip(*self._points.values, strict=True)
        low, high = min(values), max(values)
        across = (_WIDTH - _MARGIN) / (steps[-1] - steps[0] or 1)
        down = (_HEIGHT - 10) / (high - low or 1)
        points = " ".join(
            f"{_MARGIN + (step - steps[0]) * across:.1f},{5 + (high - value) * down:.1f}"
            for step, value in self._points.values
        )
        return (
            f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor" '
            'style="display:block" role="img" aria-label="Mean return against steps">'
            f'<text y="12">{high:.4g}</text><text y="{_HEIGHT - 3}">{low:.4g}</text>'
            f'<polyline points="{points}" fill="none" stroke="#1f77b4" stroke-width="1.5"/></svg>'
        )

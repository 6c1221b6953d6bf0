"""A small SVG of a growing curve, cheap enough to redraw while training."""

import math

_WIDTH, _HEIGHT, _MARGIN = 480, 120, 60
_MOST_POINTS = 400


class Sketch:
    def __init__(self) -> None:
        self._points: list[tuple[int, float]] = []
        self._seen, self._stride = 0, 1

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        if self._seen % self._stride == 0:
            self._points.append((step, value))
        self._seen += 1
        if len(self._points) > _MOST_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def svg(self) -> str:
        """Empty until there are two points."""
        if len(self._points) < 2:
            return ""
        steps, values = zip(*self._points, strict=True)
        low, high = min(values), max(values)
        across = (_WIDTH - _MARGIN) / (steps[-1] - steps[0] or 1)
        down = (_HEIGHT - 10) / (high - low or 1)
        points = " ".join(
            f"{_MARGIN + (step - steps[0]) * across:.1f},{5 + (high - value) * down:.1f}"
            for step, value in self._points
        )
        return (
            f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" fill="currentColor" '
            'style="display:block" role="img" aria-label="Mean return against steps">'
            f'<text y="12">{high:.4g}</text><text y="{_HEIGHT - 3}">{low:.4g}</text>'
            f'<polyline points="{points}" fill="none" stroke="#1f77b4" stroke-width="1.5"/></svg>'
        )

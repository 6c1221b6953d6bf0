import math
from itertools import pairwise
from xml.etree import ElementTree

from jaxrl.telemetry.sinks.console import Sparkline


def drawn(values):
    sparkline = Sparkline()
    for step, value in enumerate(values):
        sparkline.add(step, value)
    points = ElementTree.fromstring(sparkline.svg()).find("polyline").get("points")
    return [tuple(map(float, point.split(","))) for point in points.split()]


def test_higher_returns_are_drawn_higher_and_gaps_are_left_out():
    assert drawn([0, math.nan, 10, 5]) == [(60, 115), (340, 5), (480, 60)]


def test_a_long_curve_is_thinned_evenly():
    across = [x for x, _ in drawn(range(10_000))]
    gaps = [right - left for left, right in pairwise(across)]
    assert 200 <= len(across) <= 400
    assert max(gaps) - min(gaps) < 0.2

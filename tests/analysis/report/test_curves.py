import numpy as np
import pytest
from scipy import stats

from jaxrl.analysis.report.groups import Curve, group_runs, read_run
from jaxrl.analysis.report.plots import device_curve, draw_plots, learning_curve
from tests.analysis.report.made_runs import evaluated, make_run


def curve(points):
    return Curve(np.array(list(points), float), np.array(list(points.values()), float))


def points(mean_curve):
    return dict(zip(mean_curve.x, mean_curve.mean, strict=True))


def first_figure(paths):
    return next(draw_plots(group_runs([read_run(path) for path in paths]))).figure


def test_the_mean_does_not_fall_when_the_best_seed_stops():
    result = learning_curve([curve({10: 0, 20: 500}), curve({10: 0, 50: 200})])
    assert points(result) == {10: 0, 20: (500 + 50) / 2, 50: (500 + 200) / 2}
    interval = stats.ttest_1samp([200, 500], 0).confidence_interval()
    assert result.band[:, -1].tolist() == pytest.approx(interval)


def test_a_curve_starts_once_every_seed_has_a_value():
    curves = [curve({1: 10, 2: 90}), curve({20: 10, 21: 90})]
    assert points(learning_curve(curves)) == {20: 50, 21: 90}


def test_one_seed_has_no_band():
    assert learning_curve([curve({1: 2, 3: 4})]).band is None


def test_a_finished_run_uses_no_device():
    result = device_curve([curve({0: 100, 1: 100}), curve({0: 20, 9: 20})])
    assert points(result) == {0: 60, 0.5: 60, 1: 60, 5: 20, 9: 20}
    apart = device_curve([curve({0: 100, 1: 100}), curve({7: 20, 9: 20})])
    assert np.isnan(points(apart)[4])


def test_the_figure_shows_the_mean_and_where_a_seed_failed(tmp_path):
    good = make_run(tmp_path / "a", 0, returns={10: 20, 20: 60, 30: 100})
    bad = make_run(tmp_path / "b", 1, returns={10: 20, 20: 10}, status="failed")
    (axes,) = first_figure([good, bad]).axes
    assert axes.lines[0].get_xydata().tolist() == [[10, 20], [20, 35], [30, 55]]
    crosses = [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "x"]
    assert crosses == [[[20, 10]]]


def test_with_many_groups_all_are_drawn_and_the_best_are_named(tmp_path):
    paths = [
        make_run(tmp_path / str(n), settings={"n": n}, returns={1: 0, 2: n}, **evaluated(n))
        for n in range(15)
    ]
    figure = first_figure(paths)
    assert len(figure.axes[0].lines) == 15
    named = [text.get_text() for text in figure.legends[0].get_texts()]
    assert named == [*(f"n={n}" for n in range(8, 15)), "8 lower-scoring groups"]

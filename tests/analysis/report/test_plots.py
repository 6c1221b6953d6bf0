from jaxrl.analysis.report.groups import group_runs, read_run
from jaxrl.analysis.report.plots import draw_plots
from tests.analysis.report.made_runs import make_run


def test_only_a_seed_that_ended_short_of_the_budget_is_marked_as_stopped(tmp_path):
    runs = [
        read_run(make_run(tmp_path / str(seed), seed, {"total_steps": 1000}, {100: 1, end: 2}))
        for seed, end in enumerate([600, 1000, 1100, 1300])
    ]
    (axes,) = next(draw_plots(group_runs(runs))).figure.axes
    assert [list(line.get_xdata()) for line in axes.lines if line.get_marker() == "|"] == [[600]]


def test_the_wide_band_of_two_seeds_does_not_squash_their_curve(tmp_path):
    paths = [make_run(tmp_path / str(n), n, returns={1: 20, 2: 200 + 300 * n}) for n in (0, 1)]
    (axes,) = next(draw_plots(group_runs(list(map(read_run, paths))))).figure.axes
    low, high = axes.get_ylim()
    assert -10 < low < 20 and 500 < high < 550
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() > 2000  # It is drawn whole.

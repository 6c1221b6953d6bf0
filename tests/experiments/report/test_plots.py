from jaxrl.experiments.report.grouping import group_runs
from jaxrl.experiments.report.plots import draw_plots
from jaxrl.experiments.report.reading import read_run
from tests.experiments.report.made_runs import make_run


def test_only_a_seed_that_ended_short_of_the_budget_is_marked_as_stopped(tmp_path):
    runs = [
        read_run(make_run(tmp_path / str(seed), seed, {"total_steps": 1000}, {100: 1, end: 2}))
        for seed, end in enumerate([600, 1000, 1100, 1300])
    ]
    (axes,) = next(draw_plots(group_runs(runs))).figure.axes
    assert [list(line.get_xdata()) for line in axes.lines if line.get_marker() == "|"] == [[600]]

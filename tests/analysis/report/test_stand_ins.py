"""No score is of survivors: a seed without one counts by a stand-in, and the report says so."""

import io

import pandas as pd
import pytest

import jaxrl
from jaxrl.analysis.report.formats import groups_csv, runs_csv
from jaxrl.analysis.report.groups import group_runs, read_run
from jaxrl.analysis.report.plots import choose_styles, draw_plots
from jaxrl.analysis.report.tables import problems, score_tables
from jaxrl.config.loading import load_config
from jaxrl.studies import outcome, search
from jaxrl.studies.grid import Point
from tests.analysis.report.made_runs import evaluated, make_run


def evaluations(scores):
    return [{"step": step, "eval/return_mean": score} for step, score in scores.items()]


SURVIVOR = {"returns": {10: 20, 30: 400}, "metrics": evaluations({10: 50, 30: 500})}
SURVIVOR |= evaluated(500)
# How a seed ended, the final score that it counts by, and what that score is.
ENDINGS = [
    ({"status": "failed", "metrics": evaluations({9: 60})} | evaluated(60), 60, ""),
    ({"status": "running", "metrics": evaluations({5: 90, 9: 70})}, 70, "last evaluation"),
    ({"metrics": evaluations({5: 80, 9: None})} | evaluated(None, 80), 80, "last evaluation"),
    ({"status": "failed", "returns": {10: 30}}, 30, "training return"),
    ({"status": "interrupted", "returns": {10: 30}}, 30, "training return"),
    ({"returns": {10: 30}} | evaluated(None), 30, "training return"),
    ({"status": "failed"}, 20, "lowest return"),
]


def made(folder, *runs):
    return [make_run(folder / str(seed), seed, **run) for seed, run in enumerate(runs)]


def grouped(folder, *runs, metrics=()):
    return group_runs([read_run(path, metrics) for path in made(folder, *runs)])


def study(folder, *runs):
    loaded = list(map(jaxrl.load_run, made(folder, *runs)))
    return [(Point({}, load_config("cartpole"), ""), loaded)]


def last_mean_and_legend(plot):
    texts = [text.get_text() for text in plot.figure.legends[0].get_texts()]
    return plot.figure.axes[0].lines[0].get_ydata()[-1], texts


@pytest.mark.parametrize(("ending", "score", "stand_in"), ENDINGS)
def test_every_seed_counts_in_a_report(tmp_path, ending, score, stand_in):
    groups = grouped(tmp_path, SURVIVOR, ending)
    (row,) = pd.read_csv(io.StringIO(groups_csv(groups))).itertuples()
    assert (row.final_mean, row.final_stand_ins) == ((500 + score) / 2, bool(stand_in))
    assert row.final_seeds == row.best_seeds == row.training_seeds == 2
    runs = pd.read_csv(io.StringIO(runs_csv(groups)), keep_default_na=False)
    assert runs[["final", "final_stand_in"]].to_numpy().tolist() == [[500, ""], [score, stand_in]]
    assert ("stand-in" in score_tables(groups)[0].caption) == bool(stand_in)
    (warning,) = problems(groups)
    assert str(score) in warning.rpartition(" counts ")[2]
    plots = {plot.name: plot for plot in draw_plots(groups)}
    assert last_mean_and_legend(plots["return_evaluation"])[0] == (500 + score) / 2


@pytest.mark.parametrize(("ending", "score", "stand_in"), ENDINGS)
def test_every_seed_counts_in_a_studys_table(tmp_path, ending, score, stand_in):
    results = study(tmp_path, SURVIVOR, ending)
    _, row, *remarks = outcome.table(results)
    assert f"{(500 + score) / 2:g}" in row.split()
    assert bool(remarks) == bool(stand_in)
    assert search._score(results[0][1]) == -float("inf")


def test_a_seed_that_logged_nothing_is_in_every_curve_of_returns(tmp_path):
    names = ["episode/return_mean", "eval/storm/return_mean", "train/kl"]
    rows = [{"step": n, "eval/storm/return_mean": n, "train/kl": 3} for n in (2, 8)]
    groups = grouped(tmp_path, SURVIVOR | {"metrics": rows}, {"status": "failed"}, metrics=names)
    *returns, kl = draw_plots(groups, names)
    for plot, mean in zip(returns, [210, 210, 210, 5], strict=True):
        assert last_mean_and_legend(plot) == (mean, ["reinforce", "Stand-in for a seed"])
        assert "stand-in" in plot.caption
    assert last_mean_and_legend(kl) == (3, ["reinforce", "Without 1 seed that never logged it"])


def test_a_group_is_not_ranked_by_its_survivors(tmp_path):
    steady = [{"settings": {"n": n}, "returns": {1: 0}} | evaluated(300 + n) for n in range(14)]
    fragile = [{"settings": {"n": 99}} | run for run in (evaluated(500), {"status": "failed"})]
    named = choose_styles(grouped(tmp_path, *steady, *fragile))
    assert list(named) == [f"n={n}" for n in range(7, 14)]


def test_nothing_stands_in_where_evaluation_was_turned_off(tmp_path):
    off = {"settings": {"evaluation.episodes": 0}, "returns": {10: 42}, "status": "failed"}
    unevaluated, other = grouped(tmp_path, off, SURVIVOR)
    assert (list(unevaluated.scores), len(other.scores)) == (["training"], 3)


def test_a_training_return_does_not_stand_in_for_a_harder_scenario(tmp_path):
    storm = {"settings": {"evaluation.best_by": "storm"}, "returns": {10: 400}}
    scored = {"evaluation": {"final": 500, "best": 7, "best_by": "storm"}}
    (group,) = grouped(tmp_path, storm | scored, storm | {"status": "failed"})
    assert (group.values("final"), group.values("best")) == ([500, 400], [7, 7])


@pytest.mark.parametrize("other", ["1.1", "2.0", None])
def test_seeds_from_two_versions_of_a_suite_are_pointed_out(tmp_path, other):
    runs = [SURVIVOR | {"versions": {"gymnax": version}} for version in ("1.1", other)]
    found = ["gymnax 1.1 and gymnax 2.0" in line for line in problems(grouped(tmp_path, *runs))]
    assert found == [True] * (other == "2.0")

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxrl
from jaxrl.analysis.report.aggregate import aggregate, match_groups
from jaxrl.analysis.report.groups import group_runs, read_run
from jaxrl.analysis.report.tables import aggregate_tables, cautions
from jaxrl.cli.main import main
from tests.analysis.report.made_runs import evaluated, make_run

ODD = "=<b>$x_ & 5%|"


def make_groups(folder, *groups):
    """Each is an environment, settings, and its seeds' final scores, None for one that failed."""
    return [
        make_run(
            folder / f"{index}/{seed}",
            seed,
            {"env.id": env} | settings,
            **({"status": "failed"} if x is None else {"returns": {1: 0, 2: x}} | evaluated(x)),
        )
        for index, (env, settings, scores) in enumerate(groups)
        for seed, x in enumerate(scores)
    ]


@pytest.fixture
def grouped(tmp_path):
    return lambda *groups: group_runs(list(map(read_run, make_groups(tmp_path, *groups))))


@pytest.fixture
def matched(grouped):
    """Each group scores its place in the arguments, which shows where it ended up."""

    def match(*groups):
        methods = match_groups(grouped(*((*group, [n]) for n, group in enumerate(groups))))
        return {x.label: [g.values("final")[0] for g in x.groups.values()] for x in methods}

    return match


def label(text):
    return {"label": text}


def test_a_label_matches_groups_whatever_their_settings(matched):
    ours, dqn = label("ours"), {"algorithm.name": "dqn"}
    found = matched(("A", ours), ("B", ours | dqn), ("A", label("base")), ("B", label("base")))
    assert found == {"ours": [0, 1], "base": [2, 3]}


def test_algorithms_match_though_each_is_tuned_for_each_environment(matched):
    def tuned(name, rate):
        return {"algorithm.name": name, "rate": rate}

    groups = [("A", tuned("ppo", 1)), ("B", tuned("ppo", 2)), ("A", tuned("dqn", 2))]
    groups += [("B", tuned("dqn", 1)), ("C", tuned("sac", 1))]
    assert matched(*groups) == {"ppo": [0, 1], "dqn": [2, 3], "sac": [4]}


def test_groups_match_by_the_setting_under_study_and_not_one_that_was_tuned(matched):
    groups = [("ABAB"[n], {"width": 8 + n // 2, "rate": n}) for n in range(4)]
    assert matched(*groups, ("C", {"width": 9})) == {"width=8": [0, 1], "width=9": [2, 3, 4]}


def test_the_default_scale_runs_from_the_start_of_training_to_the_best_seed(grouped):
    found = aggregate(grouped(("A", {}, [499, 500]), ("B", {}, [-30, 10]), ("C", {}, [0, 0])))
    assert found.scales == {"A": (0, 500), "B": (-30, 10), "C": (0, 0)}
    (iqm,) = found.iqms.values()
    assert iqm.value == pytest.approx(stats.trim_mean([0.998, 1, 0, 1, 0, 0], 0.25))


def test_only_shared_environments_are_compared_and_the_tables_say_so(grouped):
    groups = [(env, label("x"), [1, 2]) for env in "ABC"]
    groups += [("A", label("y"), [3, 4]), ("B", label("y") | {"env.time_limit": 5}, [3, 4, 5])]
    iqm, improvement, scales = aggregate_tables(aggregate(grouped(*groups, ("A", label("z"), [4]))))
    assert [row[:2] for row in iqm.rows] == [["y", "5 (2 to 3 each)"], ["x", "4 (2 each)"]]
    assert [row[0] for row in scales.rows] == ["A", "B"]
    for caption in (iqm.caption, improvement.caption):
        assert "C is left out, as it has no scores of y." in caption
        assert "z is left out, as it ran only on A." in caption
        assert "B differs in env.time_limit" in caption


def test_groups_on_different_environments_get_no_aggregate(grouped):
    groups = grouped(*((env, label(envs), [1, 2]) for envs in ("AB", "BC") for env in envs))
    assert aggregate_tables(aggregate(groups)) == []
    assert "There is no aggregate" in cautions(groups, aggregate(groups))[-1]


def test_a_failed_seed_counts_in_the_aggregate(grouped):
    groups = [(env, label("fragile"), [10, None]) for env in "AB"]
    groups += [(env, label("steady"), [6, 7]) for env in "AB"]
    iqm, improvement, _ = aggregate_tables(aggregate(grouped(*groups)))
    assert iqm.rows[1][:2] == ["fragile", "4 (2 each, 2 by stand-in)"]
    assert iqm.rows[1][2].startswith("0.500 [") and improvement.rows[0][2].startswith("0.500 [")
    assert "stand-in" in iqm.caption


def test_with_many_groups_the_table_sets_only_the_first_against_the_rest(grouped):
    groups = grouped(*((env, label(str(n)), [n]) for env in "AB" for n in range(6)))
    assert [row[:2] for row in aggregate_tables(aggregate(groups))[1].rows] == [
        ["5", x] for x in "43210"
    ]


def test_every_format_has_the_aggregate_of_the_given_reference(tmp_path, capsys):
    ours, theirs = np.random.default_rng(0).integers(9, size=(2, 2, 3)).tolist()
    groups = [(env, label(ODD), x) for env, x in zip(("A", "B=1"), ours, strict=True)]
    groups += [(env, label("base"), x) for env, x in zip(("A", "B=1"), theirs, strict=True)]
    make_groups(tmp_path / "runs", *groups)
    options = [f"--reference={each}" for each in ("A=-2,8", "B=1=0,20", "unused=0,1")]
    assert main(["report", str(tmp_path / "runs"), "-o", str(tmp_path), *options]) == 0
    rows = pd.read_csv(tmp_path / "aggregate.csv", index_col=["statistic", "group"])
    rows = rows["value"].to_dict()
    iqm = stats.trim_mean((np.array(ours) - [[-2], [0]]) / [[10], [20]], 0.25, axis=None)
    chance = stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 9
    assert rows["iqm", f"'{ODD}"] == pytest.approx(iqm)
    assert rows["probability_of_improvement", f"'{ODD}"] == pytest.approx(chance)
    assert rows["probability_of_improvement", "base"] == pytest.approx(1 - chance)
    texts = [(tmp_path / x).read_text("utf-8") for x in ("report.html", "table.md", "table.tex")]
    for text in [*texts, capsys.readouterr().out]:
        assert f"{iqm:.3f} " in text and f"{chance:.3f} " in text
        assert "given reference" in text and ODD not in text


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ([(0, 1)], "expected such as"),
        ({"A": (0, 1), "b": (0, 1)}, "for B too"),
        *(({"A": x}, "two finite") for x in (5, "01", (1, 1), (2, 1), (0, np.inf), (0, 1, 2))),
    ],
)
def test_a_bad_reference_is_refused_before_anything_is_written(tmp_path, reference, cause):
    runs = make_groups(tmp_path, ("A", {}, [1]), ("B", {}, [1]))
    with pytest.raises(jaxrl.InputError, match=cause):
        jaxrl.report(runs, tmp_path / "out", reference=reference)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["A=1"], "ENV=LOW,HIGH"), (["A=0,1", "A=0,2"], "twice"), (["A=0,1"], "do not share two")],
)
def test_the_command_refuses_a_bad_reference(tmp_path, capsys, options, cause):
    (run,) = make_groups(tmp_path, ("A", {}, [1]))
    options = [f"--reference={each}" for each in options]
    assert main(["report", str(run), "-o", str(tmp_path / "out"), *options]) == 2
    assert cause in capsys.readouterr().err

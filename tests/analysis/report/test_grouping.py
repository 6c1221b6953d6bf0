import pytest

from jaxrl.analysis.report.groups import group_runs, read_run
from jaxrl.analysis.report.tables import problems, runs_table, score_tables, settings_table
from tests.analysis.report.made_runs import evaluated, make_run


@pytest.fixture
def grouped(tmp_path):
    def group(*runs):
        paths = [make_run(tmp_path / str(i), **{"seed": i} | run) for i, run in enumerate(runs)]
        return group_runs([read_run(path) for path in paths])

    return group


def labels(grouped, *settings):
    return [group.label for group in grouped(*({"settings": each} for each in settings))]


def test_settings_that_cannot_change_results_do_not_split_a_group(grouped):
    harmless = {"logging.sinks": [], "monitor.interval": 9, "checkpoint.keep": 1}
    (group,) = grouped({"settings": {"x": 500}}, {"settings": {"x": 500.0} | harmless})
    assert (group.label, len(group.runs)) == ("reinforce", 2)


def test_groups_are_named_by_what_differs_in_numeric_order(grouped):
    grid = [{"num_observers": n, "network.hidden": [w]} for n in (128, 16) for w in (64, 8)]
    assert labels(grouped, *grid) == [
        f"hidden=[{w}], num_observers={n}" for w in (8, 64) for n in (16, 128)
    ]


def test_lookalike_values_and_keys_stay_apart(grouped):
    names = labels(grouped, *({"env.params.x": x} for x in (1, True, "1", None)), {})
    assert sorted(names) == ["default", "x=1", "x=1 (2)", "x=null", "x=true"]


def test_keys_with_one_ending_are_spelt_out(grouped):
    assert labels(grouped, {"a.g": 1, "b.g": 1}, {"a.g": 2, "b.g": 3})[1] == "a.g=2, b.g=3"


def test_algorithms_get_short_labels_and_the_settings_table_has_the_rest(grouped):
    ppo = {"algorithm.name": "ppo", "algorithm.clip": 0.2, "algorithm.epochs": 4, "total_steps": 9}
    groups = grouped({"settings": ppo}, {})
    assert [group.label for group in groups] == ["ppo", "reinforce"]
    assert set(ppo) <= set(settings_table(groups).header)


def test_labels_name_groups_and_neither_join_nor_hide_any(grouped):
    runs = [{"label": "ours"}, {"label": "ours"}, {"label": "base"}, {}]
    runs += [{"label": "wide", "network.hidden": [width]} for width in (8, 9)]
    assert sorted(labels(grouped, *runs)) == [
        *("base", "ours", "reinforce"),
        *("wide, hidden=[8]", "wide, hidden=[9]"),
    ]


def test_a_run_whose_settings_changed_midway_is_kept_apart(grouped):
    def changed(key):
        return {"changes": [{"step": 5, "key": key, "from": 0.1, "to": 0.2}]}

    groups = grouped({}, changed("total_steps"), changed("algorithm.gamma"))
    assert [(group.label, len(group.runs)) for group in groups] == [
        ("default", 2),
        ("gamma_at_start=0.1", 1),
    ]


def test_a_run_with_no_record_of_its_code_joins_none_that_has_one(grouped):
    own = {"settings": {"network.kind": "my:Torso"}}
    first, edited = (own | {"code": {"network": digest}} for digest in ("aa", "bb"))
    names = [group.label for group in grouped(own, first, edited)]
    assert names == ["default", "code.network=aa", "code.network=bb"]


def test_environments_are_never_pooled(grouped):
    groups = grouped(evaluated(500), {"settings": {"env.id": "Acrobot-v1"}} | evaluated(-80.5))
    assert [row[:4] for row in score_tables(groups)[0].rows] == [
        ["Acrobot-v1", "reinforce", "1", "\N{MINUS SIGN}80.50"],
        ["CartPole-v1", "reinforce", "1", "500.0"],
    ]


def test_a_seed_given_twice_counts_once_and_both_are_listed(grouped):
    groups = grouped(
        {"seed": 0, "status": "interrupted"} | evaluated(900), {"seed": 0} | evaluated(100)
    )
    score = groups[0].scores["final"]
    assert (score.seeds, score.mean.value, score.mean.low) == (1, 100, None)
    assert [row[2] for row in runs_table(groups).rows] == ["finished", "interrupted, not counted"]
    assert "same seed" in problems(groups)[0]


def test_a_failed_seed_counts_with_what_it_has_and_final_stays_apart_from_best(grouped):
    groups = grouped(
        {"returns": {10: 400}, "solved_at_step": 1000} | evaluated(100, 300),
        {"returns": {10: 400}, "solved_at_step": 5000} | evaluated(200, 500),
        {"returns": {10: 10}, "status": "failed", "error": "NaN in the loss."},
    )
    final, best, training = (table.rows[0] for table in score_tables(groups))
    assert final[1] == "3 (1 failed, 1 by stand-in)" and final[4:] == ["2/3", "5,000"]
    assert final[2].startswith("103.3 [") and best[2].startswith("270.0 [")
    assert training[1] == "3 (1 failed)" and training[2].startswith("270.0 [")
    assert "failed at step 10: NaN in the loss. It has no evaluation" in problems(groups)[0]


def test_tied_seeds_claim_no_certainty(grouped):
    final, _ = score_tables(grouped(evaluated(500), evaluated(500)))
    assert final.rows[0][2:] == ["500.0 [tied]"] * 2
    assert "When 2 seeds tie, up to 78% of others" in final.caption  # As 0.22 ** 2 is 5%.


def test_a_training_return_never_passes_for_an_evaluation(grouped):
    (table,) = score_tables(grouped({"returns": {10: 42}}))
    assert (table.title, table.rows[0][2]) == ("Final training return", "42.00")

"""The budgets here are steps, with time to spare, so that no result depends on the clock."""

import json

import pytest

import jaxrl
from jaxrl.studies import halving, tune
from jaxrl.studies.trainer import StudyTrainer
from tests.tiny_envs import Recall

KEYS = {"total_steps": 8192, "network.hidden": [16], "algorithm.gamma": 0.97}
KEYS |= {"algorithm.rollout_steps": 16, "monitor.enabled": False, "logging.sinks": ["console"]}


@pytest.fixture
def few_trials(monkeypatch):
    stages = [each._replace(trials=min(each.trials, 2)) for each in halving.STAGES]
    for module in (tune, halving):
        monkeypatch.setattr(module, "STAGES", tuple(stages))
    monkeypatch.setattr(halving, "_MOST_TIMES_THE_TRIALS", 2)


@pytest.mark.slow
def test_it_finds_memory_resumes_and_scores_its_winner_on_fresh_seeds(
    tmp_path, monkeypatch, few_trials, capsys
):
    def run(keys=KEYS):
        return jaxrl.tune(keys, env=Recall, minutes=600, run_dir=tmp_path, resume=True)

    def interrupted(self, points, seeds, train=StudyTrainer.train):
        if "longer" in points[0].folder:
            raise KeyboardInterrupt
        return train(self, points, seeds)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StudyTrainer, "train", interrupted)
        run()
    before = {path: path.read_bytes() for path in tmp_path.rglob("run.json")}
    winner = run()
    assert before and all(path.read_bytes() == text for path, text in before.items())

    assert winner.config.network.kind == "gru" and winner.evaluate().mean == 1
    runs = [jaxrl.load_run(path.parent) for path in tmp_path.rglob("run.json")]
    assert {each.config.algorithm.gamma for each in runs} == {0.97}
    assert len({each.config.algorithm.learning_rate for each in runs}) > 2
    fresh = {each.config.seed for each in runs if "fresh" in each.path.parent.name}
    others = {each.config.seed for each in runs if "fresh" not in each.path.parent.name}
    assert len(fresh) == 4 and winner.config.seed in fresh and not fresh & others
    rounds = json.loads((tmp_path / "study.json").read_text())["tuning"]["rounds"]
    assert {each["steps"] for each in rounds if each["stage"] == "wide"} == {2048}
    assert "kind: gru" in (tmp_path / "winner.yaml").read_text()
    assert "On 4 fresh seeds" in capsys.readouterr().out

    assert run().path == winner.path
    with pytest.raises(jaxrl.InputError, match="cannot go on"):
        run(KEYS | {"algorithm.gamma": 0.9})


@pytest.mark.slow
def test_with_no_time_it_still_leaves_a_scored_winner(tmp_path, capsys):
    winner = jaxrl.tune(KEYS, env=Recall, minutes=1e-4, run_dir=tmp_path)
    assert "fresh" in winner.path.parent.name and "final" in winner.summary["evaluation"]
    assert winner.config.total_steps == KEYS["total_steps"]
    warnings = capsys.readouterr().err
    assert "enough only for the defaults" in warnings and "to try network.kind=gru" in warnings

    whole = (tmp_path / "study.json").read_text()
    for key, value in (("variant", 7), ("trials", [7])):
        manifest = json.loads(whole)
        manifest["tuning"]["rounds"][0][key] = value
        (tmp_path / "study.json").write_text(json.dumps(manifest))
        with pytest.raises(jaxrl.InputError, match=r"study\.json: it is damaged"):
            jaxrl.tune(KEYS, env=Recall, minutes=1e-4, run_dir=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("keys", "minutes", "cause"),
    [
        ({}, 0, "minutes must be"),
        ({}, float("nan"), "minutes must be"),
        ({"evaluation.episodes": 0}, 1, "by evaluating"),
        ({"max_seconds": 5}, 1, "Give it minutes"),
    ],
)
def test_bad_input_is_refused(tmp_path, keys, minutes, cause):
    with pytest.raises(jaxrl.InputError, match=cause):
        jaxrl.tune(keys, env=Recall, minutes=minutes, run_dir=tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_a_leader_that_time_cut_off_is_not_passed_over():
    def round_of(stage, trial, score, **more):
        own = {"variant": trial, "trials": [trial], "scores": [score and [score, 0]]}
        return {"stage": stage, "seeds": [0], "steps": 1} | own | more

    def ranking(**more):
        rounds = [round_of("wide", 0, 1), round_of("wide", 1, 9), round_of("longer", 0, 2)]
        trials = [{"variant": variant, "place": []} for variant in (0, 1)]
        return halving.Log(
            trials=trials, rounds=[*rounds, round_of("longer", 1, None, **more)]
        ).ranking()

    assert ranking(is_cut=True) == [1, 0]
    assert ranking() == [0]  # It failed.


@pytest.mark.parametrize(("most_steps", "expected"), [(10_000, True), (10**7, False)])
def test_time_that_no_trial_needs_goes_to_compiling_a_variant(most_steps, expected):
    timed = {"start_seconds": 12, "step_seconds": 1e-5, "run_seconds": 0.1}
    first = {"stage": "timing", "variant": 0, "trials": [0], "seeds": [0], "steps": 1} | timed
    log = halving.Log(trials=[{"variant": 0, "place": []}], rounds=[first])
    assert halving.Planner(log, 0, 10_000, most_steps, int).can_afford_variant(45) == expected

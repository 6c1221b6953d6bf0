import json
import shutil
import signal

import pytest

import jaxrl
from jaxrl.runs import checkpoints
from jaxrl.support import signals
from jaxrl.support.errors import Terminated
from tests.training import scripted
from tests.training.scripted import after, raising, train

OFTEN = {"evaluation.every_steps": 100, "checkpoint.every_steps": 100}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train("fixed", tmp_path_factory.mktemp("whole"), OFTEN).path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def assert_same_run(folder, expected):
    assert scripted.outcome(folder) == scripted.outcome(expected)
    rows = [pytest.approx(row) for row in scripted.untimed_metrics(expected)]
    assert scripted.untimed_metrics(folder) == rows
    for file in ("media/index.jsonl", "config.yaml"):
        assert (folder / file).read_bytes() == (expected / file).read_bytes()
    for key in ("status", "steps", "evaluation", "error"):
        assert scripted.manifest(folder)[key] == scripted.manifest(expected)[key]


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (sending(signal.SIGINT), KeyboardInterrupt),
        (sending(signal.SIGINT, signal.SIGINT), KeyboardInterrupt),
        (sending(signal.SIGTERM), Terminated),
    ],
)
def test_a_run_interrupted_again_and_again_ends_the_same(whole, tmp_path, capsys, action, error):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    steps, identities = [], set()
    for _ in range(5):
        with pytest.raises(error):
            train("fixed", tmp_path, OFTEN, resume=True, on_step=[steps.append, after(40, action)])
        run = jaxrl.load_run(tmp_path)
        identities.add(run.summary["id"])
        assert run.summary["status"] == "interrupted"
        assert run.summary["steps"] == checkpoints.latest_step(tmp_path) == len(steps)
        assert run.metrics["episode/count"].sum() == len(run.episodes)
        assert f"--run-dir {tmp_path} --resume" in capsys.readouterr().err
    run = train("fixed", tmp_path, OFTEN, resume=True, on_step=steps.append)
    assert_same_run(tmp_path, whole)
    assert identities == {run.summary["id"]}
    assert run.metrics["time"].is_monotonic_increasing
    assert len({(step.observer, step.episode, step.index) for step in steps}) == len(steps) == 600
    assert all(step.index == step.observation[1] for step in steps)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_a_signal_just_before_an_evaluation_does_not_split_its_row(whole, tmp_path):
    with pytest.raises(Terminated):
        train("fixed", tmp_path, OFTEN, on_step=after(108, sending(signal.SIGTERM)))
    assert scripted.untimed_metrics(tmp_path)[-1]["step"] == 108
    assert_same_run(train("fixed", tmp_path, OFTEN, resume=True).path, whole)


def test_sighup_exits_with_129_unless_it_is_ignored_as_under_nohup(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            train("fixed", tmp_path, on_step=after(40, sending(signal.SIGHUP)))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        run = train("fixed", tmp_path, resume=True, on_step=after(40, sending(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert run.summary["status"] == "finished"


def test_keyboard_interrupt_from_a_callback_is_ctrl_c(whole, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train("fixed", tmp_path, OFTEN, on_episode=after(10, raising(KeyboardInterrupt)))
    assert scripted.manifest(tmp_path)["steps"] == checkpoints.latest_step(tmp_path)
    assert_same_run(train("fixed", tmp_path, OFTEN, resume=True).path, whole)


def test_a_later_ctrl_c_stops_unsaved(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train("fixed", tmp_path, OFTEN, on_step=after(1, sending(signal.SIGTERM, signal.SIGINT)))
    assert scripted.manifest(tmp_path)["status"] == "interrupted"
    assert checkpoints.latest_step(tmp_path) is None
    assert_same_run(train("fixed", tmp_path, OFTEN, resume=True).path, whole)


def test_a_failed_run_goes_on(whole, tmp_path):
    with pytest.raises(KeyError):
        train("fixed", tmp_path, OFTEN, on_episode=after(30, raising(KeyError)))
    during = []
    look = after(1, lambda: during.append(scripted.manifest(tmp_path)))
    train("fixed", tmp_path, OFTEN, resume=True, on_episode=look)
    assert scripted.outcome(tmp_path) == scripted.outcome(whole)
    assert (during[0]["status"], during[0]["error"]) == ("running", None)


@pytest.mark.parametrize("budget", [600, 300])
def test_a_finished_run_is_left_alone(copy, capsys, budget):
    before = scripted.files(copy)
    run = train("fixed", copy, OFTEN | {"total_steps": budget}, resume=True)
    assert "finished at step 600. To train on, raise total_steps." in capsys.readouterr().err
    with pytest.raises(jaxrl.InputError, match="already holds a run"):
        train("fixed", copy, OFTEN)
    assert scripted.files(copy) == before
    assert run.summary["steps"] == 600


def test_half_and_half_equals_the_whole(tmp_path, capsys):
    train("whole", tmp_path / "halves", {"total_steps": 300})
    train("whole", tmp_path / "halves", resume=True)
    assert "the learning rate stays constant" in capsys.readouterr().err
    assert scripted.outcome(tmp_path / "halves") == scripted.outcome(
        train("whole", tmp_path / "w").path
    )


def test_a_raised_budget_moves_the_schedule_and_says_so(copy, capsys):
    changes = {"total_steps": 1200, "algorithm.learning_rate": 0.01, "logging.every_steps": 1}
    run = train("fixed", copy, OFTEN | changes, resume=True)
    assert "50%; the learning rate jumps to that point of its linear" in capsys.readouterr().err
    rate = run.metrics.set_index("step")["train/learning_rate"][612]
    assert rate == pytest.approx(0.005)
    assert {"step": 600, "key": "total_steps", "from": 600, "to": 1200} in run.summary["changes"]
    assert run.config.total_steps == run.summary["steps"] == 1200


def test_a_solved_run_goes_on_only_for_a_higher_target(tmp_path, capsys):
    train("whole", tmp_path, {"stop_at_return": 2})
    before = scripted.files(tmp_path)
    for changes in ({"stop_at_return": 2, "total_steps": 9000}, {"stop_at_return": 1}):
        train("whole", tmp_path, changes, resume=True)
        assert "solved. To train on, raise stop_at_return" in capsys.readouterr().err
        assert scripted.files(tmp_path) == before
    assert train("whole", tmp_path, resume=True).summary["solved_at_step"] is None
    assert scripted.outcome(tmp_path) == scripted.outcome(train("whole", tmp_path / "w").path)


@pytest.mark.parametrize("ending", ["solved", "stopped", "spent"])
def test_a_kill_after_the_last_save_trains_no_further(tmp_path, ending):
    overrides = {"stop_at_return": 1 if ending == "solved" else None}
    stop = after(5, raising(jaxrl.StopTraining)) if ending == "stopped" else None
    summary = train("fixed", tmp_path, overrides, on_episode=stop).summary
    before = scripted.outcome(tmp_path), scripted.untimed_metrics(tmp_path)
    stale = summary | {"status": "running", "steps": 0, "solved_at_step": None}
    (tmp_path / "run.json").write_text(json.dumps(stale))
    again = train("fixed", tmp_path, overrides, resume=True).summary
    assert (scripted.outcome(tmp_path), scripted.untimed_metrics(tmp_path)) == before
    assert again | {"seconds": 0, "time": 0} == summary | {"seconds": 0, "time": 0}


def test_a_run_that_a_callback_stopped_needs_a_raised_budget(tmp_path, capsys):
    steps = train("whole", tmp_path, on_episode=after(5, raising(jaxrl.StopTraining))).summary[
        "steps"
    ]
    assert train("whole", tmp_path, resume=True).summary["steps"] == steps < 600
    assert "stopped by a callback" in capsys.readouterr().err
    assert train("whole", tmp_path, {"total_steps": 700}, resume=True).summary["steps"] >= 700


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"num_observers": 2},
        {"network.hidden": [5]},
        {"normalize.rewards": False},
        {"env.params.risk": 0.5},
        {"logging.info": []},
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name(copy, change):
    before = scripted.files(copy)
    with pytest.raises(jaxrl.InputError, match=f"^{next(iter(change))} cannot change"):
        train("fixed", copy, OFTEN | change | {"total_steps": 900}, resume=True)
    assert scripted.files(copy) == before


def test_a_damaged_checkpoint_falls_back_and_half_lines_are_cut(whole, copy, capsys):
    newest = max((copy / "checkpoints").glob("step-*"))
    newest.write_bytes(newest.read_bytes()[:-100])
    (copy / "run.json").write_text(json.dumps(scripted.manifest(copy) | {"status": "running"}))
    for log, half in {"episodes.csv": "612,5", "metrics.jsonl": '{"step":6'}.items():
        with (copy / log).open("a") as file:
            file.write(half)
    assert jaxrl.load_run(copy).episodes.equals(jaxrl.load_run(whole).episodes)
    train("fixed", copy, OFTEN, resume=True)
    err = capsys.readouterr().err
    assert f"warning: Checkpoint {newest} is damaged" in err
    assert "from step 504" in err
    assert_same_run(copy, whole)


@pytest.mark.parametrize("fate", ["damaged", "gone"])
def test_a_finished_run_without_checkpoints_is_not_overwritten(copy, fate):
    for file in (copy / "checkpoints").iterdir():
        file.unlink() if fate == "gone" else file.write_text("")
    before = scripted.files(copy)
    train("fixed", copy, OFTEN, resume=True)
    with pytest.raises(jaxrl.InputError, match=fate):
        train("fixed", copy, OFTEN | {"total_steps": 900}, resume=True)
    assert scripted.files(copy) == before


def test_the_latest_few_and_the_best_are_kept(whole):
    names = sorted(file.name for file in (whole / "checkpoints").iterdir())
    assert names == ["best.npz", *(f"step-{step:015}.npz" for step in (408, 504, 600))]
    rows = [row for row in scripted.untimed_metrics(whole) if "eval/return_mean" in row]
    assert [row["step"] for row in rows] == [108, 204, 300, 408, 504, 600]
    score, step = max((row["eval/return_mean"], row["step"]) for row in rows)
    final = rows[-1]["eval/return_mean"]
    assert scripted.manifest(whole)["evaluation"] == {
        "final": final,
        "best": score,
        "best_step": step,
    }
    assert checkpoints.load_best(whole).arrays["progress/steps"].tolist() == [0, step]


def test_saving_by_seconds(tmp_path):
    train("whole", tmp_path, {"checkpoint.every_seconds": 1e-6, "checkpoint.keep": 2})
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 2


def test_resuming_needs_a_folder():
    with pytest.raises(jaxrl.InputError, match="--run-dir"):
        jaxrl.fit("cartpole", resume=True)

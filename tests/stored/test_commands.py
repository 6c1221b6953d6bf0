"""The stored run of format 1, and the commands that take a run. Never make that run again."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs import checkpoints
from tests.small_runs import save_checkpoint

STORED = Path(__file__).parent / "version_1" / "cartpole"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def command(capsys, *arguments):
    return main(list(map(str, arguments))), *capsys.readouterr()


def test_it_opens_and_decides_as_it_did(folder):
    run = jaxrl.load_run(folder)
    assert (run.summary["format_version"], run.config.total_steps) == (1, 1024)
    assert run.metrics["step"].tolist() == [256, 512, 768, 1024]
    assert run.metrics["episode/count"].sum() == len(run.episodes) > 0
    assert len(run.system) >= 2 and run.plot().axes
    decisions = json.loads((STORED / "decisions.json").read_text())
    assert set(decisions["actions"]) == {0, 1}
    assert run.policy(decisions["observations"]).tolist() == decisions["actions"]
    assert not any("/" in word for word in run.summary["command"])


def test_it_resumes_in_mid_episode_with_a_profile(folder, capsys):
    arrays = checkpoints.load_latest(folder).arrays
    assert arrays["rollout/tally/length"].any()
    before = (folder / "episodes.csv").read_bytes()
    arguments = ["--run-dir", folder, "--resume", "--profile", "total_steps=4096"]
    status, out, err = command(capsys, "train", *arguments)
    assert status == 0 and "Finished after 4,096 steps" in out
    assert "warning" not in err
    assert (folder / "episodes.csv").read_bytes().startswith(before)
    now = checkpoints.load_latest(folder).arrays
    assert now["normalizers/observations/seen"] == 4096
    assert now["optimizer/count"] == 4 * arrays["optimizer/count"]
    for observer, own in jaxrl.load_run(folder).episodes.groupby("observer"):
        assert own["episode"].tolist() == list(range(len(own)))
        assert own["length"].sum() + now["rollout/tally/length"][observer] == 1024
    assert b"chunk" in next((folder / "profile").rglob("*.xplane.pb")).read_bytes()


def test_episodes_that_no_longer_fit_start_again(folder, capsys):
    arrays, notes = checkpoints.load_latest(folder)
    arrays["rollout/from_another_release"] = arrays.pop("rollout/tally/length")
    save_checkpoint(folder, checkpoints.Checkpoint(arrays, notes), 1)
    arguments = ["--run-dir", folder, "--resume", "total_steps=1088", "--profile"]
    status, _, err = command(capsys, "train", *arguments)
    assert status == 0 and "they start again" in err
    assert "too soon for a whole profile" in err


def test_divergence_exits_with_1(folder, capsys):
    changes = ["total_steps=4096", "algorithm.learning_rate=1e30"]
    status, out, err = command(capsys, "train", "--run-dir", folder, "--resume", *changes)
    assert (status, out) == (1, "")
    assert "error: Update 17 met a NaN or an infinity" in err
    assert "last good checkpoint at step 1,024" in err


def test_the_command_and_python_evaluate_alike(folder, tmp_path, capsys):
    from scipy import stats

    arrays, notes = checkpoints.load_best(folder)  # Marked, to tell it from the last.
    checkpoints.save_best(folder, checkpoints.Checkpoint(arrays, replace(notes, steps=7)))
    run, gif = jaxrl.load_run(folder), tmp_path / "a" / "episode.gif"
    scores = run.evaluate(20, checkpoint="best", overrides={"evaluation.greedy": False, "seed": 3})
    assert scores.returns.tolist() == scores.lengths.tolist() and len(scores.returns) == 20
    arguments = ["--checkpoint", "best", "--episodes", 20, "evaluation.greedy=false", "seed=3"]
    status, out, _ = command(capsys, "evaluate", folder, *arguments, "--gif", gif)
    low, high = stats.ttest_1samp(scores.returns.astype(float), 0).confidence_interval()
    _, policy, random = (" ".join(line.split()) for line in out.splitlines())
    assert status == 0 and random.endswith("random policy")
    mean = np.mean(scores.lengths)
    assert policy == f"{mean:.5g} ({low:.5g} to {high:.5g}) sampled policy at step 7"
    with PIL.Image.open(gif) as picture:  # A GIF merges frames that are the same.
        assert scores.lengths[0] / 2 < picture.n_frames <= scores.lengths[0] + 1


def test_one_episode_has_no_interval_and_overrides_take_effect(folder, capsys):
    arguments = ["--json", "--episodes", 1, "env.params.max_steps_in_episode=3"]
    result = json.loads(command(capsys, "evaluate", folder, *arguments)[1])
    assert (result["mean"], result["interval"], result["random"]["mean"]) == (3, [None, None], 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--episodes 0", "at least 1"),
        ("network.hidden=[4]", "network.hidden cannot change after training"),
        ("env.params.gravty=1", "'gravity'"),
        ("env.id=Acrobot-v1", "does not fit"),
    ],
)
def test_bad_input_to_evaluate(folder, capsys, arguments, words):
    status, out, err = command(capsys, "evaluate", folder, *arguments.split())
    assert (status, out) == (2, "") and words in err


def test_missing_checkpoints_are_explained(folder, capsys):
    shutil.rmtree(folder / "checkpoints")
    assert "no checkpoint yet" in command(capsys, "evaluate", folder)[2]
    assert "no best checkpoint" in command(capsys, "evaluate", folder, "--checkpoint", "best")[2]


def test_a_newer_format_is_refused(folder, capsys):
    (folder / "run.json").write_text('{"format_version": 3}')
    for arguments in (["evaluate", folder], ["train", "--resume", "--run-dir", folder]):
        status, _, err = command(capsys, *arguments)
        assert status == 2 and "Upgrade jaxrl" in err
    with pytest.raises(jaxrl.InputError, match="format version 3"):
        jaxrl.load_run(folder)


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("from gymnax.environments import CartPole\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("theirs", None)


def edit_config(folder, old, new):
    text = (folder / "config.yaml").read_text()
    assert old in text
    (folder / "config.yaml").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("id: CartPole-v1", "id: theirs:CartPole"),
        ("id: CartPole-v1", "id: gymnasium:theirs:CartPole-v1"),
        ("kind: mlp", "kind: theirs:Torso"),
    ],
)
def test_a_module_that_the_config_names_is_not_imported(folder, module, capsys, old, new):
    edit_config(folder, old, new)
    run = jaxrl.load_run(folder)
    assert "theirs" in str(run.config) and len(run.episodes)
    for use in (lambda: run.policy, run.evaluate):
        with pytest.raises(jaxrl.InputError, match="allow_imports"):
            use()
    for arguments in (
        ["evaluate"],
        ["export", "-o", folder / "p"],
        ["train", "--resume", "--run-dir"],
    ):
        status, _, err = command(capsys, *arguments, folder)
        assert status == 2 and "runs its code" in err
    assert "theirs" not in sys.modules


def test_named_code_is_imported_only_if_allowed_and_needed(folder, module, capsys):
    from gymnax.environments import CartPole

    edit_config(folder, "on_step: []", "on_step: [theirs:hook]")
    assert jaxrl.load_run(folder).policy.initial_state(1) == {}
    assert command(capsys, "train", "--resume", "--run-dir", folder)[0] == 2
    edit_config(folder, "id: CartPole-v1", "id: theirs:CartPole")
    assert jaxrl.load_run(folder, env=CartPole()).policy.initial_state(1) == {}
    assert "theirs" not in sys.modules
    assert command(capsys, "export", folder, "--allow-imports", "-o", folder / "p.onnx")[0] == 0
    assert "theirs" in sys.modules

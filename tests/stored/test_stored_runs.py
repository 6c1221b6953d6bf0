"""Runs that a release made. Each must open, decide, export and resume as it did there."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.cli.main import main

HERE = Path(__file__).parent
# `version_1` is from commit 55a953f, and `version_1_encoding` from ff4f569.
HASHES = {
    "version_1/cartpole": "8777dd46cc72ab4b",
    "version_1/episodes": "40e5b0f28a799713",
    "version_1/frames_first": "200f042621b08ae8",
    "version_1/gru": "415f4dd8ca9a0b5e",
    "version_1/off_centre": "891b369a710ce1a8",
    "version_1/study": "a243d0fcaecf7c95",
    "version_1_encoding/composite": "cf4448e6d5148b8b",
    "version_1_encoding/dqn": "1af553dc17fcdcd1",
    "version_1_encoding/episodes": "46aac08aba9cbddd",
    "version_1_encoding/extra": "0163b5f8b292a93f",
    "version_1_encoding/sac": "ac41e0c79475c285",
    "version_1_encoding/search": "acf830b1499160be",
    "version_1_encoding/wrapped": "8306a8546180c558",
}
RUNS = [name for name in HASHES if (HERE / name / "resumed.csv").exists()]


@pytest.fixture(autouse=True)
def stored_envs(monkeypatch):
    monkeypatch.syspath_prepend(HERE)


def digest(path):
    found = hashlib.sha256()
    for file in sorted(path.rglob("*")):
        if file.is_file():
            found.update(file.relative_to(path).as_posix().encode() + file.read_bytes())
    return found.hexdigest()[:16]


def test_none_was_made_again():
    assert {name_of(path): digest(path) for path in HERE.glob("version_*/*")} == HASHES


def name_of(path):
    return path.relative_to(HERE).as_posix()


def copy(name, tmp_path):
    """The folder, and the run in it that was last to train."""
    folder = shutil.copytree(HERE / name / "run", tmp_path / "run")
    return folder, max([*folder.glob("*-fresh/*/run.json")] or folder.rglob("run.json")).parent


def assert_same_episodes(found, expected):
    """Another CPU rounds differently, which shows in the returns of continuous actions."""
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(expected), rtol=1e-3)


def by_name(prefix, value):
    """As ONNX names the parts of an observation or an action."""
    if isinstance(value, dict):
        return {f"{prefix}.{key}": part for key, part in value.items()}
    return {prefix: value}


@pytest.mark.parametrize("name", RUNS)
def test_it_decides_and_exports_as_it_did(name, tmp_path):
    _, path = copy(name, tmp_path)
    decisions = json.loads((HERE / name / "decisions.json").read_text())
    policy, file = jaxrl.load_run(path, allow_imports=True).policy, str(tmp_path / "policy.onnx")
    assert main(["export", str(path), "--allow-imports", "-o", file]) == 0
    exported = onnxruntime.InferenceSession(file)
    dtypes = {x.name: x.type[7:-1].replace("float", "float32") for x in exported.get_inputs()}
    seen = by_name("observation", decisions["observations"])
    seen = {key: np.array(part, dtypes[key]) for key, part in seen.items()}
    if "state" in dtypes:
        state, theirs = policy.initial_state(8), np.zeros((8, 4), "f4")
        for now, expected in zip(seen["observation"], decisions["actions"], strict=True):
            state, actions = policy.step(state, now)
            same, theirs = exported.run(None, {"observation": now, "state": theirs})
            assert actions.tolist() == same.tolist() == expected
        return
    raw = seen.get("observation", decisions["observations"])
    ours, expected = by_name("action", policy(raw)), by_name("action", decisions["actions"])
    for key, theirs in zip(expected, exported.run(list(expected), seen), strict=True):
        assert_allclose(ours[key], expected[key], atol=1e-5)
        assert_allclose(theirs, expected[key], atol=1e-5)


@pytest.mark.parametrize("name", [name for name in RUNS if "search" not in name])
@pytest.mark.slow
def test_it_resumes_as_it_did(name, tmp_path, capsys):
    folder, path = copy(name, tmp_path)
    budget = jaxrl.load_run(path).config.total_steps + 512
    config = [] if "study" in name else ["--config", str(path / "config.yaml")]
    changes = [f"total_steps={budget}", "evaluation.episodes=0"]
    if "wrapped" in name:
        del changes[-1]  # Its scenarios need evaluation.
    assert main(["train", *config, "--run-dir", str(folder), "--resume", *changes]) == 0
    assert "warning" not in capsys.readouterr().err
    assert_same_episodes(path / "episodes.csv", HERE / name / "resumed.csv")


@pytest.mark.slow
def test_a_search_goes_on_as_it_did(tmp_path):
    name = "version_1_encoding/search"
    folder, _ = copy(name, tmp_path)
    words = ["--seeds", "0", "--trials", "3", "algorithm.gamma=0.9..0.99", "--resume"]
    config = shutil.copy(folder / "winner.yaml", tmp_path)
    assert main(["sweep", "--config", str(config), "--run-dir", str(folder), *words]) == 0
    assert_same_episodes(folder / "trial-002/seed-0/episodes.csv", HERE / name / "resumed.csv")


@pytest.mark.parametrize(("old", "new"), [("seed:", "# Mine.\nseed:"), ("seed: ", "seed: 9")])
def test_a_search_keeps_a_winner_that_was_edited(tmp_path, capsys, old, new):
    folder, _ = copy("version_1_encoding/search", tmp_path)
    config = shutil.copy(winner := folder / "winner.yaml", tmp_path)
    winner.write_text(winner.read_text().replace(old, new))
    words = ["--seeds", "0", "--trials", "3", "algorithm.gamma=0.9..0.99", "--resume"]
    assert main(["sweep", "--config", str(config), "--run-dir", str(folder), *words]) == 2
    assert "not as jaxrl wrote it" in capsys.readouterr().err


@pytest.mark.parametrize("folder", sorted(HERE.glob("version_*/episodes/*")), ids=name_of)
@pytest.mark.slow
def test_its_config_gives_the_same_episodes(folder, tmp_path):
    changes = {"evaluation.episodes": 0}
    if name_of(folder) == "version_1/episodes/ppo_continuous":
        changes["network.unscaled_means"] = True  # The changelog's step.
    run = jaxrl.fit(folder / "config.yaml", changes, run_dir=tmp_path)
    assert_same_episodes(run.path / "episodes.csv", folder / "episodes.csv")

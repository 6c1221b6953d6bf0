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
STORED = HERE / "version_1"
RUNS = ["off_centre", "frames_first", "gru", "study"]
HASHES = {
    "cartpole": "8777dd46cc72ab4b",
    "episodes": "40e5b0f28a799713",
    "frames_first": "200f042621b08ae8",
    "gru": "415f4dd8ca9a0b5e",
    "off_centre": "891b369a710ce1a8",
    "study": "a243d0fcaecf7c95",
}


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
    assert {path.name: digest(path) for path in STORED.iterdir()} == HASHES


def copy(name, tmp_path):
    """The folder, and the run in it: of a study, the last."""
    folder = shutil.copytree(STORED / name / "run", tmp_path / "run")
    return folder, max(folder.rglob("run.json")).parent


def assert_same_episodes(found, expected):
    """Another CPU rounds differently, which shows in the returns of continuous actions."""
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(expected), rtol=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_it_decides_and_exports_as_it_did(name, tmp_path):
    _, path = copy(name, tmp_path)
    decisions = json.loads((STORED / name / "decisions.json").read_text())
    seen = np.array(decisions["observations"], "u1" if name == "frames_first" else "f4")
    policy, file = jaxrl.load_run(path, allow_imports=True).policy, str(tmp_path / "policy.onnx")
    assert main(["export", str(path), "--allow-imports", "-o", file]) == 0
    exported = onnxruntime.InferenceSession(file)
    if name == "gru":
        state, theirs = policy.initial_state(8), np.zeros((8, 4), "f4")
        for now, expected in zip(seen, decisions["actions"], strict=True):
            state, actions = policy.step(state, now)
            same, theirs = exported.run(None, {"observation": now, "state": theirs})
            assert actions.tolist() == same.tolist() == expected
    else:
        assert_allclose(policy(seen), decisions["actions"], atol=1e-5)
        assert_allclose(exported.run(None, {"observation": seen})[0], policy(seen), atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_as_it_did(name, tmp_path, capsys):
    folder, path = copy(name, tmp_path)
    budget = jaxrl.load_run(path).config.total_steps + 512
    config = [] if name == "study" else ["--config", str(path / "config.yaml")]
    changes = [f"total_steps={budget}", "evaluation.episodes=0"]
    assert main(["train", *config, "--run-dir", str(folder), "--resume", *changes]) == 0
    assert "warning" not in capsys.readouterr().err
    assert_same_episodes(path / "episodes.csv", STORED / name / "resumed.csv")


@pytest.mark.parametrize("folder", sorted((STORED / "episodes").iterdir()), ids=lambda p: p.name)
def test_its_config_gives_the_same_episodes(folder, tmp_path):
    run = jaxrl.fit(folder / "config.yaml", {"evaluation.episodes": 0}, run_dir=tmp_path)
    assert_same_episodes(run.path / "episodes.csv", folder / "episodes.csv")

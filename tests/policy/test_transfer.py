"""`init_from`."""

import shutil

import numpy as np
import pytest

import jaxrl
from tests.small_runs import PPO, REINFORCE, arrays

NORMALIZED = PPO | {"normalize": {"observations": True, "rewards": True}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return jaxrl.fit(NORMALIZED, run_dir=tmp_path_factory.mktemp("source"))


@pytest.mark.slow
def test_new_runs_take_the_networks_and_normalisers_and_nothing_else(source, tmp_path):
    copy = shutil.copytree(source.path, tmp_path / "copy")
    changes = {"init_from": copy, "total_steps": 64, "algorithm.learning_rate": 0}
    changes |= {"env.params.gravity": 12.0}
    study = {"seeds": [1, 2], "run_dir": tmp_path / "study", "resume": True}
    for run in jaxrl.sweep(NORMALIZED, changes, **study):
        np.testing.assert_equal(arrays(run, "params"), arrays(source, "params"))
        assert arrays(run)["normalizers/observations/seen"] == 512 + 64
        assert arrays(run)["normalizers/returns/seen"] == 512 + 64
        assert (arrays(run)["optimizer/count"], run.summary["steps"]) == (8, 64)
        assert run.summary["init_from"] == {
            "path": str(copy),
            "id": source.summary["id"],
            "step": 512,
        }
    shutil.rmtree(copy)  # Resuming no longer needs it.
    resumed = jaxrl.sweep(NORMALIZED, changes | {"total_steps": 128}, **study)
    np.testing.assert_equal(arrays(resumed[0], "params"), arrays(source, "params"))


def test_make_starts_from_it_too(source):
    trainer = jaxrl.make(NORMALIZED, {"init_from": source.path})
    seen = np.random.default_rng(0).normal(0, 0.1, (64, 4))
    assert (trainer.act(trainer.init(7), seen) == source.policy(seen)).all()


def test_a_critic_that_the_source_lacks_starts_afresh(tmp_path, capsys):
    first = jaxrl.fit(REINFORCE, run_dir=tmp_path / "first")
    changes = {"init_from": first.path, "algorithm.learning_rate": 0}
    second = jaxrl.fit(PPO, changes, run_dir=tmp_path / "second")
    np.testing.assert_equal(arrays(second, "params/policy"), arrays(first, "params"))
    assert "no value_head or value_torso, so they start afresh" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"network.hidden": [9]},
            r"params/policy_head/kernel is float32\[8, 2\], not float32\[9, 2\]",
        ),
        ({"network.hidden": [8, 8]}, "has no params/policy_torso/Dense_1"),
        ({"env.id": "Acrobot-v1"}, r"policy read observation \[4\]"),
        ({"network.activation": "relu"}, "network.activation=tanh"),
        ({"normalize.observations": False}, "normalize.observations=True"),
        ({"init_from": "nowhere"}, "nowhere is not a run"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(source, tmp_path, changes, message):
    with pytest.raises(jaxrl.InputError, match=f"^init_from: .*{message}"):
        jaxrl.fit(NORMALIZED, {"init_from": source.path} | changes, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()

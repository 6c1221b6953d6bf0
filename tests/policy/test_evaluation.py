"""What an evaluation reports besides its mean."""

import json
from importlib.metadata import version

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.policy.evaluation import Evaluation
from tests.envs.python_envs import env_id
from tests.small_runs import PPO
from tests.training.scripted import MODES, Countdown


class Shop(Countdown):
    """Runs out of stock `risk` times each step, and counts on after the episode's end."""

    def step_env(self, key, state, action, params):
        *outcome, _ = super().step_env(key, state, action, params)
        time = outcome[1].time
        return *outcome, {"stockouts": jnp.int32(time * params.risk), "open": time < 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    changes = {
        "env.id": f"{__name__}:Shop",
        "env.params.risk": 2.0,
        "logging.info": ["stockouts", "open"],
        "evaluation.episodes": 16,
    }
    return jaxrl.fit(MODES["whole"], changes, run_dir=tmp_path_factory.mktemp("shop"))


def test_training_logs_the_entries_of_its_evaluation(run):
    row = run.metrics.iloc[-1]
    assert row["eval/info/stockouts_mean"] == 2 * row["eval/length_mean"]
    assert 0 < row["eval/info/open_mean"] < 1


def test_python_and_the_command_report_them_under_changed_parameters(run, capsys):
    scores = run.evaluate(16, overrides={"env.params.risk": 3.0})
    assert len(set(scores.lengths)) > 2
    assert scores.info["stockouts"].tolist() == (3 * scores.lengths).tolist()
    assert scores.info["open"].tolist() == (scores.lengths < 3).tolist()

    command = ["evaluate", str(run.path), "env.params.risk=3", "--episodes=16", "--allow-imports"]
    stockouts = 3 * scores.lengths.mean()  # Actions change nothing, so a random policy's too.
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    expected = {"stockouts": stockouts, "open": np.mean(scores.lengths < 3)}
    assert result["info_mean"] == result["random"]["info_mean"] == expected
    assert main(command) == 0
    line = f"Mean info/stockouts: {stockouts:.5g} (greedy policy), {stockouts:.5g} (random policy)"
    assert line in capsys.readouterr().out.splitlines()


def test_an_entry_that_another_environment_lacks_is_nan(run):
    scores = run.evaluate(3, overrides={"env.id": "tests.training.scripted:Countdown"})
    assert np.isnan(scores.info["stockouts"]).tolist() == [True] * 3


def test_equal_returns_give_no_interval():
    def interval(*returns):
        return Evaluation(np.float32(returns), np.ones(len(returns)), {}, 0, {}, 0).interval

    assert np.isnan([interval(500), interval(500, 500, 500)]).all()
    assert interval(1, 3) == pytest.approx((2 - 12.7062, 2 + 12.7062), abs=1e-3)


def test_an_episode_that_was_cut_off_is_never_passed_off_as_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jaxrl.core.evaluate.LONGEST_EPISODE", 80)
    monkeypatch.setattr("jaxrl.core.evaluate.CUT_AT", 50)
    keys = {"env.id": env_id("Endless"), "env.workers": 0, "evaluation.episodes": 3}
    run = jaxrl.fit(PPO, keys | {"logging.sinks": ["console"]}, run_dir=tmp_path)
    assert "3 of the episodes did not end" in capsys.readouterr().out
    assert run.summary["evaluation"]["cut"] == run.metrics["eval/cut_episodes"].iloc[-1] == 3
    assert run.evaluate(2).cut == 2
    assert run.evaluate(2, overrides={"env.time_limit": 50}).cut == 0


def test_a_run_knows_the_version_of_its_suite(tmp_path, capsys):
    keys = {"env.id": "gymnasium:CartPole-v1", "env.workers": 0}
    manifest = jaxrl.fit(PPO, keys, run_dir=tmp_path).summary
    assert manifest["versions"]["gymnasium"] == version("gymnasium")
    manifest["versions"]["gymnasium"] = "0.29"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    jaxrl.load_run(tmp_path).evaluate(1)
    assert "trained with gymnasium 0.29" in capsys.readouterr().err
    resumed = jaxrl.fit(PPO, keys | {"total_steps": 576}, run_dir=tmp_path, resume=True)
    change = {"step": 512, "key": "versions.gymnasium", "from": "0.29", "to": version("gymnasium")}
    assert change in resumed.summary["changes"]

"""Entries of `info` in evaluations, where each can be worked out from the episode's length."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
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

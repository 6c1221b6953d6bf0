import errno
import math
import os

import numpy as np
import pytest

import jaxrl
from jaxrl.drivers.driver import Executables
from jaxrl.runs import checkpoints
from jaxrl.support import files
from jaxrl.telemetry import logbook
from tests.training import scripted
from tests.training.scripted import after, train


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A sound run, a risk that spares its first three updates, and the update that it strikes."""
    batches = []
    folder = tmp_path_factory.mktemp("clean")
    train("whole", folder, {"total_steps": 20_000}, on_step=jaxrl.batched(batches.append))
    # An episode of one step never acts on a spoilt observation, so the first struck must be longer.
    unluckiest = [batch.observation[batch.observation[:, 2].argmin()] for batch in batches]
    for index, (goal, _, luck, _) in enumerate(unluckiest[3:], start=3):
        if luck < (risk := min(each[2] for each in unluckiest[:index])) and goal > 1:
            return folder, float(risk), index + 1
    raise AssertionError("no update was unluckier than the first three")


@pytest.mark.parametrize(
    ("name", "value", "culprit"),
    [
        ("bad_observation", -1.0, "observation"),
        ("bad_reward", math.inf, "reward"),
        ("bad_reward", 1e28, "gradient"),  # The loss is finite, but not the gradient's norm.
    ],
)
def test_a_non_finite_value_stops_the_run(clean, tmp_path, capsys, name, value, culprit):
    folder, risk, update = clean
    faults = {"env.params.risk": risk, f"env.params.{name}": value}
    overrides = faults | {"total_steps": 20_000, "checkpoint.every_steps": 20}
    with pytest.raises(jaxrl.TrainingError, match=f"^Update {update:,} .* in the {culprit}"):
        train("whole", tmp_path, overrides)
    summary = scripted.manifest(tmp_path)
    assert (summary["status"], summary["updates"]) == ("failed", update - 1)
    sound = [row for row in scripted.episodes(folder) if row["update"] < update]
    assert scripted.episodes(tmp_path) == sound
    arrays, notes = checkpoints.load_latest(tmp_path)
    assert notes.steps == summary["steps"]
    assert all(np.isfinite(arrays[name]).all() for name in arrays if not name.endswith("/score"))
    assert f"last good checkpoint at step {notes.steps:,}" in capsys.readouterr().err


def test_an_infinite_loss_is_named_and_spoils_nothing(tmp_path):
    updates = train("whole", tmp_path).summary["updates"]
    before = scripted.outcome(tmp_path)
    overflowing = {"total_steps": 900, "algorithm.entropy_weight": 3e38}
    with pytest.raises(jaxrl.TrainingError, match=f"^Update {updates + 1} .* in the loss"):
        train("whole", tmp_path, overflowing, resume=True)
    assert scripted.outcome(tmp_path) == before
    train("whole", tmp_path, {"total_steps": 900}, resume=True)
    whole = train("whole", tmp_path / "whole", {"total_steps": 900})
    assert scripted.outcome(tmp_path) == scripted.outcome(whole.path)


@pytest.mark.parametrize("file", ["episodes.csv", "metrics.jsonl", "system.jsonl", "checkpoints"])
def test_a_full_disk_stops_the_run_which_can_then_go_on(tmp_path, monkeypatch, file):
    folder, overrides = tmp_path / "run", {"checkpoint.every_steps": 100, "monitor.enabled": True}
    with pytest.raises(KeyboardInterrupt):
        train("fixed", folder, overrides, on_episode=after(9, scripted.raising(KeyboardInterrupt)))

    def unless_full(write):
        def attempt(path, *arguments, **options):
            if path.name == file:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path, *arguments, **options)

        return attempt

    def fill():
        monkeypatch.setattr(logbook, "open_to_append", unless_full(files.open_to_append))
        monkeypatch.setattr(checkpoints, "write_draft", unless_full(files.write_draft))

    with pytest.raises(jaxrl.TrainingError, match=r"Cannot write .*No space left on device"):
        train("fixed", folder, overrides, resume=True, on_episode=after(1, fill))
    summary = scripted.manifest(folder)
    assert summary["status"] == "failed"
    assert file == "checkpoints" or summary["checkpoint_step"] == summary["steps"]
    monkeypatch.undo()
    train("fixed", folder, overrides, resume=True)
    assert scripted.outcome(folder) == scripted.outcome(train("fixed", tmp_path / "whole").path)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"env.id": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"num_observers": 2**29}, "Lower num_observers"),
        ({"env.params.gravty": 1}, "Did you mean 'gravity'"),
        ({"logging.sinks": ["tensorbord"]}, "Did you mean 'tensorboard'"),
        ({"env.id": "GaussianBandit-misc", "evaluation.gif": True}, "GaussianBandit"),
    ],
)
def test_bad_input_is_refused_before_any_program_or_folder(tmp_path, monkeypatch, overrides, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Executables, "compile", lambda self: pytest.fail("it compiled"))
    with pytest.raises(jaxrl.InputError, match=words):
        jaxrl.fit("cartpole", overrides)
    assert list(tmp_path.iterdir()) == []

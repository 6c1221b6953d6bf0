import tempfile

import pandas as pd
import pytest

from jaxrl.cli.main import main
from jaxrl.studies.bench import Trial, device_figures, fastest


@pytest.mark.slow
def test_a_size_that_cannot_fit_is_a_row_and_nothing_is_left(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sizes = "--observers=2000000000,4"
    assert main(["bench", "--config=cartpole", sizes, "--seconds=0.2", "network.hidden=[4]"]) == 0
    _, trained, too_large, verdict = capsys.readouterr().out.splitlines()
    observers, compiling, speed, _, _, host_memory = trained.split()
    assert observers == "4"
    assert min(float(x.replace(",", "")) for x in (compiling, speed, host_memory)) > 0
    assert too_large.split()[:4] == ["2,000,000,000", "out", "of", "memory:"]
    assert verdict == f"Fastest: num_observers=4, at {speed} steps/s."
    assert not list(tmp_path.iterdir())


def test_a_trial_that_is_killed_is_a_row(tmp_path, monkeypatch, capsys):
    (tmp_path / "doomed.py").write_text("import signal\nsignal.raise_signal(signal.SIGKILL)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        main(["bench", "--config=cartpole", "--observers=4", "callbacks.on_step=[doomed:f]"]) == 1
    )
    printed = capsys.readouterr()
    assert "4  out of memory: It was killed" in printed.out
    assert "None of these sizes" in printed.err


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--observers=64,,8", "--observers"),
        ("--observers=0", "--observers"),
        ("--seconds=nan", "--seconds"),
        ("num_observers=4", "--observers"),
        ("sead=1", "seed"),
    ],
)
def test_bad_input_is_refused_before_any_trial(argument, named, capsys):
    assert main(["bench", "--config=cartpole", argument]) == 2
    complaint = capsys.readouterr().err
    assert named in complaint
    assert "Measuring" not in complaint


def test_gpu_figures_cover_the_steady_window_of_the_gpus_in_use():
    samples = pd.DataFrame(
        {
            "time": [0, 1, 2, 3],
            "gpu/0/utilization_percent": [0, 80, 90, 0],
            "gpu/0/jax_peak_gib": [0, 1, 2, 2],
            "gpu/1/utilization_percent": [5, 5, 5, 5],
            "gpu/1/jax_peak_gib": [0, 0, 0, 0],
            "host/process_memory_gib": [3, 1, 1, 1],
        }
    )
    assert device_figures(samples, 1, 2) == (85, 2, 3)
    assert device_figures(samples[["time"]], 1, 2) == (None, None, None)


def test_the_fastest_size_is_not_simply_the_largest():
    trials = [Trial(1, 1, 10), Trial(2, 1, 30), Trial(3, 1, 20), Trial(4, problem="failed")]
    assert fastest(trials).observers == 2

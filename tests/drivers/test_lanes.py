"""A study in a Python environment, with a lane for each core."""

import os
import signal
import subprocess
import sys
import time

import gymnasium
import psutil
import pytest

import jaxrl
from jaxrl.runs.checkpoints import latest_step
from tests.drivers.test_hung_worker import KEYS, has_ended
from tests.small_runs import PPO, assert_identical

pytestmark = pytest.mark.slow


class Placed(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        return *self.env.step(action)[:4], {"process": os.getpid()}


def test_runs_train_in_a_process_for_each_core_as_they_would_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.envs.host.adapter.usable_cores", lambda: 2)
    keys, processes = {"evaluation.episodes": 3}, set()
    study = {"env": Placed, "seeds": range(3), "run_dir": tmp_path / "study", "resume": True}

    def note(step):
        processes.add(int(step.info["process"]))

    jaxrl.sweep(PPO, keys | {"total_steps": 256}, on_step=note, **study)
    assert len(processes) == 2 and not any(map(psutil.pid_exists, processes))
    for seed, run in enumerate(jaxrl.sweep(PPO, keys, on_step=note, **study)):
        own = keys | {"seed": seed, "env.workers": 0}
        alone = jaxrl.fit(PPO, own, env=Placed, run_dir=tmp_path / str(seed), on_step=note)
        assert_identical(run, alone)
        assert run.summary["evaluation"]["final"] == alone.summary["evaluation"]["final"]


def test_sigterm_saves_every_run_though_a_lane_hangs(tmp_path):
    file, folder = tmp_path / "pid", tmp_path / "study"
    script = "import jaxrl.envs.host.adapter as a; a.usable_cores = lambda: 2"
    script += "; from jaxrl.cli.main import run; run()"
    words = ["train", "--seeds", "0,1", "--run-dir", folder, f"env.params.file={file}"]
    with subprocess.Popen([sys.executable, "-c", script, *words, *KEYS.split()]) as train:
        try:
            while not file.exists():
                assert train.poll() is None
                time.sleep(0.05)
            workers = psutil.Process(train.pid).children()
            train.send_signal(signal.SIGTERM)
            assert train.wait(timeout=120) == 143
        finally:
            train.kill()
    assert len(workers) >= 2 and all(map(has_ended, workers))
    for run in (jaxrl.load_run(folder / f"seed-{seed}") for seed in (0, 1)):
        steps = run.summary["steps"]
        assert run.summary["status"] == "interrupted" and latest_step(run.path) == steps > 0
        assert len(run.episodes) == 2 * (steps // 2 // 5)

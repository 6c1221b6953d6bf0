"""A worker that hangs: the real command, with real signals."""

import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.envs.suites.gymnasium import pool as pools
from jaxrl.runs.checkpoints import latest_step
from tests.envs.python_envs import Walk

KEYS = "num_observers=2 algorithm.name=ppo algorithm.rollout_steps=16 algorithm.minibatches=1"
KEYS += (
    " network.hidden=[] logging.sinks=[] monitor.enabled=false env.id=tests.envs.inventory:Stuck"
)


@contextmanager
def hung(tmp_path, workers):
    """The trainer, and the process in which its environment hangs."""
    file = tmp_path / "pid"
    command = [sys.executable, "-m", "jaxrl", "train", "--run-dir", tmp_path / "run", *KEYS.split()]
    with subprocess.Popen([*command, f"env.workers={workers}", f"env.params.file={file}"]) as train:
        try:
            while not file.exists():
                assert train.poll() is None
                time.sleep(0.05)
            yield train, psutil.Process(int(file.read_text()))
        finally:
            train.kill()


def has_ended(process):
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    process.kill()
    return False


@pytest.mark.slow
def test_sigterm_saves_at_the_last_update(tmp_path):
    with hung(tmp_path, workers=1) as (train, worker):
        train.send_signal(signal.SIGTERM)
        assert train.wait(timeout=120) == 143
        assert has_ended(worker)
    run = jaxrl.load_run(tmp_path / "run")
    assert run.summary["status"] == "interrupted"
    assert latest_step(run.path) == run.summary["steps"] == 2 * 192
    assert len(run.episodes) == 2 * (192 // 5)


@pytest.mark.slow
def test_it_does_not_outlive_a_killed_parent(tmp_path):
    with hung(tmp_path, workers=1) as (train, worker):
        train.kill()
        assert has_ended(worker)


def test_a_long_silence_draws_one_warning(monkeypatch):
    warnings = []

    class Waiting(Walk):
        def reset(self, *, seed=None, options=None):
            for _ in range(6000):
                if seed != 1 or warnings:
                    break
                time.sleep(0.01)
            return super().reset(seed=seed)

    monkeypatch.setattr(pools, "_SECONDS_OF_SILENCE", 0.05)
    monkeypatch.setattr(pools, "warn", warnings.append)
    with closing(make_env(EnvConfig(workers=0), Waiting).pool(1)) as pool:
        pool.start(0, np.ones(1, int), restarts=True)
    assert len(warnings) == 1 and "may have hung" in warnings[0]

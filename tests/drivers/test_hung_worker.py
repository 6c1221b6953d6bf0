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
from jaxrl.envs.host import pool as pools
from jaxrl.envs.registry import make_env
from jaxrl.runs.checkpoints import latest_step
from tests.envs.python_envs import Walk

KEYS = "num_observers=2 algorithm.name=ppo algorithm.rollout_steps=16 algorithm.minibatches=1"
KEYS += (
    " network.hidden=[] logging.sinks=[] monitor.enabled=false env.id=tests.envs.inventory:Stuck"
)

AS_ON_WINDOWS = """
import os, signal, sys
from jaxrl.cli.main import run
del signal.pthread_kill, os.killpg
sys.executable = sys.argv.pop(1)
run()
"""
on_each_system = pytest.mark.parametrize("windows", [False, True], ids=["posix", "windows"])


def launcher(folder):
    """Like a virtual environment's python.exe, it runs the interpreter as its child."""
    script = folder / "python"
    script.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    script.chmod(0o755)
    return str(script)


@contextmanager
def hung(tmp_path, workers, windows):
    """The trainer, and the process in which its environment hangs."""
    file = tmp_path / "pid"
    start = ["-c", AS_ON_WINDOWS, launcher(tmp_path)] if windows else ["-m", "jaxrl"]
    command = [sys.executable, *start, "train", "--run-dir", tmp_path / "run", *KEYS.split()]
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
@on_each_system
def test_sigterm_saves_at_the_last_update(tmp_path, windows):
    with hung(tmp_path, 1, windows) as (train, worker):
        train.send_signal(signal.SIGTERM)
        assert train.wait(timeout=120) == 143
        assert has_ended(worker)
    run = jaxrl.load_run(tmp_path / "run")
    assert run.summary["status"] == "interrupted"
    assert latest_step(run.path) == run.summary["steps"] == 2 * 800
    assert len(run.episodes) == 2 * (800 // 5)


@pytest.mark.slow
@on_each_system
def test_it_does_not_outlive_a_killed_parent(tmp_path, windows):
    with hung(tmp_path, 1, windows) as (train, worker):
        started = psutil.Process(train.pid).children(recursive=True)
        train.kill()
        assert worker in started and all(map(has_ended, started))


def test_workers_behind_a_launcher_play_as_others_do_and_leave_no_process(tmp_path, monkeypatch):
    def play(workers):
        with closing(make_env(EnvConfig(id="gymnasium:CartPole-v1", workers=workers)).pool(2)) as p:
            p.start(0, np.arange(2), restarts=True)
            seen = p.step(0, [np.ones(2, int)])["now"].tobytes()
            return seen, set(psutil.Process().children(recursive=True))

    expected, before = play(0)
    monkeypatch.setattr(sys, "executable", launcher(tmp_path))
    seen, during = play(2)
    assert seen == expected and len(during - before) >= 4
    assert all(map(has_ended, during - before))


def test_a_long_silence_draws_one_warning(monkeypatch):
    warnings = []

    class Waiting(Walk):
        def reset(self, *, seed=None, options=None):
            for _ in range(6000):
                if seed != 77 or warnings:
                    break
                time.sleep(0.01)
            return super().reset(seed=seed)

    monkeypatch.setattr(pools, "_SECONDS_OF_SILENCE", 0.05)
    monkeypatch.setattr(pools, "warn", warnings.append)
    with closing(make_env(EnvConfig(workers=0), Waiting).pool(1)) as pool:
        pool.start(0, np.full(1, 77), restarts=True)
    assert len(warnings) == 1 and "may have hung" in warnings[0]

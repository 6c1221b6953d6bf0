"""Two real processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.runs import checkpoints
from jaxrl.training.machines import Machines, find_machines
from tests.sharding import REINFORCE, assert_same_state

STEP = {
    "SLURM_JOB_ID": "1234567",
    "SLURM_STEP_NODELIST": "gpu[03-05,09],cpu1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "CUDA_VISIBLE_DEVICES": "0,1",
}
CALLBACKS = """
def count(episode):
    with open("seen.txt", "a") as file:
        print(episode.step, episode.observer, file=file)
"""


@pytest.mark.parametrize(
    ("given", "environ", "machines"),
    [
        ((None, None, None), {}, None),
        ((None, None, None), {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
        ((None, None, None), STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        ((None, 1, None), STEP, None),
        ((None, None, None), STEP, Machines("gpu03:24567", 4, 3)),
        (("a:5", None, None), STEP | {"SLURM_STEP_NUM_NODES": "2"}, Machines("a:5", 4, 3, gpu=1)),
        (("[::1]:5", 2, 0), {}, Machines("[::1]:5", 2, 0)),
    ],
)
def test_processes_join_only_when_asked(given, environ, machines):
    assert find_machines(*given, environ) == machines


@pytest.mark.parametrize(
    "given", [("a:5", None, 0), (None, 2, 0), ("a", 2, 0), ("a:70000", 2, 0), ("a:5", 2, 2)]
)
def test_bad_options_are_refused(given):
    with pytest.raises(jaxrl.InputError, match=r"--coordinator|--process-id"):
        find_machines(*given, {})


@contextmanager
def two_processes(folder, *arguments):
    """Each has a working folder of its own, as on machines that share no disk."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environ |= {"XDG_CACHE_HOME": str(folder), "JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    processes = []
    try:
        for rank in (0, 1):
            (folder / str(rank)).mkdir(exist_ok=True)
            command = [sys.executable, "-m", "jaxrl.train", "--run-dir", "run", *arguments]
            command += [f"--coordinator=127.0.0.1:{port}", "--num-processes=2"]
            with (folder / f"{rank}.log").open("w") as log:
                options = {"cwd": folder / str(rank), "env": environ, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen([*command, f"--process-id={rank}"], **options))
        yield processes, port
    finally:
        for process in processes:
            process.kill()
            process.wait()
        print(*(file.read_text() for file in sorted(folder.glob("*.log"))))


def wait_for_checkpoint(run, steps, processes):
    deadline = time.monotonic() + 600
    while (checkpoints.latest_step(run) or 0) < steps:
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)


def test_two_processes_train_one_run_through_a_signal_and_a_death(tmp_path):
    run = tmp_path / "0" / "run"
    run.parent.mkdir()
    (run.parent / "watch.py").write_text(CALLBACKS)
    changes = {
        "total_steps": 10**9,
        "checkpoint": {"every_steps": 600, "keep": 10_000},
        "monitor": {"interval": 0.2},
        "logging": REINFORCE["logging"] | {"info": ["discount"]},
        "evaluation": {"episodes": 4, "every_steps": 10_000},
    }
    (tmp_path / "config.json").write_text(json.dumps(REINFORCE | changes))
    config = ["--config", str(tmp_path / "config.json")]

    with two_processes(tmp_path, *config, "callbacks.on_episode=[watch:count]") as (pair, port):
        wait_for_checkpoint(run, 30_000, pair)
        sockets = [each for each in psutil.net_connections() if each.pid == pair[0].pid]
        bound = {each.laddr.ip for each in sockets if each.laddr.port == port}
        assert {address.removeprefix("::ffff:") for address in bound} == {"127.0.0.1"}
        pair[1].send_signal(signal.SIGTERM)
        assert [process.wait(60) for process in pair] == [143, 143]

    assert not list((tmp_path / "1").iterdir())
    stopped = jaxrl.load_run(run)
    summary, episodes = stopped.summary, stopped.episodes
    assert (summary["status"], len(summary["devices"])) == ("interrupted", 2)
    assert summary["steps"] == checkpoints.latest_step(run) == episodes["length"].sum()
    assert set(episodes["observer"]) == set(range(8))
    assert episodes["return"][:24].mean() < 40 < 70 < episodes["return"][-48:].mean()
    assert stopped.metrics["eval/return_mean"].count() >= 2
    assert stopped.metrics["eval/info/discount_mean"].count() >= 2
    seen = np.loadtxt(run.parent / "seen.txt", int)
    assert seen.tolist() == episodes[["step", "observer"]].to_numpy().tolist()
    for rank in (0, 1):
        samples = stopped.system.dropna(subset=f"node/{rank}/host/process_memory_gib")
        assert len(samples) >= 2
        assert 0 <= samples["time"].min() < samples["time"].max() <= summary["seconds"] + 1

    alone = jaxrl.fit(REINFORCE, {"total_steps": 600}, run_dir=tmp_path / "alone")
    with np.load(min(run.glob("checkpoints/step-*"))) as first:
        arrays = checkpoints.load_latest(alone.path).arrays
        assert_same_state(arrays, {name: first[name] for name in arrays})

    with two_processes(tmp_path, *config, "--resume", "evaluation.episodes=0") as (pair, _):
        wait_for_checkpoint(run, summary["steps"] + 3000, pair)
        pair[1].kill()
        assert pair[0].wait(60) != 0

    saved = checkpoints.load_latest(run).notes
    kept = (run / "episodes.csv").read_bytes()[: saved["logs"]["episodes.csv"]]
    one_more = {"total_steps": saved["steps"] + 1, "logging.info": ["discount"]}
    resumed = jaxrl.fit(REINFORCE, one_more, run_dir=run, resume=True)
    assert (run / "episodes.csv").read_bytes().startswith(kept)
    assert resumed.summary["updates"] == saved["updates"] + 1
    assert resumed.episodes["length"].sum() == resumed.summary["steps"]
    # Had process 1 not been given the checkpoint, its observers would have forgotten everything.
    later = resumed.episodes[len(episodes) :]
    assert later[later["observer"] >= 4]["return"][:12].mean() > 50

    with two_processes(tmp_path, "--resume") as (pair, _):
        assert [process.wait(300) for process in pair] == [0, 0]
    assert "finished at step" in (tmp_path / "0.log").read_text()


def test_what_process_0_refuses_ends_them_all(tmp_path):
    with two_processes(tmp_path, "--config=cartpole", "callbacks.on_step=[json:dumps]") as started:
        assert [process.wait(300) for process in started[0]] == [2, 2]
    assert "only episode callbacks" in (tmp_path / "0.log").read_text()
    assert not list((tmp_path / "0").iterdir())

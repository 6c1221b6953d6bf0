"""Two real processes on loopback."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.drivers.cluster.machines import Machines, find_machines
from jaxrl.runs import checkpoints
from tests.sharding import REINFORCE, assert_same_state
from tests.telemetry.recording import free_port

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
SHELL = {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "39075"}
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
        ((None, None, None), STEP | {"SLURM_STEP_ID": "1"}, Machines("gpu03:25564", 4, 3)),
        (("a:5", None, None), STEP | {"SLURM_STEP_NUM_NODES": "2"}, Machines("a:5", 4, 3, (1,))),
        ((None, None, None), STEP | SHELL, None),
        ((None, 4, None), STEP | SHELL, Machines("gpu03:24567", 4, 0)),
        ((None, None, None), STEP | {"SLURM_PTY_PORT": "1"}, Machines("gpu03:24567", 4, 3)),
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


def on_one_node(visible, **variables):
    """The second of two tasks."""
    environ = STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "1"}
    environ |= {"CUDA_VISIBLE_DEVICES": visible} | {f"SLURM_{k}": v for k, v in variables.items()}
    return find_machines(None, None, None, {k: v for k, v in environ.items() if v is not None})


@pytest.mark.parametrize(
    ("visible", "variables", "gpus"),
    [
        # What Slurm 22.05 sets for --gpus-per-task=2, --gpus-per-node=4 and --gpu-bind=none.
        ("2,3", {"GPUS_ON_NODE": "4"}, None),
        ("0,1,2,3", {"GPUS_ON_NODE": "4"}, (2, 3)),
        (None, {"GPUS_ON_NODE": "4", "GPUS_PER_TASK": "2"}, (2, 3)),
        # Confined by cgroups, each task numbers its own GPUs from 0.
        ("0,1", {"GPUS_PER_TASK": "a100:2"}, None),
        ("0,1", {"TRES_PER_TASK": "cpu=4,gres/gpu=2", "GPUS_ON_NODE": "2"}, None),
        ("0", {}, None),
        ("0,1,2", {"GPUS_ON_NODE": "3"}, (1,)),
        ("0,1,2,3", {"STEP_TASKS_PER_NODE": "4(x12),1"}, (1,)),
        ("", {"GPUS_ON_NODE": "4"}, None),
        (None, {}, None),
    ],
)
def test_each_task_uses_the_gpus_that_it_was_given(visible, variables, gpus):
    assert on_one_node(visible, **variables).gpus == gpus


def test_tasks_that_would_share_a_gpu_are_refused():
    with pytest.raises(jaxrl.InputError, match=r"2 tasks on a node share 1 GPU.*-per-node=2,"):
        on_one_node("0", GPUS_ON_NODE="1")
    assert on_one_node("0,1", GPUS_ON_NODE="2").gpus == (1,)  # What that advice gives.


@pytest.mark.parametrize(
    ("shell", "has_terminal", "launcher", "count"),
    [
        ("bash --norc -ic", True, "1.0", 1),  # srun --pty bash
        ("bash -c", True, "1.0", 4),  # srun --pty script.sh
        ("bash -c", False, "1.1", 4),  # srun script.sh, typed in that shell
        ("bash -c", False, "2.batch", 1),  # sbatch script.sh, typed in that shell
    ],
)
def test_only_a_command_that_every_task_runs_joins(tmp_path, shell, has_terminal, launcher, count):
    script = """
import os, pathlib, sys
from jaxrl.drivers.cluster.machines import find_machines
machines = find_machines(None, None, None, os.environ)
pathlib.Path(sys.argv[1]).write_text(str(machines.count if machines else 1))
"""
    python = shlex.join([sys.executable, "-c", script, str(tmp_path / "count")])
    task = f"{shell} {shlex.quote(f'export SLURM_TASK_PID=$$; {python}; exit')}"
    ours, terminal = pty.openpty()
    # A session's leader makes the first terminal that it opens its own.
    opening = f"exec <>{os.ttyname(terminal)} >&0 2>&0;" if has_terminal else ""
    step_daemon = [f"slurmstepd: [{launcher}]", "-c", f"{opening} {task}; exit"]
    options = {"env": os.environ | STEP | SHELL, "stdin": subprocess.DEVNULL, "timeout": 60}
    subprocess.run(step_daemon, executable="bash", start_new_session=True, **options)
    os.close(ours)
    os.close(terminal)
    assert (tmp_path / "count").read_text() == str(count)


@pytest.mark.slow
def test_a_process_that_waits_in_vain_says_why():
    script = """
from jaxrl.cli.main import run
from jaxrl.drivers.cluster import machines
machines._JOIN_SECONDS = 1
run()
"""
    options = [f"--coordinator=127.0.0.1:{free_port()}", "--num-processes=2", "--process-id=0"]
    command = [sys.executable, "-c", script, "train", "--config=cartpole", *options]
    lonely = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert lonely.returncode == 1
    assert lonely.stderr.splitlines()[-1].startswith("error: the 2 processes did not all reach")


@contextmanager
def two_processes(folder, *arguments):
    """Each has a working folder of its own, as on machines that share no disk."""
    port = free_port()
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


@pytest.mark.slow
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
    kept = (run / "episodes.csv").read_bytes()[: saved.logs["episodes.csv"]]
    one_more = {"total_steps": saved.steps + 1, "logging.info": ["discount"]}
    resumed = jaxrl.fit(REINFORCE, one_more, run_dir=run, resume=True)
    assert (run / "episodes.csv").read_bytes().startswith(kept)
    assert resumed.summary["updates"] == saved.updates + 1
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


@pytest.mark.slow
def test_without_flock_a_killed_job_resumes_in_a_shell_on_another_node(tmp_path):
    script = """
import errno, fcntl, os, socket
def flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock, socket.gethostname = flock, lambda: os.environ["SLURMD_NODENAME"]
from jaxrl.cli.main import run
from jaxrl.runs import folder
folder._LEASE_SECONDS = 2.0
run()
"""
    config = REINFORCE | {"checkpoint": {"every_steps": 600}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    train = [sys.executable, "-c", script, "train", "--config=config.json", "--run-dir=run"]
    environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environ |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    environ |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_TASKS": "2"}

    @contextmanager
    def srun(node, steps, *variables):
        job = {"SLURMD_NODENAME": node, "SLURM_JOB_ID": str(free_port())}
        command = [*train, "--resume", f"total_steps={steps}"]
        tasks = [subprocess.Popen(command, cwd=tmp_path, env=environ | job | v) for v in variables]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.kill()
                task.wait()

    with srun("node1", 10**9, {"SLURM_PROCID": "0"}, {"SLURM_PROCID": "1"}) as tasks:
        wait_for_checkpoint(tmp_path / "run", 600, tasks)
    assert len(jaxrl.load_run(tmp_path / "run").summary["devices"]) == 2
    saved = checkpoints.load_latest(tmp_path / "run").notes
    with srun("node2", saved.steps + 1, SHELL) as (alone,):
        assert alone.wait(200) == 0
    run = jaxrl.load_run(tmp_path / "run")
    assert (run.summary["updates"], len(run.summary["devices"])) == (saved.updates + 1, 1)
    assert run.summary["changes"][0]["step"] == saved.steps
    assert run.episodes["length"].sum() == run.summary["steps"]

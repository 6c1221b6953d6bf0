"""The commands in processes of their own: what they print, and how they exit."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs import checkpoints

ENDLESS = ["stop_at_return=null", "total_steps=1e12"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


def python(home, *arguments, cache="cache"):
    env = {name: value for name, value in os.environ.items() if name[:4] not in ("JAX_", "XLA_")}
    env |= {"XDG_CACHE_HOME": str(home / cache), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=home, env=env, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, out, err


@contextmanager
def training(home, folder, until, cache="cache"):
    arguments = ["--config", "cartpole", "--run-dir", folder, "--resume", *ENDLESS]
    process = python(home, "-m", "jaxrl.train", *arguments, cache=cache)
    try:
        while not until():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def solved(home):
    status, out, err = finish(python(home, "-m", "jaxrl.train", "--config", "cartpole"))
    assert status == 0, err
    return home / "runs" / "cartpole-001", out, err


def test_the_first_command_solves_cartpole(home, solved):
    folder, out, err = solved
    run = jaxrl.load_run(folder)
    assert out.splitlines()[-4].startswith(f"Solved after {run.summary['solved_at_step']:,} steps")
    assert out.endswith("View it: tensorboard --logdir runs/cartpole-001/tensorboard\n")
    assert "Device: cpu" in err
    assert run.episodes.groupby("update")["return"].mean().iloc[-7:].mean() >= 475
    assert {path.name for path in folder.glob("[!.]*")} == {
        *("config.yaml", "run.json", "episodes.csv", "metrics.jsonl", "system.jsonl"),
        *("checkpoints", "media", "tensorboard"),
    }
    assert any((home / "cache" / "jaxrl" / "xla").iterdir())


@pytest.mark.slow
def test_evaluate_in_a_new_process(home, solved):
    arguments = ["evaluate", solved[0], "--json", "--episodes", 50]
    status, out, err = finish(python(home, "-m", "jaxrl", *arguments))
    assert status == 0, err
    result = json.loads(out)
    assert result["mean"] == result["length_mean"] > 400
    assert result["random"]["interval"][0] < result["random"]["mean"]
    assert 15 < result["random"]["mean"] < 35  # A random CartPole episode lasts about 22 steps.
    assert (result["episodes"], result["greedy"]) == (50, True)
    assert result["step"] == jaxrl.load_run(solved[0]).summary["steps"]


PLAY_IN_GYMNASIUM = """
import sys, gymnasium, onnxruntime
policy, env, total = onnxruntime.InferenceSession(sys.argv[1]), gymnasium.make("CartPole-v1"), 0
for seed in range(20):
    (observation, _), done = env.reset(seed=seed), False
    while not done:
        (action,) = policy.run(["action"], {"observation": observation[None]})
        observation, reward, terminated, truncated, _ = env.step(int(action[0]))
        total, done = total + reward, terminated or truncated
assert "jax" not in sys.modules
print(total / 20)
"""


def test_the_exported_policy_solves_gymnasiums_cartpole_without_jax(home, solved, capsys):
    file = home / "new folder" / "policy.onnx"
    assert main(["export", str(solved[0]), "-o", str(file)]) == 0
    assert "takes observation; gives action" in capsys.readouterr().out
    status, out, err = finish(python(home, "-c", PLAY_IN_GYMNASIUM, file))
    assert status == 0, err
    assert float(out) >= 475


@pytest.mark.slow
def test_signals_save_and_a_second_process_is_refused(home, solved, capsys, monkeypatch):
    folder = home / "endless"
    log, earlier = folder / "episodes.csv", 1000
    for number, expected in ((signal.SIGINT, 130), (signal.SIGTERM, 143)):

        def has_trained(size=earlier):
            return log.exists() and log.stat().st_size > size

        with training(home, folder, has_trained) as process:
            assert main(["train", "--run-dir", str(folder), "--resume"]) == 2
            assert "in use by another process" in capsys.readouterr().err
            live = jaxrl.load_run(folder)
            assert (live.summary["status"], live.episodes.empty) == ("running", False)
            process.send_signal(number)
            status, out, err = finish(process)
        assert (status, out) == (expected, ""), err
        assert "Interrupted at step" in err and "Traceback" not in err
        assert live.summary["status"] == "interrupted"
        assert live.summary["steps"] == checkpoints.latest_step(folder)
        assert live.summary["steps"] == live.episodes["length"].sum()
        assert live.metrics["episode/count"].sum() == len(live.episodes)
        earlier = log.stat().st_size


def test_ctrl_c_while_compiling_does_not_wait_for_the_compiler(home):
    folder = home / "compiling"
    with training(home, folder, (folder / "episodes.csv").exists, cache="cold") as process:
        process.send_signal(signal.SIGINT)
        status, _, err = finish(process)
    assert status == 130, err
    assert "Interrupted at step 0" in err and "Traceback" not in err
    assert "did not finish in time" not in err
    assert jaxrl.load_run(folder).summary["status"] == "interrupted"


WITHOUT_JAX = """
import sys
from jaxrl.cli.main import main
try:
    status = main(sys.argv[1:])
except SystemExit as exit:
    status = exit.code
assert "jax" not in sys.modules
sys.exit(status)
"""


@pytest.mark.parametrize(
    ("arguments", "expected", "words"),
    [
        ("--help", 0, "evaluate"),
        ("", 2, "jaxrl train --config cartpole"),
        ("train --config cartpole --res", 2, "unrecognized arguments: --res"),
        ("train --help", 0, "--resume"),
        ("evaluate --help", 0, "--gif"),
        ("export --help", 0, "--output"),
        ("train --config cartpole algorithm.gama=1", 2, "Did you mean 'gamma'"),
        ("train --config=cartpole --algorithm.gama=1", 2, "Did you mean 'gamma'"),
        ("train --config=cartpole --seed=1 seed=2", 2, "duplicate key seed"),
        ("train --config cartpole --seed 1", 2, "unrecognized arguments: --seed"),
        ("report runs --seed=1", 2, "unrecognized arguments: --seed=1"),
        ("train --config cartpol", 2, "'cartpole'"),
        ("evaluate nowhere", 2, "nowhere is not a run"),
    ],
)
def test_help_and_mistakes_are_answered_without_jax(tmp_path, arguments, expected, words):
    status, out, err = finish(python(tmp_path, "-c", WITHOUT_JAX, *arguments.split()))
    assert status == expected
    assert words in (err if expected else out)
    assert "Traceback" not in err
    assert list(tmp_path.iterdir()) == []


def test_help_loads_no_library(tmp_path):
    _, _, err = finish(python(tmp_path, "-X", "importtime", "-m", "jaxrl", "train", "--help"))
    loaded = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "argparse" in loaded and not loaded & {"numpy", "pydantic", "yaml"}


def test_a_dashed_setting_may_hold_a_space(capsys):
    assert main(["train", "--config=cartpole", "--label=my run", "label=again"]) == 2
    assert "duplicate key label" in capsys.readouterr().err


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_causes_no_traceback(tmp_path, monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    process = python(tmp_path, "-m", "jaxrl", "presets")
    process.stdout.close()
    assert process.stderr.read() == ""
    assert process.wait() in (0, 1)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_the_same(home):
    script = Path(__file__).parents[2] / "scripts" / "kill_and_resume.py"
    words = ["--kills", 2, "--folder", home / "kills", "--gymnasium"]
    status, out, err = finish(python(home, script, *words))
    assert status == 0, out + err
    assert "Killed 2 times" in out and out.count(": same") == 6

"""The notebooks, in a real kernel."""

import re
import shutil
import subprocess
import sys
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[1] / "docs" / "notebooks"

STOP_TENSORBOARD = """
import os, signal, tensorboard.manager
for server in tensorboard.manager.get_all():
    os.kill(server.pid, signal.SIGTERM)
"""

RERUN_AND_INTERRUPT = """
import pathlib, threading, time, psutil, wandb

def held():
    kernel = psutil.Process()
    files = {file.path for file in kernel.open_files() if "history.sqlite" not in file.path}
    # W&B's own process keeps a run's file open until that run is finished.
    services = [child for child in kernel.children() if child.name() == "wandb-core"]
    wandb_runs = {f.path for s in services for f in s.open_files() if f.path.endswith(".wandb")}
    return set(threading.enumerate()), files, wandb_runs

def wait_until(is_true):
    # Closing may outlast the call: W&B does it elsewhere, and an interrupted fit does not wait.
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline, held()
        time.sleep(0.05)

def contents(run):
    return {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}

class Interrupt(jaxrl.Sink):
    sent = False

    def write(self, record):
        if isinstance(record, jaxrl.Episodes) and not self.sent:
            self.sent = True
            os.killpg(os.getpid(), signal.SIGINT)  # As Jupyter does: to the kernel's whole group.

with wandb.init():  # Also starts the threads that W&B keeps for the whole process.
    assert len(held()[2]) == 1
wait_until(lambda: not held()[2])
before, first = held(), contents(run)
settings = {"stop_at_return": None, "evaluation.gif": True}
settings["logging.sinks"] = ["console", "tensorboard", "wandb"]
jaxrl.fit("cartpole", settings | {"total_steps": 2000})
wait_until(lambda: held() == before)
try:
    jaxrl.fit("cartpole", settings | {"total_steps": 1e12}, sinks=[Interrupt()])
except KeyboardInterrupt:
    kept = jaxrl.load_run("runs/cartpole-003")
assert kept.summary["status"] == "interrupted"
assert kept.summary["steps"] == kept.episodes["length"].sum() > 0
wait_until(lambda: held() == before)
assert contents(run) == first
assert len(list(pathlib.Path("runs").glob("*/wandb/offline-run-*/*.wandb"))) == 2
"""


def execute(name, folder, monkeypatch, *more_cells):
    """Return what the cells printed, as text or HTML, and the kinds of thing displayed."""
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("TMPDIR", str(folder))  # TensorBoard then lists no server but ours.
    monkeypatch.setenv("IPYTHONDIR", str(folder))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells += map(nbformat.v4.new_code_cell, more_cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(
        output.get("text") or output.get("data", {}).get("text/html", "") for output in outputs
    )
    return printed, {kind for output in outputs for kind in output.get("data", {})}


def test_first_agent(tmp_path, monkeypatch):
    printed, shown = execute(
        "1-first-agent", tmp_path, monkeypatch, STOP_TENSORBOARD, RERUN_AND_INTERRUPT
    )
    assert float(re.search(r"Mean return ([\d.]+),", printed)[1]) > 400
    assert "push right" in printed
    assert "<polyline" in printed
    assert "load_run('runs/cartpole-003')" in printed
    assert {"text/html", "image/png", "image/gif"} <= shown


def test_joining_observers_rewards_slows_learning(tmp_path, monkeypatch):
    printed, shown = execute("2-returns-across-observers", tmp_path, monkeypatch)
    apart, joined = (map(int, pair) for pair in re.findall(r"final return (\d+) ± (\d+)", printed))
    assert next(apart) - next(apart) > next(joined) + next(joined)
    assert "image/png" in shown


def test_your_own(tmp_path, monkeypatch):
    printed, _ = execute("3-your-own", tmp_path, monkeypatch)
    # Selling the whole of a demand of 4 would earn 240 a month, and of 6, 360.
    assert 200 < float(re.search(r"6 a day: (\d+)", printed)[1]) < 380
    assert "<td>gamma=0.9</td>" in printed and '<figure id="metric_train_entropy">' in printed


def test_your_own_algorithm(tmp_path, monkeypatch):
    printed, _ = execute("4-your-own-algorithm", tmp_path, monkeypatch)
    kl = [float(found) for found in re.findall(r"mean KL: (\S+)", printed)]
    assert max(kl[3:]) < min(kl[:3])
    assert float(re.findall(r"Evaluation: mean return ([\d.]+)", printed)[-1]) > 100


def test_a_robot(tmp_path, monkeypatch):
    pytest.importorskip("mujoco_playground")
    if not (find_library("EGL") or find_library("OSMesa")):
        pytest.skip("No library draws without a display.")
    monkeypatch.delenv("JAX_NUMPY_RANK_PROMOTION")
    printed, shown = execute("5-a-robot", tmp_path, monkeypatch)
    assert float(re.search(r"Evaluation: mean return ([\d.]+)", printed)[1]) > 285  # Of 300.
    ours, theirs = re.search(r"pushes with (\S+), .* with (\S+)\.", printed).groups()
    assert float(ours) == pytest.approx(float(theirs), abs=2e-3) and float(ours) > 0
    assert {"image/png", "image/gif"} <= shown


def test_several_agents(tmp_path, monkeypatch):
    if not (find_spec("jaxmarl") and find_spec("pgx")):
        pytest.skip("It needs the extras jaxmarl and pgx.")
    monkeypatch.delenv("JAX_NUMPY_RANK_PROMOTION")
    printed, shown = execute("6-several-agents", tmp_path, monkeypatch)
    team, game = map(float, re.findall(r"Evaluation: mean return (\S+)", printed))
    assert team > -22 and game > 0.7
    assert "x plays row 0, column 2." in printed and "return/agent_2" in printed
    assert {"image/png", "image/gif"} <= shown


def test_one_command_points_every_install_cell_at_a_repository(tmp_path):
    notebooks = shutil.copytree(NOTEBOOKS, tmp_path / "docs" / "notebooks")
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(NOTEBOOKS.parents[1] / "scripts/set_repository.py", tmp_path / "scripts")

    def places():
        cells = [c for file in notebooks.glob("*.ipynb") for c in nbformat.read(file, 4).cells]
        return re.findall(r'REPOSITORY = "(.*)"', "\n".join(cell.source for cell in cells))

    assert len(set(places())) == 1
    for url, status in (("https://example.org/a/b", 0), ("git@example.org:a/b", 2)):
        assert subprocess.run([sys.executable, script, url]).returncode == status
        assert places() == ["https://example.org/a/b"] * 6

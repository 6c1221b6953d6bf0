"""The notebooks, in a real kernel."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "docs" / "notebooks"

STOP_TENSORBOARD = """
import os, signal, tensorboard.manager
for server in tensorboard.manager.get_all():
    os.kill(server.pid, signal.SIGTERM)
"""

RERUN_AND_INTERRUPT = """
import threading, psutil

def held():
    return threading.active_count(), {file.path for file in psutil.Process().open_files()}

before = held()
settings = {"stop_at_return": None, "total_steps": 1e12, "evaluation.gif": True}
threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    jaxrl.fit("cartpole", settings)
except KeyboardInterrupt:
    kept = jaxrl.load_run("runs/cartpole-002")
assert kept.summary["status"] == "interrupted" and kept.summary["steps"] > 0
assert run.summary["status"] == "finished"
assert held() == before, (held(), before)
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
    assert "load_run('runs/cartpole-002')" in printed
    assert {"text/html", "image/png", "image/gif"} <= shown


def test_joining_observers_rewards_slows_learning(tmp_path, monkeypatch):
    printed, shown = execute("2-returns-across-observers", tmp_path, monkeypatch)
    apart, joined = (map(int, pair) for pair in re.findall(r"final return (\d+) ± (\d+)", printed))
    assert next(apart) - next(apart) > next(joined) + next(joined)
    assert "image/png" in shown


def test_your_own(tmp_path, monkeypatch):
    printed, shown = execute("3-your-own", tmp_path, monkeypatch)
    # Selling the whole of a demand of 4 would earn 240 a month, and of 6, 360.
    assert 200 < float(re.search(r"6 a day: (\d+)", printed)[1]) < 380
    assert {"text/markdown", "image/png"} <= shown


def test_all_install_from_the_same_place():
    lines = {
        re.search(r"REPOSITORY = .*", file.read_text())[0] for file in NOTEBOOKS.glob("*.ipynb")
    }
    assert len(lines) == 1

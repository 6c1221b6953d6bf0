import io
import re
import sys

import pytest

from tests.telemetry.recording import start


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train(path, **info):
    logbook, dispatcher = start(path, ["console"], **info)
    gpus = {f"gpu/{n}/utilization_percent": 20 + 60 * n for n in (0, 1)}
    logbook.add_system([{"time": 0, "step": 0, "gpu/0/memory_used_gib": 1.5, **gpus}])
    row = {"episode/return_mean": 21.5, "episode/running_reward": 9, "speed/steps_per_second": 4}
    logbook.add_metrics([{"step": step, "time": step / 4, **row} for step in range(1, 501)])
    assert dispatcher.close("finished") == []


def test_plain_lines_are_few_and_leave_stdout_alone(tmp_path, capsys):
    train(tmp_path)
    assert capsys.readouterr() == (
        "",
        "step 500/1,000  return 21.5  running reward 9  4 steps/s  2:05 left  GPU 50% 1.5 GiB\n",
    )


def test_the_last_state_is_shown_even_within_the_interval(tmp_path, capsys):
    logbook, dispatcher = start(tmp_path, ["console"], total_steps=None)
    logbook.add_metrics([{"step": n, "time": n / 2, "[red]\x1b": n} for n in range(20_001)])
    dispatcher.close("finished")
    _, last = capsys.readouterr().err.splitlines()
    assert last == "step 20,000  [red]? 20000  2 steps/s"


@pytest.mark.parametrize("columns", [40, 130])
def test_a_terminal_gets_one_redrawn_line_that_fits(tmp_path, monkeypatch, columns):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    train(tmp_path)
    text = re.sub(r"\x1b\[[\d;]*[mK]", "", terminal.getvalue())
    assert text.index("\n") == len(text) - 1
    frames = text.strip().split("\r")
    assert all(len(frame) < columns and "step 500/1,000" in frame for frame in frames)
    assert ("━" in text) == (columns == 130)


def test_members_of_a_study_get_named_lines_even_on_a_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    train(tmp_path, group="study")
    assert terminal.getvalue().startswith("\r\x1b[Kdemo: step 500/1,000")


def test_a_notebook_gets_one_display_that_is_updated(tmp_path, request):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    source = f"""
import jaxrl, pathlib, time
from tests.telemetry.recording import start
logbook, dispatcher = start(pathlib.Path({str(tmp_path)!r}), ["console"])
logbook.add_metrics([{{"step": 100, "time": 1, "<b>": 1}}])
time.sleep(0.6)
logbook.preview = jaxrl.Metrics(250, 2, {{"<b>": 2}})
while dispatcher._workers[0].sink._latest is not logbook.preview:
    time.sleep(0.01)
dispatcher.close("finished");
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.execute(notebook, cwd=str(request.config.rootpath))
    (output,) = notebook.cells[0].outputs
    assert '<progress value="0.2500">' in output.data["text/html"]
    assert "step 250/1,000  &lt;b&gt; 2" in output.data["text/html"]

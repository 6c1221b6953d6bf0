import base64
import io
import json
import re
import subprocess
import sys

import pytest
from PIL import Image

import jaxrl
from jaxrl.runs.folder import RunFolder


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run(tmp_path):
    manifest = {"format_version": 1, "status": "failed", "steps": 0, "error": "<b>NaN</b>"}
    manifest |= {"id": "0", "name": "run", "solved_at_step": None}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    metrics = [
        {"step": 100, "episode/return_mean": 20},
        {"step": 200, "eval/storm/return_mean": 7},
        {"step": 2**33, "episode/return_mean": 80, "eval/return_mean": 95},
    ]
    write_lines(tmp_path / "metrics.jsonl", metrics)
    samples = [
        {"time": 0, "gpu/0/utilization_percent": 5, "host/memory_used_gib": 9},
        {"time": 300, "node/1/gpu/0/jax_live_gib": 2},
        {"time": 600, "gpu/0/utilization_percent": 95, "gpu/0/memory_used_gib": 61},
    ]
    write_lines(tmp_path / "system.jsonl", samples)
    return tmp_path


def test_the_lines_hold_the_logged_values(run):
    figure = jaxrl.load_run(run).plot()
    lines = {line.get_label(): line.get_xydata().tolist() for a in figure.axes for line in a.lines}
    assert lines == {
        "Training mean": [[100, 20], [2**33, 80]],
        "Evaluation": [[2**33, 95]],
        "Scenario storm": [[200, 7]],
        "GPU 0": [[0, 5], [10, 95]],
        "Node 1 GPU 0 JAX arrays": [[5, 2]],
        "GPU 0 allocated": [[10, 61]],
    }
    assert figure.axes[1].get_xlabel() == "Time (min)"


def test_health_comes_between_the_return_and_the_machine(run):
    row = {"step": 5, "train/penalty": 3, "train/policy_loss": 1, "train/kl": 2, "train/loss": 0}
    write_lines(run / "metrics.jsonl", [row | {"episode/return_mean": 1}])
    assert [axes.get_ylabel() for axes in jaxrl.load_run(run).plot().axes] == [
        *("Episode return", "train/kl", "train/penalty", "train/loss"),
        *("Utilisation (%)", "Memory (GiB)"),
    ]


def test_named_metrics_are_drawn_alone_and_a_wrong_name_is_refused(run):
    figure = jaxrl.load_run(run).plot("eval/return_mean", "episode/return_mean")
    lines = [line.get_xydata().tolist() for axes in figure.axes for line in axes.lines]
    assert lines == [[[2**33, 95]], [[100, 20], [2**33, 80]]]
    with pytest.raises(jaxrl.InputError, match="Did you mean 'eval/return_mean'"):
        jaxrl.load_run(run).plot("eval/return")


def test_a_run_with_no_logs_says_so(tmp_path):
    RunFolder.create(tmp_path, "empty").close()
    (axes,) = jaxrl.load_run(tmp_path).plot().axes
    assert [text.get_text() for text in axes.texts] == ["No episode has finished"]


def test_a_notebook_shows_the_figure_without_pyplot(run):
    pytest.importorskip("IPython")
    script = (
        "import sys\n"
        "from IPython.core.formatters import DisplayFormatter\n"
        "import jaxrl\n"
        "shown, _ = DisplayFormatter().format(jaxrl.load_run(sys.argv[1]).plot())\n"
        "print('image/png' in shown, 'matplotlib.pyplot' in sys.modules, 'jax' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, run], text=True)
    assert output.split() == ["True", "False", "False"]


def test_the_html_summary_is_self_contained_and_keeps_text_as_text(run):
    html = jaxrl.load_run(run)._repr_html_()
    assert "8,589,934,592" in html and "&lt;b&gt;NaN&lt;/b&gt;" in html
    assert "Solved" not in html
    (source,) = re.findall(r'src="([^"]*)"', html)
    png = base64.b64decode(source.removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(png)).format == "PNG"


@pytest.mark.parametrize(("first", "is_shown"), [(-1e6, False), (1e6, False), (-50, True)])
def test_huge_first_returns_run_off_the_panel(run, first, is_shown):
    returns = [first, first / 10, *range(100, 200, 2)]
    rows = [{"step": 1 + at, "episode/return_mean": x} for at, x in enumerate(returns)]
    write_lines(run / "metrics.jsonl", rows)
    bottom, top = jaxrl.load_run(run).plot().axes[0].get_ylim()
    assert (bottom < first < top) == is_shown and -100 < bottom < 120 and 198 < top < 400


def test_the_process_is_drawn_apart_from_the_machine(run):
    sample = {"time": 1, "host/cpu_percent": 90, "host/process_cpu_percent": 180}
    write_lines(run / "system.jsonl", [sample])
    busy = jaxrl.load_run(run).plot().axes[-2]
    assert [line.get_ydata()[0] for line in busy.lines] == [90, 180] and busy.get_ylim()[1] > 180

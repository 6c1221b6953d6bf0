import csv
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import jaxrl
from jaxrl.cli.main import main
from tests.analysis.report.made_runs import evaluated, make_run

ODD = r"=<script>$\bad{$ & 5% _x_ | [^~]"
FINALS = [100, 200, 250, 900]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """One report, by the real command, over a study whose config names a module."""
    folder = tmp_path_factory.mktemp("report")
    (folder / "named.py").write_text("")
    system = [{"time": t, "gpu/0/utilization_percent": 50, "gpu/0/jax_live_gib": 1} for t in (0, 2)]
    env = {"env.id": "named:Env"}
    for seed, final in enumerate(FINALS):
        evaluations = [{"step": step, "eval/return_mean": final} for step in (100, 200)]
        make_run(
            folder / f"study/a/seed-{seed}",
            seed,
            env,
            {100: 1, 200: final},
            evaluations,
            system,
            **evaluated(final, best=1000),
        )
    odd = env | {"algorithm.name": ODD}
    make_run(folder / "study/b/seed-0", 0, odd, {100: -5}, status="failed", error=ODD)
    script = (
        "import sys; from jaxrl.cli.main import main\n"
        "status = main(['report', 'study', '-o', 'out/here'])\n"
        "print(status, {'jax', 'named', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return folder / "out/here", result


def test_the_command_prints_scores_warns_of_failures_and_imports_nothing_named(reported):
    _, result = reported
    assert "362.5" in result.stdout and "report.html" in result.stdout
    assert result.stdout.splitlines()[-1] == "0 set()"
    assert "seed-0 failed at step 100" in result.stderr


def test_every_figure_is_a_png_and_a_pdf_with_real_fonts(reported):
    output, _ = reported
    for name in ("return_steps", "return_time", "return_evaluation", "utilization", "memory"):
        with Image.open(output / f"{name}.png") as picture:
            assert picture.width == 1300
        pdf = (output / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_the_csv_has_the_statistics_as_numbers_and_text_as_text(reported):
    output, _ = reported
    table = pd.read_csv(output / "table.csv", index_col="group")
    good, failed = table.loc["reinforce"], table.loc[f"'{ODD}"]
    assert (good["final_mean"], good["best_mean"]) == (362.5, 1000)
    assert good["final_iqm"] == stats.trim_mean(FINALS, 0.25)
    assert failed[["seeds", "failed", "final_stand_ins", "final_mean"]].tolist() == [1, 1, 1, -5]
    assert failed[["training_mean_low", "solved"]].isna().all()
    runs = list(csv.DictReader((output / "runs.csv").read_text().splitlines()))
    assert [run["error"] for run in runs] == [f"'{ODD}", "", "", "", ""]


def test_the_page_is_self_contained_and_keeps_text_as_text(reported):
    page = Page(reported[0] / "report.html")
    assert len(page.links) == 5 and all(link.startswith("data:image/png") for link in page.links)
    assert "script" not in page.tags
    seeds = "1 (1 failed, 1 by stand-in)"
    assert {ODD, "Final evaluation", "Best evaluation", seeds} <= set(page.texts)


def test_a_table_names_its_environment(reported):
    for name in ("table.md", "table.tex"):
        assert "last evaluation on named:Env." in (reported[0] / name).read_text()


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs LaTeX")
def test_latex_compiles_the_tables(reported):
    output, _ = reported
    (output / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\input{table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=output, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "Overfull" not in result.stdout


def test_a_run_with_nothing_logged_replaces_an_earlier_report(reported, tmp_path, capsys):
    output = shutil.copytree(reported[0], tmp_path / "out")
    (output / "mine.png").write_text("kept")
    run = make_run(tmp_path / "run", status="failed")
    (run / "config.yaml").unlink()
    assert main(["report", str(run), "-o", str(output)]) == 0
    assert "It has no score" in capsys.readouterr().err
    pictures = {file.stem for file in output.glob("*.png")}
    assert pictures == {"mine", "return_steps", "return_time"}


def test_python_reports_on_runs_and_metrics_and_a_notebook_shows_it(tmp_path):
    rows = [{"step": 1, "train/kl": 0.5, "../$x{$": 2}]
    paths = [make_run(tmp_path / name, 0, {"label": name}, metrics=rows) for name in ("a", "<b>")]
    runs, output = [[jaxrl.load_run(paths[0])], str(paths[1])], tmp_path / "out"
    with pytest.raises(jaxrl.InputError, match="Did you mean 'train/kl'"):
        jaxrl.report(runs, output, metrics="kl")
    assert not output.exists()
    report = jaxrl.report(runs, output, metrics=["train/kl", "../$x{$"])
    assert {file.name for file in report.path.glob("m*.pdf")} == {
        "metric_train_kl.pdf",
        "metric__x_.pdf",
    }
    shown = report._repr_html_()
    assert "<td>&lt;b&gt;</td>" in shown and shown.count("<img") == 4 and "<html" not in shown
    assert main(["report", str(paths[0]), "-o", str(output), "--metric", "train/kl"]) == 0
    assert [file.name for file in output.glob("m*.png")] == ["metric_train_kl.png"]


def test_a_finding_is_given_once_for_its_group(tmp_path, capsys):
    error = "TrainingError: Update 7 met a NaN or an infinity in the loss."
    for seed in range(3):
        ending = {"status": "failed", "error": error} if seed else {}
        make_run(tmp_path / f"runs/{seed}", seed, {"label": "ours"}, {100: 1}, **ending)
    (finding,) = jaxrl.load_run(tmp_path / "runs/1").diagnose()
    report = jaxrl.report(tmp_path / "runs", tmp_path / "out")
    sentence = f"In ours (2 of 3 seeds, such as {tmp_path / 'runs/1'}): {finding}"
    assert Page(report.path / "report.html").texts.count(sentence) == 1
    assert sentence in capsys.readouterr().err
    assert pd.read_csv(report.path / "runs.csv")["findings"].tolist()[1:] == ["diverged"] * 2


def test_bad_input_exits_with_2_and_writes_nothing(tmp_path, capsys):
    assert main(["report", str(tmp_path / "typo"), "-o", str(tmp_path / "out")]) == 2
    assert not (tmp_path / "out").exists()
    run = make_run(tmp_path / "run")
    assert main(["report", str(run), "-o", str(run / "run.json")]) == 2
    assert "it is a file" in capsys.readouterr().err

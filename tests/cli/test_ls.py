import json
import subprocess
import sys
import time

import pytest

from jaxrl.cli.main import main
from jaxrl.runs.folder import RunFolder
from tests.analysis.report.made_runs import evaluated, make_run


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def rows():
        assert main(["ls", "--json"]) == 0
        return {row["path"]: row for row in json.loads(capsys.readouterr().out)}

    return rows


def test_the_table_has_what_differs_and_needs_no_heavy_library(tmp_path):
    old = {"created": time.time() - 3.5 * 3600, "steps": 1500}
    make_run(tmp_path / "runs/b", 1, {"label": "x\x1b[2J"}, **old, **evaluated(12.5))
    make_run(tmp_path / "runs/a", 2, {"algorithm.gamma": 0.5}, {10: 7}, created=time.time() - 150)
    script = (
        "import sys; from jaxrl.cli.main import main\n"
        "print(main(['ls']), {'jax', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert [" ".join(line.split()) for line in output.splitlines()] == [
        "Run Label Status Seed Steps Score Age Settings",
        r"runs/b x\x1b[2J finished 1 1,500 12.5 3 h gamma=0.99",
        "runs/a finished 2 10 7 (training) 2 min gamma=0.5",
        "0 set()",
    ]


def test_a_run_in_training_is_read_from_its_log_and_told_from_a_killed_one(tmp_path, listed):
    metrics = [{"step": 900, "eval/return_mean": 40}, *[{"step": 950}] * 3000]
    path = make_run(tmp_path / "a", metrics=metrics, status="running", steps=7, **evaluated(5))
    with (path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 99999, "eval/ret')
    folder = RunFolder.reopen(path)
    assert [listed()["a"][key] for key in ("status", "steps", "score")] == ["running", 950, 40]
    folder.close()
    assert listed()["a"]["status"] == "killed"


@pytest.mark.parametrize("text", [None, "{{{\n", "[1]\n"])
@pytest.mark.parametrize("file", ["run.json", "config.yaml", "metrics.jsonl"])
def test_a_damaged_run_is_listed_beside_the_others(tmp_path, listed, file, text):
    make_run(tmp_path / "good")
    broken = make_run(tmp_path / "bad", returns={5: 1}, steps=5) / file
    if text is None:
        broken.unlink()
    else:
        broken.write_text(text)
    rows = listed()
    assert (rows["good"]["status"], rows["bad"]["status"]) == ("finished", "damaged")
    assert file in rows["bad"]["error"]
    assert main(["ls"]) == 0


def test_no_runs_is_no_error_but_a_wrong_folder_is(listed):
    assert listed() == {}
    assert main(["ls", "typo"]) == 2

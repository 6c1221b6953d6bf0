"""A command replaces only what it wrote."""

import ast
import shutil
from pathlib import Path

import pytest

import jaxrl
from jaxrl.analysis import report
from jaxrl.training import resuming as opening
from tests.small_runs import PPO

KEYS = {"total_steps": 64, "evaluation.episodes": 1, "logging.sinks": ["tensorboard"]}
SEARCH = {"trials": 1, "grid": {"algorithm.gamma": "0.9..0.99"}}
WRITERS = {
    "fit": lambda out, _: jaxrl.fit(PPO, KEYS | {"evaluation.gif": True}, run_dir=out),
    "resume": lambda out, _: jaxrl.fit(PPO, KEYS, run_dir=out, resume=True),
    "search": lambda out, _: jaxrl.sweep(PPO, KEYS, run_dir=out, **SEARCH),
    "logger": lambda out, _: jaxrl.Logger(out).__enter__().__exit__(None, None, None),
    "report": lambda out, run: jaxrl.report(run, out),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxrl.fit(PPO, KEYS, run_dir=tmp_path_factory.mktemp("run")).path


@pytest.fixture(autouse=True)
def quick_figures(monkeypatch):
    monkeypatch.setattr(report, "to_png", lambda *_: b"png")
    monkeypatch.setattr(report, "_to_pdf", lambda *_: b"pdf")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_users_file_or_link_at_any_name_that_it_writes_is_left_alone(writer, run):
    WRITERS[writer](clean := Path("clean"), run)
    names = [path.relative_to(clean) for path in clean.rglob("*")]
    # Each of a search's runs is written as `fit` writes one.
    names = [name for name in names if len(name.parts) <= 2 and "-fresh/" not in str(name)]
    assert len(names) > 4
    (thesis := Path("thesis").absolute()).write_text("mine")
    for number, name in enumerate(names):
        for kind in ("file", "link"):
            (mine := Path(f"{kind}{number}", name)).parent.mkdir(parents=True)
            mine.write_text("mine") if kind == "file" else mine.symlink_to(thesis)
            try:
                WRITERS[writer](Path(f"{kind}{number}"), run)
            except jaxrl.InputError as error:
                assert f"{kind}{number}" in str(error)
            assert (mine.read_text(), mine.is_symlink()) == ("mine", kind == "link"), mine


def test_a_report_replaces_its_own_files_until_they_are_edited(run):
    Path("paper").mkdir()
    Path("paper/return_evaluation.pdf").write_text("mine")
    jaxrl.report(run, "paper", metrics=["train/kl"])
    Path("paper/metric_train_kl.png").write_text("retouched")
    jaxrl.report(run, "paper")
    assert not Path("paper/metric_train_kl.pdf").exists()
    assert Path("paper/metric_train_kl.png").read_text() == "retouched"
    assert Path("paper/return_evaluation.pdf").read_text() == "mine"
    Path("paper/table.tex").write_text("edited")
    before = contents(Path("paper"))
    with pytest.raises(jaxrl.InputError, match=r"overwrite table\.tex in paper"):
        jaxrl.report(run, "paper", metrics=["train/loss"])
    assert contents(Path("paper")) == before


def test_a_search_replaces_its_winner_until_that_is_edited():
    search = {"run_dir": "search", "resume": True} | SEARCH
    jaxrl.sweep(PPO, KEYS, **search)
    jaxrl.sweep(PPO, KEYS | {"total_steps": 128}, **search)
    text = Path("search/winner.yaml").read_text()
    assert "total_steps: 128" in text
    Path("search/winner.yaml").write_text(f"# For the paper.\n{text}")
    before = contents(Path("search"))
    with pytest.raises(jaxrl.InputError, match=r"winner\.yaml"):
        jaxrl.sweep(PPO, KEYS, **search | {"trials": 2})
    assert contents(Path("search")) == before


@pytest.mark.parametrize("words", [["export", "-o"], ["evaluate", "--episodes", "1", "--gif"]])
def test_a_named_file_is_replaced_unless_it_is_a_link_or_part_of_a_run(words, run, command):
    folder = shutil.copytree(run, Path("run"))
    Path("thesis").write_text("mine")
    Path("link").symlink_to("thesis")
    Path("shortcut").symlink_to("run/checkpoints")
    before = contents(Path())
    for name in [*contents(folder), "link", "shortcut/best.npz", "run/checkpoints/new", "run"]:
        assert command(words[0], folder, *words[1:], name)[0] == 2
    assert contents(Path()) == before
    Path("run/named").hardlink_to("thesis")
    assert command(words[0], folder, *words[1:], "run/named")[0] == 0
    assert Path("thesis").read_bytes() == b"mine" != Path("run/named").read_bytes()


def test_a_users_copy_of_a_checkpoint_is_not_pruned(run):
    folder = shutil.copytree(run, Path("run"))
    copy = shutil.copy(next(folder.glob("checkpoints/step-*")), folder / "checkpoints/step-64.npz")
    jaxrl.fit(PPO, KEYS | {"total_steps": 128, "checkpoint.keep": 1}, run_dir=folder, resume=True)
    assert copy.exists()


def test_the_loser_of_a_race_to_start_is_not_told_to_resume(run, monkeypatch):
    def lose(*_):
        shutil.copytree(run, "run")

    monkeypatch.setattr(opening, "load_source", lose)
    with pytest.raises(jaxrl.InputError, match=r"Another process started .* repeat this command"):
        jaxrl.fit(PPO, KEYS, run_dir="run", resume=True)


@pytest.mark.slow
def test_a_search_with_no_config_resumes_as_it_says(command):
    keys = ["env.id=CartPole-v1", "total_steps=1", "num_observers=1", "evaluation.episodes=1"]
    search = ["sweep", *keys, "logging.sinks=[]", "algorithm.gamma=0.9..0.99", "--run-dir", "a"]
    assert command(*search, "--trials", "1")[0] == 0
    assert command(*search, "--trials", "2", "--resume")[0] == 0
    assert Path("a/trial-001/seed-0/run.json").exists()


def test_only_one_module_writes_files():
    package, found = Path(jaxrl.__file__).parent, set()
    for file in package.rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call):
                name = getattr(call.func, "attr", getattr(call.func, "id", ""))
                modes = {getattr(each, "value", None) for each in call.args} & {
                    "w",
                    "wb",
                    "a",
                    "ab",
                }
                if name in ("write_text", "write_bytes", "touch", "copyfile") or (
                    name == "open" and modes
                ):
                    found.add(file.relative_to(package).as_posix())
    assert found == {"support/files.py", "studies/bench.py"}  # That one sets a kernel's value.

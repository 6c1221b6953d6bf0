"""Whatever state a run folder is in, a command loses nothing, or refuses and changes nothing."""

import contextlib
import io
import json
import os
import shutil
import stat
import subprocess
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.cli.main import main
from jaxrl.runs import provenance
from tests.small_runs import PPO

CONFIG = PPO | {
    "logging": {"sinks": ["tensorboard"], "every_steps": 64},
    "monitor": {"enabled": True},
    "checkpoint": {"every_steps": 256},
    "evaluation": {"episodes": 2},
}
STORED = Path(__file__).parents[1] / "stored" / "version_1" / "cartpole" / "run"
LOGS = ["episodes.csv", "metrics.jsonl", "system.jsonl", "media/index.jsonl"]
NEWEST = f"checkpoints/step-{512:015}.npz"
FILES = [*LOGS, "run.json", "config.yaml", NEWEST, "checkpoints/best.npz"]
FOLDERS = ["checkpoints", "media", "tensorboard"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage") / "study"
    jaxrl.sweep(CONFIG, seeds=[0, 1], run_dir=folder)
    return folder


def rewrite(change):
    return lambda file, other: file.write_bytes(change(file.read_bytes()))


def link(file, other):
    outside = shutil.move(file, other.parent / "outside")
    file.symlink_to(outside)


def hard_link(file, other):
    os.link(file, other.parent / "outside")


def through_pandas(**options):
    return lambda file, other: pd.read_csv(file).to_csv(file, **options)


ANY_FILE = {
    "deleted": lambda file, other: file.unlink(),
    "emptied": rewrite(lambda data: b""),
    "cut": rewrite(lambda data: data[: len(data) // 2]),
    "CRLF": rewrite(lambda data: data.replace(b"\n", b"\r\n")),
    "byte-order mark": rewrite(lambda data: b"\xef\xbb\xbf" + data),
    "swapped": lambda file, other: shutil.copy(other, file),
    "link": link,
    "hard link": hard_link,
    "read-only": lambda file, other: file.chmod(0o444),
}
TABLE = {
    "pandas": through_pandas(),
    "pandas, no index": through_pandas(index=False),
    "semicolons": through_pandas(index=False, sep=";", decimal=","),
    "tabs": through_pandas(index=False, sep="\t"),
    "UTF-16": through_pandas(index=False, encoding="utf-16"),
    "Excel": through_pandas(index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "old Mac": through_pandas(index=False, lineterminator="\r"),
}
ANY_FOLDER = {"link": link, "read-only": lambda folder, other: folder.chmod(0o555)}
ANY_FOLDER["folder deleted"] = lambda folder, other: shutil.rmtree(folder)
DAMAGE = st.one_of(
    st.tuples(st.sampled_from(FILES), st.sampled_from(list(ANY_FILE))),
    st.tuples(st.just("episodes.csv"), st.sampled_from(list(TABLE))),
    st.tuples(st.sampled_from(FOLDERS), st.sampled_from(list(ANY_FOLDER))),
)


def contents(top):
    return {
        path.relative_to(top): (path.is_symlink(), path.is_file() and path.read_bytes())
        for path in top.rglob("*")
    }


def by_mode(path, mode):
    """Root may write anything, so permissions are read as another user would meet them."""
    return bool(Path(path).stat().st_mode & stat.S_IWUSR)


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as err, mock.patch("os.access", by_mode):
        return main(list(map(str, arguments))), err.getvalue()


@settings(max_examples=60)
@given(DAMAGE, st.booleans())
@example(("episodes.csv", "CRLF"), False)
@example(("episodes.csv", "pandas"), True)
@example(("config.yaml", "deleted"), False)
@example(("config.yaml", "swapped"), False)
@example(("system.jsonl", "link"), False)
@example((NEWEST, "swapped"), False)
@example(("checkpoints", "folder deleted"), False)
@pytest.mark.slow
def test_no_command_makes_it_worse(study, damage, as_study):
    name, how = damage
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch, "top")
        folder = shutil.copytree(study, top / "study") / "seed-0"
        (folder / ".lock").unlink()
        other = top / "other"
        if (study / "seed-1" / name).is_file():
            shutil.copy(study / "seed-1" / name, other)
        (ANY_FILE | TABLE | (ANY_FOLDER if name in FOLDERS else {}))[how](folder / name, other)
        target = folder.parent if as_study else folder
        resume = ["train", "--run-dir", target, "--resume", "total_steps=576"]
        for arguments in (["sync", folder, "--to", "tensorboard"], resume):
            before, logs = contents(top), {log: contents_of(folder / log) for log in LOGS}
            status, said = command(*arguments)
            after = contents(top)
            assert status in (0, 2), said
            if status == 2:
                assert after == before
                assert Path(name).name in said or "cannot change" in said or "is read-only" in said
            outside = [path for path in before | after if path.parts[0] != "study"]
            assert all(before.get(path) == after.get(path) for path in outside)
            # From an older checkpoint, steps are trained again, and only their episodes repeat.
            for log in LOGS[:1] if name == NEWEST else LOGS:
                assert contents_of(folder / log).startswith(logs[log])
            if status == 0 and arguments is resume:
                assert jaxrl.load_run(folder).summary["steps"] == 576


def contents_of(file):
    return file.read_bytes() if file.exists() else b""


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_commands_that_only_read_change_nothing_and_give_no_traceback(study, tmp_path, name):
    for how in ("deleted", "cut", "swapped"):
        folder = shutil.copytree(study / "seed-0", tmp_path / how / "run")
        ANY_FILE[how](folder / name, study / "seed-1" / name)
        before = contents(folder)
        commands = [["export", folder, "-o", tmp_path / "policy.onnx"]]
        commands += [["report", folder, "-o", tmp_path / "report"]] if how == "cut" else []
        for arguments in commands if name not in LOGS else commands[1:]:
            assert command(*arguments)[0] in (0, 2)
        assert contents(folder) == before


@pytest.mark.parametrize("how", [*TABLE, "CRLF", "byte-order mark"])
def test_a_table_saved_by_another_program_is_the_same_or_the_cause_is_named(study, tmp_path, how):
    folder = shutil.copytree(study / "seed-0", tmp_path / "run")
    expected = jaxrl.load_run(folder).episodes
    (ANY_FILE | TABLE)[how](folder / "episodes.csv", None)
    causes = {"semicolons": "semicolons", "tabs": "tabs", "UTF-16": "UTF-8", "old Mac": "line ends"}
    if how in causes:
        with pytest.raises(jaxrl.InputError, match=causes[how]):
            _ = jaxrl.load_run(folder).episodes
    else:
        pd.testing.assert_frame_equal(jaxrl.load_run(folder).episodes, expected)


@pytest.mark.parametrize("how", ["CRLF", "pandas", "Excel", "swapped", "cut"])
def test_a_released_runs_log_is_checked_without_a_crc(study, tmp_path, how):
    folder = shutil.copytree(STORED, tmp_path / "run")
    (ANY_FILE | TABLE)[how](folder / "episodes.csv", study / "seed-1" / "episodes.csv")
    before = contents(folder)
    status, said = command("train", "--run-dir", folder, "--resume", "total_steps=2048")
    assert status == 2 and "episodes.csv is not as the checkpoint saw it" in said
    assert contents(folder) == before


def test_the_ways_on_that_a_refusal_names_work(study, tmp_path):
    folder = shutil.copytree(study / "seed-0", tmp_path / "run")
    TABLE["Excel"](folder / "episodes.csv", None)
    resume = ["train", "--run-dir", folder, "--resume", "total_steps=1024"]
    assert f"init_from={folder}" in command(*resume)[1]
    assert (
        jaxrl.fit(CONFIG, {"init_from": folder}, run_dir=tmp_path / "new").summary["steps"] == 512
    )
    (folder / "episodes.csv").rename(tmp_path / "saved.csv")
    status, said = command(*resume)
    assert status == 0 and "will have a gap" in said
    assert jaxrl.load_run(folder).episodes["step"].min() > 512


def test_files_are_not_trusted_for_their_shape_or_size(study, tmp_path):
    folder = shutil.copytree(study / "seed-0", tmp_path / "run")
    with zipfile.ZipFile(folder / "checkpoints/best.npz", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("extra.npy", bytes(10**7))
    assert "it is compressed" in command("evaluate", folder, "--checkpoint", "best")[1]
    assert "Lower --episodes" in command("evaluate", folder, "--episodes", 10**9)[1]
    (folder / "run.json").write_text('{"format_version": 1}')
    for arguments in (
        ["evaluate"],
        ["sync", "--to", "console"],
        ["train", "--resume", "--run-dir"],
    ):
        status, said = command(*arguments, folder)
        assert status == 2 and "run.json has no proper 'id'" in said


def test_a_checkpoint_that_does_not_fit_leaves_no_mark(study, tmp_path):
    folder = shutil.copytree(study / "seed-0", tmp_path / "run")
    members = dict(np.load(folder / NEWEST))
    np.savez(folder / NEWEST, **members | {"optimizer/count": np.zeros(2, "i4")})
    before = contents(folder)
    status, said = command("train", "--run-dir", folder, "--resume", "total_steps=1024")
    assert status == 2 and "optimizer/count" in said
    assert contents(folder) == before


def test_a_new_run_writes_through_no_link(tmp_path):
    for name in ("episodes.csv", "tensorboard", ".lock"):
        (folder := tmp_path / name / "run").mkdir(parents=True)
        (folder / name).symlink_to(tmp_path / "elsewhere")
        with pytest.raises(jaxrl.InputError, match=name):
            jaxrl.fit(CONFIG, run_dir=folder)
    assert not (tmp_path / "elsewhere").exists()


def test_a_run_records_uncommitted_changes(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    (tmp_path / "train.py").write_text("")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(*arguments)
    (tmp_path / "untracked.json").write_text(json.dumps({}))
    commit = git("rev-parse", "HEAD").strip()
    assert provenance._git_state(tmp_path, 0) == {"git_commit": commit, "git_dirty": False}
    (tmp_path / "train.py").write_text("changed")
    assert provenance._git_state(tmp_path, 1) == {"git_commit": commit, "git_dirty": True}

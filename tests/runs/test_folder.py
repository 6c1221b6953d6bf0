import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from jaxrl.runs import folder as folder_module
from jaxrl.runs.folder import RunFolder, next_free_folder, write_atomically
from jaxrl.runs.reader import StoredRun, read_manifest
from jaxrl.support.errors import InputError


def test_a_run_is_described_and_keeps_its_id(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["jaxrl", "train", "a.api_key=hunter2"])
    monkeypatch.setattr(sys, "argv", ["train", "a.api_key=hunter2"])
    folder = RunFolder.create(tmp_path / "a" / "b", "demo")
    folder.write_config("seed: 3\n")
    folder.update(steps=np.int64(2**40), evaluation={"final": float("nan")})
    folder.close()
    reopened = RunFolder.reopen(folder.path)
    reopened.close()
    manifest = reopened.manifest
    assert manifest == folder.manifest == json.loads((folder.path / "run.json").read_text())
    assert (manifest["format_version"], manifest["status"]) == (2, "running")
    assert (manifest["steps"], manifest["evaluation"]) == (2**40, {"final": None})
    assert manifest["versions"]["numpy"] == np.__version__
    assert manifest["command"] == "jaxrl train 'a.api_key=***'"
    assert StoredRun(folder.path).plain_config == {"seed": 3}


def test_a_file_is_whole_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    (path := tmp_path / "run.json").write_text("old")
    synced = []

    def fsync(descriptor):
        facts = os.fstat(descriptor)
        synced.append((facts.st_ino, facts.st_size, path.read_text()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_atomically(path, "newer")
    assert synced == [(path.stat().st_ino, len("newer"), "old")]
    assert path.read_text() == "newer"


def test_free_folders_are_numbered_on_and_never_shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert next_free_folder("a.b") == Path("runs/a.b-001")
    Path("runs/a.b-007").mkdir()
    Path("runs/axb-500").mkdir()
    with ThreadPoolExecutor(8) as pool:
        names = sorted(path.name for path in pool.map(next_free_folder, ["a.b"] * 16))
    assert names == [f"a.b-{number:03}" for number in range(8, 24)]


@pytest.mark.parametrize("name", ["run.json", "study.json", "config.yaml", "episodes.csv"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="another folder"):
        RunFolder.create(tmp_path, "demo")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_a_file_is_no_run_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write a run"):
        RunFolder.create(tmp_path / "file" / "run", "demo")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no run.json"),
        ("{", "Cannot read"),
        ("[]", "not a run"),
        ('{"format_version": 3}', "newer"),
    ],
)
def test_what_is_not_a_readable_run_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "run.json").write_text(text)
    for read in (read_manifest, RunFolder.reopen):
        with pytest.raises(InputError, match=message):
            read(tmp_path)
    assert not (tmp_path / ".lock").exists()


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    script = """
import sys
from jaxrl.runs import folder as folder_module
from jaxrl.runs.folder import RunFolder
folder = RunFolder.create(sys.argv[1], "demo")
print(flush=True)
input()
"""
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(InputError, match="in use"):
            RunFolder.reopen(tmp_path)
        first.kill()
    RunFolder.reopen(tmp_path).close()


@contextmanager
def held_on_another_node(path, monkeypatch, code=errno.ENOSYS, lease_seconds=1.0):
    """A process that holds a new run, on a file system whose flock fails with `code`."""
    script = f"""
import fcntl, socket, sys, time
def flock(*_):
    raise OSError({code}, "no flock")
fcntl.flock, socket.gethostname = flock, lambda: "other-node"
from jaxrl.runs import folder
folder._LEASE_SECONDS = {lease_seconds}
run = folder.RunFolder.create(sys.argv[1], "demo")
print(flush=True)
input()
try:
    for _ in range(600):
        run.update()
        time.sleep(0.05)
except folder.TrainingError as error:
    print(error)
"""

    def flock(*_):
        raise OSError(code, "no flock")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(folder_module, "_LEASE_SECONDS", lease_seconds)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as holder:
        try:
            assert holder.stdout.readline() == "\n"
            assert "other-node" in (path / ".lease").read_text()
            yield holder
        finally:
            holder.kill()


@pytest.mark.slow
def test_without_flock_a_run_is_refused_until_its_process_is_killed(tmp_path, monkeypatch):
    with (
        held_on_another_node(tmp_path, monkeypatch, lease_seconds=3.0),
        pytest.raises(InputError, match="in use"),
    ):
        RunFolder.reopen(tmp_path)
    RunFolder.reopen(tmp_path).close()
    assert not (tmp_path / ".lease").exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_run_killed_long_ago_opens_at_once(tmp_path, monkeypatch, capsys, code):
    with held_on_another_node(tmp_path, monkeypatch, code, lease_seconds=20.0):
        pass
    os.utime(tmp_path / ".lease", (time.time() - 120,) * 2)
    RunFolder.reopen(tmp_path).close()
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_without_flock_a_stalled_process_that_lost_its_run_stops(tmp_path, monkeypatch):
    with held_on_another_node(tmp_path, monkeypatch) as holder:
        holder.send_signal(signal.SIGSTOP)
        taken = RunFolder.reopen(tmp_path)
        holder.send_signal(signal.SIGCONT)
        assert "Another process took over" in holder.communicate("\n")[0]
    assert (tmp_path / ".lease").exists()
    taken.close()

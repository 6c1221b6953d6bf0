import gzip
import json
import os
import signal
import struct
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest

from jaxrl.config.telemetry import WandbConfig
from jaxrl.errors import InputError
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.sinks.wandb import WandbSink
from tests.telemetry.recording import (
    PICTURE,
    add_samples,
    add_window,
    refusing_server,
    serving,
    start,
)

wandb = pytest.importorskip("wandb")
KEY = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def private_wandb(tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "WANDB_DIR", "WANDB_IDENTITY_TOKEN_FILE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    yield
    wandb.teardown()


def read_records(file):
    """A run file is a 7-byte header, then fragments of records in LevelDB's 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, partial = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) in range(1, 7):
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        partial += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4) and position <= len(data):
            yield Record.FromString(partial)
            partial = b""


def records_of(path, kind):
    files = sorted(path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.parent.name)
    return [getattr(r, kind) for file in files for r in read_records(file) if r.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def series(path, key, axis="step"):
    rows = [as_dict(history.item) for history in records_of(path, "history")]
    return [(row[axis], row[key]) for row in rows if key in row]


def test_every_row_is_kept_on_its_own_axis_and_no_key_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(sys, "argv", ["train", f"token={KEY}"])
    path = tmp_path / "run"
    logbook, dispatcher = start(path, ["wandb"], group="study", options={"wandb": {"project": "p"}})
    for update in range(1, 6):
        add_samples(logbook, 10, start=10 * update - 10)
        add_window(logbook, update)
    logbook.add_histogram("episode/return", 500, [1, 1, 4])
    logbook.add_image("frame", 500, PICTURE)
    logbook.add_image("film", 500, np.stack([PICTURE, 255 - PICTURE]))
    assert dispatcher.close("finished") == []

    assert series(path, "train/loss") == [(100 * n, 1 / n) for n in range(1, 6)]
    assert series(path, "gpu/0/utilization_percent", "time") == [(n / 100, n) for n in range(50)]
    assert series(path, "episode/return")[:3] == [(99, 49.5), (100, 50), (199, 99.5)]
    assert sum(series(path, "episode/return/histogram.values")[0][1]) == 3
    stored = {file.read_bytes() for file in path.glob("wandb/offline-*/files/media/**/*.*")}
    assert stored == {(path / "media" / n).read_bytes() for n in ("frame-500.png", "film-500.gif")}
    axes = {m.name or m.glob_name: m.step_metric for m in records_of(path, "metric")}
    assert (axes["*"], axes["gpu/0/utilization_percent"]) == ("step", "time")
    run = records_of(path, "run")[0]
    assert (run.run_id, run.display_name, run.run_group, run.project) == (
        "abc123",
        "demo",
        "study",
        "p",
    )
    config = as_dict(run.config.update)
    assert (config["algorithm"], config["metadata"]["devices"]) == ({"gamma": 0.5}, ["Test GPU"])
    assert wandb.run is None
    assert not [f for f in path.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


def test_a_clean_resume_keeps_the_id_and_repeats_nothing(tmp_path):
    checkpoint = None
    for updates in ([1, 2], [3]):
        logbook, dispatcher = start(tmp_path, ["wandb"], checkpoint)
        for update in updates:
            add_window(logbook, update)
        assert dispatcher.close("finished") == []
        checkpoint = logbook.lengths()
    assert sorted(step for step, _ in series(tmp_path, "train/loss")) == [100, 200, 300]
    assert sorted(row for row, _ in series(tmp_path, "step", "_step")) == list(range(9))
    assert [run.run_id for run in records_of(tmp_path, "run")] == ["abc123"] * 2


def test_a_window_that_an_interruption_cut_short_is_sent_again_whole(tmp_path):
    logbook, dispatcher = start(tmp_path, ["wandb"])
    add_window(logbook, 1)
    checkpoint = logbook.lengths()
    add_window(logbook, 2, steps=70)
    assert dispatcher.close("interrupted") == []
    logbook = Logbook(tmp_path, checkpoint)  # An attempt that W&B does not hear of.
    for update in (2, 3):
        add_window(logbook, update)

    _, dispatcher = start(tmp_path, ["wandb"], logbook.lengths())
    assert dispatcher.close("finished") == []
    assert sorted(step for step, _ in series(tmp_path, "train/loss")) == [100, 140, 200, 300]


def test_nothing_is_missing_after_a_kill_while_lagging(tmp_path, request):
    script = """
import json, os, pathlib, sys, time
from tests.telemetry.recording import add_window, start
path = pathlib.Path(sys.argv[1])
logbook, dispatcher = start(path, ["wandb"])
for update in range(1, 601):
    add_window(logbook, update)
    while update in (150, 300) and dispatcher._workers[0].missed():
        time.sleep(0.02)
print(json.dumps(logbook.lengths()), flush=True)
os.killpg(0, 9)
"""
    command, root = [sys.executable, "-c", script, tmp_path], request.config.rootpath
    killed = subprocess.run(
        command, cwd=root, stdout=subprocess.PIPE, start_new_session=True, timeout=120
    )
    assert killed.returncode == -signal.SIGKILL
    assert len(series(tmp_path, "train/loss")) < 600

    _, dispatcher = start(tmp_path, ["wandb"], json.loads(killed.stdout))
    assert dispatcher.close("finished") == []
    steps = [step for step, _ in series(tmp_path, "train/loss")]
    assert set(steps) == set(range(100, 60_001, 100))
    assert len({step for step, _ in series(tmp_path, "episode/return")}) == 1200
    assert steps.count(100) == 1


def test_a_missing_login_is_refused_and_a_netrc_accepted(tmp_path, monkeypatch):
    with refusing_server() as address:
        monkeypatch.setitem(os.environ, "WANDB_BASE_URL", f"http://{address}")
        with pytest.raises(InputError, match="wandb login"):
            WandbSink(WandbConfig(mode="online"))
        (tmp_path / ".netrc").write_text(f"machine {address} login user password {KEY}\n")
        assert WandbSink(WandbConfig(mode="online")).episodes_per_second == 20
        wandb.teardown()


def stand_in_service(history):
    """Just enough of W&B's server to start and resume one run, whose rows go into `history`."""
    summaries = []

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            is_zipped = self.headers["Content-Encoding"] == "gzip"
            files = json.loads(gzip.decompress(body) if is_zipped else body).get("files", {})
            if rows := files.get("wandb-history.jsonl"):
                history[rows["offset"] :] = rows["content"]
            summaries.extend(files.get("wandb-summary.json", {}).get("content", []))
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "me"}}
            run = {
                "id": "r",
                "name": "abc123",
                "project": project,
                "historyLineCount": len(history),
            }
            earlier = run | {
                "summaryMetrics": summaries[-1] if summaries else "{}",
                "historyTail": json.dumps(history[-1:]),
                "eventsTail": "[]",
                "config": "{}",
                "logLineCount": 0,
                "eventsLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            data = {
                "viewer": {"id": "v", "entity": "me", "flags": "{}", "teams": {"edges": []}},
                "upsertBucket": {"bucket": run},
                "model": {"bucket": earlier if history else None},
                "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    return serving(Service)


def test_online_a_resume_sends_what_the_server_lacks(tmp_path, monkeypatch):
    history = []
    with stand_in_service(history) as address:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_MODE", "online")
        logbook, dispatcher = start(tmp_path, ["wandb"])
        add_window(logbook, 1)
        assert dispatcher.close("interrupted") == []
        add_window(logbook := Logbook(tmp_path, logbook.lengths()), 2)

        logbook, dispatcher = start(tmp_path, ["wandb"], logbook.lengths())
        add_window(logbook, 3)
        assert dispatcher.close("finished") == []
        wandb.teardown()
    rows = [json.loads(row) for row in history]
    assert [row["step"] for row in rows if "train/loss" in row] == [100, 200, 300]
    assert [row["_step"] for row in rows] == list(range(9))

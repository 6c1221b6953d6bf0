import json
import math
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl.config.telemetry import MlflowConfig
from jaxrl.errors import InputError
from jaxrl.runs.sync import sync_run
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.sinks.mlflow import MlflowSink
from tests.telemetry.recording import (
    CONFIG,
    PICTURE,
    add_samples,
    add_window,
    make_run,
    refusing_server,
    start,
)

mlflow = pytest.importorskip("mlflow")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow")


@pytest.fixture(autouse=True)
def own_experiment(store, monkeypatch, request):
    monkeypatch.chdir(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    for name in ("TOKEN", "USERNAME", "PASSWORD"):
        monkeypatch.delenv(f"MLFLOW_TRACKING_{name}", raising=False)


def stored_runs(request):
    client = mlflow.MlflowClient()
    return client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])


def series(run, key):
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def log_and_check_everything(path, request):
    logbook, dispatcher = start(path, ["mlflow"], group="study")
    for update in range(1, 6):
        add_samples(logbook, 10, start=10 * update - 10)
        add_window(logbook, update)
    logbook.add_metrics([{"step": 2_147_484_672, "time": 9, "/odd//(%)": 1, "inf": math.inf}])
    logbook.add_histogram("episode/return", 500, [1, 1, 4])
    logbook.add_image("frame", 500, PICTURE)
    assert dispatcher.close("finished") == []

    (run,) = stored_runs(request)
    assert series(run, "train/loss") == [(100 * n, 1 / n) for n in range(1, 6)]
    assert series(run, "gpu/0/utilization_percent") == [(10 * n, n) for n in range(50)]
    assert series(run, "episode/return")[:3] == [(99, 49.5), (100, 50), (199, 99.5)]
    assert series(run, "odd/___") == [(2_147_484_672, 1)]
    assert math.isnan(series(run, "inf")[0][1])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "demo")
    assert (run.data.params["algorithm.gamma"], run.data.params["network.hidden"]) == (
        "0.5",
        "[4, 8]",
    )
    assert (run.data.tags["jaxrl.group"], run.data.tags["jaxrl.devices"]) == (
        "study",
        '["Test GPU"]',
    )
    files = Path(mlflow.MlflowClient().download_artifacts(run.info.run_id, "", str(path)))
    (histogram,) = json.loads((files / "histograms/episode/return/500-500.json").read_text())
    assert sum(histogram["counts"]) == 3
    assert (files / "images/frame-500.png").read_bytes() == (
        path / "media/frame-500.png"
    ).read_bytes()


def test_a_sqlite_store_gets_everything(tmp_path, request):
    log_and_check_everything(tmp_path, request)


def test_a_server_gets_everything(tmp_path, store, monkeypatch, request):
    pytest.importorskip("flask_cors")
    script = """
from mlflow.server import app
from werkzeug.serving import make_server
server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.server_port, flush=True)
server.serve_forever()
"""
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", f"sqlite:///{store}/mlflow.db")
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", str(store / "artifacts"))
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
            log_and_check_everything(tmp_path, request)
        finally:
            server.kill()


def test_a_resume_continues_the_run_with_what_the_store_lacks(tmp_path, request, monkeypatch):
    logbook, dispatcher = start(tmp_path, ["mlflow"])
    add_window(logbook, 1)
    dispatcher.close("interrupted")
    assert stored_runs(request)[0].info.status == "KILLED"
    # The sink lags behind the checkpoint, and then the process dies.
    logbook = Logbook(tmp_path, logbook.lengths())
    add_window(logbook, 2)
    checkpoint = logbook.lengths()
    add_window(logbook, 3)

    sent, write = [], MlflowSink.write
    monkeypatch.setattr(MlflowSink, "write", lambda *call: (sent.append(call[1]), write(*call)))
    logbook, dispatcher = start(
        tmp_path, ["mlflow"], checkpoint, config=CONFIG | {"total_steps": 9}
    )
    add_window(logbook, 3)
    assert dispatcher.close("finished") == []
    (run,) = stored_runs(request)
    assert [step for step, _ in series(run, "episode/return")] == [99, 100, 199, 200, 299, 300]
    assert [record.step for record in sent if hasattr(record, "step")] == [200, 300]
    assert run.data.params["total_steps"] == "1000"
    assert run.data.tags["jaxrl.resumed_with.total_steps"] == "9"


def test_concurrent_members_get_a_run_each(tmp_path, request):
    members = [start(tmp_path / str(n), ["mlflow"], id=f"id{n}") for n in range(4)]
    for logbook, dispatcher in members:
        add_window(logbook, 1)
        dispatcher.finish("finished")
    assert [dispatcher.close("finished") for _, dispatcher in members] == [[]] * 4
    assert [series(run, "train/loss") for run in stored_runs(request)] == [[(100, 1)]] * 4


def test_syncing_twice_gives_one_run(tmp_path, request):
    make_run(tmp_path, windows=400)
    for _ in range(2):
        assert sync_run(tmp_path, ["mlflow"]) == []
    (run,) = stored_runs(request)
    assert [step for step, _ in series(run, "train/loss")] == list(range(100, 40_001, 100))


def test_a_refused_login_is_reported_before_training_without_the_password():
    with refusing_server() as address, pytest.raises(InputError, match="TRACKING_TOKEN") as refusal:
        MlflowSink(MlflowConfig(tracking_uri=f"http://me:hunter2@{address}"))
    assert "hunter2" not in str(refusal.value)


def test_a_server_that_is_down_does_not_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        logbook, dispatcher = start(tmp_path, ["mlflow"])
        add_window(logbook, 1)
        (loss,) = dispatcher.close("finished")
    assert loss.startswith("Sink mlflow failed and missed 1 metrics row")

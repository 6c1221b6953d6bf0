import json
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl.cli.main import main
from jaxrl.config.schema import MlflowConfig
from jaxrl.runs.sync import sync_run
from jaxrl.support.errors import InputError
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.sinks.mlflow import MlflowSink
from tests.telemetry.recording import (
    CONFIG,
    PICTURE,
    add_samples,
    add_ticks,
    add_window,
    eventually,
    fetch,
    make_run,
    real_server,
    refusing_server,
    share_a_name_with_the_monitor,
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


def delete_experiment(name):
    client = mlflow.MlflowClient()
    client.delete_experiment(client.get_experiment_by_name(name).experiment_id)


def log_and_check_everything(path, request):
    logbook, dispatcher = start(path, ["mlflow"], group="study")
    for update in range(1, 6):
        add_samples(logbook, 10, start=10 * update - 10)
        add_window(logbook, update)
    add_ticks(logbook, 6)
    logbook.add_metrics([{"step": 7, "time": 61, "same": 1}] * 3)
    logbook.add_metrics([{"step": 2_147_484_672, "time": 62, "/odd//(%)": 1, "inf": math.inf}])
    logbook.add_histogram("episode/return", 500, [1, 1, 4])
    logbook.add_image("frame", 500, PICTURE)
    assert dispatcher.close("finished") == []

    (run,) = stored_runs(request)
    assert series(run, "train/loss") == [(100 * n, 1 / n) for n in range(1, 6)]
    assert series(run, "gpu/0/utilization_percent") == [(10 * n, n) for n in range(50)]
    assert series(run, "episode/return")[:3] == [(99, 49.5), (100, 50), (199, 99.5)]
    assert series(run, "episode/length")[10:] == [(832 + n // 32 * 32, 1) for n in range(160)]
    assert series(run, "same") == [(7, 1)] * 3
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


@pytest.mark.slow
def test_a_server_gets_everything_and_its_refusal_is_explained(tmp_path, monkeypatch, request):
    pytest.importorskip("flask_cors")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    mlflow.MlflowClient().search_experiments()  # Spares the server making the tables.
    with real_server("mlflow", "server", "--workers=1", "--allowed-hosts=127.0.0.1:*") as url:
        search = f"{url}/api/2.0/mlflow/experiments/search?max_results=1"
        eventually(lambda: "experiments" in fetch(search), True)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        log_and_check_everything(tmp_path, request)
        delete_experiment(request.node.name)
        with pytest.raises(InputError, match=f"was deleted.*MLFLOW_TRACKING_URI={url} "):
            MlflowSink(MlflowConfig())
        with pytest.raises(InputError, match=r"403: Invalid Host header.*--allowed-hosts") as error:
            MlflowSink(MlflowConfig(tracking_uri=url.replace("127.0.0.1", "localhost")))
    assert "log in" not in str(error.value)


def test_names_that_mlflow_spells_alike_stay_apart_through_a_resume(tmp_path, request):
    long = "x" * 250
    rows = [{"a(b": 1, "a_b": 2, "a)b": 3, f"{long}1": 4, f"{long}2": 5}, {"a)b": 6}]
    checkpoint = None
    for step, row in enumerate(rows):
        logbook, dispatcher = start(tmp_path, ["mlflow"], checkpoint, config={"k<": 1, "k>": 2})
        logbook.add_metrics([{"step": step, "time": step} | row])
        assert dispatcher.close("finished") == []
        checkpoint = logbook.lengths()
    (run,) = stored_runs(request)
    assert {key: series(run, key) for key in run.data.metrics} == {
        "a_b": [(0, 2)],
        "a_b_2": [(0, 1)],
        "a_b_3": [(0, 3), (1, 6)],
        long: [(0, 4)],
        f"{long[:240]}_2": [(0, 5)],
    }
    assert run.data.params == {"k_": "1", "k__2": "2"}


@pytest.mark.parametrize(
    ("first", "kept", "numbered"), [("sample", [0, 2], [-1, -1]), ("metric", [-1, -1], [1, 3])]
)
def test_a_metric_and_a_sample_of_one_name_stay_apart(tmp_path, request, first, kept, numbered):
    share_a_name_with_the_monitor(tmp_path, "mlflow", first)
    (run,) = stored_runs(request)
    assert {key: [value for _, value in series(run, key)] for key in run.data.metrics} == {
        "gpu/0/utilization_percent": kept,
        "gpu/0/utilization_percent_2": numbered,
    }


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["migrating", "copying"])
def test_ctrl_c_while_the_store_is_made_leaves_it_usable(tmp_path, request, monkeypatch, moment):
    script = """
import os, pathlib, signal, sqlite3, sys, threading
from tests.telemetry.recording import start

connect, seen = sqlite3.connect, []

def watch(statement):
    seen.extend([statement] * ("CREATE TABLE" in statement))
    if len(seen) == 12:
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

def watched(file, *arguments, **options):
    connection = connect(file, *arguments, **options)
    if sys.argv[2] == "migrating" or str(file).endswith("new.db"):
        connection.set_trace_callback(watch)
    return connection

sqlite3.connect = sqlite3.dbapi2.connect = watched
signal.signal(signal.SIGINT, signal.SIG_DFL)
start(pathlib.Path(sys.argv[1]), ["mlflow"])[1].close("finished")
"""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new.db")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", script, tmp_path / "first", moment]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == -signal.SIGINT
    log_and_check_everything(tmp_path / "second", request)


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


@pytest.mark.parametrize("kind", ["sqlite", "files"])
def test_a_deleted_experiment_is_refused_and_another_name_works(
    tmp_path, request, monkeypatch, capsys, kind
):
    if kind == "files":
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    make_run(tmp_path / "old")
    sync = ["sync", str(tmp_path / "old"), "--to", "mlflow"]
    train = ["train", "--config=cartpole", f"--run-dir={tmp_path}/new", "logging.sinks=[mlflow]"]
    mlflow.MlflowClient().create_experiment("gone")
    delete_experiment("gone")
    for command in (sync, train, [*train, "--seeds=0-1"]):
        assert main([*command, "logging.mlflow.experiment=gone"]) == 2
        assert "'gone' was deleted" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    assert main([*sync, f"logging.mlflow.experiment={request.node.name}"]) == 0
    assert len(series(*stored_runs(request), "train/loss")) == 3


@pytest.mark.slow
def test_the_advised_command_restores_a_deleted_experiment(tmp_path, request):
    make_run(tmp_path)
    sync_run(tmp_path, ["mlflow"])
    delete_experiment(request.node.name)
    with pytest.raises(InputError) as refusal:
        sync_run(tmp_path, ["mlflow"])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MLFLOW_TRACKING_URI": ""}
    advice = str(refusal.value).partition("its runs: ")[2]
    subprocess.run(advice, shell=True, check=True, cwd=tmp_path, env=environment)
    assert sync_run(tmp_path, ["mlflow"]) == []
    assert len(series(*stored_runs(request), "train/loss")) == 3


def test_an_experiment_deleted_after_the_check_is_named_as_the_cause(tmp_path, request, capsys):
    mlflow.MlflowClient().create_experiment(request.node.name)
    sink = MlflowSink(MlflowConfig())
    delete_experiment(request.node.name)
    start(tmp_path, [sink])[1].close("finished")
    assert "was deleted" in capsys.readouterr().err


def test_a_deleted_run_is_sent_again_whole(tmp_path, request):
    make_run(tmp_path)
    sync_run(tmp_path, ["mlflow"])
    (deleted,) = stored_runs(request)
    mlflow.MlflowClient().delete_run(deleted.info.run_id)
    assert sync_run(tmp_path, ["mlflow"]) == []
    (run,) = stored_runs(request)
    assert run.info.run_id != deleted.info.run_id
    assert series(run, "train/loss") == [(100 * n, 1 / n) for n in (1, 2, 3)]


def test_a_refused_login_is_reported_before_training_without_the_password():
    with (
        refusing_server() as address,
        pytest.raises(InputError, match=r"expired.*_TOKEN") as refusal,
    ):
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

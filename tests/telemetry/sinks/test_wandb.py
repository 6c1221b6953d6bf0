import gzip
import json
import os
import signal
import struct
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest

import jaxrl
from jaxrl.config.schema import WandbConfig
from jaxrl.runs.reader import read_manifest
from jaxrl.runs.sync import sync_run
from jaxrl.support.errors import InputError
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.sinks import wandb as wandb_sink
from jaxrl.telemetry.sinks.wandb import WandbSink
from tests.small_runs import REINFORCE
from tests.telemetry.recording import (
    PICTURE,
    add_samples,
    add_window,
    make_run,
    refusing_server,
    serving,
    share_a_name_with_the_monitor,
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

    wandb.teardown()  # W&B's service may still be writing the file after `finish` returns.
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
    assert wandb.run is None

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
        assert WandbSink(WandbConfig(mode="online")).episodes_per_second == 4
        wandb.teardown()


def stand_in_service(histories, deleted=(), trials=(), command=(), sweeps=None):
    """Just enough of W&B's server to start and resume runs, whose rows go into `histories` by id.

    It hands `trials` to an agent, and notes in `sweeps` which sweep each run joined.
    """
    summaries, trials = {}, list(trials)

    class Service(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            is_zipped = self.headers["Content-Encoding"] == "gzip"
            request = json.loads(gzip.decompress(body) if is_zipped else body)
            query, variables = request.get("query", ""), request.get("variables") or {}
            name = variables.get("name") or self.path.split("/")[-2]
            if "upsertBucket" in query and name in deleted:
                reason = f"run {name} was previously created and deleted; try a new run id"
                return self.answer(410, {"errors": [{"message": reason}]})
            if "upsertBucket" in query and sweeps is not None:
                sweeps[name] = variables.get("sweep") or sweeps.get(name)
            files = request.get("files", {})
            if rows := files.get("wandb-history.jsonl"):
                histories.setdefault(name, [])[rows["offset"] :] = rows["content"]
            for summary in files.get("wandb-summary.json", {}).get("content", []):
                summaries[name] = summary
            history = histories.get(name, [])
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "me"}}
            run = {"id": name, "name": name, "project": project, "historyLineCount": len(history)}
            earlier = run | {
                "summaryMetrics": summaries.get(name, "{}"),
                "historyTail": json.dumps(history[-1:]),
                "eventsTail": "[]",
                "config": "{}",
                "logLineCount": 0,
                "eventsLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            orders = [trials.pop()] if "agentHeartbeat" in query and trials else []
            sweep = {"config": json.dumps({"command": command}), "runs": {"edges": []}}
            data = {
                "viewer": {"id": "v", "entity": "me", "flags": "{}", "teams": {"edges": []}},
                "upsertBucket": {"bucket": run},
                "model": {"bucket": earlier if history else None},
                "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
                "project": {"sweep": sweep},
                "createAgent": {"agent": {"id": "agent"}},
                "agentHeartbeat": {"commands": json.dumps(orders)},
            }
            return self.answer(200, {"data": data})

        def answer(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    return serving(Service)


@contextmanager
def online(monkeypatch, **service):
    """Yields the rows that reach the server, by run."""
    histories = {}
    with stand_in_service(histories, **service) as address:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_MODE", "online")
        yield histories
        wandb.teardown()
    for name, history in histories.items():
        histories[name] = [json.loads(row) for row in history]


def test_online_a_resume_sends_what_the_server_lacks(tmp_path, monkeypatch):
    with online(monkeypatch) as histories:
        logbook, dispatcher = start(tmp_path, ["wandb"])
        add_window(logbook, 1)
        assert dispatcher.close("interrupted") == []
        add_window(logbook := Logbook(tmp_path, logbook.lengths()), 2)

        logbook, dispatcher = start(tmp_path, ["wandb"], logbook.lengths())
        add_window(logbook, 3)
        assert dispatcher.close("finished") == []
    rows = histories["abc123"]
    assert [row["step"] for row in rows if "train/loss" in row] == [100, 200, 300]
    assert [row["_step"] for row in rows] == list(range(9))


def test_a_run_that_was_deleted_is_sent_again_and_keeps_its_new_id(tmp_path, monkeypatch, capsys):
    make_run(tmp_path / "run")
    with online(monkeypatch, deleted=[read_manifest(tmp_path / "run")["id"]]) as histories:
        for _ in range(2):
            assert sync_run(tmp_path / "run", ["wandb"]) == []
    (rows,) = histories.values()
    assert [row["step"] for row in rows if "train/loss" in row] == [100, 200, 300]
    assert capsys.readouterr().err.count("sent under a new id") == 1


def test_a_disabled_wandb_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    logbook, dispatcher = start(tmp_path / "run", ["wandb"])
    add_window(logbook, 1)
    assert dispatcher.close("finished") == []
    assert not (tmp_path / "run/wandb").exists()


def test_names_that_wandb_would_merge_stay_apart(tmp_path):
    logbook, dispatcher = start(tmp_path, ["wandb"])
    logbook.add_metrics([{"step": 5, "time": 1, "_step": 7, "a>": 8, "a<": 9}])
    logbook.add_image("a>", 5, PICTURE)
    logbook.add_image("a<", 6, 255 - PICTURE)
    assert dispatcher.close("finished") == []
    assert [series(tmp_path, key) for key in ("_step_2", "a>", "a<")] == [
        [(5, n)] for n in (7, 8, 9)
    ]
    assert [series(tmp_path, f"a_/{key}.width") for key in ("image", "image_2")] == [
        [(5, 6)],
        [(6, 6)],
    ]


def test_a_metric_and_a_sample_of_one_name_stay_apart(tmp_path):
    share_a_name_with_the_monitor(tmp_path, "wandb", first="sample")
    assert sorted(series(tmp_path, "gpu/0/utilization_percent", "time")) == [(0, 0), (0.02, 2)]
    assert sorted(series(tmp_path, "gpu/0/utilization_percent_2")) == [(1, -1), (3, -1)]


@pytest.mark.parametrize("options", [{"project": "a/b"}, {"tags": ["x" * 65]}])
def test_options_that_wandb_refuses_are_refused_before_training(options):
    with pytest.raises(InputError, match=r"logging\.wandb"):
        WandbSink(WandbConfig(**options))


@pytest.fixture(params=[("WANDB_SWEEP_ID", "sweep1"), ("WANDB_LAUNCH", "true")], ids=lambda p: p[0])
def trial_id(request, monkeypatch):
    monkeypatch.setenv(*request.param)
    monkeypatch.setenv("WANDB_PROJECT", "swept")
    monkeypatch.setenv("WANDB_RUN_ID", trial := os.urandom(4).hex())
    return trial


def test_a_lone_run_is_the_trial_and_stays_so_outside_the_agent(tmp_path, trial_id, monkeypatch):
    logbook, dispatcher = start(tmp_path, ["wandb"], options={"wandb": {"project": "mine"}})
    add_window(logbook, 1)
    assert dispatcher.close("interrupted") == []
    assert start(tmp_path / "next", ["wandb"], id="next")[1].close("finished") == []
    (trial,), (other,) = records_of(tmp_path, "run"), records_of(tmp_path / "next", "run")
    assert (trial.run_id, trial.project) == (trial_id, "swept")
    assert trial.sweep_id == os.environ.get("WANDB_SWEEP_ID", "")
    assert (other.run_id, other.sweep_id) == ("next", "")

    for name in ("SWEEP_ID", "LAUNCH", "RUN_ID"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    logbook, dispatcher = start(tmp_path, ["wandb"], logbook.lengths())
    add_window(logbook, 2)
    assert dispatcher.close("finished") == []
    assert [run.run_id for run in records_of(tmp_path, "run")] == [trial_id] * 2
    assert sorted(step for step, _ in series(tmp_path, "train/loss")) == [100, 200]


def test_a_trial_that_the_script_started_itself_is_left_to_it(tmp_path, trial_id):
    with wandb.init(dir=tmp_path) as own:
        assert start(tmp_path / "run", ["wandb"])[1].close("finished") == []
    assert (own.id, records_of(tmp_path / "run", "run")[0].run_id) == (trial_id, "abc123")


def test_a_sweep_gets_its_trial_whatever_the_sinks(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "trial7")
    run = jaxrl.fit(REINFORCE, run_dir=tmp_path / "run")
    assert records_of(run.path, "run")[0].run_id == "trial7"
    assert series(run.path, "episode/count")[-1][0] == run.summary["steps"]


def test_more_rows_than_wandb_advises_are_all_sent_with_a_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wandb_sink, "_ADVISED_POINTS", 2)
    make_run(tmp_path / "run", windows=3)
    assert sync_run(tmp_path / "run", ["wandb"]) == []
    assert len(series(tmp_path / "run", "train/loss")) == 3
    assert capsys.readouterr().err.count("logging.every_steps") == 1


def test_a_trial_gets_the_mean_of_seeds_that_train_in_turn(tmp_path, trial_id):
    for seed, status in enumerate(["failed", "finished"]):
        logbook, dispatcher = start(tmp_path / f"{seed}", ["wandb"], id=f"s{seed}", group="study")
        logbook.add_metrics([{"step": 1, "time": 1, "score": 10 * seed, f"only-{seed}": 1}])
        assert dispatcher.close(status) == []
    (file,) = tmp_path.glob(f"1/wandb/offline-run-*/run-{trial_id}.wandb")
    records = list(read_records(file))
    (row,) = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert {k: v for k, v in row.items() if k[0] != "_"} == {"score": 5, "seeds": 2}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]


@pytest.mark.slow
def test_wandb_s_own_agent_runs_the_command_with_several_seeds(tmp_path, monkeypatch):
    command = [sys.executable, "-m", "jaxrl", "train", "--config", "cartpole", "--seeds", "0-2"]
    command += ["--run-dir", "study", "logging.sinks=[wandb]", "${args}"]
    settings = {
        "algorithm.learning_rate": 1e-05,
        "network.hidden": [4, 4],
        "stop_at_return": None,
        "total_steps": 300,
        "evaluation": {"episodes": 2, "gif": False},
    }
    arguments = {key: {"value": value} for key, value in settings.items()}
    trial = {"type": "run", "run_id": "trial1", "program": "", "args": arguments}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with online(monkeypatch, trials=[trial], command=command, sweeps=(sweeps := {})) as histories:
        agent = [sys.executable, "-m", "wandb", "agent", "--count=1", "me/p/sweep1"]
        subprocess.run(agent, cwd=tmp_path, check=True, timeout=300)

    runs = [jaxrl.load_run(tmp_path / f"study/seed-{seed}") for seed in range(3)]
    config, scores = runs[0].config, [run.summary["evaluation"]["final"] for run in runs]
    assert (config.algorithm.learning_rate, config.network.hidden) == (1e-5, (4, 4))
    assert (config.stop_at_return, config.evaluation.episodes) == (None, 2)
    assert sweeps == {"trial1": "sweep1"} | {run.summary["id"]: None for run in runs}
    for run, score in zip(runs, scores, strict=True):
        rows = histories[run.summary["id"]]
        assert [row["eval/return_mean"] for row in rows if "eval/return_mean" in row] == [score]
    last = histories["trial1"][-1]
    assert (last["seeds"], last["eval/return_mean"]) == (3, pytest.approx(np.mean(scores)))


def test_quick_rows_are_joined_and_a_resume_loses_none(tmp_path):
    checkpoint = None
    for updates in (range(1, 334), range(334, 601)):
        logbook, dispatcher = start(tmp_path, ["wandb"], checkpoint)
        for update in updates:
            add_window(logbook, update, seconds=0.001)
        assert dispatcher.close("finished") == []
        checkpoint = logbook.lengths()
    steps, counts = zip(*sorted(series(tmp_path, "episode/count")), strict=True)
    assert len(steps) < 400 and steps[-1] == 60_000
    assert np.array_equal(np.cumsum(counts), np.array(steps) / 50)

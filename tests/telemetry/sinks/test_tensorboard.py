import io
import json
import math
import subprocess
import sys
import time
from urllib.parse import urlencode

import numpy as np
import PIL.Image
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import jaxrl
from jaxrl.config.schema import DashboardConfig
from jaxrl.runs.folder import run_info
from jaxrl.runs.reader import read_manifest
from jaxrl.runs.sync import sync_run
from jaxrl.telemetry import logbook as logbook_module
from jaxrl.telemetry.sinks.tensorboard import TensorBoardSink
from tests.telemetry.recording import (
    PICTURE,
    add_samples,
    add_ticks,
    add_window,
    eventually,
    fetch,
    make_run,
    real_server,
    start,
)


def stored_values(path):
    """Every value in every file, with none of a reader's purging."""
    files = (path / "tensorboard").iterdir()
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value) for event in events for value in event.summary.value]


def series(path, tag):
    return [(step, value.simple_value) for step, value in stored_values(path) if value.tag == tag]


def test_tensorboard_reads_back_every_kind_of_record(tmp_path):
    logbook, dispatcher = start(tmp_path, ["tensorboard"])
    for update in range(1, 6):
        add_window(logbook, update)
        add_samples(logbook, 10, start=10 * update - 10)
    logbook.add_system([{"time": 0.4901, "step": 0, "gpu/0/utilization_percent": 50}])
    logbook.add_metrics([{"step": 2_147_484_672, "time": 9, "late": 1}])
    logbook.add_histogram("episode/return", 500, [1, 1, 4])
    logbook.add_image("frame", 500, PICTURE)
    assert dispatcher.close("finished") == []

    reader = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    points = {
        tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }
    assert points["train/loss"] == [(100 * n, np.float32(1 / n)) for n in range(1, 6)]
    assert points["gpu/0/utilization_percent"] == [(10 * n, n) for n in range(50)] + [(491, 50)]
    assert points["late"] == [(2_147_484_672, 1)]
    ends = [100 * n + shift for n in range(1, 6) for shift in (-1, 0)]
    assert points["episode/return"] == [(step, step / 2) for step in ends]
    assert points["episode/length"] == [(step, step % 7 + 1) for step in ends]
    histogram = reader.Histograms("episode/return/histogram")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.num, histogram.bucket[0]) == (1, 4, 3, 2)
    encoded = reader.Images("frame/image")[0].encoded_image_string
    assert np.array_equal(PIL.Image.open(io.BytesIO(encoded)), PICTURE)
    metadata = reader.Tensors("metadata/text_summary")[0].tensor_proto.string_val[0]
    assert json.loads(metadata)["devices"] == ["Test GPU"]
    content = reader.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    settings = parse_session_start_info_plugin_data(content).hparams
    assert settings["algorithm.gamma"].number_value == 0.5
    assert settings["network.hidden"].string_value == "[4, 8]"


@pytest.mark.parametrize("saved", [0, 200])
def test_after_a_resume_each_step_is_stored_once(tmp_path, saved):
    logbook, dispatcher = start(tmp_path, ["tensorboard"])
    checkpoint = {}
    for update in range(1, 213):
        add_window(logbook, update, episodes=1, steps=1)
        checkpoint = logbook.lengths() if update == saved else checkpoint
    dispatcher.close("failed")

    logbook, dispatcher = start(tmp_path, ["tensorboard"], checkpoint, start_step=saved)
    for update in range(saved + 1, 221):
        add_window(logbook, update, episodes=1, steps=1)
    assert dispatcher.close("finished") == []
    for tag in ("train/loss", "episode/return"):
        assert [step for step, _ in series(tmp_path, tag)] == list(range(1, 221))


def test_a_resume_that_ends_while_the_sink_opens_keeps_the_earlier_events(tmp_path):
    make_run(tmp_path)
    sync_run(tmp_path, ["tensorboard"])
    sink = TensorBoardSink(DashboardConfig())
    sink.open(run_info(tmp_path, read_manifest(tmp_path), {}))
    sink.close("interrupted")
    assert [step for step, _ in series(tmp_path, "train/loss")] == [100, 200, 300]


def test_syncing_twice_stores_each_step_once(tmp_path):
    make_run(tmp_path)
    for _ in range(2):
        assert sync_run(tmp_path, ["tensorboard"]) == []
    assert [step for step, _ in series(tmp_path, "train/loss")] == [100, 200, 300]


def test_a_failed_write_is_reported_and_hangs_nothing(tmp_path):
    (tmp_path / "tensorboard").touch()
    logbook, dispatcher = start(tmp_path, ["tensorboard"])
    add_window(logbook, 1)
    (loss,) = dispatcher.close("finished")
    assert loss.startswith("Sink tensorboard failed and missed 1 metrics row,")


def test_the_slow_import_is_done_before_training_could_get_ahead(tmp_path, request):
    script = """
import pathlib, sys
from tests.telemetry.recording import start
from jaxrl.telemetry.sinks.tensorboard import TensorBoardSink
TensorBoardSink.open = lambda *_: None
start(pathlib.Path(sys.argv[1]), ["tensorboard"])
assert "tensorboardX.summary" in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=request.config.rootpath, check=True
    )


@pytest.mark.parametrize("block_bytes", [200, 1 << 18])
def test_episodes_of_one_tick_get_a_step_each(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(logbook_module, "BLOCK_BYTES", block_bytes)
    logbook, dispatcher = start(tmp_path, ["tensorboard"])
    for update in (1, 2):
        add_ticks(logbook, update)
    assert dispatcher.close("finished") == []
    assert series(tmp_path, "episode/return") == [(n + 1, n) for n in range(320)]


def test_a_step_that_goes_back_draws_one_warning(tmp_path, capsys):
    logbook, dispatcher = start(tmp_path, ["tensorboard"])
    rows = [(5, "a"), (5, "b"), (3, "c"), (4, "a"), (4, "a")]
    logbook.add_metrics([{"step": step, "time": 0, "update": 1, key: 1} for step, key in rows])
    assert dispatcher.close("finished") == []
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'a' was logged at step 4 after step 5" in warning


@pytest.fixture(params=["true", "false"], ids=["rust", "python"])
def ask(request, tmp_path):
    """Query TensorBoard's own server, which follows `tmp_path` with one of its two loaders."""
    options = [f"--load_fast={request.param}", "--reload_interval=1", f"--logdir={tmp_path}"]
    with real_server("tensorboard.main", *options) as url:

        def ask(route, body=None, run=None, **query):
            query |= {"run": f"{run}/tensorboard"} if run else {}
            return fetch(f"{url}/data/plugin/{route}?{urlencode(query)}", body)

        yield ask


def shown(ask, run, tag):
    return [(step, value) for _, step, value in ask("scalars/scalars", run=run, tag=tag)]


@pytest.mark.slow
def test_the_server_shows_every_episode_and_every_run_s_settings(tmp_path, ask):
    pendulum = {
        "num_observers": 32,
        "total_steps": 3200,
        "env": {"id": "Pendulum-v1", "params": {"max_steps_in_episode": 10}},
        "algorithm": {"name": "reinforce"},
        "network": {"hidden": [4]},
        "evaluation": {"episodes": 0},
    }
    episodes = jaxrl.fit(pendulum, run_dir=tmp_path / "pendulum").episodes
    with jaxrl.Logger(tmp_path / "own", config={"limit": math.inf, "mine": 3}) as logger:
        logger.log({"share(reward>0)": 0.75, "share(reward<0)": 0.25, "x/histogram": 2}, 1)
        logger.log_histogram("x", [1, 1, 4], 1)
        logger.log_image("x", PICTURE, 1)

    assert (len(episodes), episodes["step"].nunique()) == (320, 10)
    returns = episodes["return"].to_numpy(np.float32).tolist()
    # The server may have read only part of a file, so wait for what each run wrote last.
    eventually(lambda: shown(ask, "pendulum", "episode/return_mean")[-1][0], 3200)
    eventually(lambda: len(ask("images/images", run="own", tag="x/image", sample=0)), 1)

    assert [value for _, value in shown(ask, "pendulum", "episode/return")] == returns
    steps = np.array([step for step, _ in shown(ask, "pendulum", "episode/length")])
    assert (-(-steps // 32) * 32).tolist() == episodes["step"].tolist()  # Each is in its own tick.
    assert shown(ask, "own", "share(reward>0)") == [(1, 0.75)]
    assert shown(ask, "own", "share(reward<0)") == [(1, 0.25)]
    assert shown(ask, "own", "x/histogram") == [(1, 2)]
    ((_, _, bins),) = ask("histograms/histograms", run="own", tag="x/histogram_2")
    assert sum(count for *_, count in bins) == 3

    experiment = ask("hparams/experiment", {"experimentName": ""})
    columns = {column["name"] for column in experiment["hparamInfos"]}
    assert {"algorithm.baseline", "limit", "mine"} <= columns
    assert "episode/return_mean" in {metric["name"]["tag"] for metric in experiment["metricInfos"]}
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
    own, trained = ask("hparams/session_groups", query)["sessionGroups"]
    assert own["hparams"] == {"limit": "Infinity", "mine": 3}
    assert trained["hparams"]["num_observers"] == 32


@pytest.mark.slow
def test_an_open_server_follows_a_run_through_a_kill_and_a_resume(tmp_path, ask, monkeypatch):
    logbook, dispatcher = start(tmp_path / "run", ["tensorboard"])
    add_ticks(logbook, 1)
    checkpoint = logbook.lengths()
    add_ticks(logbook, 2, observers=40)
    dispatcher.close("failed")
    (events,) = (tmp_path / "run/tensorboard").iterdir()
    with events.open("ab") as file:
        file.write(events.read_bytes()[:17])  # What a kill in the middle of a write leaves.
    eventually(lambda: shown(ask, "run", "episode/count"), [(160, 160), (400, 200)])

    with monkeypatch.context() as other_node:
        other_node.setattr(time, "time", lambda: 1.6e9)
        logbook, dispatcher = start(tmp_path / "run", ["tensorboard"], checkpoint)
        for update in (2, 3):
            add_ticks(logbook, update)
        assert dispatcher.close("finished") == []
    eventually(lambda: shown(ask, "run", "episode/return"), [(n + 1, n) for n in range(480)])
    eventually(lambda: shown(ask, "run", "episode/count"), [(160, 160), (320, 160), (480, 160)])

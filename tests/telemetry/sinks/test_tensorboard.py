import io
import json
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from jaxrl.config.telemetry import DashboardConfig
from jaxrl.runs.folder import read_manifest, run_info
from jaxrl.runs.sync import sync_run
from jaxrl.telemetry.sinks.tensorboard import TensorBoardSink
from tests.telemetry.recording import PICTURE, add_samples, add_window, make_run, start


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

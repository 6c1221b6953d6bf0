import math
import subprocess
import sys
import threading
import time

import pytest

from jaxrl.telemetry.sink import Episodes, Histogram, Image, Metrics, SystemSample
from tests.telemetry.recording import PICTURE, Recorder, add_samples, add_window, start


class Stuck(Recorder):
    """Hangs on its first metrics until it is released."""

    patience_seconds = 0.2

    def __init__(self):
        super().__init__()
        self.stuck, self.released, self.closed = (threading.Event() for _ in range(3))

    def write(self, record):
        if isinstance(record, Metrics):
            self.stuck.set()
            self.released.wait()
        super().write(record)

    def close(self, status):
        self.closed.set()


@pytest.mark.parametrize("status", ["finished", "failed"])
def test_a_sink_gets_everything_and_leaves_no_thread(tmp_path, status):
    threads, sink = set(threading.enumerate()), Recorder()
    logbook, dispatcher = start(tmp_path, [sink])
    for update in range(1, 501):
        add_window(logbook, update)
    logbook.add_metrics([{"step": 2**33, "time": 600.0, "loss": math.inf}])
    add_samples(logbook, 50)
    logbook.add_histogram("returns", 100, [1, 1, 4])
    logbook.add_image("frame", 100, PICTURE)
    assert dispatcher.close(status) == []

    assert set(threading.enumerate()) <= threads
    assert (sink.info.id, sink.status) == ("abc123", status)
    assert sink.steps() == [*range(100, 50_001, 100), 2**33]
    assert math.isnan(sink.of(Metrics)[-1].values["loss"])
    assert sink.column("step") == [100 * u + shift for u in range(1, 501) for shift in (-1, 0)]
    assert sink.column("terminated") == [False, True] * 500
    assert [sample.time for sample in sink.of(SystemSample)] == [n / 100 for n in range(50)]
    assert sink.of(Histogram)[0].counts[[0, -1]].tolist() == [2, 1]
    assert sink.of(Image)[0].path.read_bytes().startswith(b"\x89PNG")


def test_records_arrive_during_the_run_in_bounded_batches(tmp_path):
    sink = Recorder()
    logbook, dispatcher = start(tmp_path, [sink])
    add_window(logbook, 1, episodes=50_000, steps=50_000)
    assert sink.flushed.wait(30)
    dispatcher.close("finished")
    assert sum(map(len, sink.of(Episodes))) == 50_000
    assert max(map(len, sink.of(Episodes))) < 20_000


def test_after_a_resume_a_sink_gets_only_what_is_new(tmp_path):
    logbook, dispatcher = start(tmp_path, [])
    add_window(logbook, 1)
    checkpoint = logbook.lengths()
    add_window(logbook, 2)
    dispatcher.close("failed")

    sinks = [Recorder(), Recorder(rate=50)]
    logbook, dispatcher = start(tmp_path, sinks, checkpoint)
    add_window(logbook, 2)
    assert dispatcher.close("finished") == []
    assert [(sink.steps(), sink.column("step")) for sink in sinks] == [([200], [199, 200])] * 2


@pytest.mark.parametrize("method", ["open", "write", "flush", "close"])
@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_sink_that_raises_is_reported_once_without_secrets(
    tmp_path, capsys, monkeypatch, method, error
):
    def fail(*_):
        raise error("https://me:hunter2@example.invalid refused 0123456789abcdef")

    monkeypatch.setenv("SOME_API_KEY", "0123456789abcdef")
    broken, sound = Recorder(), Recorder()
    setattr(broken, method, fail)
    logbook, dispatcher = start(tmp_path, [broken, sound])
    for update in (1, 2, 3):
        add_window(logbook, update)
    (loss,) = dispatcher.close("finished")

    warnings = capsys.readouterr().err
    assert warnings.count("warning:") == 1
    assert "example.invalid refused" in warnings
    assert "hunter2" not in warnings + loss
    assert "0123456789abcdef" not in warnings + loss
    assert f"jaxrl sync {tmp_path} --to tests.telemetry.recording:Recorder" in loss
    assert ("3 metrics rows, the episodes from step 99 on" in loss) == (method in ("open", "write"))
    assert sound.steps() == [100, 200, 300]


def test_a_hung_sink_is_warned_of_during_the_run_and_left_behind(tmp_path, capsys):
    hung, sound = Stuck(), Recorder()
    logbook, dispatcher = start(tmp_path, [hung, sound])
    add_window(logbook, 1)
    assert hung.stuck.wait(30)
    time.sleep(hung.patience_seconds)
    add_window(logbook, 2)
    add_window(logbook, 3)
    assert capsys.readouterr().err.count("hung or slow") == 1
    (loss,) = dispatcher.close("finished")
    assert "missed 3 metrics rows" in loss
    assert capsys.readouterr().err == ""
    assert sound.steps() == [100, 200, 300]

    hung.released.set()
    assert hung.closed.wait(30)
    assert hung.steps() == [100]


def test_a_crawling_sink_is_told_exactly_what_it_missed(tmp_path):
    class Crawler(Recorder):
        patience_seconds = 0.3

        def write(self, record):
            time.sleep(0.01)
            super().write(record)

    sink = Crawler()
    logbook, dispatcher = start(tmp_path, [sink])
    add_samples(logbook, 900)
    (loss,) = dispatcher.close("finished")
    assert f"missed {900 - len(sink.records)} system samples." in loss
    assert sink.status == "finished"


def test_hurry_cuts_short_a_close_that_is_already_waiting(tmp_path):
    sink = Stuck()
    sink.patience_seconds = math.inf
    logbook, dispatcher = start(tmp_path, [sink])
    add_window(logbook, 1)
    threading.Timer(0.1, dispatcher.hurry).start()
    assert len(dispatcher.close("finished")) == 1
    sink.released.set()


@pytest.mark.parametrize(("reached", "losses"), [(0, 0), (100, 1)])
def test_a_sink_still_opening_at_ctrl_c_is_reported_only_after_training(tmp_path, reached, losses):
    sink = Stuck()
    sink.patience_seconds, sink.open = math.inf, lambda info: sink.released.wait()
    logbook, dispatcher = start(tmp_path, [sink])
    add_samples(logbook, 1)
    if reached:
        add_window(logbook, 1)
    dispatcher.hurry()
    assert len(dispatcher.close("interrupted", reached=reached)) == losses
    sink.released.set()


def test_dispatchers_close_concurrently(tmp_path):
    together = threading.Barrier(8, timeout=5)
    sinks = [Recorder() for _ in range(8)]
    for sink in sinks:
        sink.close = lambda status: together.wait()
    dispatchers = [start(tmp_path / str(n), [sink])[1] for n, sink in enumerate(sinks)]
    for dispatcher in dispatchers:
        dispatcher.finish("finished")
    assert [dispatcher.close("finished") for dispatcher in dispatchers] == [[]] * 8


def test_the_process_exits_past_a_hung_sink_without_heavy_imports(tmp_path, request):
    script = """
import pathlib, sys
from tests.telemetry.test_dispatcher import Stuck, add_window, start
logbook, dispatcher = start(pathlib.Path(sys.argv[1]), [Stuck(), "console"])
add_window(logbook, 1)
print(len(dispatcher.close("finished")), {"jax", "pandas", "rich"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, tmp_path]
    output = subprocess.check_output(command, cwd=request.config.rootpath, text=True, timeout=60)
    assert output == "1 set()\n"

import itertools
import threading
import time

import numpy as np
import psutil
import pytest

from jaxrl.config.schema import MonitorConfig
from jaxrl.support.errors import TrainingError
from jaxrl.telemetry import monitor as monitor_module
from jaxrl.telemetry.monitor import HostSampler, Monitor


def counting_stamp():
    steps = itertools.count()
    return lambda: {"time": time.perf_counter(), "step": next(steps)}


def make(write, stamp=None, prefix="", **config):
    return Monitor(MonitorConfig(**config), [], stamp or counting_stamp(), write, prefix)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def monitor_is_running():
    return any(thread.name == "jaxrl-monitor" for thread in threading.enumerate())


def test_the_shortest_run_has_a_first_and_a_last_sample_and_leaves_no_thread():
    rows = []
    monitor = make(rows.extend, interval=1e30, flush_interval=1e30)
    monitor.start()
    assert monitor_is_running()
    monitor.stop()
    monitor.stop()
    assert [row["step"] for row in rows] == [0, 1]
    assert not monitor_is_running()


def test_samples_wait_for_the_flush_interval():
    batches = []
    config, stamps = MonitorConfig(interval=0.002, flush_interval=3600), []
    monitor = Monitor(
        config, [], lambda: stamps.append(0) or {"time": 0, "step": 0}, batches.append
    )
    monitor.start()
    wait_until(lambda: len(stamps) > 6)
    assert batches == []
    monitor.flush()
    assert len(batches) == 1 and len(batches[0]) > 5
    monitor.stop()


def test_flushing_does_not_wait_for_the_next_sample():
    batches = []
    monitor = make(batches.append, interval=3600, flush_interval=0.002)
    monitor.start()
    wait_until(lambda: batches)
    monitor.stop()
    assert [len(batch) for batch in batches] == [1, 1]


def test_two_flushing_threads_write_each_sample_once_in_order():
    rows = []

    def slow_write(batch):
        time.sleep(0.002)
        rows.extend(batch)

    monitor = make(slow_write, interval=0.0005, flush_interval=0.001)
    monitor.start()
    wait_until(lambda: monitor.flush() or len(rows) > 40)
    monitor.stop()
    assert [row["step"] for row in rows] == list(range(len(rows)))


@pytest.mark.parametrize("method", ["check", "flush", "stop"])
def test_a_failed_write_reaches_the_caller_once(method):
    attempts = []

    def full_disk(batch):
        attempts.append(batch)
        raise TrainingError("No space left")

    monitor = make(full_disk, interval=0.001, flush_interval=0.001)
    monitor.start()
    wait_until(lambda: not monitor_is_running())
    with pytest.raises(TrainingError, match="No space left"):
        getattr(monitor, method)()
    monitor.stop()
    assert len(attempts) == 1


def test_a_stuck_sample_does_not_hold_up_the_end(monkeypatch, capsys):
    monkeypatch.setattr(monitor_module, "_STOP_SECONDS", 0.01)
    release, rows = threading.Event(), []

    def stamp():
        if threading.current_thread() is not threading.main_thread():
            release.wait()
        return {"time": 0.0, "step": 0}

    monitor = make(rows.extend, stamp)
    monitor.start()
    monitor.stop()
    release.set()
    wait_until(lambda: not monitor_is_running())
    assert len(rows) == 1
    assert "stuck" in capsys.readouterr().err


def test_a_prefix_goes_on_readings_but_not_on_the_axes():
    rows = []
    monitor = make(rows.extend, prefix="node/1/")
    monitor.start()
    monitor.stop()
    assert {key for key in rows[-1] if not key.startswith("node/1/")} == {"time", "step"}
    assert monitor.summary().peak_process_memory_gib > 0


def test_a_disabled_monitor_is_silent(capsys):
    rows = []
    monitor = make(rows.extend, enabled=False)
    monitor.start()
    assert not monitor_is_running()
    monitor.flush()
    monitor.stop()
    assert (rows, capsys.readouterr().err) == ([], "")


def test_host_memory_follows_an_allocation():
    host = HostSampler()
    before = host.read()
    array = np.ones(2**27, np.uint8)
    after = host.read()
    grown = after["process_memory_gib"] - before["process_memory_gib"]
    assert grown == pytest.approx(array.nbytes / 2**30, rel=0.25)
    assert after["process_memory_gib"] < after["memory_total_gib"]


def test_cpu_use_is_cpu_time_over_elapsed_time():
    host = HostSampler()
    assert "cpu_percent" not in host.read()  # There is no span to average over yet.
    started, used = time.monotonic(), time.process_time()
    while time.process_time() - used < 0.15:
        pass
    expected = 100 * (time.process_time() - used) / (time.monotonic() - started)
    readings = host.read()
    assert readings["process_cpu_percent"] == pytest.approx(expected, rel=0.5)
    assert 0 <= readings.get("cpu_percent", 0) <= 100


def test_a_hidden_host_reading_warns_once(monkeypatch, capsys):
    def denied():
        raise PermissionError("/proc/meminfo")

    monkeypatch.setattr(psutil, "virtual_memory", denied)
    host = HostSampler()
    host.read()
    assert {key for key in host.read() if "memory" in key} == {"process_memory_gib"}
    assert capsys.readouterr().err.count("\n") == 1

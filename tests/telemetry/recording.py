"""A made-up run to log, and a sink that keeps what it is given."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil

from jaxrl.config.schema import LoggingConfig
from jaxrl.runs.folder import RunFolder, run_info
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.sink import Episodes, Metrics, RunInfo, Sink
from jaxrl.telemetry.sinks.registry import prepare_sinks

CONFIG = {"total_steps": 1000, "algorithm": {"gamma": 0.5}, "network": {"hidden": [4, 8]}}
PICTURE = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)


def episodes_at(steps, update=1):
    """Episodes that end at these steps. Each one's return is half of its step."""
    steps = np.asarray(steps, np.int64)
    return {
        "step": steps,
        "update": np.full_like(steps, update),
        "observer": steps % 4,
        "episode": steps // 4,
        "return": (steps / 2).astype(np.float32),
        "length": steps % 7 + 1,
        "terminated": steps % 2 == 0,
        "truncated": steps % 2 == 1,
    }


def add_window(logbook, update, episodes=2, steps=100, seconds=1.0):
    """Window number `update`, whose episodes end on its last steps."""
    step = update * steps
    logbook.add_episodes(episodes_at(np.arange(step - episodes, step) + 1, update))
    row = {"step": step, "update": update, "time": update * seconds, "train/loss": 1 / update}
    logbook.add_metrics([row | {"episode/count": episodes}])


def add_ticks(logbook, update, observers=32, ticks=5):
    """A window in which every observer ends an equally long episode on every tick."""
    first = (update - 1) * ticks * observers
    numbers = np.arange(first, first + ticks * observers)
    steps = (numbers // observers + 1) * observers
    logbook.add_episodes(episodes_at(steps, update) | {"return": numbers, "length": 0 * steps + 1})
    logbook.add_metrics([{"step": steps[-1], "time": 10.0 * update, "episode/count": len(steps)}])


def add_samples(logbook, count, start=0):
    """Samples 10 ms apart, whose utilisation counts them."""
    numbers = range(start, start + count)
    logbook.add_system(
        [{"time": n / 100, "step": 0, "gpu/0/utilization_percent": n} for n in numbers]
    )


def share_a_name_with_the_monitor(path, sink, first):
    """Four attempts at a run in which a metric has a sample's name, and `first` had it first."""
    checkpoint = None
    kinds = [first, *({"metric", "sample"} - {first})] * 2
    for number, kind in enumerate(kinds):
        logbook = Logbook(path, checkpoint)
        if kind == "sample":
            add_samples(logbook, 1, start=number)
        else:
            logbook.add_metrics([{"step": number, "time": 0, "gpu/0/utilization_percent": -1}])
        checkpoint = logbook.lengths()
        assert start(path, [sink], checkpoint)[1].close("finished") == []


def make_run(path, config_text="total_steps: 1000\n", windows=3, **manifest):
    """A finished run that no sink followed."""
    folder = RunFolder.create(path, "demo")
    folder.write_config(config_text)
    logbook = Logbook(path)
    for update in range(1, windows + 1):
        add_window(logbook, update)
    add_samples(logbook, 5)
    folder.update(**{"status": "finished", **manifest})
    folder.close()
    return run_info(folder.path, folder.manifest, {}).metadata


def start(path, sinks, lengths=None, options=None, **info):
    """A logbook and its started dispatcher. `lengths` makes it a resume."""
    logging = LoggingConfig(sinks=[s for s in sinks if isinstance(s, str)], **(options or {}))
    sinks = prepare_sinks(logging, [s for s in sinks if not isinstance(s, str)])
    logbook = Logbook(path, lengths)
    fields = {"id": "abc123", "name": "demo", "config": CONFIG, "total_steps": 1000}
    fields["metadata"] = {"devices": ["Test GPU"], "created": 1.7e9}
    dispatcher = Dispatcher(
        sinks, RunInfo(path, resumed=lengths is not None, **fields | info), logbook
    )
    dispatcher.start()
    return logbook, dispatcher


class Recorder(Sink):
    def __init__(self, rate=None):
        self.episodes_per_second = rate
        self.records, self.info, self.status = [], None, None
        self.flushed = threading.Event()

    def open(self, info):
        self.info = info

    def write(self, record):
        self.records.append(record)

    def flush(self):
        self.flushed.set()

    def close(self, status):
        self.status = status

    def of(self, kind):
        return [record for record in self.records if isinstance(record, kind)]

    def steps(self):
        return [record.step for record in self.of(Metrics)]

    def column(self, name):
        return [value for record in self.of(Episodes) for value in record.columns[name].tolist()]


@contextmanager
def serving(handler):
    """The address of a local HTTP server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def refusing_server():
    class Refuse(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(401, "The token has expired")

        do_GET = do_POST

    return serving(Refuse)


def fetch(url, body=None):
    """The JSON at a local address."""
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def eventually(read, expected):
    """Wait until a server that is still starting or loading gives the expected answer."""
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(OSError, LookupError):
            if read() == expected:
                return
        time.sleep(0.1)
    assert read() == expected


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def real_server(module, *arguments):
    """The URL of a library's own server, which may not be listening yet."""
    port = free_port()
    command = [sys.executable, "-m", module, *map(str, arguments), "--host=127.0.0.1"]
    environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    server = psutil.Popen([*command, f"--port={port}"], env=environ, stdin=subprocess.DEVNULL)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()

"""Any process but the first: it makes the calls that process 0 announces, and writes nothing."""

import time
from collections import deque
from concurrent.futures import wait
from typing import Any

import jax
import numpy as np

from jaxrl.config.loading import load_config
from jaxrl.core.update import Recording
from jaxrl.drivers.chunk import Limits
from jaxrl.drivers.cluster.machines import broadcast, exchange
from jaxrl.drivers.compiled import CompiledProgram
from jaxrl.drivers.layout import Layout, choose_devices
from jaxrl.drivers.programs import agent_for
from jaxrl.numerics import trees
from jaxrl.support.components import UserObjects
from jaxrl.support.redaction import scrubbed_error
from jaxrl.support.signals import Signals
from jaxrl.telemetry.monitor import Monitor


class FollowerProcess:
    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._error: str | None = None
        self._monitor: Monitor | None = None
        self._samples: deque[dict[str, Any]] = deque()
        self._programs: dict[str, CompiledProgram] = {}

    def follow(self) -> int:
        """Return the exit status of process 0."""
        while True:
            order, *others = exchange(self._news())
            if order["call"] == "exit":
                self._stop_monitor()
                return order["status"]
            if not any(news["error"] for news in others):
                # Collectives must run in the same order everywhere.
                jax.block_until_ready(self._obey(order))

    def _news(self) -> dict[str, Any]:
        if self._monitor is not None:
            self._monitor.flush()
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        now = time.monotonic()  # The machines share no clock, so a sample's time is its age.
        error, self._error = self._error, None
        return {
            "signal": self._signals.received,
            "error": error,
            "samples": [sample | {"time": sample["time"] - now} for sample in samples],
        }

    def _obey(self, order: dict[str, Any]) -> Any:
        match order["call"]:
            case "prepare":
                try:
                    self._prepare(order)
                except Exception as error:  # Such as a module that this machine lacks.
                    self._error = scrubbed_error(error)
            case "start":
                self._driver.start()
                return self._driver.states
            case "chunk":
                steps, pause_at = order["limits"]
                limits: Any = np.array(steps, np.int32), np.array(pause_at, np.uint32)
                return self._driver.chunk(Limits(*limits))
            case "evaluate":
                self._driver.evaluate(np.array(order["orders"], np.int32), order["peak"])
            case "snapshot":
                self._driver.snapshot()
            case "restore":
                shapes = jax.eval_shape(trees.without_keys, self._driver.states)
                parts = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
                self._driver.restore(broadcast([x for part in parts for x in trees.unstack(part)]))
        return None

    def _prepare(self, order: dict[str, Any]) -> None:
        self._stop_monitor()
        configs = [load_config(plain) for plain in order["configs"]]
        key = repr((order["agent"], order["info"], len(configs)))
        if key not in self._programs:
            agent = agent_for(load_config(order["agent"]), UserObjects())
            layout = Layout(choose_devices("all"), len(configs), agent.config.num_observers)
            self._programs = {
                key: CompiledProgram(agent, layout, Recording(False, tuple(order["info"])))
            }
        program = self._programs[key]
        self._monitor = Monitor(
            configs[0].monitor,
            program.layout.local_devices,
            lambda: {"time": time.monotonic(), "step": 0},
            self._samples.extend,
            prefix=f"node/{jax.process_index()}/",
        )
        self._monitor.start()
        for compiled in wait(program.executables.compile()).done:
            compiled.result()
        self._driver = program.driver(configs)

    def _stop_monitor(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()
        self._samples.clear()

"""Training on several machines, as a driver like any other.

Process 0 leads. It runs the host loop as a lone process does, and its driver announces each call
before making it. The other processes follow: they make the same calls, and write nothing. So only
process 0 ever decides how long a chunk is, or when to evaluate, save and stop.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import State
from jaxrl.core.update import Recording
from jaxrl.drivers.chunk import ChunkResult, Limits
from jaxrl.drivers.cluster.machines import broadcast, exchange
from jaxrl.drivers.compiled import CompiledProgram
from jaxrl.drivers.driver import Driver, Program
from jaxrl.drivers.layout import Layout, choose_devices
from jaxrl.drivers.programs import agent_for
from jaxrl.numerics import trees
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.redaction import scrubbed_error
from jaxrl.support.signals import Signals
from jaxrl.telemetry.monitor import Monitor, Row

OnNews = Callable[[dict[str, Any]], None]
"""Hears a follower's answer to an announcement: its signal, error and samples."""

_current: ContextVar["Leader | None"] = ContextVar("leader", default=None)


def refuse_unsupported(config: Config, recording: Recording) -> None:
    """Refuse what only a lone process can do."""
    if jax.process_count() == 1:
        return
    if _current.get() is None:
        raise InputError(
            "Several processes train together only through `jaxrl train` or `jaxrl sweep`, which "
            "call jax.distributed.initialize themselves."
        )
    if recording.transitions:
        raise InputError(
            "callbacks: with several processes, only episode callbacks without trajectories "
            "can run. Remove the others."
        )
    if config.env.id.startswith(("gymnasium:", "pettingzoo:")):
        raise InputError("env.id: a Gymnasium or PettingZoo environment runs in one process only.")


def on_every_process(
    program: Program,
    agent: Agent,
    recording: Recording,
    configs: Sequence[Config],
    signals: Signals,
    on_samples: Callable[[list[Row]], None],
) -> Program:
    """Have any other processes compile the same program, and return one that drives them all.

    A signal that one of them gets goes to `signals`, and its monitor's samples to `on_samples`.
    """
    if (leader := _current.get()) is None:
        return program

    def hear(news: dict[str, Any]) -> None:
        on_samples(news["samples"])
        if news["signal"] and not signals.received:
            signals.note(news["signal"])

    own, *members = map(_for_followers, [agent.config, *configs])
    with leader.announced("prepare", agent=own, configs=members, info=recording.info):
        return ClusterProgram(program, leader, hear)


def node_prefix() -> str:
    """What the names in this process's monitor samples begin with."""
    return "" if jax.process_count() == 1 else f"node/{jax.process_index()}/"


def _for_followers(config: Config) -> dict[str, Any]:
    """They have no sinks, and so no need of those options, which may hold credentials."""
    # All must run the same program.
    compiled = {"logging": {key: config.logging[key] for key in ("info", "info_sum")}}
    return config.model_dump(exclude={"logging", "callbacks"}) | compiled


class Leader:
    """Process 0's line to the others, which lasts as long as the command."""

    def __init__(self) -> None:
        self.in_step = True
        """False once a call has failed part-way, after which the others cannot be reached."""
        self.on_news: OnNews | None = None

    @contextmanager
    def announced(self, call: str, **arguments: Any) -> Iterator[None]:
        """Make the call inside, and wait for it: collectives must run in one order everywhere.

        Raises, with nobody making the call, if another process has failed.
        """
        with self._together():
            _, *others = exchange({"call": call, **arguments})
        if self.on_news is not None:
            for news in others:
                self.on_news(news)
        for rank, news in enumerate(others, 1):
            if news["error"] and call != "exit":
                raise TrainingError(f"Process {rank} failed: {news['error']}")
        with self._together():
            yield

    def dismiss(self, status: int) -> None:
        with self.announced("exit", status=status):
            pass

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Around work that every process takes part in."""
        if not self.in_step:
            raise TrainingError("The processes are no longer in step.")
        self.in_step = False
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):  # The host loop has better advice for that.
                raise
            cause = f"The processes cannot go on, perhaps as one has died: {error}"
            raise TrainingError(cause) from error
        self.in_step = True


@contextmanager
def leading(leader: Leader) -> Iterator[None]:
    """Whatever trains inside does so on every process."""
    token = _current.set(leader)
    try:
        yield
    finally:
        _current.reset(token)


class ClusterProgram:
    def __init__(self, program: Program, leader: Leader, on_news: OnNews) -> None:
        self.executables, self.member_shapes = program.executables, program.member_shapes
        self._program, self._leader, self._on_news = program, leader, on_news

    def driver(self, configs: Sequence[Config]) -> Driver:
        return ClusterDriver(self._program.driver(configs), self._leader, self._on_news)


class ClusterDriver:
    """Announces each call, and then has this process's own driver make it."""

    runs_ahead, simulator_seconds = True, 0.0

    def __init__(self, driver: Any, leader: Leader, on_news: OnNews) -> None:
        self._driver, self._leader = driver, leader
        leader.on_news = on_news

    def start(self) -> None:
        with self._leader.announced("start"):
            self._driver.start()
            jax.block_until_ready(self._driver.states)

    def chunk(self, limits: Limits) -> list[ChunkResult]:
        with self._leader.announced("chunk", limits=[part.tolist() for part in limits]):
            return jax.block_until_ready(self._driver.chunk(limits))

    def go_back(self, updates: Sequence[int]) -> None:
        """Saving takes every process, and one of them has failed."""
        self._leader.in_step = False

    def evaluate(self, orders: np.ndarray, peak: bool = False) -> Scores:
        with self._leader.announced("evaluate", orders=orders.tolist(), peak=peak):
            return self._driver.evaluate(orders, peak)

    def snapshot(self) -> list[State]:
        with self._leader.announced("snapshot"):
            return self._driver.snapshot()

    def restore(self, states: Sequence[State]) -> None:
        with self._leader.announced("restore"):
            self._driver.restore(broadcast(jax.tree.map(np.asarray, list(states))))

    def close(self) -> None:
        self._leader.on_news = None
        self._driver.close()


class FollowerProcess:
    """Any process but the first. It answers each announcement with its news, and then obeys."""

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
        sent = time.monotonic()  # The machines share no clock, so a sample's time is its age.
        error, self._error = self._error, None
        return {
            "signal": self._signals.received,
            "error": error,
            "samples": [sample | {"time": sample["time"] - sent} for sample in samples],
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
            recording = Recording(False, tuple(order["info"])).for_agent(agent)
            self._programs = {key: CompiledProgram(agent, layout, recording)}
        program = self._programs[key]
        self._monitor = Monitor(
            configs[0].monitor,
            program.layout.local_devices,
            lambda: {"time": time.monotonic(), "step": 0},
            self._samples.extend,
            prefix=node_prefix(),
        )
        self._monitor.start()
        for compiled in wait(program.executables.compile()).done:
            compiled.result()
        self._driver = program.driver(configs)

    def _stop_monitor(self) -> None:
        if self._monitor is not None:
            self._monitor.stop()
        self._samples.clear()

"""Process 0 of several: it trains as a lone process does, and announces each call it makes.

The other processes make the same call (`follower.py`), so only process 0 ever decides how long
a chunk is, or when to evaluate, save and stop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jaxrl.config.schema import Config
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import State
from jaxrl.drivers.chunk import ChunkResult, Limits
from jaxrl.drivers.cluster.machines import broadcast, exchange
from jaxrl.drivers.compiled import CompiledDriver
from jaxrl.support.errors import InputError, TrainingError

_current: ContextVar["Leader | None"] = ContextVar("leader", default=None)


class Leader:
    def __init__(self) -> None:
        self.in_step = True
        """False once a call has failed part-way, after which the others cannot be reached."""
        self.on_news: Callable[[dict[str, Any]], None] = lambda news: None
        self.in_flight: Any = None

    @contextmanager
    def announced(self, call: str, **arguments: Any) -> Iterator[None]:
        """Make the call inside. Raises, with nobody making it, if another process has failed."""
        if not self.in_step:
            raise TrainingError("The processes are no longer in step.")
        self.in_step = False
        try:
            jax.block_until_ready(self.in_flight)  # Collectives must run in one order everywhere.
            self.in_flight = None
            _, *others = exchange({"call": call, **arguments})
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise self.lost(error) from error
        self.in_step = True
        for news in others:
            self.on_news(news)
        for rank, news in enumerate(others, 1):
            if news["error"] and call != "exit":
                raise TrainingError(f"Process {rank} failed: {news['error']}")
        self.in_step = False
        yield
        self.in_step = True

    def prepare(self, configs: Sequence[Config], info: Sequence[str]) -> None:
        """Have the others compile the same program. The first config is the agent's."""
        agent, *members = map(_for_others, configs)
        with self.announced("prepare", agent=agent, configs=members, info=info):
            pass

    def lost(self, cause: Exception) -> TrainingError:
        self.in_step = False
        return TrainingError(f"The processes cannot go on, perhaps as one has died: {cause}")

    def dismiss(self, status: int) -> None:
        self.on_news = lambda news: None  # The runs are closed.
        with self.announced("exit", status=status):
            pass


class LeadingDriver:
    """Announces each call, and then makes it."""

    runs_ahead = True

    def __init__(self, driver: CompiledDriver, leader: Leader) -> None:
        self._driver, self._leader, self.close = driver, leader, driver.close

    def start(self) -> None:
        with self._leader.announced("start"):
            self._driver.start()
            self._leader.in_flight = self._driver.states

    def chunk(self, limits: Limits) -> list[ChunkResult]:
        with self._leader.announced("chunk", limits=[part.tolist() for part in limits]):
            reports = self._leader.in_flight = self._driver.chunk(limits)
        return reports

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


@contextmanager
def leading(leader: Leader) -> Iterator[None]:
    token = _current.set(leader)
    try:
        yield
    finally:
        _current.reset(token)


def leader_for(config: Config, wants_transitions: bool) -> Leader | None:
    """None for a lone process. Refuses what several cannot do."""
    if jax.process_count() == 1:
        return None
    if (leader := _current.get()) is None:
        raise InputError(
            "Several processes train together only through `jaxrl train` or `jaxrl sweep`, which "
            "call jax.distributed.initialize themselves."
        )
    if wants_transitions:
        raise InputError(
            "callbacks: with several processes, only episode callbacks without trajectories "
            "can run. Remove the others."
        )
    if config.env.id.startswith("gymnasium:"):
        raise InputError("env.id: a Gymnasium environment runs in one process only.")
    return leader


def _for_others(config: Config) -> dict[str, Any]:
    """They have no sinks, and so no need of those options, which may hold credentials."""
    compiled = {"logging": {"info": config.logging.info}}  # All must run the same program.
    return config.model_dump(exclude={"logging", "callbacks"}) | compiled

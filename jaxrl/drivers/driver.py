"""What the host loop needs from whatever runs the core, and compiling in the background."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Int

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import State
from jaxrl.drivers.chunk import ChunkResult, Limits
from jaxrl.drivers.layout import Layout
from jaxrl.numerics.compiling import OLD_EMITTERS, prepare


class Play(IntEnum):
    """How to evaluate a member."""

    NOT = 0
    GREEDY = 1
    SAMPLED = 2


class Driver(Protocol):
    """Holds the members' states and trains them. Arrays have the member axis first."""

    runs_ahead: bool
    """The next chunk can be computed while the host reads the last."""
    simulator_seconds: float
    """Spent so far playing rollouts in Python. A compiled program does not tell its parts apart."""

    def start(self) -> None: ...

    def chunk(self, limits: Limits) -> list[ChunkResult]:
        """The reports, each of one or more members in order, may still be being computed."""

    def go_back(self, updates: Sequence[int]) -> None:
        """After a chunk has raised: return to the states that had these counts, without buffers."""

    def evaluate(self, orders: Int[np.ndarray, " member"], peak: bool = False) -> Scores:
        """Score each member's policy as its `Play` says, or with `peak` that of its peak."""

    def snapshot(self) -> list[State]:
        """Each member's state on the host, with PRNG keys as plain integers."""

    def restore(self, states: Sequence[State]) -> list[Bool[np.ndarray, " observer"]] | None:
        """Gives, for each member, the observers whose episode could not be restored."""

    def close(self) -> None: ...


class Program(Protocol):
    """Making one traces it, which finds the faults in a user's code before anything compiles."""

    executables: "Executables"
    member_shapes: State
    """Of one member's state as `Driver.snapshot` gives it."""

    def driver(self, configs: Sequence[Config]) -> Driver: ...


class Executables:
    """Traced functions by name, which are called once they have compiled."""

    def __init__(self, traced: Mapping[str, Any], agent: Agent, layout: Layout) -> None:
        self.traced = traced
        # Each of several agents runs the network, so a step is that much more work.
        agents = len(agent.env.roster.names) if agent.env.roster else 1
        self._options = layout.compiler_options(
            agent.config.deterministic, agents * agent.parameter_count, agent.env.has_model
        )
        self._device = layout.devices[0] if len(layout.devices) == 1 else None
        self._compiled: dict[str, Future[Any]] = {}

    def compile(self) -> list[Future[Any]]:
        """Compile in the background, where XLA needs no interpreter and Ctrl-C can be heard."""
        pool = ThreadPoolExecutor(len(self.traced), thread_name_prefix="jaxrl-xla")
        for name, traced in self.traced.items():
            if name not in self._compiled:
                options = self._options | (OLD_EMITTERS if name == "start" else {})  # It runs once.
                self._compiled[name] = pool.submit(prepare(traced, options, self._device))
        pool.shutdown(wait=False)
        return list(self._compiled.values())

    def __getitem__(self, name: str) -> Any:
        return self._compiled[name].result()

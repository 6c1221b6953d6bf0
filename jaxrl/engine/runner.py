"""A program together with the state that it is training: all that the host loop drives."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool

from jaxrl.config.schema import Config
from jaxrl.engine.chunk import Orders, Report
from jaxrl.engine.evaluation import Scores
from jaxrl.engine.program import STATE_AXES, Program
from jaxrl.engine.state import State


class Runner:
    runs_ahead = True
    """The next chunk can be computed while the host reads the last."""

    def __init__(self, program: Program, configs: Sequence[Config]) -> None:
        self.program = program
        self.layout = program.layout
        self.settings = self.layout.place(program.agent.settings(configs))

    def start(self) -> None:
        self.state: State = self.program.run("start", self.settings)

    def chunk(self, orders: Orders) -> Report:
        """Return at once, with arrays that are still being computed."""
        placed = self.layout.place(orders)
        self.state, report = self.program.run("chunk", self.state, self.settings, placed)
        return report

    def evaluate(self, due: Bool[np.ndarray, " member"]) -> Scores:
        placed = self.layout.place(due)
        return jax.device_get(self.program.run("evaluate", self.state, self.settings, placed))

    def snapshot(self) -> State:
        """A copy on the host, which the next chunk will not overwrite."""
        return self.layout.fetch(self.state)

    def restore(self, state: State) -> None:
        self.state = self.layout.place(state, STATE_AXES)

    def close(self) -> None:
        """Release whatever training held outside the state."""

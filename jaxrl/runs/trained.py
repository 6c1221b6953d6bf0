"""An agent with the parameters that a checkpoint holds."""

from dataclasses import dataclass

import jax

from jaxrl.engine.agent import Actor, Agent, Manner
from jaxrl.engine.state import Normalizers, Settings
from jaxrl.networks.network import Params
from jaxrl.runs.checkpoints import Checkpoint
from jaxrl.runs.state_arrays import read_part
from jaxrl.streams import Purpose, Stream
from jaxrl.trees import take


@dataclass(frozen=True)
class Trained:
    agent: Agent
    params: Params
    normalizers: Normalizers
    settings: Settings
    steps: int

    @classmethod
    def from_checkpoint(cls, agent: Agent, checkpoint: Checkpoint) -> "Trained":
        params, normalizers = jax.eval_shape(
            lambda: (
                agent.network.init(Stream(0, Purpose.PARAMETERS).key()),
                agent.initial_normalizers(),
            )
        )
        return cls(
            agent,
            read_part(checkpoint.arrays, "params", params),
            read_part(checkpoint.arrays, "normalizers", normalizers),
            take(agent.settings([agent.config]), 0),
            checkpoint.notes["steps"],
        )

    def actor(self, manner: Manner) -> Actor:
        share_done = self.steps / self.agent.config.total_steps
        return self.agent.actor(self.params, self.normalizers, self.settings, share_done, manner)

"""An agent with the parameters that a checkpoint holds."""

from dataclasses import dataclass

import jax

from jaxrl.core.agent import Agent
from jaxrl.core.state import PolicyState, to_words
from jaxrl.policy.stored_state import read_part
from jaxrl.runs.checkpoints import Checkpoint


@dataclass(frozen=True)
class Trained:
    agent: Agent
    state: PolicyState
    steps: int

    @classmethod
    def from_checkpoint(cls, agent: Agent, checkpoint: Checkpoint) -> "Trained":
        arrays, steps = checkpoint.arrays, checkpoint.notes["steps"]
        params = read_part(arrays, "params", agent.param_shapes)
        normalizers = read_part(arrays, "normalizers", jax.eval_shape(agent.initial_normalizers))
        state = PolicyState(params, normalizers, to_words([steps])[0], agent.own_hyperparameters)
        return cls(agent, state, steps)

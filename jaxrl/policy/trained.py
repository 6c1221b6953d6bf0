"""An agent with the parameters that a checkpoint holds."""

from dataclasses import dataclass

import jax

from jaxrl.core.agent import Agent, Selection
from jaxrl.core.state import PolicyState, to_words
from jaxrl.policy.stored_state import read_part
from jaxrl.runs.checkpoints import Checkpoint


@dataclass(frozen=True)
class Trained:
    agent: Agent
    state: PolicyState
    steps: int
    selection: Selection
    """How it is scored, and how it acts once it is handed over."""
    score: float | None = None
    """Its mean return, if the run evaluated it."""

    @classmethod
    def from_checkpoint(cls, agent: Agent, checkpoint: Checkpoint) -> "Trained":
        arrays, notes = checkpoint.arrays, checkpoint.notes
        steps, greedy = notes.steps, agent.config.evaluation.greedy
        params = read_part(arrays, "params", agent.param_shapes)
        normalizers = read_part(arrays, "normalizers", jax.eval_shape(agent.initial_normalizers))
        state = PolicyState(params, normalizers, to_words([steps])[0], agent.own_hyperparameters)
        scored = notes.selection
        samples = scored == "sampled" if greedy is None else not greedy
        selection: Selection = "sampled" if samples else "greedy"
        is_scored = notes.evaluated_at == steps and scored in (None, selection)
        score = notes.evaluation.get("final") if is_scored else None
        return cls(agent, state, steps, selection, score)

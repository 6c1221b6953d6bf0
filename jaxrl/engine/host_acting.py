"""Choosing actions for environments that live on the host: pure functions, a tick at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from jaxrl import trees
from jaxrl.engine.agent import Agent, Decision, Manner
from jaxrl.engine.rollout import draw_ticks
from jaxrl.engine.state import Normalizers, Settings
from jaxrl.engine.transcribing import transcribe
from jaxrl.envs.spaces import Percept
from jaxrl.envs.transcript import Transcript
from jaxrl.networks.network import Params
from jaxrl.streams import Purpose, Stream

TICKS_DRAWN = 128
_MOST_WORK_FOR_NUMPY = 2**19
"""Parameters times observers. Beyond it, a compiled call and a message on each tick cost less."""


class Stance(NamedTuple):
    """All that acting depends on, which stays the same throughout a rollout."""

    params: Params
    normalizers: Normalizers
    settings: Settings
    share_done: Float[Array, ""]


class Cue(NamedTuple):
    """What the host sends for one tick. Every array adds to a call's cost, so most are None."""

    percept: Percept
    fresh: Bool[Array, "*time observer"] | None
    """An episode starts here, so memory is cleared."""
    noise: Float[Array, "*time observer noise"]
    dropout: UInt32[Array, "*time observer 1"] | None


def draw(agent: Agent, purpose: Purpose, observers: int, address: UInt32[Array, "4"]) -> Any:
    """Noise and dropout bits, from (seed, update, first tick, first observer) on."""
    seed, update, tick, observer = address
    ticks = tick + jnp.arange(TICKS_DRAWN, dtype=jnp.uint32)
    indices = observer + jnp.arange(observers, dtype=jnp.uint32)
    draws = draw_ticks(agent, Stream(seed, purpose, update), ticks, indices)
    return draws.noise, draws.dropout


def decide(
    agent: Agent, manner: Manner, stance: Stance, memory: PyTree[Array], cue: Cue
) -> tuple[PyTree[Array], Decision]:
    """Return the memory that the decision was made with, and the decision."""
    if cue.fresh is not None:
        memory = trees.select(cue.fresh, agent.network.initial_memory(len(cue.fresh)), memory)
    return memory, agent.actor(*stance, manner)(cue.percept, memory, cue.noise, cue.dropout)


def act(
    agent: Agent, manner: Manner, stance: Stance, memory: PyTree[Array], cue: Cue
) -> tuple[Array, PyTree[Array]]:
    _, decision = decide(agent, manner, stance, memory, cue)
    return decision.action, decision.memory


def _suits_workers(agent: Agent) -> bool:
    network = agent.network
    work = network.parameter_count * agent.config.num_observers
    return work <= _MOST_WORK_FOR_NUMPY and not (network.recurrent or network.has_dropout)


def ticks_for_each_message(agent: Agent) -> int:
    return min(agent.ticks, TICKS_DRAWN) if _suits_workers(agent) else 1


def policy_for_workers(
    agent: Agent, manner: Manner, stance: Stance, observers: int
) -> Transcript | None:
    """From a stance, percepts and noise to actions as drawn and as the environment takes them.

    None for a network that workers cannot run, or would run too slowly.
    """
    network, spaces = agent.network, agent.env.spaces
    if not _suits_workers(agent):
        return None

    def policy(stance: Stance, seen: tuple[Percept, Array]) -> tuple[Array, Array]:
        action, _ = act(agent, manner, stance, {}, Cue(seen[0], None, seen[1], None))
        return action, spaces.actions.for_env(action)

    noise = jax.ShapeDtypeStruct((observers, network.noise_size), np.float32)
    return transcribe(policy, stance, (spaces.percept_shapes(observers), noise))


def blank_memory(agent: Agent, observers: int) -> PyTree[np.ndarray]:
    """The right shapes, for a first tick that is about to clear them."""
    shapes = jax.eval_shape(lambda: agent.network.initial_memory(observers))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

"""Scoring a policy: each episode has an observer of its own, so short ones are not favoured."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl import trees
from jaxrl.engine.agent import Actor
from jaxrl.engine.rollout import Stage, Tick, draw_ticks
from jaxrl.engine.state import Observers
from jaxrl.streams import Stream

LONGEST_EPISODE = 100_000
"""Where evaluation cuts off an episode of an environment with no time limit."""


class Scores(NamedTuple):
    returns: Float[Array, " episode"]
    lengths: Int[Array, " episode"]


def evaluation_tick(
    stage: Stage, actor: Actor, stream: Stream, index: Array, observers: Observers
) -> tuple[Observers, Tick]:
    draws = draw_ticks(stage.agent, stream, index[None], stage.indices)
    return stage.advance(actor, observers, trees.take(draws._replace(dropout=None), 0))


def play_evaluation(stage: Stage, actor: Actor, stream: Stream) -> Scores:
    def play(index: Array, alive: Array, carry: tuple[Observers, Scores]) -> tuple[Array, Any]:
        observers, (returns, lengths) = carry
        observers, tick = evaluation_tick(stage, actor, stream, index, observers)
        scores = Scores(returns + jnp.where(alive, tick.reward, 0), lengths + alive)
        return tick.done, (observers, scores)

    start = (stage.start(stream), no_scores(len(stage.indices)))
    return stage.until_all_end(play, start, stage.env.limit or LONGEST_EPISODE)[1]


def no_scores(episodes: int) -> Scores:
    return Scores(jnp.zeros(episodes, jnp.float32), jnp.zeros(episodes, jnp.int32))

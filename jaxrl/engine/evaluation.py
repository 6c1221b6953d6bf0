"""Scoring a policy: each episode has an observer of its own, so short ones are not favoured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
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
    info: dict[str, Float[Array, " episode"]]
    """Entries of the `info` of each episode's last step."""


def evaluation_tick(
    stage: Stage, actor: Actor, stream: Stream, index: Array, observers: Observers
) -> tuple[Observers, Tick]:
    draws = draw_ticks(stage.agent, stream, index[None], stage.indices)
    return stage.advance(actor, observers, trees.take(draws._replace(dropout=None), 0))


def play_evaluation(stage: Stage, actor: Actor, stream: Stream) -> Scores:
    def play(index: Array, alive: Array, carry: tuple[Observers, Scores]) -> tuple[Array, Any]:
        observers, (returns, lengths, info) = carry
        observers, tick = evaluation_tick(stage, actor, stream, index, observers)
        info = {name: jnp.where(alive, jnp.float32(tick.info[name]), info[name]) for name in info}
        scores = Scores(returns + jnp.where(alive, tick.reward, 0), lengths + alive, info)
        return tick.done, (observers, scores)

    start = (stage.start(stream), no_scores(len(stage.indices), stage.wanted.info))
    return stage.until_all_end(play, start, stage.env.limit or LONGEST_EPISODE)[1]


def no_scores(episodes: int, info: Sequence[str]) -> Scores:
    """In NumPy arrays, which the host can fill and a traced program takes as constants."""

    def zeros(dtype: type = np.float32) -> Any:
        return np.zeros(episodes, dtype)

    return Scores(zeros(), zeros(np.int32), {name: zeros() for name in info})

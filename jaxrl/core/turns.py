"""From the ticks of an environment with several agents to each agent's own steps.

An agent's step runs from one of its actions to its next, and earns all that it is paid meanwhile.
A column's steps are moved up to follow one another, so an algorithm gets an ordinary rollout.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxrl.envs.roster import Turn
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.returns import discounted_returns


class Outcomes(NamedTuple):
    """What came of each tick, for each column."""

    reward: Float[Array, "time column"]
    terminated: Bool[Array, "time column"]
    """The whole episode was."""
    truncated: Bool[Array, "time column"]
    turn: Int[Array, "time column"]
    """The agent's `Turn` after the tick."""
    next: Batch


class Waiting(NamedTuple):
    """The steps that a rollout has left open. Dropping them would favour moves that end a game."""

    is_open: Bool[Array, " column"]
    step: dict[str, Any]
    reward: Float[Array, " column"]
    weight: Float[Array, " column"]
    """Of the next reward."""
    has_begun: Bool[Array, " column"]
    """The agent's next step is not its first of the episode."""

    @classmethod
    def none(cls, step: dict[str, Any]) -> "Waiting":
        """`step` has the shapes of one tick."""
        no, zero = (jnp.zeros(trees.row_count(step), dtype) for dtype in (bool, "f4"))
        return cls(no, jax.tree.map(jnp.zeros_like, step), zero, zero, no)


def own_steps(
    acted: dict[str, Any],
    acts: Bool[Array, "time column"],
    outcomes: Outcomes,
    waiting: Waiting,
    discount: ArrayLike,
    limit_is_terminal: bool,
) -> tuple[Batch, Waiting]:
    """`acted` has the columns that are known once an agent has chosen its action.

    What an agent is paid while it waits is multiplied by `discount` for each tick.
    """
    ticks, columns = acts.shape
    time, column = jnp.arange(ticks, dtype=jnp.int32)[:, None], jnp.arange(columns)
    turn, done = outcomes.turn, outcomes.terminated | outcomes.truncated
    closes = done | (turn != Turn.WAITS)
    end = jax.lax.cummin(jnp.where(closes, time, ticks), reverse=True)
    reward = discounted_returns(outcomes.reward, closes, discount)

    # An agent with an open step is waiting in the first row, so that row can hold the step.
    was_open = waiting.is_open
    first_row = trees.select(was_open, waiting.step, trees.take(acted, 0))
    acted = jax.tree.map(lambda rows, row: rows.at[0].set(row), acted, first_row)
    reward = reward.at[0].set(
        jnp.where(was_open, waiting.reward + waiting.weight * reward[0], reward[0])
    )
    acts = acts.at[0].set(acts[0] | was_open)

    is_whole = acts & (end < ticks)
    places = jnp.cumsum(is_whole, axis=0, dtype=jnp.int32)
    targets = jnp.where(is_whole, places - 1, ticks), column[None]
    start = jnp.zeros_like(end).at[targets].set(jnp.broadcast_to(time, end.shape), mode="drop")
    stop = jnp.minimum(trees.gather(end, (start, column[None])), ticks - 1)

    # An agent that is waiting at the time limit has no observation to bootstrap from.
    is_cut = outcomes.truncated | (turn == Turn.TRUNCATED)
    ends = outcomes.terminated | (turn == Turn.TERMINATED) | (done & (turn == Turn.WAITS))
    ends |= (turn == Turn.TRUNCATED) & limit_is_terminal
    terminated, truncated, reached = trees.gather(
        (ends, is_cut & ~ends, outcomes.next), (stop, column[None])
    )
    count, over = places[-1], terminated | truncated
    valid, is_last = time < count[None], time == count[None] - 1
    steps = Batch(
        **trees.gather(acted | {"reward": reward}, (start, column[None])),
        next=reached,
        terminated=terminated,
        truncated=truncated | (is_last & ~terminated & (count < ticks)[None]),
        first=jnp.concatenate([~waiting.has_begun[None], over[:-1]]),
    )
    steps = trees.select(valid, steps, jax.tree.map(jnp.zeros_like, steps)).replace(valid=valid)

    is_open = acts & ~is_whole
    row = jnp.argmax(is_open, axis=0).astype(jnp.int32)
    weight = jnp.where(was_open & (row == 0), waiting.weight, 1) * discount ** (ticks - row)
    still = Waiting(
        is_open.any(axis=0),
        *trees.gather((acted, reward), (row, column)),
        weight.astype(jnp.float32),
        jnp.where(count > 0, (is_last & ~over).any(axis=0), waiting.has_begun),
    )
    return steps, still

"""Each agent's own steps, against a plain loop over all the ticks."""

import jax
import numpy as np
import pytest

from jaxrl.core.turns import Outcomes, Waiting, own_steps
from jaxrl.envs.roster import Turn
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch

TICKS, COLUMNS, ROLLOUTS = 3, 40, 8


def oracle(acts, reward, terminated, truncated, turn, discount):
    """One column's whole steps, as (tick, reward, last tick, first, terminated, truncated)."""
    steps, is_first = [], True
    for start in np.flatnonzero(acts):
        total = 0
        for tick in range(start, len(acts)):
            total += discount ** (tick - start) * reward[tick]
            done = terminated[tick] or truncated[tick]
            if done or turn[tick] != Turn.WAITS:
                goes_on = turn[tick] in (Turn.ACTS, Turn.TRUNCATED) and not terminated[tick]
                is_over = done or turn[tick] != Turn.ACTS
                steps.append((start, total, tick, is_first, not goes_on, is_over and goes_on))
                is_first = is_over
                break
    return steps


@pytest.mark.parametrize("discount", [1.0, 0.9])
def test_no_step_is_lost_or_changed_by_where_rollouts_end(discount):
    random, shape = np.random.default_rng(0), (TICKS * ROLLOUTS, COLUMNS)
    reward, ending = random.normal(size=shape).astype("f4"), random.choice(8, shape)
    terminated, truncated = ending == 0, ending == 1
    turn = random.choice(4, shape, p=[0.55, 0.35, 0.05, 0.05]).astype("i1")
    starts = np.where(terminated | truncated, random.random(shape) < 0.5, turn == Turn.ACTS)
    acts = np.vstack([np.ones(COLUMNS, bool), starts[:-1]])
    time = np.broadcast_to(np.arange(shape[0], dtype="i4")[:, None], shape)
    whole = {"tick": time}, acts, Outcomes(reward, terminated, truncated, turn, Batch(tick=time))

    found, waiting = [[] for _ in range(COLUMNS)], Waiting.none({"tick": time[0]})
    fold = jax.jit(lambda part, waiting: own_steps(*part, waiting, discount, False))
    for start in range(0, shape[0], TICKS):
        x, waiting = jax.device_get(fold(trees.take(whole, slice(start, start + TICKS)), waiting))
        assert (x.valid[:-1] >= x.valid[1:]).all() and not x.reward[~x.valid].any()
        columns = x.tick, x.reward, x.next.tick, x.first, x.terminated, x.truncated
        for row, column in np.argwhere(x.valid):
            is_cut = row + 1 < TICKS and not x.valid[row + 1, column]
            assert x.terminated[row, column] or x.truncated[row, column] or not is_cut
            found[column].append(([each[row, column] for each in columns], is_cut))
    for column, steps in enumerate(found):
        own = (each[:, column] for each in (acts, reward, terminated, truncated, turn))
        for (ours, is_cut), expected in zip(steps, oracle(*own, discount), strict=True):
            np.testing.assert_allclose(ours[:5], expected[:5], atol=1e-5)
            assert ours[5] == (expected[5] or (is_cut and not expected[4]))

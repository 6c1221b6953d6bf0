"""The replay buffer, against one made of Python lists."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from jaxrl import Batch
from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.replay import ReplayBuffer
from jaxrl.networks.normalizers import Moments, Normalizers
from tests.algorithms.batches import TASK
from tests.core.harness import make_config

GAMMA, OBSERVERS, ROWS = 0.9, 2, 6


@functools.cache
def compiled(ticks, n_step, reward_deviation=None):
    config = make_config(
        {"num_observers": OBSERVERS, "algorithm": {"name": "dqn", "rollout_steps": ticks}}
    )
    returns = reward_deviation and Moments(1.0, 0.0, np.float32(reward_deviation**2))
    context = Context(config, TASK, None, set(), None, normalizers=Normalizers(None, returns))
    buffer = ReplayBuffer(context, GAMMA, ROWS * OBSERVERS, 6000, n_step, 0, None, {}, False)
    context.buffers.append(buffer)
    sample = jax.jit(buffer._sample, static_argnums=2)
    return buffer._empty(), jax.jit(buffer._add), jax.jit(buffer._windows), sample


def play(endings, rewards=None):
    """One observer's steps, each with one of `ENDINGS`."""
    steps, seen, first = [], 0, True
    for index, ending in enumerate(endings):
        reward = index + 1 if rewards is None else rewards[index]
        step = {"observation": seen, "next": seen + 1, "action": index, "raw_reward": reward}
        steps.append(
            step
            | {"first": first, "terminated": ending == "terminated", "last": bool(ending)}
            | {"valid": ending != "left out"}
        )
        if ending == "left out":  # The episode goes on, but no window reaches across the gap.
            for before in steps[-2:-1]:
                before["last"] = True
            seen, first = seen + 100, False
        else:
            seen, first = seen + (100 if ending else 1), bool(ending)
    return steps


def filled(observers, ticks, n_step, **options):
    rings, add, windows, sample = compiled(ticks, n_step, **options)
    for start in range(0, len(observers[0]), ticks):
        rollout = Batch(
            **{
                name: np.array(
                    [[step[name] for step in own[start : start + ticks]] for own in observers]
                ).T
                for name in observers[0][0]
            },
            mask=None,
        )
        rings = add(rings, rollout.replace(next=Batch(observation=rollout.next, mask=None)))
    return rings, windows, sample


def window(steps, start, n_step):
    """What a target needs, straight from the definition."""
    reward = 0
    for count, step in enumerate(steps[start : start + n_step], 1):
        reward += GAMMA ** (count - 1) * step["raw_reward"]
        if step["last"]:
            break
    discount = 0 if step["terminated"] else GAMMA**count
    return steps[start]["observation"], steps[start]["action"], reward, discount, step["next"]


def columns(found):
    return found.observation, found.action, found.reward, found.discount, found.next.observation


ENDINGS = st.sampled_from(["", "", "", "terminated", "truncated", "restart", "left out"])


@pytest.mark.parametrize(("ticks", "n_step"), [(1, 1), (1, 3), (3, 2), (6, 4)])
@given(st.lists(st.tuples(ENDINGS, ENDINGS), min_size=6, max_size=40))
def test_every_window_is_what_a_list_gives(ticks, n_step, endings):
    observers = [play(own) for own in zip(*endings[: len(endings) // ticks * ticks], strict=True)]
    rings, windows, _ = filled(observers, ticks, n_step)
    frames = rings.frames["observation"].shape[1]
    for index, offered in enumerate(observers):
        if not (steps := [step for step in offered if step["valid"]]):
            assert rings.held[index] == 0
            continue
        # It holds as many of the latest steps as have room for their observations.
        room = [
            n
            for n in range(1, min(ROWS, len(steps)) + 1)
            if len({x for step in steps[-n:] for x in (step["observation"], step["next"])})
            <= frames
        ]
        held = max(room)
        assert rings.held[index] == held
        ages = np.minimum(np.arange(ROWS), held - 1).astype("u4")
        expected = [window(steps, len(steps) - 1 - int(age), n_step) for age in ages]
        found = columns(windows(rings, np.full(ROWS, index, "u4"), ages))
        assert_allclose(np.column_stack(found), expected, 1e-5)


@pytest.mark.parametrize(
    ("endings", "target"),
    [(["", "", ""], 12.52), (["", "truncated", ""], 10.9), (["", "terminated", ""], 2.8)],
)
def test_n_step_targets_for_a_value_of_10(endings, target):
    rings, windows, _ = filled([play(endings)] * 2, 1, 3)
    found = windows(rings, np.zeros(ROWS, "u4"), np.full(ROWS, 2, "u4"))
    assert found.reward[0] + 10 * found.discount[0] == pytest.approx(target)


@pytest.mark.parametrize("is_even", [True, False])
@pytest.mark.parametrize("added", [3, 11])
def test_each_held_step_is_drawn_equally_often_with_todays_reward_scale(added, is_even):
    observers = [play([""] * added, np.arange(added) + 20 * index) for index in range(OBSERVERS)]
    rings, _, sample = filled(observers, 1, 1, reward_deviation=4)
    rewards, counts = np.unique(
        sample(rings, jax.random.key(0), is_even).reward, return_counts=True
    )
    latest = [step["raw_reward"] for steps in observers for step in steps[-ROWS:]]
    assert_allclose(4 * rewards, latest, 1e-5)
    assert stats.chisquare(counts).pvalue > 1e-3

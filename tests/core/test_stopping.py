import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core import stopping
from jaxrl.numerics.batch import DeviceAxis

after_update = jax.jit(stopping.score_after_update, static_argnums=5)


def standings(rule, updates, whole_episodes=True):
    """Each update is [row, observer] returns, with NaN where no episode ended. All last a step."""
    shape = np.shape(updates[0])
    standing = stopping.initial_score(rule, shape[1], whole_episodes)
    for returns in np.array(updates, "f4"):
        given = returns, np.ones(shape, "i4"), ~np.isnan(returns), np.zeros(shape[1], "i4")
        standing, _ = after_update(standing, *given, DeviceAxis())
        yield standing


def first_solved(rule, updates, target):
    solved = [stopping.is_solved(standing, target) for standing in standings(rule, updates)]
    return next((update for update, yes in enumerate(solved, 1) if yes), None)


@given(st.sampled_from([1, 8]), st.sampled_from([0.03, 0.3, 1]), st.integers(0, 99))
def test_the_mean_is_over_all_the_episodes_that_began_in_some_span(ticks, chance, seed):
    """So it cannot favour short ones, whose returns here are their lengths."""
    random, lengths = np.random.default_rng(seed), np.zeros(16, "i4")
    standing, ended = stopping.initial_score("mean", 16, False), []
    for update in range(1, 480 // ticks + 1):
        rows = []
        for tick in range((update - 1) * ticks, update * ticks):
            lengths = lengths + 1
            done = (random.random(16) < chance) | (lengths == 40)
            ended += [((tick + 1 - length) // ticks, length) for length in lengths[done].tolist()]
            rows.append((lengths, done))
            lengths = np.where(done, 0, lengths)
        so_far, dones = map(np.array, zip(*rows, strict=True))
        standing, _ = after_update(
            standing, np.float32(so_far), so_far, dones, lengths, DeviceAxis()
        )
    # The updates in which only episodes that have since ended began.
    complete = (update * ticks - lengths.max()) // ticks
    counts, sums = np.zeros((2, complete + 1))
    for began, length in ended:
        if began < complete:
            counts[began + 1 :] += 1
            sums[began + 1 :] += length
    mean, count = stopping.recent_mean(standing)
    assert count >= 100 and mean == standing.score
    matches = (counts[:, None] - counts == count) & np.isclose(sums[:, None] - sums, mean * count)
    assert matches[-1 - 48 // ticks :].any()  # And the span is recent.


def test_one_episode_an_update_is_remembered_for_100_updates():
    updates = [[[update]] for update in range(120)]
    *_, last = standings("mean", updates, whole_episodes=False)
    assert last.score == np.mean(range(20, 120))


def test_mean_waits_for_100_episodes_and_accepts_the_target_itself():
    assert first_solved("mean", np.full((9, 1, 16), 500), 500) == 7


def test_solved_is_not_judged_on_the_last_episodes_to_finish():
    update = [[200] * 924 + [500] * 100]
    (standing,) = standings("mean", [update])
    assert float(standing.score) == pytest.approx((924 * 200 + 100 * 500) / 1024)
    assert not stopping.is_solved(standing, 475)


def test_with_many_observers_the_window_holds_an_episode_for_each():
    quick = [[500] * 200 + [np.nan] * 824]
    (standing,) = standings("mean", [quick], whole_episodes=False)
    assert not stopping.is_solved(standing, 475)


def test_running_reward_follows_the_worst_episode_of_each_update_that_ended_one():
    updates = [[[100, 20]], [[np.nan, np.nan]], [[np.nan, 40]]]
    scores = [float(standing.score) for standing in standings("smoothed_worst", updates, False)]
    assert scores == pytest.approx([1, 1, 0.05 * 40 + 0.95 * 1])


def test_running_reward_passes_475_when_the_closed_form_does():
    # 500 * (1 - 0.95^n) > 475 from n = log(0.05) / log(0.95) = 58.4.
    assert first_solved("smoothed_worst", np.full((70, 1, 2), 500), 475) == 59


@pytest.mark.parametrize(("worst", "solved_at"), [(-500, None), (np.nan, None), (-80, 1), (0, 1)])
def test_running_reward_gets_no_credit_for_starting_above_a_negative_target(worst, solved_at):
    assert first_solved("smoothed_worst", np.full((5, 1, 2), worst), -100) == solved_at

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core import stopping
from jaxrl.reductions import WholeBatch

after_update = jax.jit(stopping.after_update, static_argnums=(1, 4))


def standings(rule, updates, whole_episodes=True):
    """Each update is [row, observer] returns, with NaN where no episode ended."""
    standing = stopping.initial_score(rule, np.shape(updates[0])[1], whole_episodes)
    for returns in np.array(updates, "f4"):
        standing = after_update(standing, rule, returns, ~np.isnan(returns), WholeBatch())
        yield standing


def first_solved(rule, updates, target):
    solved = [stopping.is_solved(standing, rule, target) for standing in standings(rule, updates)]
    return next((update for update, yes in enumerate(solved, 1) if yes), None)


@given(st.lists(st.sampled_from([0, 0.01, 0.2, 1]), min_size=1, max_size=30))
def test_mean_is_over_the_fewest_whole_updates_that_hold_100_episodes(shares_ended):
    random = np.random.default_rng(0)
    updates = [
        np.where(random.random((8, 16)) < share, random.normal(index, 1, (8, 16)), np.nan)
        for index, share in enumerate(shares_ended)
    ]
    for done, standing in enumerate(standings("mean", updates, whole_episodes=False), 1):
        window = []
        for returns in reversed(updates[:done]):
            if len(window) < 100:
                window += returns[~np.isnan(returns)].tolist()
        expected = np.mean(window) if len(window) >= 100 else np.nan
        assert float(standing.score) == pytest.approx(expected, abs=1e-4, nan_ok=True)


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
    assert not stopping.is_solved(standing, "mean", 475)


def test_with_many_observers_the_window_holds_an_episode_for_each():
    quick = [[500] * 200 + [np.nan] * 824]
    (standing,) = standings("mean", [quick], whole_episodes=False)
    assert not stopping.is_solved(standing, "mean", 475)


def test_running_reward_follows_the_worst_episode_of_each_update_that_ended_one():
    updates = [[[100, 20]], [[np.nan, np.nan]], [[np.nan, 40]]]
    scores = [float(standing.score) for standing in standings("smoothed_worst", updates)]
    assert scores == pytest.approx([1, 1, 0.05 * 40 + 0.95 * 1])


def test_running_reward_passes_475_when_the_closed_form_does():
    # 500 * (1 - 0.95^n) > 475 from n = log(0.05) / log(0.95) = 58.4.
    assert first_solved("smoothed_worst", np.full((70, 1, 2), 500), 475) == 59


@pytest.mark.parametrize(("worst", "solved_at"), [(-500, None), (np.nan, None), (-80, 1), (0, 1)])
def test_running_reward_gets_no_credit_for_starting_above_a_negative_target(worst, solved_at):
    assert first_solved("smoothed_worst", np.full((5, 1, 2), worst), -100) == solved_at

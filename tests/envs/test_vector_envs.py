"""Gymnasium's vector environments, against episodes that are known beforehand."""

from collections import defaultdict
from contextlib import closing
from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector as wrappers
from PIL import Image

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError
from tests import small_runs
from tests.envs.vector_envs import (
    COUNT,
    DISABLED,
    LIMIT,
    NEXT,
    SAME,
    Own,
    in_processes,
    known_episode,
    limited,
    sync,
    uncopyable,
)

MODES = pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED], ids=lambda mode: mode.name)
SLOW = pytest.mark.slow
HERE = "tests.envs.vector_envs:"
PPO = small_runs.PPO | {"total_steps": 256}
CONFIGS = {
    "ppo": PPO,
    "reinforce": PPO | {"algorithm": {"name": "reinforce"}},
    "dqn": PPO | {"algorithm": {"name": "dqn", "learning_starts": 32, "buffer_size": 512}},
    "gru": PPO | {"network": {"kind": "gru", "hidden": [8], "memory": 4}},
}


def assert_known_episodes(run, restarts=True, limit=LIMIT):
    """Where each update is of whole episodes, each begins from a seed again."""
    assert len(run.episodes) > 40
    for observer, own in run.episodes.groupby("observer"):
        expected = [known_episode(observer, i * restarts, limit) for i in range(len(own))]
        assert list(zip(own["length"], own["return"], own["terminated"], strict=True)) == expected


def known_scores(episodes):
    return [known_episode(index % COUNT, 0)[1] for index in range(episodes)]


def play(env, ticks=30, info=(), **config):
    """Random ticks, as records of [time, observer], after those of the reset."""
    adapted, generator = make_env(EnvConfig(**config), env), np.random.default_rng(0)
    with closing(adapted.pool(COUNT, info)) as pool:
        rows = [pool.start(0, np.arange(COUNT), restarts=True)]
        for _ in range(ticks):
            rows.append(pool.step(0, adapted.random_actions(generator, rows[-1])))
    return adapted, np.stack(rows)


def assert_known_steps(adapted, records, limit=LIMIT):
    def seen(column):
        observation = adapted.view(column).observation
        return observation["own"] if isinstance(observation, dict) else observation

    for observer in range(COUNT):
        before, after, episode, time = records[:-1, observer], records[1:, observer], 0, 0
        real = ~after["is_gap"]
        for old, new in zip(before[real], after[real], strict=True):
            length, _, terminates = known_episode(observer, episode, limit)
            assert (seen(old["now"])[0], seen(new["next"])[0]) == (time, time + 1)
            time += 1
            assert (new["reward"], new["done"]) == (time, time == length)
            assert new["terminated"] == (time == length and terminates)
            episode, time = (episode + 1, 0) if time == length else (episode, time)
        assert episode > 3


@MODES
@pytest.mark.parametrize("make", [sync, in_processes, Own, uncopyable])
def test_every_real_step_is_recorded_with_its_true_final_observation(make, mode):
    with closing(make(mode)) as env:
        adapted, records = play(env)
        assert not env.closed
    assert adapted.limit == LIMIT and adapted.warnings == []
    assert records["is_gap"].any() == adapted.has_gaps == (mode is NEXT)
    assert_known_steps(adapted, records)


@MODES
@pytest.mark.parametrize("mask_in", ["info", "observation", "method"])
def test_masks_are_those_of_each_observers_own_step(mask_in, mode):
    adapted, records = play(sync(mode, mask_in=mask_in))  # A forbidden action would raise.
    assert_known_steps(adapted, records)
    cut = records[1:][records["done"][1:] & ~records["terminated"][1:]]
    is_lost = (mask_in, mode) == ("method", SAME)  # By then it has been reset.
    assert len(cut) and (adapted.view(cut["next"]).mask == [True, True, is_lost]).all()


@MODES
@pytest.mark.parametrize("wrapper", [VectorWrapper, wrappers.DictInfoToList])
def test_info_is_the_steps_own_and_nan_where_an_observer_lacks_it(wrapper, mode):
    _, records = play(wrapper(sync(mode)), info=["time", "prize/size", "at_reset"])
    steps = records[1:][~records["is_gap"][1:]]
    np.testing.assert_equal(steps["info"]["time"], steps["reward"])
    prizes = np.where(steps["terminated"], 10 * steps["reward"], np.nan)
    np.testing.assert_equal(steps["info"]["prize/size"], prizes)
    assert np.isnan(steps["info"]["at_reset"]).all()


def test_without_final_info_a_resets_entries_are_not_taken_for_the_last_steps():
    class Timed(Own):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"time": self.seen[:, 0]}

        def step(self, actions):
            *outcome, info = super().step(actions)
            return *outcome, info | {"time": self.seen[:, 0]}

    steps = play(Timed(SAME), info=["time"])[1][1:]
    np.testing.assert_equal(steps["info"]["time"], np.where(steps["done"], np.nan, steps["reward"]))


@MODES
def test_a_shorter_time_limit_truncates(mode):
    assert_known_steps(*play(sync(mode), time_limit=3), limit=3)


def test_a_mode_is_read_from_the_object_when_another_has_overwritten_its_metadata():
    env = sync(NEXT)
    sync(SAME)
    assert env.metadata["autoreset_mode"] is SAME
    assert_known_steps(*play(env))


def test_workers_without_shared_memory_do_not_reset_again_after_a_reset():
    with closing(in_processes(shared_memory=False)) as env:
        for ticks in (1, 2):  # After one, the first observer's episode has just ended.
            play(env, ticks)
            assert_known_steps(*play(env))


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_a_missing_mode_is_found_by_playing(mode):
    assert_known_steps(*play(Own(mode, claims=None)))


class Silent(Own):
    """It resets in the same step, and the final observation is lost."""

    def step(self, actions):
        return *super().step(actions)[:4], {}


class ResetsAll(Own):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


class Doubling(VectorWrapper):
    def step(self, actions):
        seen, *rest = self.env.step(actions)
        return 2 * seen, *rest


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Own(DISABLED, claims=None), "has no autoreset_mode"),
        (lambda: Silent(SAME, claims=None, pays=0), "has no autoreset_mode"),
        (lambda: Own(claims="Sometimes"), "is no autoreset_mode"),
        (lambda: Own(SAME, claims=NEXT), "NEXT_STEP, but its info has a final"),
        (lambda: Own(SAME, claims=DISABLED), "DISABLED, but its info has a final"),
        (lambda: Own(DISABLED, claims=NEXT), "must be only a reset"),
        (lambda: Silent(SAME, claims=NEXT), "must be only a reset"),
        (lambda: Own(NEXT, claims=SAME), 'no info."final_obs"'),
        (lambda: ResetsAll(DISABLED), "reset_mask"),
        (lambda: Doubling(Own(SAME)), 'wrapper changes the observations, but not info."final_obs'),
        (lambda: wrappers.NormalizeReward(sync()), "set normalize.rewards"),
        (lambda: wrappers.NormalizeObservation(sync()), "set normalize.observations"),
    ],
)
def test_what_would_be_learned_wrongly_is_refused(make, reason):
    with pytest.raises(InputError, match=reason):
        make_env(EnvConfig(), make())


def test_a_false_mode_is_found_even_where_no_reward_shows_it():
    class Long(Silent):
        def begin(self, rows):
            super().begin(rows)
            self.seen[:, 1] = 9

    with pytest.raises(InputError, match="depends on its action"):
        make_env(EnvConfig(), Long(SAME, claims=NEXT, pays=0))


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_normaliser_inside_each_environment_is_refused(kind):
    inside = [gymnasium.wrappers.NormalizeObservation]
    env = gymnasium.make_vec("CartPole-v1", 2, kind, wrappers=inside)
    with closing(env), pytest.raises(InputError, match=r"set normalize\.observations"):
        make_env(EnvConfig(), env)


def test_a_final_observation_that_the_reset_overwrites_draws_a_warning():
    class InPlace(gymnasium.ObservationWrapper):
        def observation(self, observation):
            self.kept = getattr(self, "kept", observation)
            self.kept[:] = observation
            return self.kept

    env = gymnasium.vector.SyncVectorEnv([lambda: InPlace(limited(3))] * 2, autoreset_mode=SAME)
    (warning,) = make_env(EnvConfig(), env).warnings
    assert "final_obs" in warning


def test_global_generators_follow_the_seed_and_other_chance_draws_a_warning():
    class Noisy(Own):
        def step(self, actions):
            seen, reward, *rest = super().step(actions)
            return seen, reward * self.chance().random(COUNT), *rest

    class Global(Noisy):
        def chance(self):
            return np.random

    class Unseeded(Noisy):
        chance = staticmethod(np.random.default_rng)

    (adapted, first), (_, second) = play(Global()), play(Global())
    assert first["reward"].tolist() == second["reward"].tolist() and adapted.warnings == []
    (warning,) = make_env(EnvConfig(), Unseeded()).warnings
    assert "does not repeat" in warning


@pytest.mark.parametrize("mode", [NEXT, *(pytest.param(x, marks=SLOW) for x in (SAME, DISABLED))])
@pytest.mark.parametrize("name", CONFIGS)
def test_training_counts_only_the_real_steps(name, mode, tmp_path):
    steps = []
    keys = {"evaluation.episodes": 6, "logging.info": ["time"]}
    keys |= {"algorithm.learning_rate": 1e-12} if name == "gru" else {}
    run = jaxrl.fit(CONFIGS[name], keys, env=sync(mode), run_dir=tmp_path, on_step=steps.append)
    assert_known_episodes(run, restarts=name != "reinforce")
    assert run.episodes["info/time"].tolist() == run.episodes["length"].tolist()
    assert run.summary["steps"] == len(steps)
    assert all(s.reward == s.observation[0] + 1 == s.next_observation[0] for s in steps)
    assert [step.index for step in steps] == [step.observation[0] for step in steps]
    assert run.summary["evaluation"]["final"] == pytest.approx(np.mean(known_scores(6)))
    if name == "gru":  # With memory cleared, like starts give like probabilities.
        by_start = defaultdict(list)
        for step in (step for step in steps if step.observation[0] == 0):
            by_start[step.observation[1], int(step.action)].append(step.log_prob)
        assert max(map(len, by_start.values())) > 3
        assert max(map(np.ptp, by_start.values())) < 1e-6


@SLOW
@pytest.mark.parametrize(("name", "mode"), [("ppo", SAME), ("dqn", DISABLED), ("reinforce", NEXT)])
def test_without_gaps_a_run_is_the_same_as_on_the_plain_environment(name, mode, tmp_path):
    keys = {"evaluation.episodes": 6, "evaluation.every_steps": 128, "env.time_limit": 20}
    plain = {"env.id": "gymnasium:CartPole-v1", "env.workers": 0}
    expected = jaxrl.fit(CONFIGS[name], keys | plain, run_dir=tmp_path / "plain")
    env = gymnasium.make_vec("CartPole-v1", COUNT, "sync", {"autoreset_mode": mode})
    run = jaxrl.fit(CONFIGS[name], keys, env=env, run_dir=tmp_path / "vector")
    assert run.episodes.equals(expected.episodes)
    small_runs.assert_close(run, expected)
    for policy in (None, lambda seen: int(seen[2] < 0)):
        ours, theirs = (each.evaluate(6, policy=policy).returns for each in (run, expected))
        assert ours.tolist() == theirs.tolist()


@SLOW
def test_a_vector_entry_point_repeats_and_evaluation_leaves_training_alone(tmp_path):
    env = gymnasium.make_vec("CartPole-v1", 8, max_episode_steps=15)
    config = {key: value for key, value in PPO.items() if key != "num_observers"}
    first = jaxrl.fit(config, {"total_steps": 512}, env=env, run_dir=tmp_path / "first")
    keys = {"total_steps": 512, "evaluation.episodes": 3, "evaluation.every_steps": 100}
    second = jaxrl.fit(config, keys, env=env, run_dir=tmp_path / "second")
    assert first.config.num_observers == 8 and first.episodes.equals(second.episodes)
    assert first.episodes["length"].max() == 15
    assert first.episodes["return"].tolist() == first.episodes["length"].tolist()


def test_a_change_to_a_sub_environment_reaches_its_copies():
    env = sync()
    env.set_attr("observer", 0)
    _, records = play(env)
    assert (records["reward"] == records["reward"][:, :1]).all()


@pytest.mark.parametrize("make", [uncopyable, pytest.param(in_processes, marks=SLOW)])
def test_an_object_that_cannot_be_copied_trains_resumes_and_is_scored(make, tmp_path, capsys):
    with closing(make()) as env:
        steps, keys = [], {"evaluation.episodes": 6}
        short = keys | {"total_steps": 230}
        first = jaxrl.fit(PPO, short, env=env, run_dir=tmp_path, on_step=steps.append)
        assert_known_episodes(first)
        latest = {step.observer: step for step in steps}
        unfinished = sum(not (step.terminated or step.truncated) for step in latest.values())
        before = len(first.episodes)

        run = jaxrl.fit(PPO, keys | {"total_steps": 512}, env=env, run_dir=tmp_path, resume=True)
        assert run.summary["dropped_episodes"] == unfinished > 0
        assert [change["key"] for change in run.summary["changes"]] == ["total_steps"]
        for observer, own in run.episodes[before:].groupby("observer"):
            assert list(own["return"]) == [known_episode(observer, i)[1] for i in range(len(own))]
        assert "state cannot be saved" in capsys.readouterr().err

        seen = []

        def rule(observation):
            seen.append(observation[0])
            return (int(observation[0]) + 1) % 3

        loaded = jaxrl.load_run(tmp_path, env=env)
        assert loaded.evaluate(7).returns.tolist() == known_scores(7)
        assert loaded.evaluate(7, policy=rule).returns.tolist() == known_scores(7)
        assert seen == [t for i in range(7) for t in range(known_episode(i % COUNT, 0)[0])]
        assert not env.closed and capsys.readouterr().err == ""


def test_an_object_that_is_reset_in_mid_training_stops_the_run(tmp_path):
    env = uncopyable()

    def meddle(_):
        make_env(EnvConfig(), env)

    with pytest.raises(jaxrl.TrainingError, match="Something else has reset"):
        jaxrl.fit(PPO, {"total_steps": 10**6}, env=env, run_dir=tmp_path, on_episode=meddle)


@pytest.mark.parametrize("env", [sync, uncopyable()], ids=["function", "one object"])
def test_each_seed_of_a_sweep_has_episodes_of_its_own(env, tmp_path):
    runs = jaxrl.sweep(PPO, seeds=range(2), env=env, run_dir=tmp_path)
    assert len(runs) == 2
    for run in runs:
        assert_known_episodes(run)


def test_a_function_takes_params_wrappers_and_scenarios_and_is_filmed(tmp_path):
    config = {key: value for key, value in PPO.items() if key != "num_observers"}
    keys = {
        "env.id": HERE + "sync",
        "env.params.limit": 4,
        "env.wrappers": [{"gymnasium.wrappers.vector:ClipReward": {"max_reward": 1}}],
        "evaluation": {"episodes": COUNT, "gif": True, "scenarios": {"short": {"limit": 2}}},
    }
    run = jaxrl.fit(config, keys, run_dir=tmp_path)
    assert run.config.num_observers == COUNT
    assert run.episodes["return"].tolist() == run.episodes["length"].tolist()
    last = run.metrics.iloc[-1]
    assert (last["eval/return_mean"], last["eval/short/return_mean"]) == (12 / 4, 7 / 4)
    (gif,) = tmp_path.glob("media/*.gif")
    with Image.open(gif) as image:
        assert image.n_frames == known_episode(0, 0)[0] + 1


class Endless(Own):
    max_episode_steps = None


class Sharing(Own):
    """Its copies all play in one array."""

    board = np.zeros((COUNT, 3), np.float32)
    seen = property(lambda self: Sharing.board, lambda self, value: None)


EVALUATING = {"evaluation.episodes": 2, "evaluation.every_steps": 64}


@pytest.mark.parametrize(
    ("make", "keys", "reason"),
    [
        (Own, {"num_observers": 8}, "num_observers=8 .* of 4"),
        (lambda: sync, {"num_observers": 8}, "num_observers is 8, .* has 4"),
        (Own, {"env.workers": 2}, "env.workers has no effect"),
        (Own, {"env.params.pays": 2}, "env.params.pays: an instance"),
        (Own, {"env.time_limit": 3}, "env.time_limit: .* cannot be told"),
        (Own, {"env.time_limit": 9}, "env.time_limit has no effect"),
        (Own, {"env.wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "wrappers.vector"),
        (Endless, {"algorithm.name": "reinforce"}, "env.time_limit: .* whole episodes"),
        (uncopyable, EVALUATING, "evaluation.every_steps: .* cannot be copied"),
        (lambda: cache(uncopyable), EVALUATING, "cannot be copied"),
        (lambda: Sharing, EVALUATING, "evaluation.every_steps: .* disturb each other"),
    ],
)
def test_a_key_that_cannot_work_is_refused_by_name(make, keys, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        jaxrl.fit(PPO, keys, env=make(), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_whole_episodes_take_a_time_limit_in_any_mode(tmp_path):
    run = jaxrl.fit(CONFIGS["reinforce"], {"env.time_limit": 3}, env=Endless(), run_dir=tmp_path)
    assert_known_episodes(run, restarts=False, limit=3)


def test_check_env(capsys):
    assert main(["check-env", HERE + "sync", "--fixed-start"]) == 0
    assert "looks sound" in capsys.readouterr().out
    assert main(["check-env", HERE + "Own", "env.params.claims=SameStep"]) == 1
    assert "final_obs" in capsys.readouterr().out
    assert main(["check-env", HERE + "Own", "env.params.pays=0", "--fixed-start"]) == 0
    assert "Every reward was 0" in capsys.readouterr().out

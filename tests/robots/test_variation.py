"""`env.randomize` and `env.curriculum`."""

import shutil

import gymnasium
import numpy as np
import pytest
from flax import struct
from numpy.testing import assert_allclose
from scipy import stats

import jaxrl
from jaxrl.config.loading import load_config, to_plain
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from tests.robots.twins import InGymnasium, InJax, Params, both, config
from tests.small_runs import REINFORCE, assert_identical

RAMP = {"from": 1.0, "to": 4.0, "stages": 4, "when_return": 4.9}


@pytest.mark.slow
@both
def test_each_episode_draws_its_own_values_and_a_scenario_fixes_or_widens_them(env, tmp_path):
    keys = config(
        env,
        total_steps=2048,
        env__randomize={"pay": [2, 3], "length": [3, 6], "gain": [10, 20]},
        logging__info=["first_pay", "doubled"],
        evaluation__episodes=40,
        evaluation__scenarios={"fixed": {"pay": 7, "length": 2}, "wide": {"pay": [0, 50]}},
    )
    run = jaxrl.fit(keys, env=env, run_dir=tmp_path)
    rows, last = run.episodes, run.metrics.iloc[-1]
    pay, gain = rows["info/first_pay"], rows["info/doubled"] / 2
    assert_allclose(rows["return"], pay * rows["length"], rtol=1e-5)  # It held all episode.
    assert pay.nunique() > 0.99 * len(rows) and abs(np.corrcoef(pay, gain)[0, 1]) < 0.15
    assert stats.kstest(pay, stats.uniform(2, 1).cdf).pvalue > 0.001
    assert stats.kstest(gain, stats.uniform(10, 10).cdf).pvalue > 0.001
    counts = rows["length"].value_counts()
    assert set(counts.index) == {3, 4, 5, 6} and stats.chisquare(counts).pvalue > 0.001
    assert 2.3 < last["eval/info/first_pay_mean"] < 2.7
    assert (last["eval/fixed/return_mean"], last["eval/fixed/return_std"]) == (14, 0)
    assert 25 < last["eval/fixed/info/doubled_mean"] < 35
    assert 15 < last["eval/wide/info/first_pay_mean"] < 35
    fixed, drawn = run.evaluate(8, overrides={"env.params.gain": 9}), run.evaluate(8)
    assert set(fixed.info["doubled"]) == {18} and (fixed.returns == drawn.returns).all()


@pytest.mark.slow
@both
def test_a_curriculum_moves_on_its_own_stages_episodes_and_resumes_exactly(env, tmp_path):
    # Stages 1 to 3 return 20, 15 and 10. Episodes of the stage before would lift 10 over the level.
    keys = config(
        env,
        total_steps=4096,
        stop_at_return=12,
        env__curriculum={"pay": {"from": 4.0, "to": 1.0, "stages": 4, "when_return": 10.01}},
        evaluation__episodes=4,
    )
    whole = jaxrl.fit(keys, env=env, run_dir=tmp_path / "whole")
    returns, rows = whole.episodes["return"].round(3), whole.metrics
    assert returns.drop_duplicates().tolist() == [20, 15, 10]  # None mixes two stages.
    assert 100 <= (returns == 20).sum() < 140 and 100 <= (returns == 15).sum() < 140
    assert rows["curriculum/stage"].drop_duplicates().tolist() == [1, 2, 3]
    assert_allclose(rows["curriculum/pay"], 5 - rows["curriculum/stage"])
    summary = whole.summary
    assert summary["curriculum"] == {"stage": 3, "stages": 4} and summary["solved_at_step"] is None
    assert summary["evaluation"]["final"] == 5 == whole.evaluate(2).mean
    assert summary["peak"]["return"] == pytest.approx(10)
    assert [finding.code for finding in whole.diagnose()] == ["curriculum_unfinished"]

    move = int(rows["step"][rows["curriculum/stage"] == 1].max())
    for steps in (move, move + 64, move + 1280):
        part = jaxrl.fit(keys, {"total_steps": steps}, env=env, run_dir=tmp_path / "part")
        assert_identical(whole, jaxrl.fit(keys, env=env, run_dir=part.path, resume=True))
        shutil.rmtree(part.path)


@pytest.mark.slow
@both
def test_with_whole_episodes_a_range_widens_and_the_run_is_solved_in_the_last_stage(env, tmp_path):
    ramp = {"from": [1.0, 1.0], "to": [1.0, 3.0], "stages": 3, "when_return": 4}
    keys = config(env, REINFORCE, total_steps=10**5, stop_at_return=4, num_observers=50)
    keys |= {"env.curriculum": {"pay": ramp}, "env.time_limit": 5}
    run = jaxrl.fit(keys, env=env, run_dir=tmp_path)
    highest = run.episodes.groupby("update")["return"].max() / 5
    assert_allclose(highest, [1, 1, 2, 2, 3, 3], atol=0.25)
    assert run.metrics["curriculum/pay/high"].tolist() == [1, 1, 2, 2, 3, 3]
    assert run.summary["solved_at_step"] == 1500


@pytest.mark.slow
def test_draws_do_not_depend_on_the_devices_or_the_workers(tmp_path):
    keys = {"env.randomize.gain": [1, 2], "env.curriculum.pay": RAMP, "total_steps": 1024}
    keys["logging.info"] = ["doubled"]
    for env, other in ((InJax, {"devices": 2}), (InGymnasium, {"env.workers": 2})):
        one, two = (
            jaxrl.fit(config(env), keys | more, env=env, run_dir=tmp_path / f"{env.__name__}{i}")
            for i, more in enumerate(({}, other))
        )
        assert one.episodes["return"].nunique() > 1 and one.episodes.equals(two.episodes)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (InJax, {"randomize": {"pya": [1, 2]}}, r"env\.randomize\.pya: .*Did you mean 'pay'"),
        (InJax, {"randomize": {"width": [1, 2]}}, r"env\.randomize\.width cannot change"),
        (InJax, {"randomize": {"max_steps_in_episode": [4, 9]}}, "cannot change"),
        (InJax, {"curriculum": {"length": RAMP | {"from": 2, "to": 6}}}, "whole number"),
        (InJax, {"randomize_model": True}, "only a Playground or Brax task"),
        (InGymnasium, {"randomize": {"pya": [1, 2]}}, "pya"),
        (InGymnasium, {"randomize": {"width": [1, 2]}}, r"env\.randomize\.width cannot change"),
        (InGymnasium(), {"randomize": {"pay": [1, 2]}}, "instance"),
        (
            lambda: gymnasium.make_vec("CartPole-v1", 4),
            {"curriculum": {"g": RAMP}},
            "vector|: given",
        ),
        (None, {"id": "Pendulum-v1", "randomize": {"max_torque": [1, 3]}}, "actions' bounds"),
        (None, {"id": "CartPole-v1", "randomize": {"x": [1, 3]}}, "no such parameter"),
        (None, {"id": "Acrobot-v1", "randomize": {"link_length_2": [1, 3]}}, "never reads"),
        (None, {"randomize": {"gravity": [3, 1]}}, "3 is above 1"),
        (None, {"randomize": {"gravity": 3}}, r"as \[low, high\]"),
        (None, {"randomize": {"gravity": [1, 2]}, "curriculum": {"gravity": RAMP}}, "in both"),
        (None, {"curriculum": RAMP}, "name the parameter first"),
        (None, {"curriculum": {"gravity": RAMP | {"stages": 1}}}, "stages"),
        (None, {"curriculum": {"gravity": {"from": 1, "to": 2, "stages": 2}}}, "when_return"),
    ],
)
def test_what_cannot_vary_is_refused(env, keys, message, tmp_path):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.fit(config(None) | {"env": keys}, env=env, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@struct.dataclass
class Gains:
    most: float = 1.0
    rest: float = 10.0


@struct.dataclass
class NestedParams(Params):
    gains: Gains = struct.field(default_factory=Gains)
    costs: dict = struct.field(default_factory=lambda: {"fuel": 1.0, "time": 100.0})


class Nested(InJax):
    default_params = NestedParams()

    def __init__(self, unused=1.0):
        super().__init__()

    def step_env(self, key, state, action, params):
        pay = params.gains.most + params.gains.rest + sum(params.costs.values())
        return super().step_env(key, state, action, params.replace(pay=pay))


def test_a_nested_key_varies_and_its_neighbours_stay():
    ranges = {"gains.most": [2, 2], "costs.fuel": [3, 3]}
    keys = config(InJax, env__randomize=ranges)
    with pytest.raises(jaxrl.InputError, match=r"give the whole of env\.params\.costs"):
        jaxrl.make(keys, env=Nested)
    with pytest.raises(jaxrl.InputError, match=r"randomize\.unused: .* never reads"):
        jaxrl.make(config(InJax, env__randomize={"unused": [1, 2]}), env=Nested)
    trainer = jaxrl.make(keys | {"env.params.costs": {"fuel": 0.0, "time": 200.0}}, env=Nested)
    assert trainer.step(trainer.init(0))[1]["episode/return_mean"] == 5 * (2 + 10 + 3 + 200)


def test_a_grid_over_a_key_that_is_drawn_is_refused(tmp_path):
    drawn, grid = {"env.randomize.pay": [1, 2]}, {"env.params.pay": [5.0, 6.0]}
    with pytest.raises(jaxrl.InputError, match=r"env\.params\.pay has no effect"):
        jaxrl.sweep(config(InJax), drawn, grid=grid, env=InJax, run_dir=tmp_path)


def test_a_key_that_a_constructor_swallows_draws_a_warning():
    env = make_env(EnvConfig(randomize={"pya": [1, 2]}), lambda **options: InGymnasium())
    assert "env.randomize.pya seems to change nothing" in " ".join(env.warnings)


def test_an_override_takes_the_place_of_a_range_or_a_ramp():
    ranges = {"a": [1, 2.0], "noise.level": [0, 1]}
    base = load_config({"env": {"id": "m:E", "randomize": ranges, "curriculum": {"b": RAMP}}})
    assert load_config(to_plain(base)) == base and type(base.env.randomize["a"][1]) is float
    fixed = load_config(base, {"env.params": {"b": 3, "noise": {"level": 2}}}).env
    assert (list(fixed.randomize), fixed.curriculum) == (["a"], {})
    assert fixed.params == {"b": 3, "noise": {"level": 2}}
    wide = load_config(base, {"env.params.b": [0, 9], "env.randomize.a": None}).env
    assert wide.randomize == {"noise.level": (0, 1), "b": (0, 9)} and not wide.params

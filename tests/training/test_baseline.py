"""`evaluation.baseline` scores a rule on the policy's own episodes."""

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from tests.small_runs import PPO
from tests.tiny_envs import Fork, Tiny

KEYS = {"evaluation.episodes": 12, "evaluation.every_steps": 256, "env.time_limit": 2}


class Lottery(Tiny):
    """Each step pays a number that is drawn as the episode starts, and 1 more for action 1."""

    def start(self, key):

        return 100 * jax.random.uniform(key)

    def see(self, state, params):
        return state.place[None] / 100

    def move(self, key, state, action, params):
        return state.place, state.place + action, state.time < 0


class PythonLottery(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = self.np_random.random(1, np.float32)
        return self.luck, {}

    def step(self, action):
        return self.luck, 100 * self.luck[0] + action, False, False, {}


def never(observation):
    return 0


def always(observation):
    return 1


def cheat(observation):
    return 2


def wrong(observation):
    return 7


def fit(folder, rule, env=Lottery, **more):
    keys = KEYS | {"evaluation.baseline": f"{__name__}:{rule}"} | more
    return jaxrl.fit(PPO, keys, env=env, run_dir=folder)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Lottery, PythonLottery])
def test_it_plays_the_same_episodes_at_every_evaluation(tmp_path, env):
    keys = KEYS | {"evaluation.baseline": f"{__name__}:never", "total_steps": 1024}
    keys |= {"env.workers": 1} if env is PythonLottery else {}
    for run in jaxrl.sweep(PPO, keys, seeds=[3, 4], env=env, run_dir=tmp_path):
        rows = run.metrics.dropna(subset="eval/return_mean")
        rule = rows["eval/baseline/return_mean"]
        assert len(rows) == 4 and rule.std() > 3
        # The luck cancels, and leaves the policy's gain of up to 1 on each of two steps.
        assert (rows["eval/return_mean"] - rule).between(-1e-3, 2.001).all()
        scores = run.summary["evaluation"]
        assert scores["baseline"] == pytest.approx(rule.iloc[-1])
        assert "below_baseline" not in [finding.code for finding in run.diagnose()]


def test_a_run_that_ends_below_it_is_named_and_drawn(tmp_path):
    run = fit(
        tmp_path / "a", "always", **{"algorithm.learning_rate": 0, "evaluation.greedy": False}
    )
    (finding,) = (each for each in run.diagnose() if each.code == "below_baseline")
    assert finding.advice.startswith(f"Set imitate.policy to {__name__}:always")

    axes = run.plot().axes[0]
    (line,) = (each for each in axes.lines if each.get_label() == "Baseline")
    assert line.get_ydata()[0] == pytest.approx(run.metrics["eval/baseline/return_mean"].mean())
    assert "Scenario baseline" not in [each.get_label() for each in axes.lines]

    jaxrl.report([run], tmp_path / "report")
    score = f"always scores {run.summary['evaluation']['baseline']:.4g}"
    assert score in (tmp_path / "report" / "report.html").read_text()
    # The folder alone cannot have the rule imported.
    resume = ["train", "--run-dir", str(run.path), "--resume", f"env.id={__name__}:Lottery"]
    assert main(resume) == 2


def test_it_may_not_play_what_the_mask_forbids(tmp_path):
    with pytest.raises(jaxrl.InputError, match=r"mask forbids\. Give it an argument `mask`"):
        fit(tmp_path, "cheat", Fork)


@pytest.mark.parametrize(
    ("rule", "more", "cause"),
    [
        ("wrong", {}, "evaluation.baseline: it returned 7"),
        ("missing", {}, "has no 'missing'"),
        ("never", {"evaluation.episodes": 0}, "evaluation.baseline has no effect"),
        ("never", {"evaluation.scenarios": {"baseline": {}}}, "Rename it"),
    ],
)
def test_a_rule_that_cannot_be_scored_is_refused_before_training(tmp_path, rule, more, cause):
    with pytest.raises(jaxrl.InputError, match=cause):
        fit(tmp_path / "a", rule, **more)
    assert not (tmp_path / "a").exists()

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from tests.robots.twins import BLOWN_STEP, InGymnasium, InJax, both, config
from tests.small_runs import REINFORCE, SMALL, arrays

pytestmark = pytest.mark.slow
FRAGILE = {"env.params.fragility": 0.1, "normalize": {"observations": True, "rewards": True}}


@both
def test_one_costs_an_episode_and_is_counted(env, tmp_path, capsys):
    keys = config(env, total_steps=2048, evaluation__episodes=60, logging__info_sum=["reward/*"])
    run = jaxrl.fit(keys, FRAGILE, env=env, run_dir=tmp_path)
    rows, last = run.episodes, run.metrics.iloc[-1]
    blown = rows[rows["length"] == BLOWN_STEP]
    assert 20 < len(blown) == run.summary["blow_ups"] == run.metrics["episode/blow_ups"].sum()
    assert set(blown["return"]) == {2} and set(blown["info_sum/reward/rest"]) == {0.5}
    assert all(
        np.isfinite(x).all() for part in ("params", "normal") for x in arrays(run, part).values()
    )
    assert last["eval/return_mean"] == pytest.approx(5 - 3 * last["eval/blow_ups"] / 60)
    scores = run.evaluate(60)
    assert scores.blow_ups == (scores.returns == 2).sum() > 0
    assert capsys.readouterr().err.count("ended an episode with a NaN by step") == 1
    assert run.diagnose()[0].code == "blew_up"


@both
def test_so_does_a_truncation_with_no_finite_observation(env, tmp_path):
    class Jax(InJax):
        def step_env(self, *arguments):
            seen, state, reward, _, info = super().step_env(*arguments)
            return seen, state, jnp.nan_to_num(reward, nan=1000), False, info

    class Python(InGymnasium):
        def step(self, action):
            seen, reward, *_, info = super().step(action)
            return seen, np.nan_to_num(reward, nan=1000), False, False, info

    keys = config(env, REINFORCE, env__time_limit=BLOWN_STEP, evaluation__episodes=40)
    run = jaxrl.fit(keys, FRAGILE, env=Jax if env is InJax else Python, run_dir=tmp_path)
    assert run.summary["blow_ups"] == (run.episodes["return"] == 2).sum() > 0
    for scores in (run.evaluate(40), run.evaluate(40, policy=lambda _: np.zeros(1))):
        assert set(scores.returns) == {2, 3} and scores.blow_ups == (scores.returns == 2).sum()


@both
def test_the_run_fails_once_they_are_common(env, tmp_path):
    keys = config(env, total_steps=10**6, env__params={"fragility": 0.6})
    with pytest.raises(jaxrl.TrainingError, match=r"blew up in \d+ of the last \d+ episodes"):
        jaxrl.fit(keys, env=env, run_dir=tmp_path)
    assert jaxrl.load_run(tmp_path).checkpoints


def test_the_step_is_left_out_and_the_one_before_is_bootstrapped():
    class Watched(jaxrl.PPO):
        def update(self, learner, rollout, key):
            steps = self.advantages(rollout, lambda inputs: 10 + inputs.observation[:, 0], 1.0)
            first, second = (steps.valid & (steps.observation[..., 0] == at) for at in (0, 1))
            return learner, {
                "real": steps.valid.sum(),
                "first": steps.target.mean(where=first),
                "second": steps.target.mean(where=second),
                "is_finite": jnp.isfinite(steps.next.observation).all(),
            }

    keys = {"num_observers": 4, "algorithm": {"gamma": 0.5, "rollout_steps": 6}}
    keys["env"] = {"params": {"fragility": 1.0}, "time_limit_is_terminal": True}
    trainer = jaxrl.make(keys, {"normalize.observations": True}, env=InJax, algorithm=Watched)
    after, found = trainer.step(trainer.init(0))
    assert after.state.normalizers.observations.seen == 0
    names = ("train/real", "train/second", "train/first", "train/is_finite", "episode/blow_ups")
    assert_allclose([found[name] for name in names], [16, 1 + 0.5 * 12, 1 + 0.5 * 7, 1, 8])


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_buffer_gives_no_such_step_and_its_windows_stop_before_one(prioritized):
    class Watched(jaxrl.Algorithm):
        def setup(self):
            super().setup()
            self.buffer = self.make_buffer(64, 256, 3, gradient_steps=1, prioritized=prioritized)

        def update(self, learner, rollout, key):
            def learn(learner, steps, key):
                at = steps.observation[:, 0]
                first = steps.valid & (at == 0)
                return learner, {
                    "latest": at.max(where=steps.valid, initial=0),
                    "reward": steps.reward.mean(where=first),
                    "discount": steps.discount.mean(where=first),
                    "reached": steps.next.observation[:, 0].mean(where=first),
                    "is_finite": jnp.isfinite(steps.next.observation + steps.reward[:, None]).all(),
                }

            return self.buffer.train(learn, learner, rollout, key)

    keys = {"num_observers": 4, "algorithm": {"gamma": 0.5, "rollout_steps": 6}}
    trainer = jaxrl.make(keys | {"env.params.fragility": 1.0}, env=InJax, algorithm=Watched)
    found = trainer.step(trainer.init(0))[1]
    names = ("latest", "reward", "discount", "reached", "is_finite")
    assert_allclose([found[f"train/{name}"] for name in names], [1, 1.5, 0.25, 2, 1])


@pytest.mark.parametrize(
    "algorithm",
    [{"name": "reinforce"}, {"name": "sac", "learning_starts": 32, "batch_size": 16, "n_step": 2}],
)
def test_other_algorithms_train_on(algorithm, tmp_path):
    keys = config(InJax, SMALL) | {"algorithm": algorithm}
    run = jaxrl.fit(keys, FRAGILE, env=InJax, run_dir=tmp_path)
    assert run.summary["blow_ups"] == (run.episodes["length"] == BLOWN_STEP).sum() > 0
    assert all(np.isfinite(x).all() for x in arrays(run, "params").values())

"""The critics' own layers, and the adaptive rate."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.core.team import make_agent
from jaxrl.numerics.packing import unpack
from jaxrl.support.components import NO_OBJECTS
from tests.robots.twins import InJax
from tests.small_runs import PPO, assert_identical

ADAPTIVE = {"name": "ppo", "schedule": "adaptive", "rollout_steps": 4}


@pytest.mark.parametrize(
    "algorithm",
    [{"name": "ppo"}, {"name": "reinforce", "baseline": "value"}, {"name": "sac"}, {"name": "td3"}],
    ids=["ppo", "reinforce", "sac", "td3"],
)
def test_every_critic_has_its_own_layers(algorithm):
    network = {"hidden": [3], "critic_hidden": [5, 7], "layer_norm": False}
    keys = load_config({"env.id": "Pendulum-v1", "algorithm": algorithm, "network": network})
    params = jax.eval_shape(unpack, make_agent(keys, NO_OBJECTS).param_shapes)
    widths = {
        name: [len(layer["bias"]) for layer in torso.values()]
        for name, torso in params.items()
        if name.endswith("_torso")
    }
    assert widths.pop("policy_torso") == [3]
    assert widths and all(each == [5, 7] for each in widths.values())


def test_the_rate_follows_the_rule_of_rsl_rl():
    kls = [0.0, 0.004, 0.005, 0.02, 0.021, *[0.0] * 8, *[1.0] * 20, 0.001]

    class Scripted(jaxrl.PPO):
        def update(self, learner, rollout, key):
            ones = jax.tree.map(jax.numpy.ones_like, learner.params)

            def step(learner, kl):
                after, metrics = self.descend(learner, ones, kl=kl)
                moved = learner.params["log_std"][0] - after.params["log_std"][0]
                return after, (metrics["learning_rate"], moved)

            learner, (rates, moves) = jax.lax.scan(step, learner, np.float32(kls))
            return learner, {f"{i}": x for i, x in enumerate([*rates, *moves])}

    own = {"optimizer": "sgd", "max_grad_norm": None, "learning_rate": 1e-3, "desired_kl": 0.01}
    trainer = jaxrl.make({"algorithm": ADAPTIVE | own}, env=InJax, algorithm=Scripted)
    found = trainer.step(trainer.init(0))[1]
    rate, rates = 1e-3, []
    for kl in kls:
        if kl > 0.02:
            rate = max(rate / 1.5, 1e-5)
        elif kl < 0.005:
            rate = min(rate * 1.5, 1e-2)
        rates.append(rate)
    assert {1e-5, 1e-2} < set(rates)
    assert_allclose([found[f"train/{i}"] for i in range(2 * len(kls))], 2 * rates, rtol=2e-3)


@pytest.mark.slow
def test_an_adaptive_rate_holds_the_kl_near_its_aim_and_resumes(tmp_path):
    keys = PPO | {"total_steps": 8192, "num_observers": 8}
    keys["algorithm"] = ADAPTIVE | {"rollout_steps": 32, "learning_rate": 1e-5, "desired_kl": 1e-4}
    run = jaxrl.fit(keys, run_dir=tmp_path / "a")
    assert 2e-5 < run.metrics["train/kl"].median() < 5e-4
    jaxrl.fit(keys, {"total_steps": 2048}, run_dir=tmp_path / "b")
    assert_identical(run, jaxrl.fit(keys, run_dir=tmp_path / "b", resume=True))
    for steps, schedule in ((9000, {"schedule": "constant", "desired_kl": 0.01}), (10_000, {})):
        more = {"total_steps": steps, "algorithm": schedule}
        rates = jaxrl.fit(keys, more, run_dir=run.path, resume=True).metrics["train/learning_rate"]
        assert (rates.iloc[-1] == pytest.approx(1e-5)) == bool(schedule)


class WithoutKL(jaxrl.PPO):
    def step_loss(self, params, steps):
        return {"loss": super().step_loss(params, steps)["loss"]}


@pytest.mark.parametrize(
    ("keys", "algorithm", "message"),
    [
        ({"algorithm": ADAPTIVE}, WithoutKL, "`descend` got none"),
        ({"algorithm": ADAPTIVE | {"epochs": 1, "minibatches": 1}}, None, "second minibatch"),
        ({"algorithm": ADAPTIVE | {"learning_rate": 0.1}}, None, "from 1e-5 to 1e-2"),
        ({"algorithm": ADAPTIVE | {"name": "sac"}}, None, "algorithm.schedule"),
        ({"algorithm": {"name": "ppo", "desired_kl": 0.1}}, None, "needs schedule: adaptive"),
        (
            {"algorithm": {"name": "reinforce"}, "network": {"critic_hidden": [4]}},
            None,
            "has no critic",
        ),
        ({"network": {"critic_hidden": [4], "shared": True}}, None, "shared torso has one size"),
    ],
)
def test_a_key_that_cannot_work_is_refused(keys, algorithm, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make(PPO | keys, env=InJax, algorithm=algorithm)

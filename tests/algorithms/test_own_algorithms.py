"""A user's own algorithm gets all that ours get, and its mistakes are named before compiling."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.loading import load_config
from jaxrl.drivers.driver import Executables
from jaxrl.support.components import UserObjects
from tests.algorithms.own import A2C, PenalisedPPO, Table
from tests.small_runs import PPO, SMALL, arrays, assert_close, assert_identical, exported

NAMED = "tests.algorithms.own:PenalisedPPO"
SEEN = np.random.default_rng(0).normal(size=(32, 4)).astype("f4")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_its_key_is_swept_in_one_program_logged_and_stored(capsys):
    grid = {"algorithm.kl_weight": [0, 50]}
    runs = jaxrl.sweep(PPO, seeds=[0, 1], grid=grid, algorithm=PenalisedPPO, run_dir="study")
    plain = jaxrl.fit(PPO, {"seed": 1})
    assert_close(runs[1], plain)
    assert [run.config.algorithm.kl_weight for run in runs] == [0, 0, 50, 50]
    assert runs[0].config.algorithm.rollout_steps == 16, "It keeps the config's settings."
    metrics = runs[3].metrics
    assert_allclose(metrics["train/penalty"], 50 * metrics["train/kl"], 1e-4)
    assert metrics["train/kl"].mean() < plain.metrics["train/kl"].mean() / 2
    assert main(["report", "study", "-o", "report"]) == 0
    assert "kl_weight=50" in capsys.readouterr().out


@pytest.mark.slow
def test_a2c_from_nothing_is_ppo_with_one_pass_on_any_devices():
    same = {"rollout_steps": 8, "epochs": 1, "minibatches": 1, "gae_lambda": 1, "entropy_weight": 0}
    same |= {"standardize_advantages": False, "max_grad_norm": None, "adam_epsilon": 1e-8}
    ppo = jaxrl.fit(PPO, {"algorithm": same})
    for devices in (1, 2):
        changes = {"algorithm.learning_rate": 0.01, "devices": devices}
        assert_close(jaxrl.fit(SMALL, changes, algorithm=A2C), ppo)


@pytest.mark.slow
def test_it_trains_in_gymnasiums_workers_and_evaluates():
    changes = {"env.id": "gymnasium:CartPole-v1", "evaluation.episodes": 3, "env.workers": 1}
    changes |= {"total_steps": 16_000, "algorithm.learning_rate": 0.01}
    run = jaxrl.fit(SMALL, changes, algorithm=A2C)
    assert run.summary["evaluation"]["final"] >= 100, "Random play gets about 22."
    assert run.evaluate(2).returns.tolist() == run.evaluate(2).lengths.tolist()


def test_one_with_its_own_network_and_state_resumes_exactly_and_exports():
    changes = {"algorithm": {"name": "tests.algorithms.own:Table", "rollout_steps": 16}}
    whole, _ = jaxrl.sweep(SMALL, changes, seeds=[0, 1])
    jaxrl.sweep(SMALL, changes | {"total_steps": 256}, seeds=[0, 1], run_dir="cut")
    resumed, _ = jaxrl.sweep(SMALL, changes, run_dir="cut", resume=True)
    assert_identical(whole, resumed)
    assert resumed.metrics["train/updates"].tolist() == list(range(1, 9))
    expected = (SEEN @ arrays(resumed)["params/weights"]).argmax(1)
    assert (jaxrl.load_run(resumed.path, algorithm=Table).policy(SEEN) == expected).all()
    assert (exported(resumed)({"observation": SEEN})["action"] == expected).all()


def test_the_command_trains_it_and_opening_the_run_imports_nothing_unasked(capsys):
    Path("mine.yaml").write_text(repr(PPO).replace("False", "false"))
    train = ["train", "--config", "mine.yaml", f"algorithm.name={NAMED}", "--run-dir", "run"]
    assert main([*train, "algorithm.kl_weight=1e-2"]) == 0
    run = jaxrl.load_run("run")
    assert run.config["algorithm"]["kl_weight"] == 0.01
    with pytest.raises(jaxrl.InputError, match=r"algorithm\.name.*allow_imports"):
        run.evaluate()
    assert main(["train", "--run-dir", "run", "--resume", "total_steps=1024"]) == 2
    assert main([*train, "--resume", "total_steps=1024", "algorithm.kl_weight=2"]) == 0
    assert "algorithm.kl_weight changes from 0.01 to 2.0" in capsys.readouterr().err
    assert len(jaxrl.load_run("run", allow_imports=True).policy(SEEN)) == len(SEEN)


def test_an_edited_class_of_the_same_name_trains_the_new_code():
    def train(constant):
        class Mine(jaxrl.Reinforce):
            def step_loss(self, params, steps):
                return super().step_loss(params, steps) | {"mark": constant}

        return jaxrl.fit(SMALL, {"total_steps": 1}, algorithm=Mine)

    runs = train(1), train(2)
    assert [run.metrics["train/mark"].item() for run in runs] == [1, 2]
    with pytest.raises(jaxrl.InputError, match=r"Mine, was passed in.*algorithm=\.\.\."):
        jaxrl.load_run(runs[0].path).policy(SEEN)


def test_another_family_of_algorithm_drops_the_configs_settings(capsys):
    config = load_config("pendulum", None, UserObjects(algorithm=A2C)).algorithm
    assert (config.gamma, config.rollout_steps, config.name) == (0.97, 8, "given:A2C")
    assert "rollout_steps=64" in capsys.readouterr().err
    assert load_config("cartpole", None, UserObjects(algorithm=jaxrl.PQN)).algorithm.name == "pqn"


def with_loss(change):
    class Mine(PenalisedPPO):
        def step_loss(self, params, steps):
            return change(self.config, super().step_loss(params, steps))

    return Mine


def with_keys(**keys):
    annotations = {key: type(value) for key, value in keys.items()}
    body = {"__annotations__": annotations, "__module__": __name__, **keys}
    config = type("Config", (jaxrl.PPO.Config,), body)
    return type("Mine", (jaxrl.PPO,), {"Config": config, "__module__": __name__})


def with_update(change):
    class Mine(jaxrl.PPO):
        def update(self, learner, rollout, key):
            return change(learner, rollout)

    return Mine


def branching(config, terms):
    weight = config.entropy_weight
    if config.kl_weight > 0:
        return terms | {"weight": weight}
    return terms


class Unrelated(jaxrl.PPO):
    class Config:
        kl_weight: float = 0.1


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (
            with_loss(lambda _, t: {"loss": t["loss"].mean()}),
            {},
            r"Mine.step_loss \(.*, line \d+\) must give one number for each step",
        ),
        (with_loss(lambda _, t: {"loss": t["loss"][None] + t["kl"][:, None]}), {}, r"\[32, 32\]"),
        (with_loss(lambda _, t: {"total": t["loss"]}), {}, "Mine.step_loss .* the term 'loss'"),
        (with_loss(lambda _, t: t["loss"]), {}, "returned no dict"),
        (with_loss(lambda _, t: t | {"learning_rate": 1}), {}, "jaxrl logs itself"),
        (
            with_loss(lambda _, t: t["lost"]),
            {},
            rf"Mine cannot be compiled: KeyError.*{re.escape(__file__)}",
        ),
        (with_loss(branching), {}, r"Mine uses algorithm.kl_weight as a Python value \(.*line \d+"),
        (with_keys(gamma="high"), {}, "Mine.Config.gamma clashes with jaxrl's own algorithm.gamma"),
        (with_keys(optimizer=0.1), {}, "Mine.Config.optimizer clashes"),
        (with_keys(name="mine"), {}, "Mine.Config.name clashes"),
        (with_keys(seed=1), {}, "Mine.Config.seed clashes"),
        (with_keys(gamma=0.9), {"algorithm.gamma": 2}, "algorithm.gamma: expected less than or"),
        (PenalisedPPO, {"algorithm.kl_weight": True}, "algorithm.kl_weight: expected a number"),
        (PenalisedPPO, {"algorithm.kl_weight": "inf"}, "algorithm.kl_weight: .*finite"),
        (PenalisedPPO, {"algorithm.kl_wieght": 1}, "Did you mean 'kl_weight'"),
        (Unrelated, {}, "Unrelated.Config must be a subclass of PPO.Config"),
        (with_update(lambda learner, _: learner), {}, "Mine.update must return the learner and"),
        (with_update(lambda learner, x: (learner, {"r": x.reward})), {}, "'r' has shape"),
        (with_update(lambda learner, _: (learner.replace(extra=jnp.ones(2)), {})), {}, "`start`"),
        (with_update(lambda _, rollout: rollout.rewards), {}, "no 'rewards'. It has .*reward"),
        (jaxrl.Algorithm, {}, "no `update`"),
        ("ppo", {}, "expected a subclass of jaxrl.Algorithm"),
    ],
)
def test_mistakes_are_named_before_compiling(algorithm, changes, message, monkeypatch):
    monkeypatch.setattr(Executables, "compile", lambda self: pytest.fail("It compiled."))
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.fit(PPO, changes, algorithm=algorithm, run_dir="run")
    assert not Path("run").exists()

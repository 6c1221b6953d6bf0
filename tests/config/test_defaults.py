"""What is left out is chosen from the task, alike from every entry point."""

import gymnasium
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.loading import load_config
from jaxrl.core.team import make_agent
from jaxrl.support.components import UserObjects
from tests.small_runs import arrays, assert_identical
from tests.tiny_envs import Gamble

QUICK = {"total_steps": 2048, "logging.sinks": [], "monitor.enabled": False}
QUICK |= {"evaluation.episodes": 0}
GAMBLE = "tests.tiny_envs:Gamble"


class Pixels(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, high=255):
        self.observation_space = gymnasium.spaces.Box(0, high, (3, 9, 9), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.full((3, 9, 9), 255, np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def chosen(keys, **objects):
    objects = UserObjects(**objects)
    return make_agent(load_config(keys, {}, objects), objects).config


def test_the_choices_suit_the_spaces():
    def summary(config):
        return config.network.kind, config.normalize.observations, config.algorithm.entropy_weight

    assert summary(chosen({"env.id": "Pendulum-v1"})) == ("mlp", True, 0)
    assert summary(chosen({"env.id": GAMBLE})) == ("mlp", False, 0.01)
    assert summary(chosen({}, env=Pixels)) == ("cnn", False, 0.01)
    # With no bound, nothing says what its units are.
    assert summary(chosen({"env.params.high": np.inf}, env=Pixels)) == ("cnn", True, 0.01)


def test_a_key_that_is_set_stays_and_the_others_fit_around_it():
    config = chosen({"num_observers": 3, "algorithm.rollout_steps": 5, "normalize.rewards": False})
    assert (config.algorithm.minibatches, config.normalize.rewards) == (1, False)
    assert chosen({"num_observers": 1}).algorithm.rollout_steps == 1024
    assert not chosen({"network.critic_hidden": [4]}, env=Pixels).network.shared


def test_a_default_in_a_users_class_stands():
    class Slow(jaxrl.PPO):
        class Config(jaxrl.PPO.Config):
            learning_rate: float = 3e-4

    ours, theirs = chosen({}).algorithm, chosen({}, algorithm=Slow).algorithm
    assert theirs.learning_rate == 3e-4 != ours.learning_rate
    assert theirs.schedule == ours.schedule == "linear"


@pytest.mark.parametrize("keys", [{"baseline": "value"}, {"rollout_steps": None}])
def test_a_config_that_relied_on_reinforce_is_told_so(keys):
    with pytest.raises(jaxrl.InputError, match=r"Add algorithm\.name=reinforce"):
        load_config({"algorithm": keys})
    with pytest.raises(jaxrl.InputError) as refusal:
        load_config({"algorithm": keys | {"name": "ppo"}})
    assert "used to be" not in str(refusal.value)


def test_with_no_config_it_needs_a_task():
    with pytest.raises(jaxrl.InputError, match="Say what to train"):
        jaxrl.fit()


@pytest.mark.slow
def test_every_entry_point_gives_the_same_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = jaxrl.fit(None, QUICK, env=Gamble)
    assert first.path.name == "Gamble-001" and first.config.algorithm.name == "ppo"

    words = [f"{key}={value}" for key, value in QUICK.items()]
    (tmp_path / "my.yaml").write_text(f"env: {{id: '{GAMBLE}'}}")
    assert main(["train", f"env.id={GAMBLE}", *words, "--run-dir", "command"]) == 0
    assert main(["train", "--config", "my.yaml", *words, "--run-dir", "file"]) == 0
    (swept,) = jaxrl.sweep(None, QUICK, env=Gamble, run_dir="study")
    again = jaxrl.fit(tmp_path / "file" / "config.yaml")
    for run in (jaxrl.load_run("command"), jaxrl.load_run("file"), swept, again):
        assert_identical(first, run)

    trainer = jaxrl.make(None, QUICK, env=Gamble)
    state, _ = trainer.step(trainer.step(trainer.init(0))[0])
    kernel = trainer.params(state)["policy_head"]["kernel"]
    np.testing.assert_allclose(kernel, arrays(first)["params/policy_head/kernel"], atol=1e-4)


@pytest.mark.slow
def test_a_stored_run_keeps_the_values_that_it_was_trained_with(tmp_path):
    earlier = {"algorithm.name": "reinforce", "algorithm.schedule": "constant"}
    earlier |= {"network.activation": "tanh", "network.layer_norm": None}
    earlier |= {"normalize.rewards": False, "algorithm.learning_rate": 1e-3}
    keys = QUICK | {"env.id": GAMBLE, "total_steps": 400}
    whole = jaxrl.fit(keys | earlier, run_dir=tmp_path / "whole")
    jaxrl.fit(keys | earlier | {"total_steps": 200}, run_dir=tmp_path / "a")
    assert_identical(whole, jaxrl.fit(keys, run_dir=tmp_path / "a", resume=True))

    heir = jaxrl.fit(keys | {"init_from": whole.path}, run_dir=tmp_path / "heir").config
    assert (heir.algorithm.name, heir.network) == ("ppo", whole.config.network)


@pytest.mark.slow
def test_a_study_stores_what_was_chosen(tmp_path):
    words = [f"{key}={value}" for key, value in QUICK.items()]
    place = ["--run-dir", str(tmp_path), "--resume"]
    assert main(["sweep", "env.id=Catch-bsuite", *words, "--seeds", "0", *place]) == 0
    assert main(["sweep", "--seeds", "1", *place]) == 0
    first, second = (jaxrl.load_run(tmp_path / f"seed-{seed}").config for seed in (0, 1))
    assert first.normalize.rewards and first == second.model_copy(update={"seed": 0})


@pytest.mark.parametrize("name", ["reinforce", "pqn", "dqn", "sac", "td3"])
def test_an_algorithm_that_is_named_later_gets_none_of_ppos_values(name):
    keys = {"env.id": "Pendulum-v1", "algorithm.gamma": 0.9}
    at_once = load_config(keys, {"algorithm.name": name})
    later = load_config(load_config(load_config(keys)), {"algorithm.name": name})
    assert (later, later.left_out, later.algorithm.gamma) == (at_once, at_once.left_out, 0.9)

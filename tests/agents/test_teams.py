"""Agents that act at once: what each learns from, who shares, and what is handed over."""

import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import jaxrl
from tests.agents.envs import ParallelRelay, Relay, Unlike
from tests.small_runs import PPO, SMALL, arrays, assert_identical, exported

pytestmark = pytest.mark.slow


class Showing(jaxrl.Algorithm):
    """Logs what the second observer's agents get for their first steps, beside a critic of 5."""

    def setup(self):
        super().setup()
        self.request_info("tip")

    def update(self, learner, rollout, key):
        returns = jaxrl.discounted_returns(
            rollout.reward, rollout.terminated | rollout.truncated, 0.9
        )
        steps = self.advantages(
            rollout, lambda x: jnp.full(len(self.encode(x.observation)), 5.0), lam=0.0
        )
        shown = {"return": returns, "target": steps.target, "tip": rollout.info["tip"]}
        shown["others"] = self.mean_of_others(returns)
        agents = self.num_observers // 4
        metrics = {
            f"{x}_{n}": own[0, agents + n] for x, own in shown.items() for n in range(agents)
        }
        return learner, metrics | {"steps": rollout.valid.sum()}


def shown(run, name):
    return run.metrics.filter(like=f"train/{name}_").iloc[0].tolist()


@pytest.mark.parametrize("ticks", [None, 3])
def test_each_agent_has_its_own_returns_and_an_episode_their_mean(tmp_path, ticks):
    keys = {"algorithm": {"gamma": 0.9, "rollout_steps": ticks}, "total_steps": 24}
    keys |= {"evaluation": {"episodes": 2, "gif": True}}
    steps, episodes = [], []
    callbacks = {"on_step": steps.append, "on_episode": episodes.append}
    run = jaxrl.fit(SMALL, keys, env=Relay, algorithm=Showing, run_dir=tmp_path, **callbacks)
    assert_allclose([shown(run, "return"), shown(run, "others")], [[1.9, 9, 8.1]] * 2, 1e-5)
    assert_allclose([shown(run, "target"), shown(run, "tip")], [[5.5, 4.5, 8.1], [0, 1, 2]], 1e-5)
    assert run.metrics["train/steps"][0] == 4 * 7
    assert run.summary["steps"] == run.episodes["length"].sum() == len(steps) == 24
    assert_allclose([*run.episodes["return"], run.summary["evaluation"]["final"]], 22 / 3, 1e-5)
    each = dict(zip(Relay.agents, [2, 10, 10], strict=True))
    assert episodes[0].returns == each and not episodes[0].info_sum
    last = run.metrics.iloc[-1]
    for agent, total in each.items():
        assert (run.episodes[f"return/{agent}"] == total).all()
        assert last[f"episode/return/{agent}_mean"] == last[f"eval/return/{agent}_mean"] == total
    second = steps[4]
    assert list(second.acts.values()) == [True, True, False] and second.info["tip"]["runner_2"] == 2
    assert not any("reward" in name for name in (*second.info, *episodes[0].info))
    assert list(second.rewards.values()) == [1, 10, 0] and second.action.keys() == each.keys()
    assert second.observation["runner_1"].tolist() == [0, 1, 0, 1]
    assert second.log_prob["runner_0"] == pytest.approx(np.log(1 / 3), abs=0.05)
    assert len(list(run.path.rglob("*.gif"))) == 1


def test_agents_of_pettingzoo_may_join_late_and_be_cut_off(tmp_path):
    keys = {"algorithm": {"gamma": 0.9, "rollout_steps": 3}, "total_steps": 24, "env.workers": 0}
    keys |= {"agents": {"shaping": "tip", "shaping_steps": 24}, "evaluation.gif": True}
    run = jaxrl.fit(SMALL, keys, env=ParallelRelay, algorithm=Showing, run_dir=tmp_path)
    assert_allclose(shown(run, "return"), [1.9, 9 + 2.71, 2, 7 + 3], 1e-5)
    assert_allclose(shown(run, "target"), [5.5, 5.5, 2 + 4.5, 7 + 3], 1e-5)
    assert run.metrics["train/return_3"].iloc[-1] == 7 + 3 / 2
    assert run.episodes.filter(like="return").iloc[0].tolist() == [19 / 4, 2, 10, 0, 7]
    assert run.episodes["terminated"].all() and len(list(run.path.rglob("*.gif"))) == 1


def test_an_entry_that_random_play_shows_for_one_agent_is_kept_for_all(tmp_path):
    class Sparse(ParallelRelay):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            infos["runner_1"] |= {"bonus": 2.0, "costs": {"fuel": 1}}
            return *outcome, infos

    keys = {"total_steps": 24, "env.workers": 0, "agents.shaping": "bonus"}
    keys |= {"logging.info_sum": ["bonus/*", "costs/fuel"], "logging.info": ["tip"]}
    row = jaxrl.fit(PPO, keys, env=Sparse, run_dir=tmp_path / "a").episodes.iloc[0]
    assert row.filter(like="info_sum/").tolist() == [0, 6, 0, 0, 0, 3, 0, 0]
    assert row["info/tip/runner_3"] == 3
    with pytest.raises(jaxrl.InputError, match=r"no 'bonsu'\. Did you mean 'bonus'"):
        jaxrl.fit(PPO, keys | {"agents.shaping": "bonsu"}, env=Sparse, run_dir=tmp_path / "b")


def test_reinforce_teaches_agents_that_share_a_policy_each_its_own_action(tmp_path):
    keys = {"algorithm.learning_rate": 0.03, "total_steps": 4000}
    run = jaxrl.fit(SMALL, keys | {"env.params.bonus": 20}, env=Relay, run_dir=tmp_path)
    first = jax.device_get(Relay().reset(None)[0])
    assert run.policy(first) == {agent: index for index, agent in enumerate(Relay.agents)}
    assert run.policy(first["runner_2"]) == copy.deepcopy(run.policy)["runner_0"](np.eye(4)[2]) == 2
    ruled = run.evaluate(2, policy=lambda seen, agent: int(agent == "runner_1"))
    assert [x.mean() for x in ruled.agent_returns.values()] == [62, 70, 10]
    with pytest.raises(jaxrl.InputError, match="no agent 'runner_3'"):
        run.policy({"runner_3": first["runner_0"]})


MEMORY = PPO | {"network": {"kind": "gru", "hidden": [8], "memory": 8, "dropout": 0.01}}
MEMORY |= {"total_steps": 6400, "normalize": {"observations": True, "rewards": True}}


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    return jaxrl.fit(MEMORY, env=Unlike, run_dir=tmp_path_factory.mktemp("unlike"))


def test_unlike_agents_each_learn_a_policy_that_runs_and_exports_alone(unlike, tmp_path):
    assert unlike.config.encoding.policies == ("caller", "mover", "mover")
    assert {"train/caller/entropy", "train/mover/entropy", "train/entropy"} < set(unlike.metrics)
    assert unlike.episodes["truncated"].all() and (unlike.episodes["length"] == 4).all()
    # Each critic reads its own 2 or 4 numbers, and then all 10.
    kernels = {x: y.shape[0] for x, y in arrays(unlike, "params").items() if "Dense_0/kernel" in x}
    assert list(kernels.values()) == [2, 12, 4, 14]

    policy, seen = unlike.policy, jax.device_get(Unlike().see(1, jnp.zeros(3)))
    state, actions = policy.step(policy.initial_state(), seen, mask={"caller": [1, 1, 0]})
    assert_allclose([np.squeeze(actions[x]) for x in Unlike.agents], [1, 1, 3], atol=0.3)
    after, later = policy.step(state, {"mover_1": seen["mover_1"]})
    assert after["caller"] is state["caller"]

    unlike.export(tmp_path / "mover.onnx", agent="mover_1")
    session, memory = onnxruntime.InferenceSession(tmp_path / "mover.onnx"), np.zeros((1, 8), "f4")
    inputs = {f"observation.{name}": x[None] for name, x in seen["mover_1"].items()}
    for expected in (actions, later):
        action, memory = session.run(None, inputs | {"state": memory})
        assert_allclose(action[0], expected["mover_1"], atol=1e-5)
    with pytest.raises(jaxrl.InputError, match="name one of its agents"):
        unlike.export(tmp_path / "any.onnx")


def test_another_run_starts_from_every_policy(unlike, tmp_path):
    keys = {"init_from": unlike.path, "total_steps": 64, "algorithm.learning_rate": 0}
    heir = jaxrl.fit(MEMORY, keys, env=Unlike, run_dir=tmp_path / "heir")
    np.testing.assert_equal(arrays(heir, "params"), arrays(unlike, "params"))
    with pytest.raises(jaxrl.InputError, match=r"agents\.policies"):
        jaxrl.fit(
            MEMORY, keys | {"agents.policies": "separate"}, env=Unlike, run_dir=tmp_path / "b"
        )


def test_a_run_in_workers_resumes_exactly(tmp_path):
    keys = {"env.id": "tests.agents.envs:ParallelRelay", "env.workers": 1, "total_steps": 128}
    whole = jaxrl.fit(PPO, keys, run_dir=tmp_path / "whole")
    jaxrl.fit(PPO, keys | {"total_steps": 64}, run_dir=tmp_path / "parts")
    assert_identical(whole, jaxrl.fit(PPO, keys, run_dir=tmp_path / "parts", resume=True))
    inputs = {"observation": np.ones((1, 2), "f4"), "mask": np.array([[False, True, False]])}
    assert exported(whole)(inputs)["action"].tolist() == [1]


class Torso(nn.Module):
    """It is written for an array."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x)


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ({}, {"runner": 16}),
        ({"network.critic_inputs": ["observation"]}, {"runner": 4}),
        ({"agents.policies": "separate"}, dict.fromkeys(Relay.agents, 16)),
        ({"agents.policies": [["*_[02]"], "runner_1"]}, {"runner_0": 16, "runner_1": 16}),
    ],
)
def test_who_shares_and_what_the_critics_read(keys, sizes):
    trainer = jaxrl.make(PPO | {"network": {}}, keys, env=Relay, network=Torso())
    params = jax.eval_shape(lambda: trainer.params(trainer.init(0)))
    assert {
        x: own["value_torso"]["Dense_0"]["kernel"].shape[0] for x, own in params.items()
    } == sizes


@pytest.mark.parametrize(
    ("env", "keys", "words"),
    [
        (Unlike, {"agents.policies": "shared"}, "caller and mover_0 cannot share"),
        (Unlike, {"agents.policies": [["mover_*"]]}, "caller is in none"),
        (Unlike, {"agents.policies": [["*"], ["caller"]]}, "caller is in two"),
        (Unlike, {"agents.policies": [["calller"]]}, "Did you mean"),
        (Relay, {"algorithm.name": "dqn"}, "Use ppo, reinforce or pqn"),
        (Relay, {"agents.shaping": "tips"}, "agents.shaping: .* no 'tips'"),
        (Relay, {"agents.shaping_steps": 5}, "shaping_steps has no effect"),
        (Relay, {"agents.earlier_share": 0.5}, "no turn-based game"),
        (Relay, {"evaluation.opponent": "random"}, "no turn-based game"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, keys, words):
    with pytest.raises(jaxrl.InputError, match=words):
        jaxrl.make(PPO, keys, env=env)

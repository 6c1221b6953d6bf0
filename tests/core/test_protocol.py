"""What the protocol allows a suite: an agent axis, agents that wait, and params by observer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.actions import Discrete
from jaxrl.envs.protocol import JaxEnvironment, TimeStep
from jaxrl.envs.registry import make_env
from jaxrl.envs.spaces import Field, Spaces, View
from tests.small_runs import SMALL

# [tick, agent]. The third agent acts only once, and is paid at the end all the same.
PAY = np.array([[1, 0, 0], [1, 10, 0], [0, 0, 10]], "f4")


class Team(JaxEnvironment):
    """Each agent sees which one it is. With `bonus`, it earns that for the action of its index."""

    spaces = Spaces(Field((3,), np.dtype("f4")), Discrete(3), agents=("a", "b", "c"))
    encoding, limit = EncodingConfig(privileged=(), carried=()), 3

    def __init__(self, bonus):
        self.bonus, self.traced_params, self.info_shapes, self.warnings = bonus, {}, {}, []

    def see(self, time):
        acts = (time[:, None] == 0) | (jnp.arange(3) < 2)[None]
        return View(jnp.broadcast_to(jnp.eye(3), (len(time), 3, 3)), None, acts)

    def reset(self, keys, traced):
        time = jnp.zeros(len(keys), jnp.int32)
        return time, self.see(time)

    def step(self, keys, time, action, length, traced):
        is_right = (action == jnp.arange(3)[None]) & self.see(time).acts
        reward, ended = jnp.asarray(PAY)[time] + self.bonus * is_right, time == 2
        return TimeStep(time + 1, self.see(time + 1), reward, ended, jnp.zeros_like(ended), {})

    def random_observations(self):
        yield np.eye(3)


@pytest.fixture
def train(monkeypatch, tmp_path):
    def train(bonus, keys, **more):
        monkeypatch.setattr("jaxrl.envs.task.make_env", lambda *_: Team(bonus))
        return jaxrl.fit(SMALL, keys, env=Team, run_dir=tmp_path, **more)

    return train


@pytest.mark.parametrize("ticks", [None, 6])
def test_each_agent_has_its_own_returns_and_an_episode_their_mean(train, ticks):
    class Showing(jaxrl.Algorithm):
        def update(self, learner, rollout, key):
            done = rollout.terminated | rollout.truncated
            returns = jaxrl.discounted_returns(rollout.reward, done, 0.9)
            steps = self.advantages(rollout, lambda x: jnp.full(len(x.observation), 5.0), lam=0.0)
            metrics = {f"return_{n}": returns[0, 3 + n] for n in range(3)}
            metrics |= {f"target_{n}": steps.target[0, 3 + n] for n in range(3)}
            return learner, metrics | {"valid": rollout.valid.mean()}

    keys = {"algorithm": {"gamma": 0.9, "rollout_steps": ticks}, "total_steps": 24}
    run = train(0, keys | {"evaluation.episodes": 2}, algorithm=Showing)
    found = run.metrics.iloc[0]
    assert_allclose([found[f"train/return_{n}"] for n in range(3)], [1.9, 9, 8.1], 1e-5)
    # An agent that waits has no value there to bootstrap from.
    assert_allclose([found[f"train/target_{n}"] for n in range(3)], [5.5, 4.5, 8.1], 1e-5)
    assert found["train/valid"] == pytest.approx(7 / 9)
    assert run.summary["steps"] == run.episodes["length"].sum() == 24
    assert_allclose([*run.episodes["return"], run.summary["evaluation"]["final"]], 22 / 3, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "reinforce"])
def test_agents_that_share_a_policy_each_learn_their_own_action(train, name):
    keys = {"algorithm": {"name": name, "learning_rate": 0.03}, "total_steps": 8000}
    assert train(20, keys).policy(np.eye(3)).tolist() == [0, 1, 2]


def test_each_observer_may_have_its_own_params():
    env = make_env(EnvConfig(id="Pendulum-v1", params={"g": 5.0}))
    keys, gravity = jnp.stack([jax.random.key(0)] * 2), np.array([0, 8], "f4")
    state, _ = env.reset(keys, {"g": gravity})
    step = env.step(keys, state, np.zeros((2, 1), "f4"), np.ones(2, "i4"), {"g": gravity})
    gained = 1.5 * gravity * np.sin(state.theta) * 0.05
    assert_allclose(step.state.theta_dot - state.theta_dot, gained, atol=1e-6)

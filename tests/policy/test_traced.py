"""A policy under `jit` and `vmap`, and inside another run's environment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from tests.small_runs import PPO
from tests.tiny_envs import Fork, Params, Tiny

SEEN = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxrl.fit(PPO, {"normalize.observations": True}, run_dir=tmp_path_factory.mktemp("run"))


def test_it_acts_as_it_does_outside(run):
    expected = run.policy(SEEN).tolist()
    assert len(set(expected)) == 2
    for policy in (jax.jit(run.policy), jax.vmap(run.policy), jax.jit(jax.vmap(run.policy))):
        assert policy(SEEN).tolist() == expected
    assert jax.jit(run.policy)(SEEN[0]) == expected[0]


def test_it_may_first_be_loaded_while_tracing(run):
    opened = jaxrl.load_run(run.path)
    assert jax.jit(lambda seen: opened.policy(seen))(SEEN).tolist() == run.policy(SEEN).tolist()
    assert opened.policy(SEEN).tolist() == run.policy(SEEN).tolist()


def test_one_that_samples_draws_from_its_key_and_needs_one(run):
    policy = run.policy_at("last", {"evaluation.greedy": False})
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = jax.jit(jax.vmap(lambda key: policy(SEEN[0], key=key)))(keys)
    outside = policy(np.tile(SEEN[0], (2000, 1)))
    assert 0 < drawn.mean() < 1 and drawn.mean() == pytest.approx(outside.mean(), abs=0.05)
    assert policy(SEEN[0], key=keys[5]) == drawn[5]
    for function in (policy, lambda _: policy(SEEN)):
        with pytest.raises(jaxrl.InputError, match="key="):
            jax.jit(function)(SEEN)


@pytest.mark.slow
def test_masks_memory_and_bounds_hold_under_jit(tmp_path):
    masked = jaxrl.fit(PPO, env=Fork, run_dir=tmp_path / "a").policy
    seen = {"place": np.eye(2, dtype="f4")[[0, 1, 0]], "action_mask": np.eye(3, dtype=bool)}
    assert jax.jit(jax.vmap(masked))(seen).tolist() == [0, 1, 2]

    changes = {"env.id": "Pendulum-v1", "network.kind": "gru"}
    policy = jaxrl.fit(PPO, changes, run_dir=tmp_path / "b").policy
    ticks, state = SEEN[:, :3].reshape(8, 8, 3), policy.initial_state(8)
    scanned = jax.lax.scan(policy.step, state, ticks)[1]
    for seen, actions in zip(ticks, scanned, strict=True):
        state, expected = policy.step(state, seen)
        assert_allclose(actions, expected, atol=1e-5)


class Mimic(Tiny):
    """It pays for choosing what the other run's policy chooses."""

    def __init__(self, other):
        super().__init__()
        self.other = other

    @property
    def default_params(self):
        return Params(1)

    def start(self, key):
        return jax.random.randint(key, (), 0, 8)

    def see(self, state, params):
        return jax.nn.one_hot(state.place, 8)

    def move(self, key, state, action, params):
        return state.place, 1.0 * (action == self.other(jnp.asarray(SEEN)[state.place])), True


@pytest.mark.slow
def test_it_acts_inside_another_runs_environment(run, tmp_path):
    pupil = jaxrl.fit(PPO, {"total_steps": 4096}, env=Mimic(run.policy), run_dir=tmp_path / "a")
    assert pupil.policy(np.eye(8)).tolist() == run.policy(SEEN[:8]).tolist()
    # Runs against different policies are not runs of one task.
    again, other = (
        jaxrl.fit(PPO, {"total_steps": 1}, env=Mimic(policy), run_dir=tmp_path / name).summary
        for name, policy in {
            "b": jaxrl.load_run(run.path).policy,
            "c": jaxrl.fit(PPO, {"seed": 1}, run_dir=tmp_path / "d").policy,
        }.items()
    )
    assert again["code"]["env"] == pupil.summary["code"]["env"] != other["code"]["env"]

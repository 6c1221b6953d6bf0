"""`jaxrl.make` under the user's own transformations, against `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import jaxrl
from tests.algorithms.own import PenalisedPPO
from tests.small_runs import PPO, SMALL

SEEN = np.random.default_rng(0).normal(size=(32, 4)).astype("f4")
CONFIGS = {
    "reinforce": SMALL
    | {"algorithm": {"name": "reinforce", "learning_rate": 0.05}, "total_steps": 300},
    "ppo": PPO | {"normalize": {"observations": True, "rewards": True}},
    "pqn": SMALL | {"algorithm": {"name": "pqn", "rollout_steps": 16, "schedule": "linear"}},
}


def train(trainer, updates, seed, overrides=None):
    state = trainer.init(seed, overrides)
    return jax.lax.scan(lambda state, _: trainer.step(state), state, length=updates)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_vmapped_seeds_give_the_metrics_and_actions_of_a_study(name, tmp_path, monkeypatch):
    runs = jaxrl.sweep(CONFIGS[name], seeds=[3, 4], run_dir=tmp_path / "study")
    monkeypatch.chdir(tmp_path)
    trainer, updates = jaxrl.make(CONFIGS[name]), runs[1].summary["updates"]
    states, metrics = jax.jit(jax.vmap(lambda seed: train(trainer, updates, seed)))(
        jnp.array([3, 4])
    )
    logged = runs[1].metrics.drop(columns=["time", "speed/steps_per_second"])
    assert not metrics.pop("episode/blow_ups").any()
    assert set(metrics) == set(logged)
    for key, column in logged.items():
        assert_allclose(metrics[key][1], column, rtol=2e-3, atol=1e-4, err_msg=key)
    actions = jax.vmap(trainer.act, (0, None))(states, SEEN)
    assert (actions[1] == runs[1].policy(SEEN)).all()
    assert trainer.params(states)["policy_head"]["kernel"].shape == (2, 8, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["study"]


@pytest.mark.slow
def test_traced_keys_are_spread_by_the_users_shard_map():
    trainer = jaxrl.make(PPO, {"env.params.gravity": 9.8}, algorithm=PenalisedPPO)

    def one(weight):
        state, metrics = train(
            trainer, 3, 0, {"algorithm.kl_weight": weight, "env.params.gravity": 5}
        )
        return metrics["train/penalty"] / metrics["train/kl"], trainer.act(state, SEEN)

    weights, rows = jnp.array([0.5, 2.0]), PartitionSpec("runs")
    mesh = jax.sharding.Mesh(jax.devices(), ("runs",))
    spread = jax.shard_map(jax.vmap(one), mesh=mesh, in_specs=rows, out_specs=rows)
    ratios, actions = jax.jit(spread)(weights)
    assert_allclose(ratios, [[0.5] * 3, [2] * 3], 1e-3)
    assert (np.asarray(actions)[1] == jax.jit(one)(weights[1])[1]).all()


@pytest.mark.slow
def test_it_trains_past_the_budget_and_reports_nan_where_no_episode_ended():
    changes = {"total_steps": 1, "stop_at_return": 0, "algorithm.rollout_steps": 2}
    trainer = jaxrl.make(PPO, changes | {"network": {"kind": "gru", "memory": 3}})
    first, metrics = trainer.step(trainer.init(0))
    assert metrics["episode/count"] == 0 and np.isnan(metrics["episode/return_mean"])
    second, metrics = trainer.step(first)
    assert (metrics["step"], metrics["update"]) == (16, 2)
    assert (ravel_pytree(trainer.params(first))[0] != ravel_pytree(trainer.params(second))[0]).any()
    with pytest.raises(jaxrl.InputError, match="initial_memory"):
        trainer.act(second, SEEN)
    memory, actions = trainer.act(second, SEEN, memory=trainer.initial_memory(len(SEEN)))
    assert memory["policy"].any() and actions.shape == (len(SEEN),)


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_hessian_vector_products_work_on_our_networks(kind, tmp_path):
    class Curvature(jaxrl.Reinforce):
        def update(self, learner, rollout, key):
            flat, unflatten = ravel_pytree(learner.params)
            steps = jax.tree.map(lambda column: column[0], rollout)
            way = jax.random.normal(key, flat.shape) / len(flat) ** 0.5

            def loss(flat):
                return (self.network.apply(unflatten(flat), steps).policy.logits ** 2).sum()

            slope = jax.grad(loss)
            exact = jax.jvp(slope, (flat,), (way,))[1]
            nearly = (slope(flat + 1e-3 * way) - slope(flat - 1e-3 * way)) / 2e-3
            return learner, {"error": jnp.linalg.norm(exact - nearly) / jnp.linalg.norm(exact)}

    changes = {"env": {"id": "Catch-bsuite", "time_limit": 2}, "network.kind": kind}
    trainer = jaxrl.make(SMALL, changes, algorithm=Curvature)
    assert trainer.step(trainer.init(0))[1]["train/error"] < 1e-2


@pytest.mark.parametrize(
    ("seed", "overrides", "message"),
    [
        (0, {"algorithm.epochs": 2}, "algorithm.epochs cannot be set here"),
        (0, {"algorithm.gamma": 2}, "algorithm.gamma: expected less than"),
        (0, {"algorithm.gamma": np.ones(2)}, "use jax.vmap"),
        (-1, None, "seed: expected greater"),
        (0.5, None, "seed: expected a whole number"),
    ],
)
def test_bad_input_to_init(seed, overrides, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make(PPO).init(seed, overrides)


def test_a_python_environment_is_refused():
    with pytest.raises(jaxrl.InputError, match="not a pure function"):
        jaxrl.make(PPO, {"env.id": "gymnasium:CartPole-v1"})

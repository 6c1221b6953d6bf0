"""A user's torso, optimiser or algorithm does what it plainly says, or is refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from flax import nnx

import jaxrl
from jaxrl.cli.main import main

PPO = {"num_observers": 4, "algorithm": {"name": "ppo", "rollout_steps": 8, "epochs": 1}}


def flat(trainer, state):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(trainer.params(state))])


def after_an_update(config=PPO, **given):
    trainer = jaxrl.make(config, **given)
    return flat(trainer, trainer.step(trainer.init(0))[0])


def torso(layers):
    class Torso(nn.Module):
        @nn.compact
        def __call__(self, observations):
            return layers(nn.Dense(8)(observations))

    return Torso


@pytest.mark.parametrize(
    "layers",
    [
        lambda x: jax.nn.standardize(x, axis=0),
        lambda x: x + nn.Dense(8, kernel_init=nn.initializers.zeros)(x - x.mean(0, keepdims=True)),
        lambda x: nn.MultiHeadDotProductAttention(2)(x),
        lambda x: x / jnp.abs(x).max(),
        lambda x: x + jnp.arange(len(x))[:, None],
    ],
)
def test_rows_that_mix_are_refused(layers):
    with pytest.raises(jaxrl.InputError, match="depend on the other rows"):
        jaxrl.make(PPO, network=torso(layers))


def test_rows_that_keep_apart_are_not():
    def layers(x):
        return nn.LayerNorm()(nn.MultiHeadDotProductAttention(2)(x.reshape(len(x), 2, 4)))

    assert np.isfinite(after_an_update(network=torso(layers))).all()


class Trains(nn.Module):
    rate: float = 0.5

    @nn.compact
    def __call__(self, observations, train=False):
        return nn.Dropout(self.rate, deterministic=not train)(nn.Dense(8)(observations))


class IsTraining(nn.Module):
    @nn.compact
    def __call__(self, observations, is_training=False):
        return nn.Dropout(0.5, deterministic=not is_training)(nn.Dense(8)(observations))


class Deterministic(nn.Module):
    @nn.compact
    def __call__(self, observations, deterministic):
        return nn.Dropout(0.5)(nn.Dense(8)(observations), deterministic=deterministic)


@pytest.mark.slow
def test_each_usual_switch_turns_dropout_on_and_dropout_with_none_is_refused():
    expected = after_an_update(network=Trains)
    assert not np.array_equal(expected, after_an_update(network=Trains(0.0)))
    for module in (IsTraining, Deterministic):
        np.testing.assert_array_equal(after_an_update(network=module), expected)
    with pytest.raises(jaxrl.InputError, match=r"Dropout_0 never drops anything.*train"):
        jaxrl.make(PPO, network=torso(lambda x: nn.Dropout(0.5, deterministic=True)(x)))


class Modern(nnx.Module):
    def __init__(self, rngs, rate=0.5):
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)])
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, observations):
        return self.layers[1](self.dropout(nnx.relu(self.layers[0](observations))))


@pytest.mark.slow
def test_an_nnx_instance_starts_from_its_weights_and_drops_only_in_training():
    module = Modern(nnx.Rngs(0))
    trainer, seen = jaxrl.make(PPO, network=module), np.random.default_rng(0).normal(size=(50, 4))
    head = trainer.params(state := trainer.init(0))["policy_head"]
    module.eval()
    expected = (module(seen) @ head["kernel"] + head["bias"][None]).argmax(axis=1)
    np.testing.assert_array_equal(trainer.act(state, seen), expected)
    dropped = flat(trainer, trainer.step(state)[0])
    assert not np.array_equal(dropped, after_an_update(network=Modern(nnx.Rngs(0), 0.0)))


@pytest.mark.slow
def test_an_nnx_class_is_stored_resumed_and_exported(tmp_path):
    config = PPO | {"network.kind": f"{__name__}:Modern", "logging.sinks": []}
    for steps in (32, 64):
        keys = {"total_steps": steps, "evaluation.episodes": 0, "algorithm.learning_rate": 3e-4}
        keys |= {"normalize": {"observations": False, "rewards": False}}
        run = jaxrl.fit(config, keys, run_dir=tmp_path / "run", resume=True)
    file = str(tmp_path / "policy.onnx")
    assert main(["export", str(run.path), "--allow-imports", "-o", file]) == 0
    seen = np.random.default_rng(0).normal(size=(50, 4)).astype("f4")
    (actions,) = onnxruntime.InferenceSession(file).run(None, {"observation": seen})
    assert len(set(actions)) == 2 and (actions == run.policy(seen)).all()


def test_an_nnx_module_that_keeps_statistics_is_refused():
    module = nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxrl.InputError, match="only parameters are trained"):
        jaxrl.make(PPO, network=module)


def test_a_torso_with_unseeded_constants_is_refused():
    class Fourier(nnx.Module):
        def __init__(self, rngs):
            self.waves = jnp.asarray(np.random.default_rng().normal(size=(4, 8)))

        def __call__(self, observations):
            return jnp.sin(observations @ self.waves)

    with pytest.raises(jaxrl.InputError, match="another waves each time"):
        jaxrl.make(PPO, network=Fourier)
    with pytest.raises(jaxrl.InputError, match="something else each time"):
        jaxrl.make(PPO, network=torso(lambda x: x * np.random.default_rng().normal(size=(1, 8))))


def test_an_injected_rate_follows_the_schedule():
    def trained(optimizer):
        keys = {"total_steps": 128, "algorithm.schedule": "linear", "algorithm.learning_rate": 0.1}
        trainer = jaxrl.make(PPO, keys, optimizer=optimizer)
        state = trainer.init(0)
        for _ in range(3):
            state, _ = trainer.step(state)
        return flat(trainer, state)

    def injected(rate):
        return optax.chain(optax.identity(), optax.inject_hyperparams(optax.sgd)(rate))

    np.testing.assert_allclose(trained(injected), trained(optax.sgd), atol=1e-6)


def test_a_rate_that_the_optimiser_ignores_is_neither_logged_nor_accepted():
    trainer = jaxrl.make(PPO, optimizer=lambda _: optax.adam(1e-3))
    assert "train/learning_rate" not in jax.eval_shape(trainer.step, trainer.init(0))[1]
    with pytest.raises(jaxrl.InputError, match="learning_rate has no effect: the optimiser"):
        jaxrl.make(PPO, {"algorithm.learning_rate": 0.1}, optimizer=lambda _: optax.adam(1e-3))
    with pytest.raises(jaxrl.InputError, match="optimizer=sgd has no effect"):
        jaxrl.make(PPO, {"algorithm.optimizer": "sgd"}, optimizer=optax.adam)


def test_heads_may_come_in_any_order_and_any_sampler_takes_the_key():
    class Mine(jaxrl.PPO):
        def setup(self):
            super().setup()
            self.network = self.make_network(value=(), policy=self.actions)

        def update(self, learner, rollout, key):
            learner, metrics = super().update(learner, rollout, key)
            return learner, metrics | {"count": jax.random.poisson(key, 3.0, (4000,)).mean()}

    trainer = jaxrl.make(PPO, algorithm=Mine)
    assert trainer.step(trainer.init(0))[1]["train/count"] == pytest.approx(3, abs=0.15)

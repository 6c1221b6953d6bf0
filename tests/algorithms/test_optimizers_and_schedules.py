"""Any Optax optimiser, annealed keys and `target_kl`, through whole runs."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.algorithms.parts.optimizer import Optimizer, OwnOptimizer
from jaxrl.config.loading import load_config
from jaxrl.numerics.packing import pack
from jaxrl.support.components import Component
from tests.small_runs import PPO, arrays, assert_close, assert_identical


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decay_the_critics_matrices(rate):
    def mask(params):
        return {
            name: jax.tree.map(lambda x, name=name: name == "value_torso" and x.ndim == 2, part)
            for name, part in params.items()
        }

    return optax.adamw(rate, weight_decay=20.0, mask=mask)


def decayed(direction):
    return optax.chain(direction, optax.add_decayed_weights(0.3), optax.scale(-0.05))


@pytest.mark.parametrize(
    ("keys", "given", "reference"),
    [
        ({"optimizer": "adamw", "weight_decay": 0.3}, None, optax.adamw(0.05, weight_decay=0.3)),
        ({"optimizer": "SGD"}, None, optax.sgd(0.05)),
        ({"optimizer": "sgd", "weight_decay": 0.3}, None, decayed(optax.identity())),
        ({"optimizer": "rmsprop"}, None, optax.rmsprop(0.05)),
        ({"optimizer": "optax.contrib:muon"}, None, optax.contrib.muon(0.05)),
        ({"optimizer": "given:f"}, decay_the_critics_matrices, decay_the_critics_matrices(0.05)),
    ],
)
def test_steps_are_optaxs_on_the_plain_tree(keys, given, reference):
    keys = keys | {"name": "reinforce", "learning_rate": 0.1, "schedule": "linear"}
    config = load_config({"algorithm": keys}).algorithm
    ours = Optimizer(
        config, OwnOptimizer(Component("optimizer", config.optimizer, given).object), 0.5
    )
    random = np.random.default_rng(0)

    def draw():
        layer = {"kernel": (3, 4), "bias": (4,)}
        return {
            name: {key: random.normal(size=shape).astype("f4") for key, shape in layer.items()}
            for name in ("policy_torso", "value_torso")
        }

    params = draw()
    learner, state = ours.new_learner(pack(params)), reference.init(params)
    for gradient in (draw(), draw(), draw()):
        learner, _ = jax.jit(ours.descend)(learner, gradient)
        change, state = jax.jit(reference.update)(gradient, state, params)
        params = optax.apply_updates(params, change)
    jax.tree.map(lambda *both: assert_allclose(*both, 1e-4, 1e-5), learner.params, params)


@pytest.mark.parametrize("optimizer", [decay_the_critics_matrices, optax.contrib.muon])
@pytest.mark.slow
def test_the_rate_is_swept_and_scheduled_and_a_run_resumes_exactly(optimizer):
    def stop(episode):
        if episode.step > 100:
            raise KeyboardInterrupt

    changes, grid = {"algorithm.schedule": "linear"}, {"algorithm.learning_rate": [0, 0.01]}
    changes |= {"checkpoint.every_steps": 128}
    still, whole = jaxrl.sweep(
        PPO, changes, grid=grid, optimizer=optimizer, on_episode=lambda _: None
    )
    assert_allclose(whole.metrics["train/learning_rate"], 0.01 * (1 - np.arange(8) / 8), 1e-5)
    assert not arrays(still)["params/policy_head/bias"].any()
    assert arrays(whole)["params/policy_head/bias"].all()
    study = {"grid": grid, "optimizer": optimizer, "run_dir": "cut", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        jaxrl.sweep(PPO, changes, **study, on_episode=stop)
    cut = jaxrl.load_run(Path("cut", "algorithm.learning_rate=0.01", "seed-0"))
    assert 0 < cut.summary["steps"] < 512
    assert cut.policy([0, 0, 0, 0]) in (0, 1), "Acting needs no optimiser."
    assert_identical(whole, jaxrl.sweep(PPO, changes, **study, on_episode=lambda _: None)[1])


@pytest.mark.parametrize(
    ("optimizer", "keys", "message"),
    [
        (optax.lbfgs, {}, "algorithm.optimizer: lbfgs .*only gradients and parameters"),
        (optax.adam(1e-3), {}, "must be a function of the learning rate"),
        (lambda rate: rate, {}, "must return an Optax optimiser"),
        (lambda: optax.adam(1), {}, "failed when called with the learning rate"),
        (None, {"optimizer": "adamm"}, "algorithm.optimizer: expected adam, adamw"),
        (None, {"weight_decay": 0.1}, "weight_decay needs the optimizer adamw"),
        (None, {"anneal": {"epochs": 1}}, "anneal.epochs: only a key with a real value"),
        (None, {"anneal": {"clipp": 0}}, "Did you mean 'clip'"),
        (None, {"anneal": {"target_kl": 1}}, "Give it one to start from"),
        (None, {"anneal": {"gamma": 1.5}}, "anneal.gamma cannot end at 1.5"),
    ],
)
def test_what_cannot_work_is_refused(optimizer, keys, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.fit(PPO, {"algorithm": keys}, optimizer=optimizer)


def test_annealed_keys_move_linearly_and_reach_the_loss():
    changes = {"algorithm": {"entropy_weight": 0.4, "value_weight": 0, "anneal": {"clip": 0}}}
    ends = [0, 0.8]
    runs = jaxrl.sweep(PPO, changes, grid={"algorithm.anneal.entropy_weight": ends})
    for run, end in zip(runs, ends, strict=True):
        metrics, weight = run.metrics, 0.4 + (end - 0.4) * np.arange(8) / 8
        assert_allclose(metrics["train/entropy_weight"], weight, 1e-5)
        assert_allclose(metrics["train/clip"], 0.2 * (1 - np.arange(8) / 8), 1e-5)
        bonus = metrics["train/policy_loss"] - metrics["train/loss"]
        assert_allclose(bonus, weight * metrics["train/entropy"], 1e-3)


@pytest.mark.slow
def test_target_kl_ends_the_passes():
    whole_batch = {"algorithm.minibatches": 1}
    tight, loose = jaxrl.sweep(PPO, whole_batch, grid={"algorithm.target_kl": [1e-9, 1e9]})
    assert set(tight.metrics["train/epochs"]) == {1}
    assert set(loose.metrics["train/epochs"]) == {4}
    assert_close(tight, jaxrl.fit(PPO, whole_batch | {"algorithm.epochs": 1}))
    assert_close(loose, jaxrl.fit(PPO, whole_batch))

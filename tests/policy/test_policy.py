"""A policy in Python and as an ONNX file, against NumPy and against each other."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import PIL.Image
import pytest
from gymnax.environments import spaces

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.loading import load_config
from jaxrl.core.state import PolicyState
from jaxrl.numerics.packing import pack, unpack
from jaxrl.policy.export import export_onnx
from jaxrl.policy.policy import Policy, Trained
from jaxrl.runs import checkpoints
from tests.core.harness import make_agent
from tests.envs.jax_envs import Counting
from tests.small_runs import save_checkpoint
from tests.training.scripted import Countdown, json_lines

PENDULUM = {
    "total_steps": 140,
    "num_observers": 4,
    "env": {"id": "Pendulum-v1", "params": {"max_steps_in_episode": 7}},
    "algorithm": {"name": "reinforce"},
    "network": {"hidden": [5], "activation": "tanh", "layer_norm": None},
    "normalize": {"observations": True, "rewards": True},
    "logging": {"sinks": []},
    "evaluation": {"episodes": 3, "gif": True},
}


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return jaxrl.fit(PENDULUM, run_dir=tmp_path_factory.mktemp("pendulum")).path


def test_a_limit_holds_in_training_evaluation_and_after_loading(pendulum):
    run = jaxrl.load_run(pendulum)
    assert set(run.episodes["length"]) == set(run.evaluate(3).lengths) == {7}
    assert run.metrics["eval/length_mean"].iloc[-1] == 7
    (image,) = (row for row in json_lines(pendulum / "media/index.jsonl") if "file" in row)
    assert (image["name"], image["step"]) == ("eval/episode", 140)
    with PIL.Image.open(pendulum / "media" / image["file"]) as picture:
        assert 1 < picture.n_frames <= 8


def test_the_stored_normaliser_and_the_bounds_are_in_both_policies(pendulum, tmp_path):
    folder = shutil.copytree(pendulum, tmp_path / "run")
    arrays, notes = checkpoints.load_latest(folder)
    assert arrays["normalizers/observations/seen"] == 140
    arrays["normalizers/observations/mean"] = np.full(3, 100, "f4")
    arrays["normalizers/observations/variance"] = np.full(3, 10**2, "f4")
    arrays |= {name: 2 * noise(*a.shape) for name, a in arrays.items() if name[:7] == "params/"}
    save_checkpoint(folder, checkpoints.Checkpoint(arrays, notes), 1)

    standard = noise(50, 3)
    torque = np.tanh(standard @ (2 * noise(3, 5)) + 2 * noise(5)) @ (2 * noise(5, 1)) + 2 * noise(1)
    torque *= 2  # An output of 1 means the bound.
    assert (abs(torque) > 2).any() and (abs(torque) < 2).any()
    expected, raw = pytest.approx(torque.clip(-2, 2), abs=1e-3), 100 + 10 * standard
    policy = jaxrl.load_run(folder).policy
    assert np.array([policy(one) for one in raw.tolist()]) == expected
    assert policy(raw) == expected
    assert main(["export", str(folder), "-o", str(tmp_path / "policy.onnx")]) == 0
    model = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert model.run(["action"], {"observation": raw})[0] == expected


class Masked(Countdown):
    def action_space(self, params):
        return spaces.Discrete(4)

    def action_mask(self, state, params):
        return jnp.ones(4, bool)


class InParts(Countdown):
    def action_space(self, params):
        return spaces.Discrete(4)

    def reset_env(self, key, params):
        observation, state = super().reset_env(key, params)
        return self._parts(observation), state

    def step_env(self, key, state, action, params):
        observation, *rest = super().step_env(key, state, action, params)
        return self._parts(observation), *rest

    def _parts(self, whole):
        return {"vector": whole[:3], "number": whole[3], "action_mask": jnp.ones(4, bool)}


def both_policies(env, folder, **network):
    config = {"algorithm": {"name": "ppo"}, "network": {"hidden": [6], **network}}
    agent = make_agent(load_config(config, {"normalize.observations": True}), env)
    params = pack(
        jax.tree.map(lambda x: noise(*x.shape), jax.eval_shape(unpack, agent.param_shapes))
    )
    normalizers = jax.tree.map(lambda x: np.full(x.shape, 0.25, "f4"), agent.initial_normalizers())
    state = PolicyState(params, normalizers, np.zeros(2, "u4"), agent.own_hyperparameters)
    trained = Trained(agent, state, 0, "greedy")
    export_onnx(trained, folder / "policy.onnx", {})
    return Policy(trained, None), onnxruntime.InferenceSession(folder / "policy.onnx")


MASKS = (noise(40, 4) > 0) | np.eye(4, dtype=bool)[np.arange(40) % 4]


def test_a_masked_policy_takes_only_allowed_actions(tmp_path):
    policy, model = both_policies(Masked(), tmp_path)
    observations = noise(80, 4)[:40]
    actions = policy(observations, mask=MASKS)
    assert MASKS[np.arange(40), actions].all()
    assert (actions != policy(observations, mask=[True] * 4)).any()
    exported = model.run(["action"], {"observation": observations, "mask": MASKS})[0]
    assert exported.tolist() == actions.tolist()
    assert policy(observations[0], mask=[0, 0, 1, 0]) == 2
    for given, mask, words in [
        (noise(3), None, r"shape \[4\]"),
        ({"a": 1}, None, "array of numbers"),
        (observations, [1, 1], "one entry for each"),
        (observations, MASKS[:2], "one mask or 40"),
    ]:
        with pytest.raises(jaxrl.InputError, match=words):
            policy(given, mask=mask)


def test_a_policy_trained_with_a_mask_never_acts_without_one(tmp_path):
    policy, _ = both_policies(Masked(), tmp_path, kind="gru", memory=2)
    with pytest.raises(jaxrl.InputError, match="trained with an action mask"):
        policy.step(policy.initial_state(), noise(4))
    trainer = jaxrl.make({"algorithm.name": "ppo", "network.hidden": []}, env=Masked())
    state = trainer.init(0)
    for act in trainer.act, jax.jit(trainer.act):
        with pytest.raises(jaxrl.InputError, match="trained with an action mask"):
            act(state, noise(4))
    assert jax.jit(trainer.act)(state, noise(4), mask=np.array([0, 0, 1, 0])) == 2


@pytest.mark.parametrize("wrong", [np.nan, -np.inf, 1e300])
def test_an_observation_that_is_not_finite_is_refused(pendulum, wrong):
    with pytest.raises(jaxrl.InputError, match=r"finite.* at index \[1, 2\]"):
        jaxrl.load_run(pendulum).policy([[0, 0, 0], [0, 0, wrong]])


def test_a_policy_over_a_dict_finds_its_mask_inside(tmp_path):
    policy, model = both_policies(InParts(), tmp_path)
    parts = {"vector": noise(40, 3), "number": noise(40), "action_mask": MASKS}
    actions = policy(parts)
    assert MASKS[np.arange(40), actions].all()
    exported = model.run(["action"], {f"observation.{key}": parts[key] for key in parts})[0]
    assert exported.tolist() == actions.tolist()
    assert policy({key: part[7] for key, part in parts.items()}) == actions[7]
    with pytest.raises(jaxrl.InputError, match="with the keys"):
        policy({"vector": parts["vector"]})
    with pytest.raises(jaxrl.InputError, match="got nan"):
        policy({key: part[7] for key, part in parts.items()} | {"number": np.nan})


def test_a_category_outside_its_space_is_refused(tmp_path):
    policy, model = both_policies(Counting(), tmp_path)
    exported = model.run(["action"], {"observation": np.arange(5, dtype="i4")})[0]
    assert policy([0.0, 1.0, 2.0, 3.0, 4.0]).tolist() == exported.tolist()
    for wrong in 5, -1, 1.5:
        with pytest.raises(jaxrl.InputError, match=f"from 0 to 4, and got {wrong}"):
            policy([2, wrong])


def test_a_policy_with_memory_carries_its_state(tmp_path):
    policy, model = both_policies(Countdown(), tmp_path, kind="gru", memory=5)
    state, carried = policy.initial_state(3), np.zeros((3, 5), "f4")
    for observations in noise(8, 3, 4):
        state, actions = policy.step(state, observations)
        feed = {"observation": observations, "state": carried}
        exported, carried = model.run(["action", "next_state"], feed)
        assert exported.tolist() == actions.tolist()
        assert carried == pytest.approx(np.asarray(state["policy"]), abs=1e-4)
    assert not np.allclose(policy.step(policy.initial_state(3), observations)[0]["policy"], carried)
    with pytest.raises(jaxrl.InputError, match="has memory"):
        policy(observations)
    with pytest.raises(jaxrl.InputError, match="for 3 observers, not 1"):
        policy.step(state, observations[0])


def test_an_environment_that_was_passed_in_must_be_passed_again(pendulum, tmp_path, capsys):
    folder = shutil.copytree(pendulum, tmp_path / "run")
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("Pendulum-v1", "given:Mine"))
    with pytest.raises(jaxrl.InputError, match="Pass it again as env="):
        jaxrl.load_run(folder).evaluate()
    # An override takes the place of the object, however it is spelt.
    run = jaxrl.load_run(folder, env=Countdown())
    assert run.evaluate(3, overrides={"env": {"id": "Pendulum-v1"}}).lengths.tolist() == [7] * 3

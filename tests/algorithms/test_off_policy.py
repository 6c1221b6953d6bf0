"""DQN, SAC and TD3: against plain NumPy, on problems with known values, and as whole runs."""

import zipfile

import jax
import numpy as np
import optax
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import stats

import jaxrl
from jaxrl import Batch
from jaxrl.core.collect import draw_ticks
from jaxrl.core.tuning import ACCELERATOR
from jaxrl.drivers import layout
from jaxrl.envs.actions import describe_actions
from jaxrl.numerics.packing import pack
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.training import loop
from tests.algorithms.batches import learner_of, make_algorithm
from tests.core.harness import Training, make_agent, make_config, make_program
from tests.networks.user_torsos import Plain
from tests.small_runs import SMALL, arrays, assert_identical, exported
from tests.tiny_envs import Fork, Toll

ONE = np.ones((1, 1), "f4")
REPLAY = {"learning_starts": 64, "batch_size": 16, "buffer_size": 200}
REPLAY |= {"rollout_steps": 1, "n_step": 1, "schedule": "constant"}


def q_table(*outputs):
    head = {"kernel": np.zeros((1, len(outputs)), "f4"), "bias": np.array(outputs, "f4")}
    return {"policy_torso": {}, "policy_head": head}


def one_step(mask=None):
    inputs = Batch(observation=ONE, mask=mask, memory={}, dropout=None)
    return inputs.replace(
        next=inputs,
        action=np.zeros(1, "i4"),
        reward=ONE[0],
        discount=0.9 * ONE[0],
        terminated=ONE[0] < 0,
    )


@pytest.mark.parametrize(
    ("double_q", "mask", "value"),
    [
        (False, None, 9),
        (True, None, 1),
        (False, np.array([[False, True]]), 1),
        (True, np.array([[True, False]]), 9),
    ],
)
def test_dqns_target_takes_the_best_allowed_action(double_q, mask, value):
    dqn = make_algorithm(name="dqn", double_q=double_q)
    learner = learner_of(q_table(2, 3)).replace(target_params=q_table(9, 1))
    assert_allclose(dqn.target(learner, one_step(mask), None), [1 + 0.9 * value])


@pytest.mark.parametrize(("target", "loss"), [(3.5, 0.5**2 / 2), (-2, 5 - 0.5)])
def test_a_duelling_head_adds_centred_advantages_under_hubers_loss(target, loss):
    dqn = make_algorithm(name="dqn", dueling=True)
    terms = dqn.step_loss(q_table(5, 1, 5), one_step().replace(target=target * ONE[0]))
    assert_allclose([terms["q_value"], terms["loss"]], [[5 + 1 - 3], [loss]])


def test_a_squashed_policy_has_the_density_of_its_draws():
    box = describe_actions(spaces.Box(-2, 2, (1,))).bounded_box("sac")
    policy = box.squashed(0 * ONE, 0 * ONE)
    assert_allclose(
        [policy.log_prob(0 * ONE), policy.unit_sample(0 * ONE)[1]], [[-1.612], [-0.919]], 1e-3
    )
    off_centre = (
        describe_actions(spaces.Box(1, 7, (1,))).bounded_box("sac").squashed(0.5 * ONE, -ONE)
    )
    action = off_centre.sample(np.array([[1.0]]))
    assert_allclose(action, 4 + 3 * np.tanh([[0.5 + np.exp(-1)]]), 1e-6)
    below = [
        stats.norm.cdf(np.arctanh((float(action[0, 0]) + h - 4) / 3), 0.5, np.exp(-1))
        for h in (-1e-4, 1e-4)
    ]
    assert_allclose(np.exp(off_centre.log_prob(action)), np.diff(below) / 2e-4, 1e-3)
    assert np.isfinite(off_centre.unit_sample(100 * ONE)[1])


@pytest.mark.parametrize(("color", "correlation"), [("white", 0), ("pink", 0.751), ("red", 0.969)])
def test_noise_is_standard_and_as_correlated_as_its_octaves_imply(color, correlation):
    """Octave k changes on one tick in 2^k, and has a power of 1 (pink) or 2^k (red)."""
    keys = {"name": "td3", "noise_color": color, "rollout_steps": 64}
    agent = make_agent(make_config({"env.id": "Pendulum-v1", "algorithm": keys}))
    draw = jax.jit(
        lambda at: draw_ticks(
            agent, Stream(0, Purpose.TRAINING, at), np.arange(64), np.arange(2000)
        )
    )
    noise = np.concatenate([draw(update).noise for update in range(4)])
    assert stats.kstest(noise[77, :, 0], "norm").pvalue > 1e-3
    assert np.mean(noise[1:] * noise[:-1]) / np.mean(noise**2) == pytest.approx(
        correlation, abs=0.01
    )


@pytest.mark.parametrize("optimizer", [None, optax.adam])
def test_a_skipped_network_keeps_its_parameters_and_its_moments(optimizer):
    given = {"optimizer": "optax:adam"} if optimizer else {}
    algorithm = make_algorithm(name="ppo", **given)
    params = {"policy_head": {"w": np.ones(2, "f4")}, "q1_head": {"w": np.ones(3, "f4")}}
    learner = algorithm._new_learner(pack(params), jax.random.key(0))
    step = jax.jit(
        lambda learner, waits: algorithm.descend(learner, params, {"policy_head": waits})[0]
    )
    moved = step(learner, False)
    waited = step(moved, True)
    assert (waited.params["policy_head"]["w"] == moved.params["policy_head"]["w"]).all()
    assert (waited.params["q1_head"]["w"] < moved.params["q1_head"]["w"]).all()
    before, after = (
        np.concatenate(jax.tree.leaves(optax.tree.get(x._optimizer, "mu"))) for x in (moved, waited)
    )
    assert (before == after).tolist() == [True] * 2 + [False] * 3


def trained(env, algorithm, **keys):
    algorithm = {
        "gamma": 0.8,
        "learning_rate": 0.02,
        "schedule": "linear",
        "batch_size": 64,
    } | algorithm
    keys |= {
        "total_steps": 6000,
        "num_observers": 4,
        "algorithm": algorithm | {"learning_starts": 200},
    }
    return Training(make_program(keys, env, transitions=True)).until()


def test_dqn_finds_the_values_beyond_the_time_limit_and_obeys_the_mask():
    training = trained(Fork(), {"name": "dqn", "target_period": 20, "epsilon_end": 0.5})
    allowed = np.array([[True, True, False]] * 2)
    seen = Batch(observation={"place": np.eye(2, dtype="f4"), "action_mask": allowed}, mask=allowed)
    q_values = training.outputs(seen).policy
    assert_allclose([q_values[0, 0], q_values[0, 1], q_values[1, 0]], [4, 2, 5], atol=0.1)
    assert set(np.unique(training.transitions("action"))) == {0, 1}
    assert training.state.learner.gradient_steps == 6000 - 196, "One for each step taken."


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "td3", "target_noise": 0.01, "exploration_noise": 0.3},
        {"name": "sac", "temperature": 0.01, "learn_temperature": False, "n_step": 2},
    ],
    ids=["td3", "sac"],
)
def test_the_best_continuous_action_and_its_value_are_found(algorithm):
    training = trained(Toll(), algorithm | {"tau": 0.05}, **{"network.hidden": [16]})
    actions = training.transitions("action")
    assert stats.kstest(actions[:50].ravel(), "uniform", (1, 6)).pvalue > 1e-3, "It warms up."
    assert np.median(actions[-100:]) == pytest.approx(5, abs=0.3)
    assert training.metric("q_target")[-100:].mean() == pytest.approx(1 / (1 - 0.8), abs=0.5)


def test_the_temperature_moves_the_entropy_to_its_target():
    training = trained(Toll(), {"name": "sac", "target_entropy": -0.4}, **{"network.hidden": [16]})
    assert training.metric("entropy")[-100:].mean() == pytest.approx(-0.4, abs=0.1)


class Interrupt:
    def __init__(self, step):
        self.step = step

    def __call__(self, episode):
        if episode.step > self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.slow
def test_a_study_resumes_byte_for_byte_with_its_buffers(tmp_path, monkeypatch, side_by_side):
    """Its members pause at different steps, and the buffers wrap around."""
    if side_by_side:
        monkeypatch.setattr(layout, "tuning_for", lambda _: ACCELERATOR)
    config = SMALL | {"algorithm": REPLAY | {"name": "dqn", "n_step": 3}}
    config |= {"evaluation": {"episodes": 2}}
    study = {"grid": {"checkpoint.every_steps": [40, 56]}, "resume": True}
    whole = jaxrl.sweep(config, run_dir=tmp_path / "a", **study, on_episode=Interrupt(1e9))
    for step in (1, 250):
        with pytest.raises(KeyboardInterrupt):
            jaxrl.sweep(config, run_dir=tmp_path / "b", **study, on_episode=Interrupt(step))
    resumed = jaxrl.sweep(config, run_dir=tmp_path / "b", **study, on_episode=Interrupt(1e9))
    for run in (whole[1], *resumed):
        assert_identical(whole[0], run)
    metrics = whole[0].metrics.set_index("step")
    assert metrics["train/loss"].first_valid_index() == 64
    assert (metrics["train/buffer_fill"][20], metrics["train/epsilon"][64]) == pytest.approx(
        (0.1, 1)
    )

    assert "buffer/frames/observation" in arrays(whole[0])
    assert not any("buffer" in name for name in np.load(whole[0].path / "checkpoints/best.npz"))
    opened, read = zipfile.ZipFile.open, []
    monkeypatch.setattr(
        zipfile.ZipFile, "open", lambda file, name: read.append(name) or opened(file, name)
    )
    assert whole[0].policy([0, 0, 0, 0]) in (0, 1)
    assert read and not any("buffer" in name for name in read)


@pytest.mark.slow
def test_resuming_on_gymnasium_keeps_the_buffer_and_its_windows(tmp_path):
    config = SMALL | {"env": {"id": "gymnasium:Pendulum-v1", "workers": 0}}
    config |= {"algorithm": REPLAY | {"name": "td3", "buffer_size": 1000}}
    before = arrays(jaxrl.fit(config, {"total_steps": 100}, run_dir=tmp_path, network=Plain))
    run = jaxrl.fit(config, {"total_steps": 200}, run_dir=tmp_path, resume=True, network=Plain)
    after = arrays(run)
    for name in ("buffer/steps/action", "buffer/frames/observation"):
        assert (after[name][:, : before[name].shape[1]] == before[name]).all()
    assert np.diff(after["buffer/steps/frame"][0]).tolist() == [1] * 49
    seen = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
    onnx = exported(run, "network.kind=tests.networks.user_torsos:Plain")
    assert_allclose(onnx({"observation": seen})["action"], run.policy(seen), atol=1e-5)


@pytest.mark.slow
def test_a_buffer_is_shared_by_devices_and_resumes_on_one_as_make_would_have_it(tmp_path):
    config = SMALL | {"env": {"id": "Pendulum-v1"}, "algorithm": REPLAY | {"name": "sac"}}
    jaxrl.fit(config, {"devices": 2, "total_steps": 60}, run_dir=tmp_path)
    run = jaxrl.fit(config, {"total_steps": 128}, run_dir=tmp_path, resume=True)
    trainer = jaxrl.make(config, {"total_steps": 128})
    state, metrics = jax.lax.scan(lambda state, _: trainer.step(state), trainer.init(0), length=32)
    assert_allclose(metrics["train/value_loss"], run.metrics["train/value_loss"], 1e-3)
    seen = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
    assert_allclose(trainer.act(state, seen), run.policy(seen), atol=1e-3)
    assert_allclose(exported(run)({"observation": seen})["action"], run.policy(seen), atol=1e-5)


def test_timed_saves_of_a_buffer_keep_to_their_share_of_the_time(tmp_path, monkeypatch):
    def saves(share):
        monkeypatch.setattr(loop, "_SHARE_FOR_SAVING", share)
        config = SMALL | {"algorithm": REPLAY | {"name": "dqn"}}
        always = {"checkpoint.every_seconds": 1e-9, "checkpoint.keep": 1000}
        run = jaxrl.fit(config, always, run_dir=tmp_path / str(share))
        return len(list(run.path.glob("checkpoints/step-*")))

    assert saves(share=1e9) > 2
    assert saves(share=1e-9) == 2  # The first, which shows what a save takes, and the last.


def test_an_image_is_stored_once_in_its_own_dtype():
    keys = {"env.id": "gymnasium:tests.stored.stored_envs:StoredFrames-v0", "algorithm.name": "dqn"}
    rings = jax.eval_shape(make_agent(make_config(keys)).untraced_algorithm().buffer._empty)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(rings))
    assert 1e6 * 3 * 8 * 10 < size < 1.1e6 * 3 * 8 * 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.name": "sac"}, "sac needs continuous actions. Use dqn"),
        ({"algorithm.name": "dqn", "env.id": "Pendulum-v1"}, "Use sac or td3"),
        ({"algorithm.name": "dqn", "network.kind": "gru"}, "gru has memory.*Use ppo or pqn"),
        ({"algorithm": {"name": "dqn", "buffer_size": 3}}, "buffer_size: 3 is too small"),
        ({"algorithm": {"name": "dqn", "batch_size": 3}, "devices": 2}, "batch_size: 3 cannot be"),
        (
            {"algorithm": {"name": "dqn", "buffer_size": 2e9}, "env.id": "Breakout-MinAtar"},
            r"3,\d+\.\d GiB of it for the replay buffer.*Lower algorithm.buffer_size",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_what_to_use(tmp_path, changes, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.fit(SMALL, changes, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_unbounded_actions_are_refused():
    with pytest.raises(jaxrl.InputError, match="td3 needs finite bounds"):
        describe_actions(spaces.Box(0, np.inf, (1,))).bounded_box("td3")

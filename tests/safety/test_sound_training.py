"""Whatever fails, the last sound state is saved, and so is the best policy so far."""

import shutil
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from tests.safety.parts import Lever, Scripted, spoilt
from tests.small_runs import PPO, SMALL, arrays, assert_identical
from tests.training import scripted

REPLAY = {"rollout_steps": 4, "buffer_size": 64, "batch_size": 8, "learning_starts": 32}
REPLAY |= {"gradient_steps": 2}
ALGORITHMS = {
    "Reinforce": {},
    "PPO": {"rollout_steps": 4, "minibatches": 1},
    "PQN": {"rollout_steps": 4, "minibatches": 1},
    "DQN": REPLAY | {"n_step": 2},
    "SAC": REPLAY,
    "TD3": REPLAY,
}


@pytest.mark.parametrize(
    ("name", "suite"), [*((name, "") for name in ALGORITHMS), ("DQN", "gymnasium:")]
)
@pytest.mark.slow
def test_a_nan_at_any_update_leaves_the_state_from_before_it(name, suite):
    env = {"id": suite + ("Pendulum-v1" if name in ("SAC", "TD3") else "CartPole-v1")}
    env |= {"time_limit": 4} | ({"workers": 0} if suite else {})
    keys = {"env": env, "algorithm": ALGORITHMS[name], "total_steps": 16 * 8}
    keys |= {"evaluation.episodes": 2, "checkpoint": {"every_steps": 16, "keep": 9}}
    options = {"algorithm": spoilt(getattr(jaxrl, name)), "run_dir": "study"}
    grid = {"algorithm.fatal": [0.0, 1.0, 2.0, 7.0]}  # The buffers wrap at the fifth.
    sound, *failed = jaxrl.sweep(SMALL, keys, grid=grid, **options)
    for run in failed:
        updates, summary = int(run.config.algorithm.fatal) - 1, run.summary
        assert (summary["status"], summary["checkpoint_step"]) == ("failed", 16 * updates)
        assert np.isfinite(summary["evaluation"]["final"])
        assert run.episodes.equals(sound.episodes.query(f"update <= {updates}"))
        saved = arrays(run)
        assert all(np.isfinite(x).all() for key, x in saved.items() if not key.endswith("/score"))
        if updates:
            with np.load(sound.path / f"checkpoints/step-{16 * updates:015}.npz") as expected:
                for key in (key for key in saved if not key.startswith("buffer/")):
                    np.testing.assert_array_equal(saved[key], expected[key], key)
    if name == "DQN" and not suite:  # The buffer is rewound, so it goes on as if nothing happened.
        options["run_dir"] = failed[-1].path
        again = jaxrl.fit(SMALL, keys, resume=True, **options)
        np.testing.assert_allclose(
            *(arrays(x)["params/policy_head/bias"] for x in (again, sound)), 1e-5
        )
        np.testing.assert_equal(*(arrays(x, "buffer/steps") for x in (again, sound)))


class Glitch(gymnasium.Wrapper):
    """Each copy shows a NaN after its 20th step, which is the last of a rollout."""

    steps = 0

    def step(self, action):
        seen, *rest = self.env.step(action)
        self.steps += 1
        return seen * np.nan if self.steps == 20 else seen, *rest


def test_a_nan_that_would_reach_the_buffer_never_does():
    keys = {"algorithm": REPLAY | {"name": "sac"}, "env.workers": 0}
    with pytest.raises(jaxrl.TrainingError, match=r"Update 5 met a NaN .* observation"):
        jaxrl.fit(SMALL, keys, env=lambda: Glitch(gymnasium.make("Pendulum-v1")), run_dir="run")
    assert all(np.isfinite(x).all() for x in arrays(jaxrl.load_run("run"), "buffer").values())


@pytest.mark.parametrize("rollout_steps", [4, None])
@pytest.mark.slow
def test_the_best_policy_is_kept_and_named_however_the_run_ends(rollout_steps, capsys):
    keys = {"algorithm.rollout_steps": rollout_steps, "evaluation.episodes": 4}
    keys |= {"num_observers": 16 // (rollout_steps or 1), "total_steps": 16 * 40}
    options = {"env": Lever(), "algorithm": Scripted}
    runs = jaxrl.sweep(SMALL, keys, grid={"algorithm.fatal": [0.0, 30.0]}, **options)
    for run, last in zip(runs, (40, 29), strict=True):
        assert run.summary["evaluation"] == {"final": 0, "best": 1, "best_step": 16 * 7}
        assert run.checkpoints == [16 * 7, 16 * last]
        assert [run.policy_at(each)([1.0]) for each in ("best", 16 * 7, "last")] == [1, 1, 0]
    unevaluated = jaxrl.fit(SMALL, keys | {"evaluation.episodes": 0}, **options)
    assert unevaluated.summary["peak"] == {"step": 16 * 7, "return": 1}
    assert unevaluated.evaluate(2, checkpoint="best").mean == 1
    capsys.readouterr()
    jaxrl.fit(SMALL, keys, **options)
    assert "scored 0, clearly below the 1 of the best, from step 112" in capsys.readouterr().err
    jaxrl.fit(SMALL, keys | {"algorithm.last": 99}, **options)
    assert "clearly" not in capsys.readouterr().err


@pytest.mark.slow
def test_keeping_the_best_changes_no_result(monkeypatch):
    class Own(jaxrl.PPO):
        """So that each run is traced afresh."""

    kept = jaxrl.fit(PPO, algorithm=Own)
    monkeypatch.setattr("jaxrl.core.stopping.peak_after_update", lambda old, *_: old)
    plain = jaxrl.fit(PPO, algorithm=Own)
    assert kept.summary["peak"] and not plain.summary["peak"]
    assert kept.episodes.equals(plain.episodes)
    for name, array in arrays(kept, "params").items():  # XLA fuses the two programs differently.
        np.testing.assert_allclose(array, arrays(plain)[name], atol=1e-6)


def test_every_kept_checkpoint_opens(command):
    keys = {"checkpoint": {"every_steps": 128, "keep": 3}, "evaluation.episodes": 0}
    run = jaxrl.fit(PPO, keys, run_dir="run")
    assert run.checkpoints[-3:] == [256, 384, 512]
    shorter = jaxrl.fit(PPO, keys | {"total_steps": 256})
    expected = shorter.evaluate(8).returns
    np.testing.assert_array_equal(run.evaluate(8, checkpoint=np.int64(256)).returns, expected)
    assert (
        f"{expected.mean():.5g} ("
        in command("evaluate", "run", "--checkpoint", 256, "--episodes", 8)[1]
    )
    assert command("export", "run", "--checkpoint", 256, "-o", "policy.onnx")[0] == 0
    status, said = command("evaluate", "run", "--checkpoint", 300)
    assert status == 2 and "256, 384, 512" in said


def test_a_run_follows_its_folder(capsys):
    move = scripted.after(9, lambda: Path("first").rename("second"))
    keys = {"logging.sinks": ["tensorboard"], "checkpoint.every_steps": 100}
    run = scripted.train("fixed", "first", keys, on_episode=move)
    assert run.path == Path("second").absolute() and not Path("first").exists()
    assert_identical(run, scripted.train("fixed", "still"))
    assert "warning" not in capsys.readouterr().err


def test_a_run_whose_folder_is_replaced_is_saved_beside_it():
    def replace():
        shutil.rmtree("run")
        Path("run").mkdir()

    with pytest.raises(jaxrl.TrainingError, match=r"checkpoint is in .*run-rescued-001"):
        scripted.train("fixed", "run", on_episode=scripted.after(9, replace))
    assert not any(Path("run").iterdir())
    rescued = scripted.train("fixed", "run-rescued-001", resume=True)
    np.testing.assert_equal(arrays(rescued), arrays(scripted.train("fixed", "still")))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize("suite", ["", "gymnasium:"])
@pytest.mark.slow
def test_an_error_inside_the_compiled_program_loses_only_its_chunk(name, suite):
    broken = [True]

    def check(progress):
        if broken and progress > 0.9:
            raise ConnectionError("the simulator has gone")
        return np.float32(0)

    class Remote(getattr(jaxrl, name)):
        def update(self, learner, rollout, key):
            learner, metrics = super().update(learner, rollout, key)
            answer = jax.pure_callback(check, jax.ShapeDtypeStruct((), "f4"), self.progress)
            return learner, metrics | {"answer": answer}

    keys = {"algorithm": ALGORITHMS[name], "env.id": f"{suite}CartPole-v1"}
    keys |= {"env.workers": 0} if suite else {}
    options = {"algorithm": Remote, "run_dir": "run", "resume": True}
    with pytest.raises(Exception, match="the simulator has gone"):
        jaxrl.fit(SMALL, keys, **options)
    run = jaxrl.load_run("run")
    steps = run.summary["steps"]
    assert run.summary["checkpoint_step"] == steps == arrays(run)["progress/steps"][1] > 0
    broken.clear()
    assert jaxrl.fit(SMALL, keys, **options).summary["steps"] == 512


class Reach(gymnasium.Env):
    """Any policy wins 80% of the time, in 2 steps. Otherwise time runs out at 400."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.wins = 0, self.np_random.random() < 0.8
        return np.ones(1, "f4"), {}

    def step(self, action):
        self.time += 1
        won = self.wins and self.time == 2
        return np.ones(1, "f4"), float(won), won, self.time == 400, {}


@pytest.mark.parametrize("rule", ["mean", "smoothed_worst"])
@pytest.mark.slow
def test_quick_wins_do_not_solve_a_task_and_slow_losses_do_not_keep_it_unsolved(rule):
    keys = {"env.workers": 0, "num_observers": 32, "total_steps": 32_000, "stop_rule": rule}
    keys |= {"algorithm": {"rollout_steps": 2, "epochs": 1}}
    grid = {"stop_at_return": [0.3 if rule == "smoothed_worst" else 0.7, 0.95]}
    reached, beyond = jaxrl.sweep(PPO, keys, grid=grid, env=Reach)
    assert beyond.summary["solved_at_step"] is None
    assert reached.summary["solved_at_step"] >= 32 * 400

"""Training on Gymnasium's environments. Two programs are compiled, and every test shares them."""

from contextlib import closing

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.core import state as counter
from jaxrl.core.update import Recording
from jaxrl.drivers import programs
from jaxrl.drivers.chunk import Limits
from jaxrl.drivers.layout import Layout
from jaxrl.numerics import trees
from jaxrl.training import session
from tests.core.harness import make_agent
from tests.envs.python_envs import env_id

QUIET = {"logging": {"sinks": []}, "monitor": {"enabled": False}}
RECALL = QUIET | {
    "total_steps": 6400,
    "num_observers": 16,
    "env": {"id": env_id("Recall"), "workers": 0},
    "algorithm": {
        "name": "ppo",
        "rollout_steps": 5,
        "epochs": 10,
        "minibatches": 1,
        "learning_rate": 0.005,
        "entropy_weight": 0.05,
    },
    "network": {"kind": "gru", "hidden": [16], "memory": 16, "shared": True},
    "evaluation": {"episodes": 20, "every_steps": 3200},
    "logging": {"sinks": [], "info": ["half_time"]},
}


@pytest.fixture(scope="module")
def recall(tmp_path_factory):
    """A run that was stopped halfway and resumed, and all of its steps."""
    steps, folder = [], tmp_path_factory.mktemp("recall") / "run"
    agent = make_agent(load_config(RECALL))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "agent_for", lambda *_: agent)  # So that it compiles once.
        jaxrl.fit(RECALL, {"total_steps": 3200}, run_dir=folder, on_step=steps.append)
        return jaxrl.fit(RECALL, run_dir=folder, resume=True, on_step=steps.append), steps


def test_a_gru_learns_to_recall_through_dict_observations_and_masks(recall):
    run, _ = recall
    assert run.summary["evaluation"]["final"] > 0.75  # Without memory, 0.5.
    assert run.metrics.dropna(subset="eval/return_mean")["step"].tolist() == [3200, 6400]

    evaluation = run.evaluate(episodes=21)
    assert evaluation.mean > 0.75
    assert len(evaluation.lengths) == 21
    assert set(evaluation.lengths) == {2, 3, 4}
    assert evaluation.info["half_time"].tolist() == (evaluation.lengths / 2).tolist()
    rows = run.metrics.dropna(subset="eval/return_mean")
    assert rows["eval/info/half_time_mean"].tolist() == (rows["eval/length_mean"] / 2).tolist()


def test_every_step_is_real_and_ends_on_its_own_final_observation(recall):
    run, steps = recall
    assert len(steps) == run.summary["steps"] == 6400
    for step in steps:
        (time, length), after = step.observation["clock"][0], step.next_observation["clock"][0]
        assert after.tolist() == [time + 1, length]
        assert (step.terminated, step.truncated) == (time + 1 == length, time + 1 == 4)


def test_episodes_go_on_after_resuming_and_are_logged_whole(recall):
    run, steps = recall
    for before, after in zip(steps[3184:3200], steps[3200:3216], strict=True):
        time = 0 if before.terminated or before.truncated else before.index + 1
        assert after.observation["clock"][0][0] == after.index == time
    episodes = run.episodes
    assert len(episodes) == sum(step.terminated or step.truncated for step in steps)
    assert set(episodes["length"]) == {2, 3, 4}
    assert ((episodes["length"] == 4) == episodes["truncated"]).all()
    assert (episodes["info/half_time"] == episodes["length"] / 2).all()


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    fuse = tmp_path_factory.mktemp("walk") / "fuse"
    config = load_config(
        QUIET
        | {
            "num_observers": 8,
            "env": {"id": env_id("Walk"), "params": {"fuse": str(fuse)}, "workers": 1},
            "algorithm": {"name": "reinforce", "learning_rate": 0.05},
            "network": {"hidden": [8], "dropout": 0.1},
            "evaluation": {"episodes": 0},
        }
    )
    return config, make_agent(config), fuse


def test_whole_episodes_depend_on_the_seed_alone(walk):
    config, agent, _ = walk
    layout = Layout(jax.devices()[:1], 2, config.num_observers)
    program = programs.program_for(agent, layout, Recording())
    program.executables.compile()

    def train(seeds, chunk_steps):
        configs = [load_config(config, {"seed": seed}) for seed in seeds]
        limits = Limits(np.full(2, chunk_steps, np.int32), counter.to_words([1500, 1500]))
        with closing(program.driver(configs)) as driver:
            driver.start()
            reports = []
            while (
                report := trees.take(trees.stack(driver.chunk(limits)), np.s_[:, 0])
            ).updates.any():
                reports.append(report)
                driver.restore(driver.snapshot())
            return driver.snapshot(), reports

    state, reports = train([1, 2], chunk_steps=1)
    swapped, _ = train([2, 1], chunk_steps=10**6)
    jax.tree.map(np.testing.assert_array_equal, state[0], swapped[1])
    first, last = (trees.take(report, 0) for report in (reports[0], reports[25]))
    assert first.steps[0] == first.episodes.length[0].sum() < 8 * 5
    assert (first.episodes.total_reward[0] != reports[0].episodes.total_reward[1, 0]).any()
    assert last.episodes.total_reward[0].sum() / last.steps[0] > 0.6  # From 0, and at most 1.


def test_a_worker_that_dies_leaves_a_saved_run(walk, tmp_path, monkeypatch):
    config, agent, fuse = walk
    monkeypatch.setattr(session, "agent_for", lambda *_: agent)

    def blow(episode):
        if episode.update == 3:
            fuse.write_text("exit")

    try:
        with pytest.raises(jaxrl.TrainingError, match=r"worker process died.*status 7"):
            jaxrl.fit(config, run_dir=tmp_path / "run", on_episode=blow)
    finally:
        fuse.unlink(missing_ok=True)
    run = jaxrl.load_run(tmp_path / "run", allow_imports=True)
    assert run.summary["status"] == "failed"
    saved = run._trained("last", {}).steps
    assert saved == run.summary["steps"] == run.episodes["length"].sum() > 0


def test_several_devices_are_refused_before_a_folder_is_made(tmp_path):
    with pytest.raises(jaxrl.InputError, match=r"^devices: .* one device"):
        jaxrl.fit(RECALL, {"devices": 2}, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()

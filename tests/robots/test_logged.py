"""Sums of `info`, histograms and video."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from tests.robots.twins import InJax, both, config
from tests.small_runs import SMALL, assert_identical


def histograms(run, name):
    rows = map(json.loads, (run.path / "media/index.jsonl").read_text().splitlines())
    return [row for row in rows if row["name"] == name]


@pytest.mark.slow
@both
def test_entries_are_summed_over_each_episode_wherever_it_is_logged(env, tmp_path):
    keys = config(
        env,
        env__randomize={"pay": [1, 2], "length": [10, 40]},  # Longer than a rollout.
        logging__info_sum=["reward/*", "doubled"],
        evaluation__episodes=5,
    )
    episodes, sinks = [], {"logging.sinks": ["tensorboard"]}
    run = jaxrl.fit(keys, sinks, env=env, run_dir=tmp_path / "a", on_episode=episodes.append)
    rows, last, scores = run.episodes, run.metrics.iloc[-1], run.evaluate(3)
    assert_allclose(rows["info_sum/reward/most"], 0.75 * rows["return"], rtol=1e-6)
    assert_allclose(rows["info_sum/doubled"], 2 * rows["length"])
    assert [each.info_sum["doubled"] for each in episodes] == rows["info_sum/doubled"].tolist()
    assert_allclose(last["eval/info_sum/reward/rest_mean"], last["eval/return_mean"] / 4, 1e-6)
    assert_allclose(scores.info_sum["reward/rest"], scores.returns / 4, rtol=1e-6)
    means = run.metrics[["episode/info_sum/reward/rest_mean", "episode/return_mean"]].dropna()
    assert_allclose(4 * means.iloc[:, 0], means.iloc[:, 1], rtol=1e-6)
    tags = EventAccumulator(str(run.path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"episode/info_sum/doubled", "episode/info_sum/doubled_mean"} <= set(tags)
    legend = run.plot().axes[1].get_legend().get_texts()
    assert [text.get_text() for text in legend] == ["doubled", "reward/most", "reward/rest"]

    jaxrl.fit(keys, {"total_steps": 192}, env=env, run_dir=tmp_path / "b")
    assert_identical(run, jaxrl.fit(keys, env=env, run_dir=tmp_path / "b", resume=True))


@both
def test_a_pattern_that_matches_nothing_is_refused(env, tmp_path):
    with pytest.raises(jaxrl.InputError, match=r"info_sum: no number .* 'rewards/\*'"):
        jaxrl.fit(config(env, logging__info_sum=["rewards/*"]), env=env, run_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_update_and_callbacks_log_histograms(devices, tmp_path):
    class Spread(jaxrl.Reinforce):
        def update(self, learner, rollout, key):
            learner, metrics = super().update(learner, rollout, key)
            more = {"seen": jaxrl.histogram(rollout.next.observation)}
            return learner, metrics | more | {"same": jaxrl.histogram(jnp.array([2, jnp.nan]))}

    def lengths(episode):
        return {"lengths": jaxrl.histogram(episode.length), "one": 1}

    keys = config(InJax, SMALL, devices=devices, total_steps=100, logging__every_steps=2)
    run = jaxrl.fit(keys, env=InJax, algorithm=Spread, run_dir=tmp_path, on_episode=lengths)
    counts, edges = np.histogram(np.repeat([1, 2, 3, 4, 5], 4), 30)  # With no padding's zeros.
    assert [row["step"] for row in histograms(run, "train/seen")] == [40, 80, 100]
    assert histograms(run, "train/seen")[0]["counts"] == counts.tolist()
    assert_allclose(histograms(run, "train/seen")[0]["edges"], edges)
    assert histograms(run, "train/same")[0]["edges"] == [1.5, 2.5]
    assert [row["counts"] for row in histograms(run, "lengths")] == [[8], [8], [4]]
    assert set(run.metrics["one"]) == {1} and "lengths" not in run.metrics


def test_a_histogram_that_would_be_averaged_is_refused():
    class Inside(jaxrl.PPO):
        def step_loss(self, params, steps):
            return super().step_loss(params, steps) | {"a": jaxrl.histogram(steps.advantage)}

    with pytest.raises(jaxrl.InputError, match="histogram cannot be averaged"):
        jaxrl.make({"algorithm.rollout_steps": 4}, env=InJax, algorithm=Inside)


@pytest.mark.slow
def test_a_jax_environment_is_filmed_by_its_render(tmp_path):
    run = jaxrl.fit(config(InJax, evaluation__gif=True), env=InJax, run_dir=tmp_path)
    with Image.open(next((run.path / "media").glob("*.gif"))) as gif:
        shades = [frame.convert("RGB").getpixel((0, 0))[0] for frame in ImageSequence.Iterator(gif)]
    assert shades == [0, 40, 80, 120, 160, 200]


@pytest.mark.parametrize(
    ("render", "message"),
    [(None, "Give it a method render"), (lambda self, state: "text", "it returned a str")],
)
def test_one_that_cannot_be_filmed_is_refused_before_training(render, message, tmp_path):
    env = type("Blind", (InJax,), {"render": render})
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.fit(config(env, evaluation__gif=True), env=env, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()

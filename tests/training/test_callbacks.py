import dataclasses
import math
import sys
import threading

import numpy as np
import pytest

import jaxrl
from jaxrl.drivers.compiled import CompiledDriver
from tests.training import scripted
from tests.training.scripted import LIMIT, OBSERVERS, after, raising, train

COLUMNS = ("step", "update", "observer", "episode", "length", "terminated", "truncated")


@pytest.fixture(scope="module", params=["whole", "fixed"])
def seen(request, tmp_path_factory):
    """One run with every kind of callback."""
    calls = {name: [] for name in ("events", "trajectories", "steps", "episodes")}
    run = train(
        request.param,
        tmp_path_factory.mktemp("run"),
        on_step=[calls["events"].append, jaxrl.batched(calls["steps"].append)],
        on_episode=[
            calls["events"].append,
            jaxrl.with_trajectory(calls["trajectories"].append),
            jaxrl.batched(jaxrl.with_trajectory(calls["episodes"].append)),
        ],
    )
    calls["each_step"] = [event for event in calls["events"] if hasattr(event, "reward")]
    return calls | {"run": run}


def test_on_episode_gets_each_row_of_the_log_once_in_order(seen):
    given = [event for event in seen["events"] if hasattr(event, "total_reward")]
    assert [
        {name: getattr(each, name) for name in COLUMNS}
        | {"return": each.total_reward, "info/left": each.info["left"]}
        for each in given
    ] == scripted.episodes(seen["run"].path)
    assert all(each.trajectory is None for each in given)


def test_on_step_gets_each_real_transition_before_its_episode(seen):
    assert len(seen["each_step"]) == seen["run"].summary["steps"]
    for observer in range(OBSERVERS):
        events = (event for event in seen["events"] if event.observer == observer)
        episode, index, starts = 0, 0, []
        for step in events:
            goal, time, luck, _ = step.observation
            assert (step.episode, step.index, time) == (episode, index, index)
            assert step.next_observation.tolist() == [goal, index + 1, luck, step.action]
            assert (step.reward, step.info) == (index + 1, {"left": goal - index - 1})
            assert step.terminated == (index + 1 == goal)
            assert step.truncated == (index + 1 == LIMIT < goal)
            index += 1
            if step.terminated or step.truncated:
                ended = next(events)
                assert (ended.episode, ended.length) == (episode, index)
                episode, index, starts = episode + 1, 0, [*starts, luck]
        assert len(set(starts)) == len(starts) > 20


def test_log_probabilities_are_those_of_the_policy(tmp_path):
    """With no learning and one hidden layer, NumPy can be the policy."""
    steps = []
    train("whole", tmp_path, {"algorithm.learning_rate": 0.0}, on_step=steps.append)
    with np.load(next((tmp_path / "checkpoints").glob("step-*"))) as archive:
        params = {archive[name].shape: archive[name] for name in archive if name[:7] == "params/"}
    for step in steps:
        hidden = np.tanh(step.observation @ params[4, 4] + params[(4,)])
        logits = hidden @ params[4, 2] + params[(2,)]
        expected = logits[step.action] - math.log(np.exp(logits).sum())
        assert step.log_prob == pytest.approx(expected, abs=1e-5)


def test_trajectories_are_whole_even_across_updates(seen):
    assert len(seen["trajectories"]) == len(seen["run"].episodes)
    in_batches = [trajectory for batch in seen["episodes"] for trajectory in batch.trajectory]
    for episode, twin in zip(seen["trajectories"], in_batches, strict=True):
        place = episode.observer, episode.episode
        steps = [step for step in seen["each_step"] if (step.observer, step.episode) == place]
        assert episode.trajectory.reward.tolist() == list(range(1, episode.length + 1))
        for trajectory in (episode.trajectory, twin):
            assert_same_steps([trajectory], steps)


def test_batches_hold_the_same_as_single_calls(seen):
    assert len(seen["steps"]) == seen["run"].summary["updates"]
    assert_same_steps(seen["steps"], seen["each_step"])
    table = seen["run"].episodes.rename(columns={"return": "total_reward"})
    for name in (*COLUMNS, "total_reward"):
        column = np.concatenate([getattr(batch, name) for batch in seen["episodes"]])
        assert column.tolist() == table[name].tolist()


def assert_same_steps(batches, steps):
    for field in dataclasses.fields(steps[0])[:-2]:  # The last two are for several agents.

        def read(step, name=field.name):
            return step.info["left"] if name == "info" else getattr(step, name)

        assert np.array_equal(np.concatenate([*map(read, batches)]), [*map(read, steps)])


def test_returned_metrics_are_averaged_over_the_window(tmp_path):
    metrics = train(
        "fixed",
        tmp_path,
        on_episode=lambda episode: {"twice": 2 * episode.total_reward, "odd": math.nan},
        on_step=lambda step: {"observer": np.int8(step.observer)},
    ).metrics
    assert metrics["twice"].tolist() == pytest.approx(list(2 * metrics["episode/return_mean"]))
    assert (metrics["observer"] == 1.5).all()
    assert scripted.json_lines(tmp_path / "metrics.jsonl")[0]["odd"] is None


def test_changing_a_batch_in_place_does_not_change_the_log(tmp_path):
    def spoil(episodes):
        episodes.total_reward[:] = episodes.step[:] = episodes.info["left"][:] = -1

    spoilt = train("whole", tmp_path / "spoilt", on_episode=jaxrl.batched(spoil))
    assert spoilt.episodes.equals(train("whole", tmp_path / "plain").episodes)


def test_stop_training_is_a_clean_stop(tmp_path, capsys):
    calls, overrides = [], {"total_steps": 10**9, "logging.sinks": ["console"]}
    stop = after(10, raising(jaxrl.StopTraining))
    run = train("fixed", tmp_path, overrides, on_episode=[calls.append, stop])
    assert len(calls) == 10
    assert run.summary["status"] == "finished"
    assert calls[-1].step <= run.summary["steps"] == run.metrics["step"].iloc[-1] < 1000
    assert run.metrics["episode/count"].sum() == len(run.episodes)
    assert "final" in run.summary["evaluation"]
    assert "Stopped by a callback after" in capsys.readouterr().out


class Mine(Exception):
    pass


@pytest.mark.parametrize("error", [Mine("mine"), SystemExit(3), StopIteration()])
@pytest.mark.parametrize("kind", ["on_episode", "on_step"])
def test_other_exceptions_reach_the_caller_after_the_logs(tmp_path, kind, error):
    class Recorder(jaxrl.Sink):
        def write(self, record):
            if isinstance(record, jaxrl.Metrics):
                self.step = record.step

        def close(self, status):
            self.status = status

    sink = Recorder()
    with pytest.raises(type(error)) as caught:
        train("fixed", tmp_path, sinks=[sink], **{kind: after(10, raising(error))})
    assert caught.value is error
    run = jaxrl.load_run(tmp_path)
    assert run.summary["status"] == sink.status == "failed"
    assert run.summary["error"].startswith(type(error).__name__)
    assert run.summary["steps"] == sink.step
    assert run.metrics["episode/count"].sum() == len(run.episodes) > 0


@pytest.mark.parametrize(
    ("returned", "error", "words"),
    [
        (3, TypeError, "dict of metrics or None"),
        ({"x": "high"}, TypeError, "'x' is not a number"),
        ({1: 1}, TypeError, "named by a string"),
        ({"step": 1}, ValueError, "'step'"),
        ({"train/loss": 1}, ValueError, "'train/loss'"),
        ({"episode/return_mean": 1}, ValueError, "logs itself"),
    ],
)
def test_what_cannot_be_logged_is_refused(tmp_path, returned, error, words):
    with pytest.raises(error, match=words):
        train("whole", tmp_path, on_episode=lambda episode: returned)


def test_the_config_can_name_callbacks(tmp_path, monkeypatch):
    (tmp_path / "named_hooks.py").write_text(
        "import jaxrl\n"
        "def length(episode): return {'length': episode.length}\n"
        "@jaxrl.batched\n"
        "def size(steps): return {'size': len(steps.reward)}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    names = {"on_episode": ["named_hooks:length"], "on_step": ["named_hooks:size"]}
    metrics = train("fixed", tmp_path / "run", {"callbacks": names}).metrics
    del sys.modules["named_hooks"]
    assert metrics["length"].equals(metrics["episode/length_mean"])
    assert (metrics["size"] == 12).all()


@pytest.mark.parametrize(
    ("overrides", "options", "words"),
    [
        ({}, {"on_episode": 3}, "on_episode: expected a function"),
        ({}, {"on_step": jaxrl.with_trajectory(print)}, "only for episode callbacks"),
        ({"callbacks.on_step": ["math:sqr"]}, {}, "Did you mean 'sqrt'"),
        ({"logging.info": ["lift"]}, {}, "Did you mean 'left'"),
    ],
)
def test_bad_callbacks_make_no_folder(tmp_path, overrides, options, words):
    with pytest.raises(jaxrl.InputError, match=words):
        train("whole", tmp_path / "run", overrides, **options)
    assert not (tmp_path / "run").exists()


def test_transitions_leave_the_device_only_for_callbacks_that_want_them(tmp_path, monkeypatch):
    from jaxrl.training import member

    decode, carried = member.decode, set()

    def watch(report, *rest):
        carried.add(report.transitions is not None)
        return decode(report, *rest)

    monkeypatch.setattr(member, "decode", watch)
    train("whole", tmp_path / "a", on_episode=lambda episode: None)
    assert carried == {False}
    train("whole", tmp_path / "b", on_episode=jaxrl.with_trajectory(lambda episode: None))
    assert carried == {False, True}


def test_the_next_chunk_runs_while_the_last_is_logged(tmp_path, monkeypatch):
    """Even if, as on a GPU, the call that starts a chunk returns only once it has run."""
    logged, calls, overlapped, chunk = threading.Event(), [], [], CompiledDriver.chunk

    def blocking(driver, limits):
        calls.append(limits)
        if len(calls) == 2:
            overlapped.append(logged.wait(30))
        return chunk(driver, limits)

    monkeypatch.setattr(CompiledDriver, "chunk", blocking)
    train("whole", tmp_path, on_episode=lambda _: logged.set())
    assert overlapped == [True]

"""The run folder's contract, against a replay of the run in plain Python."""

import itertools
import re
import statistics
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from jaxrl.drivers.compiled import CompiledDriver
from jaxrl.runs import checkpoints
from jaxrl.telemetry.sinks import console
from jaxrl.training import journal, loop
from jaxrl.training.watching import Stopwatch
from tests.small_runs import save_checkpoint
from tests.telemetry.recording import Recorder
from tests.training import scripted
from tests.training.scripted import LIMIT, OBSERVERS, TICKS, train


@pytest.fixture(scope="module", params=["whole", "fixed"])
def trained(request, tmp_path_factory):
    return request.param, train(request.param, tmp_path_factory.mktemp("run")).path


def replay(rows, mode, budget):
    """From nothing but each observer's episode lengths: the rows, and each update's last step."""
    lengths = [[r["length"] for r in rows if r["observer"] == o] for o in range(OBSERVERS)]
    finished, age = [0] * OBSERVERS, [0] * OBSERVERS
    step, edges, endings = 0, [], []
    while step < budget:
        playing = list(range(OBSERVERS))
        for _ in range(TICKS if mode == "fixed" else LIMIT):
            step += len(playing)
            for observer in list(playing):
                age[observer] += 1
                if lengths[observer][finished[observer] :][:1] == [age[observer]]:
                    endings.append((step, len(edges) + 1, observer, finished[observer]))
                    finished[observer] += 1
                    age[observer] = 0
                    if mode == "whole":
                        playing.remove(observer)
        edges.append(step)
    assert max(age) < LIMIT, "an episode is missing from the log"
    return endings, edges


def test_episodes_are_numbered_and_ordered_as_they_were_played(trained):
    mode, folder = trained
    rows = scripted.episodes(folder)
    header = "step,update,observer,episode,return,length,terminated,truncated,info/left\n"
    assert (folder / "episodes.csv").read_text().startswith(header)
    endings, edges = replay(rows, mode, 600)
    assert [(r["step"], r["update"], r["observer"], r["episode"]) for r in rows] == endings
    assert len({row["step"] for row in rows}) < len(rows), "no two episodes ended together"
    summary = scripted.manifest(folder)
    assert (summary["steps"], summary["updates"]) == (edges[-1], len(edges))
    assert (summary["format_version"], summary["status"]) == (2, "finished")
    assert summary["solved_at_step"] is None
    assert {"versions", "devices", "command", "git_commit"} <= summary.keys()


def test_returns_are_raw_and_termination_wins(trained):
    rows = scripted.episodes(trained[1])
    for row in rows:
        assert row["return"] == sum(range(int(row["length"]) + 1))
        assert (row["terminated"], row["truncated"]) == (
            row["info/left"] == 0,
            row["info/left"] > 0,
        )
    assert {row["terminated"] for row in rows if row["length"] == LIMIT} == {0, 1}


def test_windows_close_past_each_multiple_and_cover_every_episode(trained):
    mode, folder = trained
    episodes = scripted.episodes(folder)
    _, edges = replay(episodes, mode, 600)
    closing = [next(edge for edge in edges if edge >= mark) for mark in range(50, 601, 50)]
    rows = scripted.json_lines(folder / "metrics.jsonl")
    assert [(r["step"], r["update"]) for r in rows] == [(s, edges.index(s) + 1) for s in closing]
    assert all(a["time"] < b["time"] for a, b in itertools.pairwise(rows))
    for start, row in zip([0, *closing], rows, strict=False):
        inside = [each for each in episodes if start < each["step"] <= row["step"]]
        returns = [each["return"] for each in inside]
        expected = {
            "episode/count": len(inside),
            "episode/return_mean": statistics.mean(returns),
            "episode/return_min": min(returns),
            "episode/return_max": max(returns),
            "episode/return_std": statistics.pstdev(returns),
            "episode/length_mean": statistics.mean(each["length"] for each in inside),
            "episode/info/left_mean": statistics.mean(each["info/left"] for each in inside),
        }
        assert {key: row[key] for key in row if "episode/" in key} == pytest.approx(expected)
        assert row["speed/steps_per_second"] > 0
    histograms = scripted.json_lines(folder / "media" / "index.jsonl")
    assert sum(sum(each["counts"]) for each in histograms) == len(episodes)


def test_a_window_in_which_no_episode_ended_has_no_statistics(tmp_path):
    train("fixed", tmp_path, {"total_steps": 30_000, "logging.every_steps": 1})
    rows = scripted.json_lines(tmp_path / "metrics.jsonl")
    ended = {row["update"] for row in scripted.episodes(tmp_path)}
    empty = [row for row in rows if row["update"] not in ended]
    assert empty
    assert all([key for key in row if "episode/" in key] == ["episode/count"] for row in empty)
    # A linear schedule follows the steps done before each update.
    rates = [1e-3 * (1 - (row["step"] - 12) / 30_000) for row in rows]
    assert [row["train/learning_rate"] for row in rows] == pytest.approx(rates, abs=1e-9)


def test_the_default_is_at_most_a_thousand_windows(tmp_path):
    run = train("fixed", tmp_path, {"total_steps": 30_000, "logging.every_steps": None})
    assert len(run.metrics) == 1000
    histograms = scripted.json_lines(tmp_path / "media" / "index.jsonl")
    assert [each["step"] for each in histograms] == list(range(600, 30_001, 600))
    ended = np.bincount((run.episodes["step"] - 1) // 600)
    assert [sum(each["counts"]) for each in histograms] == ended.tolist()


def test_speed_is_true_when_the_host_finds_two_chunks_done(tmp_path, monkeypatch):
    """On a clock that only the device moves, at 100 steps a second."""
    chunk, steps = CompiledDriver.chunk, []

    def finished_chunk(driver, limits):
        reports = jax.block_until_ready(chunk(driver, limits))
        steps.append(int(np.sum(np.asarray(reports[0].steps))))
        return reports

    monkeypatch.setattr(CompiledDriver, "chunk", finished_chunk)
    monkeypatch.setattr(Stopwatch, "now", lambda _: sum(steps) / 100)
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 1)
    rows = train("fixed", tmp_path).metrics
    assert rows["speed/steps_per_second"].tolist() == pytest.approx([100] * 12)
    assert rows["time"].tolist() == pytest.approx(rows["step"] / 100)


class Sleepy(jaxrl.Sink):
    def write(self, record):
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ({"evaluation.every_steps": 70}, {}),
        ({"checkpoint.every_steps": 130, "checkpoint.every_seconds": 0.001}, {}),
        ({"logging.sinks": ["console", "tensorboard"], "logging.every_steps": 7}, {}),
        ({"monitor.enabled": True}, {"sinks": [Sleepy()]}),
        ({}, {"on_episode": lambda episode: None}),
        ({}, {"on_step": lambda step: None}),
    ],
)
def test_only_config_and_seed_decide_the_result(trained, tmp_path, overrides, options):
    mode, folder = trained
    train(mode, tmp_path, overrides, **options)
    assert scripted.outcome(tmp_path) == scripted.outcome(folder)


def test_chunk_length_changes_nothing_and_the_seed_does(trained, tmp_path, monkeypatch):
    mode, folder = trained
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)  # One update in each.
    short = train(mode, tmp_path / "short").path
    assert scripted.outcome(short) == scripted.outcome(folder)
    expected = [pytest.approx(row) for row in scripted.untimed_metrics(folder)]
    assert scripted.untimed_metrics(short) == expected
    other = train(mode, tmp_path / "other", {"seed": 1}).path
    assert scripted.episodes(other) != scripted.episodes(folder)


@pytest.mark.parametrize("edge", [2**31, 2**32])
def test_steps_do_not_wrap_in_any_log(tmp_path, edge):
    common = {"monitor.enabled": True, "logging.sinks": ["tensorboard"]}
    train("fixed", tmp_path, common | {"total_steps": 24})
    arrays, notes = checkpoints.load_latest(tmp_path)
    start, end = edge - 60, edge + 60
    arrays["progress/steps"] = np.array(divmod(start, 2**32), np.uint32)
    notes = replace(notes, steps=start, window=notes.window | {"start_step": start})
    save_checkpoint(tmp_path, checkpoints.Checkpoint(arrays, notes), keep=1)

    run = train("fixed", tmp_path, common | {"total_steps": end}, resume=True)
    later = run.episodes.query("update > 2")
    assert ((later["step"] - start - 1) // 12 + 3 == later["update"]).all()
    assert later["step"].max() > edge
    assert run.summary["steps"] == checkpoints.latest_step(tmp_path) == end
    assert run.metrics["step"].iloc[-1] == run.system["step"].iloc[-1] == end
    assert scripted.json_lines(tmp_path / "media" / "index.jsonl")[-1]["step"] == end
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert board.Scalars("train/loss")[-1].step == end


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        ({"total_steps": 5}, "Finished after 12 steps and "),
        ({"stop_at_return": 99}, "Not solved after 600 steps and "),
        ({"stop_at_return": 1}, "Solved after {steps} steps and "),
    ],
)
def test_closing_lines(tmp_path, capsys, overrides, verdict):
    folder = tmp_path / "my run"
    run = train("fixed", folder, overrides | {"logging.sinks": ["console", "tensorboard"]})
    out, err = capsys.readouterr()
    first, evaluation, where, board = out.splitlines()[-4:]
    assert first.startswith(verdict.format(steps=run.summary["solved_at_step"]))
    score = run.metrics["eval/return_mean"].iloc[-1]
    assert evaluation == f"Evaluation: mean return {score:.5g} over 8 greedy episodes."
    assert where == f"Run: {folder}"
    assert board == f"View it: tensorboard --logdir '{folder}/tensorboard'"
    assert "Device: cpu" in err


def test_the_closing_lines_say_how_to_get_tensorboard(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    train("whole", tmp_path, {"logging.sinks": ["console", "tensorboard"]})
    advice = (
        f"View it, after `pip install tensorboard`: tensorboard --logdir {tmp_path}/tensorboard"
    )
    assert capsys.readouterr().out.splitlines()[-1] == advice


def test_the_console_is_live_within_a_window_that_is_logged_as_one_row(tmp_path, monkeypatch):
    lines, shown = [], threading.Event()
    monkeypatch.setattr(console, "say", lambda line: (lines.append(line), shown.set()))
    monkeypatch.setattr(journal, "_PREVIEW_SECONDS", 0)

    def wait_for_a_line(episode):
        if episode.update == 20:
            assert shown.wait(30)
            raise KeyboardInterrupt

    huge = {"total_steps": 10**12, "logging.every_steps": None, "logging.sinks": ["console"]}
    with pytest.raises(KeyboardInterrupt):
        train("whole", tmp_path, huge, on_episode=wait_for_a_line, sinks=[other := Recorder()])
    run = jaxrl.load_run(tmp_path)
    assert run.metrics["step"].tolist() == other.steps() == [run.summary["steps"]]
    pattern = r"step (\d+)/1,000,000,000,000  return ([\d.]+)  [\d,]+ steps/s  [\d:]+ left"
    step, mean = re.fullmatch(pattern, lines[0]).groups()
    # It is the mean of the episodes of the latest few updates.
    assert int(step) in set(run.episodes.groupby("update")["step"].max().loc[:19])
    latest_first = run.episodes["return"][run.episodes["step"] <= int(step)][::-1].astype(float)
    assert mean in {f"{value:.5g}" for value in latest_first.expanding().mean()[3::OBSERVERS]}


def test_solving_stops_soon_after_enough_episodes_have_ended(tmp_path):
    run = train("fixed", tmp_path, {"stop_at_return": 1})
    hundredth, summary = run.episodes["update"][99], run.summary
    assert summary["solved_at_step"] == summary["steps"] == 12 * summary["updates"]
    # It may wait for its cohort to close and then to end, each at most two updates of 3 ticks.
    assert hundredth <= summary["updates"] <= hundredth + 4


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_no_thread_is_left_behind(tmp_path, error):
    before = set(threading.enumerate())
    overrides = {"monitor.enabled": True, "logging.sinks": ["console", "tensorboard"]}
    if error:
        with pytest.raises(error):
            train(
                "whole", tmp_path, overrides, on_episode=scripted.after(9, scripted.raising(error))
            )
    else:
        train("whole", tmp_path, overrides)
    # The pool that compiled winds itself up.
    assert [t for t in set(threading.enumerate()) - before if "compile" not in t.name] == []
    assert len(scripted.json_lines(tmp_path / "system.jsonl")) >= 2


def test_a_share_of_the_episodes_is_kept_by_the_seed_alone(trained, tmp_path):
    mode, folder = trained
    whole, called, share = jaxrl.load_run(folder), [], {"logging.episode_share": 0.4}
    run = train(mode, tmp_path / "once", share, on_episode=called.append)
    assert len(called) == len(whole.episodes) == run.metrics["episode/count"].sum()
    assert run.metrics["episode/return_mean"].equals(whole.metrics["episode/return_mean"])
    assert len(run.episodes.merge(whole.episodes)) == len(run.episodes)
    assert run.metrics["episode/kept"].fillna(run.metrics["episode/count"]).sum() == len(
        run.episodes
    )
    assert stats.binomtest(len(run.episodes), len(whole.episodes), 0.4).pvalue > 1e-3
    # Training differently, with a resume, keeps the same episodes.
    other = share | {"algorithm.learning_rate": 0.5}
    train(mode, tmp_path / "twice", other | {"total_steps": 200})
    resumed = train(mode, tmp_path / "twice", other, resume=True)
    assert resumed.episodes[["observer", "episode"]].equals(run.episodes[["observer", "episode"]])


def test_the_lottery_favours_no_observer_episode_or_seed():
    observers, episodes = np.indices((100, 100)).reshape(2, -1)
    first, second = (journal._lottery(seed, observers, episodes) for seed in (0, 1))
    assert len(np.unique([first, second])) == 20_000
    assert stats.kstest(first, "uniform").pvalue > 1e-3
    for other in (second, observers, episodes, np.roll(first, 1), np.roll(first, 100)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04


@pytest.mark.parametrize(("free", "warnings"), [(1000, 1), (10**9, 0)])
def test_a_run_that_will_fill_its_disk_says_so_once(tmp_path, monkeypatch, capsys, free, warnings):
    monkeypatch.setattr(loop, "_FORECAST_SECONDS", 0)
    monkeypatch.setattr(loop.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    train("whole", tmp_path)
    assert capsys.readouterr().err.count("Lower logging.episode_share") == warnings

import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl.config.loading import load_config
from jaxrl.drivers.compiled import CompiledDriver
from jaxrl.runs.checkpoints import load_latest
from jaxrl.studies import batches
from jaxrl.studies.search import Space, fresh_seeds, suggest
from jaxrl.support.errors import Terminated
from jaxrl.training.watching import Stopwatch

RATE = "algorithm.learning_rate"
TINY = {
    "total_steps": 1500,
    "num_observers": 4,
    "env": {"params": {"max_steps_in_episode": 30}},
    "algorithm": {"name": "reinforce", "schedule": "constant"},
    "network": {"hidden": []},
    "normalize": {"observations": False, "rewards": False},
    "evaluation": {"episodes": 4},
    "logging": {"sinks": []},
    "monitor": {"enabled": False},
}


@pytest.fixture(autouse=True)
def batches_of_two(monkeypatch):
    """So that nearly every test uses one program, and has several batches."""
    monkeypatch.setattr(batches, "_MOST_MEMBERS", 2)


@pytest.fixture
def tiny_file(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY | {"logging": {"sinks": ["console"]}}))
    return str(tmp_path / "tiny.json")


def episodes(run):
    return (run.path / "episodes.csv").read_text()


def recording(made):
    class Recorder(jaxrl.Sink):
        def open(self, info):
            self.info, self.steps = info, []
            made.append(self)

        def write(self, record):
            if isinstance(record, jaxrl.Metrics):
                self.steps.append(record.step)

        def close(self, status):
            self.status = status

    return Recorder


def test_a_member_of_a_grid_trains_as_it_would_alone(tmp_path):
    sinks, grid = [], {RATE: [0.01, 0.1]}
    runs = jaxrl.sweep(TINY, seeds=[3, 8], grid=grid, run_dir=tmp_path, sinks=[recording(sinks)])
    assert [str(run.path.relative_to(tmp_path)) for run in runs] == [
        f"{RATE}={rate}/seed-{seed}" for rate in (0.01, 0.1) for seed in (3, 8)
    ]
    assert len({episodes(run) for run in runs}) == 4
    alone = jaxrl.fit(runs[3].path / "config.yaml", run_dir=tmp_path / "alone")
    assert (alone.config.seed, alone.config.algorithm.learning_rate) == (8, 0.1)
    assert episodes(alone) == episodes(runs[3])
    together = load_latest(runs[3].path).arrays
    for name, array in load_latest(alone.path).arrays.items():
        np.testing.assert_allclose(together[name], array, rtol=1e-4, atol=1e-6, err_msg=name)

    by_path = {sink.info.path: sink for sink in sinks}
    for run in runs:
        assert by_path[run.path].steps == run.metrics["step"].tolist()
        assert by_path[run.path].status == "finished"
    infos = [by_path[run.path].info for run in runs]
    assert infos[0].group == infos[1].group != infos[2].group == infos[3].group
    assert len({info.id for info in infos}) == len({info.name for info in infos}) == 4


def test_each_member_stops_and_fails_on_its_own_account(tmp_path, tiny_file, capsys):
    grid = [f"{RATE}=1e38,0.01", "total_steps=500,4000"]
    study = tmp_path / "study"
    assert main(["sweep", "--config", tiny_file, "--run-dir", str(study), *grid[::-1]]) == 1
    out, err = capsys.readouterr()
    for budget in (500, 4000):
        good = jaxrl.load_run(study / f"{RATE}=0.01,total_steps={budget}" / "seed-0").summary
        assert good["status"] == "finished"
        assert budget <= good["steps"] < budget + 4 * 30
        bad = study / f"{RATE}=1e+38,total_steps={budget}" / "seed-0"
        assert jaxrl.load_run(bad).summary["status"] == "failed"
        assert f"{bad}: TrainingError: Update" in err
    rows = [line.split() for line in out.splitlines()]
    assert rows[3][:4] == ["4000", "1e+38", "0/1", "1"]
    assert 1 < float(rows[3][-1]) <= 30  # A failed seed has a score too.
    assert rows[4][:4] == ["4000", "0.01", "1/1", "-"]
    assert rows[4][-1] == f"{good['evaluation']['final']:.5g}"
    assert "4/4 runs  100%  2 failed" in err
    assert "steps/s" not in err  # No member has a console of its own.


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)]
)
def test_a_signal_saves_and_resuming_changes_nothing(tmp_path, number, raised):
    whole = jaxrl.sweep(TINY, seeds="0-5", run_dir=tmp_path / "whole")
    sent = []

    def send(_):
        if not sent:
            sent.append(os.kill(os.getpid(), number))

    study = tmp_path / "cut"
    with pytest.raises(raised):
        jaxrl.sweep(TINY, seeds="0-3", run_dir=study, on_episode=send)
    assert sorted(path.name for path in study.glob("seed-*")) == ["seed-0", "seed-1"]
    for path in study.glob("seed-*"):
        summary = jaxrl.load_run(path).summary
        assert summary["status"] == "interrupted"
        assert 0 < load_latest(path).notes.steps == summary["steps"] < 1500

    # With no config, and with more seeds.
    assert main(["train", "--run-dir", str(study), "--resume", "--seeds", "4-5"]) == 0
    written = (study / "seed-0" / "run.json").stat().st_mtime_ns
    resumed = jaxrl.sweep(TINY, run_dir=study, resume=True)
    assert (study / "seed-0" / "run.json").stat().st_mtime_ns == written
    assert list(map(episodes, resumed)) == list(map(episodes, whole))


def test_a_study_is_not_overwritten_or_mixed_with_another(tmp_path):
    jaxrl.sweep(TINY, seeds=[0, 1], run_dir=tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for options, cause in [
        ({"resume": False}, "already holds a study"),
        ({"grid": {RATE: [0.1]}}, "seeds alone"),
        ({"seeds": [2], "overrides": {"num_observers": 2}}, "num_observers cannot change"),
        ({"run_dir": tmp_path / "seed-0"}, "single run"),
    ]:
        with pytest.raises(jaxrl.InputError, match=cause):
            jaxrl.sweep(TINY, **{"run_dir": tmp_path, "resume": True} | options)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda study: "{", "Cannot read"),
        (lambda study: "[]", "damaged"),
        (lambda study: json.dumps(study | {"format_version": 99}), "newer"),
        (lambda study: json.dumps(study).replace('"folder": ""', '"folder": "../x"'), "not a fol"),
        (lambda study: json.dumps(study).replace("CartPole-v1", "theirs:Env"), "If you trust"),
    ],
)
def test_a_bad_study_file_is_refused(tmp_path, capsys, change, cause):
    jaxrl.sweep(TINY, seeds=[0, 1], run_dir=tmp_path)
    file = tmp_path / "study.json"
    file.write_text(change(json.loads(file.read_text())))
    assert main(["train", "--run-dir", str(tmp_path), "--resume"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": {"env.id": ["CartPole-v1", "CartPool-v1"]}}, "CartPool"),
        ({"grid": {"devices": [1, 64]}}, "64 were asked"),
        ({"grid": {"logging.info": [[], ["nothing"]]}}, "nothing"),
        ({"grid": {"logging.sinks": [[], ["nowhere"]]}}, "nowhere"),
        ({"sinks": [jaxrl.Sink()]}, "each run needs its own"),
        ({"seeds": [1], "overrides": {"seed": 2}}, "seed cannot"),
        ({"trials": 2}, "what to search"),
        ({"trials": 0, "grid": {RATE: "0.1..1"}}, "trials must"),
        ({"trials": 2, "grid": {RATE: "0..1:log"}}, "above 0"),
        ({"trials": 2, "grid": {RATE: "1..0.1"}}, "lower first"),
        ({"trials": 2, "grid": {RATE: "0.1..1:cubic"}}, "LOW..HIGH"),
        ({"trials": 2, "grid": {"algorithm.gamma": "0.5..2"}}, "gamma"),
        ({"trials": 2, "grid": {"evaluation.episodes": [0, 4]}}, "by evaluating"),
    ],
)
def test_nothing_starts_unless_every_point_can(tmp_path, options, cause):
    with pytest.raises(jaxrl.InputError, match=cause):
        jaxrl.sweep(TINY, run_dir=tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


def test_above_32_runs_every_sink_still_gets_every_run(tmp_path):
    got = {}

    class Counter(jaxrl.Sink):
        def open(self, info):
            self.episodes = got[info.path] = []

        def write(self, record):
            if isinstance(record, jaxrl.Episodes):
                self.episodes += record.columns["return"].tolist()

    changes = {"logging.sinks": ["tensorboard"], "total_steps": 1}
    runs = jaxrl.sweep(TINY, changes, seeds=range(34), run_dir=tmp_path, sinks=[Counter])
    assert got == {run.path: pytest.approx(run.episodes["return"].tolist()) for run in runs}
    assert len(list(tmp_path.glob("*/tensorboard/*"))) == 34


def test_a_search_rescores_its_winner_on_fresh_seeds_and_resumes(tmp_path, tiny_file, capsys):
    def search(folder, trials):
        options = ["--seeds", "0-1", "--trials-at-once", "2", "--trials", str(trials), "--resume"]
        space = [f"{RATE}=1e-4..1:log", "total_steps=1,1500"]
        run_dir = ["--run-dir", str(tmp_path / folder)]
        assert main(["sweep", "--config", tiny_file, *run_dir, *options, *space]) == 0
        return json.loads((tmp_path / folder / "study.json").read_text())["trials"]

    trials, study = search("whole", 4), tmp_path / "whole"
    assert len({trial[RATE] for trial in trials}) == 4

    def scores(folder):
        runs = map(jaxrl.load_run, folder.glob("seed-*"))
        return {run.config.seed: run.summary["evaluation"]["final"] for run in runs}

    (fresh,) = study.glob("*-fresh")
    best = study / fresh.name.removesuffix("-fresh")
    totals = [sum(scores(folder).values()) for folder in study.glob("trial-???")]
    assert sum(scores(best).values()) == max(totals) > min(totals)
    assert sorted(scores(fresh)) == [2, 3, 4, 5, 6]
    assert load_config(study / "winner.yaml").algorithm == (
        jaxrl.load_run(best / "seed-0").config.algorithm
    )
    after_winner = capsys.readouterr().out.partition("fresh seeds")[2]
    assert f"{np.mean(list(scores(fresh).values())):.5g}" in after_winner

    search("cut", 2)
    shutil.rmtree(tmp_path / "cut" / "trial-001")
    assert search("cut", 4) == trials
    assert scores(tmp_path / "cut" / "trial-001") == scores(study / "trial-001")


def test_suggestions_close_in_on_a_known_peak_and_away_from_failures():
    space = Space({}, {}, {"algorithm.gamma": "0..1", "num_observers": "1..8"})
    asked, scores = [], []
    for _ in range(6):
        asked += suggest(space, asked, scores, 8)
        gammas = np.array([params["algorithm.gamma"] for params in asked])
        scores = np.where(gammas < 0.3, -np.inf, -abs(gammas - 0.8)).tolist()
    assert np.median(abs(gammas[-16:] - 0.8)) < 0.12  # Uniform draws give 0.3.
    assert all(type(params["num_observers"]) is int for params in asked)


def test_fresh_seeds_stay_in_range_and_unused():
    assert fresh_seeds([2**32 - 2, 1]) == [2**32 - 1, 0, 2, 3, 4]


def test_many_runs_share_longer_chunks_so_that_the_host_keeps_up(tmp_path, monkeypatch):
    """On a clock that only the device moves, at 20,000 steps a second."""
    chunk, seconds = CompiledDriver.chunk, []

    def finished_chunk(driver, limits):
        reports = jax.block_until_ready(chunk(driver, limits))
        seconds.append(sum(int(np.sum(np.asarray(each.steps))) for each in reports) / 20_000)
        return reports

    monkeypatch.setattr(CompiledDriver, "chunk", finished_chunk)
    monkeypatch.setattr(Stopwatch, "now", lambda _: sum(seconds))
    monkeypatch.setattr(batches, "_MOST_MEMBERS", 18)
    jaxrl.sweep(TINY | {"total_steps": 6000}, seeds=range(18), run_dir=tmp_path)
    assert max(seconds) == pytest.approx(1, abs=0.25)

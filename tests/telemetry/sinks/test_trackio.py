import math
from datetime import datetime

import pytest

from jaxrl.config.schema import TrackioConfig
from jaxrl.runs.sync import sync_run
from jaxrl.support.errors import InputError
from jaxrl.telemetry.sinks.trackio import TrackioSink
from tests.telemetry.recording import PICTURE, add_samples, add_ticks, add_window, make_run, start

trackio = pytest.importorskip("trackio")
Storage = trackio.SQLiteStorage


@pytest.fixture(params=["sqlite", "jsonl"])
def storage_mode(request, monkeypatch):
    """Trackio chooses jsonl by itself on a network disk."""
    monkeypatch.setenv("TRACKIO_STORAGE_MODE", request.param)
    return request.param


@pytest.fixture
def project(tmp_path):
    return tmp_path.name


def begin(path, project, lengths=None, **info):
    return start(path, ["trackio"], lengths, {"trackio": {"project": project}}, **info)


def runs(project):
    trackio.fragments.import_inbox_dir()  # As its dashboard does every few seconds.
    return list(trackio.Api().runs(project))


def series(run, key):
    rows = Storage.get_logs(run.project, run_id=run.id)
    return [(row["step"], row[key]) for row in rows if key in row]


def test_trackio_reads_back_every_kind_of_record(tmp_path, project, storage_mode, capsys):
    logbook, dispatcher = begin(tmp_path, project, group="study")
    add_ticks(logbook, 1)
    add_samples(logbook, 50)
    row = {"step": 2_147_484_672, "time": 11, "run": 1, "timestamp": 2, "a>": 3, "a<": math.inf}
    logbook.add_metrics([row])
    logbook.add_histogram("episode/return", 160, [1, 1, 4])
    logbook.add_image("frame", 160, PICTURE)
    assert dispatcher.close("finished") == []
    assert capsys.readouterr().out == ""

    (run,) = runs(project)
    assert (run.id, run.name, run.config["_Group"]) == ("abc123", "demo", "study")
    assert (run.config["algorithm"], run.config["metadata"]["devices"]) == (
        {"gamma": 0.5},
        ["Test GPU"],
    )
    assert series(run, "episode/return") == [(32 + n // 32 * 32, n) for n in range(160)]
    assert len(series(run, "episode/length")) == 160
    odd = [series(run, key) for key in ("run_2", "timestamp_2", "a>")]
    assert odd == [[(2_147_484_672, value)] for value in (1, 2, 3)]
    assert math.isnan(series(run, "a<")[0][1])
    assert sum(series(run, "episode/return/histogram")[0][1]["values"]) == 3
    image = trackio.utils.MEDIA_DIR / series(run, "frame/image")[0][1]["file_path"]
    assert image.read_bytes() == (tmp_path / "media/frame-160.png").read_bytes()
    samples = Storage.get_system_logs(project, run_id=run.id)
    assert [sample["gpu/0/utilization_percent"] for sample in samples] == list(range(50))
    assert datetime.fromisoformat(samples[25]["timestamp"]).timestamp() == 1.7e9 + 0.25


def test_a_resume_leaves_each_step_once(tmp_path, project, storage_mode):
    logbook, dispatcher = begin(tmp_path, project)
    add_window(logbook, 1)
    checkpoint = logbook.lengths()
    add_window(logbook, 2)
    add_window(logbook, 3, steps=90)
    dispatcher.close("interrupted")

    logbook, dispatcher = begin(tmp_path, project, checkpoint, config={"total_steps": 9})
    for update in (2, 3):
        add_window(logbook, update)
    assert dispatcher.close("finished") == []
    (run,) = runs(project)
    cut_short = [270] if storage_mode == "jsonl" else []
    assert sorted(step for step, _ in series(run, "train/loss")) == [100, 200, *cut_short, 300]
    assert run.config["total_steps"] == 9


def test_runs_of_one_name_stay_apart_however_often_they_are_synced(tmp_path, project, storage_mode):
    make_run(tmp_path / "a", windows=2)
    make_run(tmp_path / "b", windows=3)
    for folder in "abab":
        assert sync_run(tmp_path / folder, ["trackio"], {"logging.trackio.project": project}) == []
    steps = sorted([step for step, _ in series(run, "train/loss")] for run in runs(project))
    assert steps == [[100, 200], [100, 200, 300]]


def test_a_store_that_cannot_be_written_is_reported(tmp_path, project):
    Storage.get_project_db_path(project).mkdir(parents=True)
    logbook, dispatcher = begin(tmp_path, project)
    add_window(logbook, 1)
    (loss,) = dispatcher.close("finished")
    assert loss.startswith("Sink trackio failed and missed 1 metrics row")
    Storage.get_project_db_path(project).rmdir()


def test_a_name_that_trackio_reserves_is_refused_before_training():
    with pytest.raises(InputError, match=r"logging\.trackio\.project.*reserved"):
        TrackioSink(TrackioConfig(project="my_system"))

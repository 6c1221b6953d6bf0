import json

import numpy as np
import pytest

from jaxrl.runs.folder import RunFolder
from jaxrl.runs.reader import StoredRun
from jaxrl.support.errors import InputError
from jaxrl.telemetry.logbook import Logbook

HEADER = "step,update,observer,episode,return,length,terminated,truncated"
EPISODES = f"{HEADER}\n20,1,0,0,-1.5,20,1,0\n{2**53 + 1},2,1,0,500,500,0,1\n"
METRICS = [
    {"step": 20, "update": 1, "time": 0.5, "train/loss": None},
    {"step": 2**53 + 1, "update": 2, "time": 1.5, "train/loss": None, "new/thing": 3},
]
METRICS_TEXT = "".join(json.dumps(row) + "\n" for row in METRICS)


@pytest.fixture(autouse=True)
def a_running_run(tmp_path):
    RunFolder.create(tmp_path, "run").close()


def test_episodes_keep_their_types_and_huge_steps(tmp_path):
    (tmp_path / "episodes.csv").write_text(EPISODES)
    episodes = StoredRun(tmp_path).episodes()
    assert episodes["step"].tolist() == [20, 2**53 + 1]
    assert episodes["return"].tolist() == [-1.5, 500]
    assert episodes[episodes["truncated"]]["observer"].tolist() == [1]


def test_returns_come_back_as_the_logbook_got_them(tmp_path):
    generator = np.random.default_rng(0)
    returns = (generator.normal(size=500) * 10.0 ** generator.integers(-30, 30, 500)).astype("f4")
    returns[:3] = np.nan, np.inf, -np.inf
    columns = dict.fromkeys(HEADER.split(","), np.ones(500, int))
    Logbook(tmp_path).add_episodes(columns | {"return": returns})
    np.testing.assert_array_equal(StoredRun(tmp_path).episodes()["return"].astype("f4"), returns)


def test_null_and_absent_metrics_are_nan(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(METRICS_TEXT)
    metrics = StoredRun(str(tmp_path)).metrics.frame()
    assert metrics["step"].tolist() == [20, 2**53 + 1]
    assert metrics["train/loss"].dtype == float and metrics["train/loss"].isna().all()
    assert metrics["new/thing"].fillna(-1).tolist() == [-1, 3]


@pytest.mark.parametrize(
    ("name", "read", "text", "header_lines"),
    [
        ("episodes.csv", StoredRun.episodes, EPISODES, 1),
        ("metrics.jsonl", lambda run: run.metrics.frame(), METRICS_TEXT, 0),
    ],
    ids=["episodes", "metrics"],
)
def test_a_log_cut_at_any_byte_gives_its_whole_rows(tmp_path, name, read, text, header_lines):
    for length in range(len(text) + 1):
        (tmp_path / name).write_bytes(text[:length].encode())
        whole = max(text[:length].count("\n") - header_lines, 0)
        steps = read(StoredRun(tmp_path))["step"]
        assert (steps.tolist(), steps.dtype) == ([20, 2**53 + 1][:whole], "int64")


def test_logs_not_yet_written_are_empty_tables(tmp_path):
    assert ",".join(StoredRun(tmp_path).episodes()) == HEADER
    assert list(StoredRun(tmp_path).metrics.frame()) == ["step", "update", "time"]
    assert list(StoredRun(tmp_path).system.frame()) == ["time", "step"]


def test_further_columns_and_non_finite_returns_are_read(tmp_path):
    rows = "5,1,0,0,nan,5,1,0,2.5\n6,1,1,0,-inf,5,1,0,\n"
    (tmp_path / "episodes.csv").write_text(f"{HEADER},info/height\n{rows}")
    episodes = StoredRun(tmp_path).episodes().fillna(7)
    assert episodes["info/height"].tolist() == [2.5, 7]
    assert episodes["return"].tolist() == [7, float("-inf")]


def test_damage_and_a_missing_folder_are_named(tmp_path):
    (tmp_path / "system.jsonl").write_bytes(b'{"time": 0, "step": 0}\n\xff{"ti\n')
    with pytest.raises(InputError, match=r"system\.jsonl is damaged: line 2"):
        StoredRun(tmp_path).system.frame()
    (tmp_path / "episodes.csv").write_text(EPISODES + "what,1,0,0,1,1,1,0\n")
    with pytest.raises(InputError, match=r"episodes\.csv is damaged"):
        StoredRun(tmp_path).episodes()
    with pytest.raises(InputError, match="nowhere"):
        StoredRun(tmp_path / "nowhere").metrics.frame()


def test_the_last_values_come_from_the_last_whole_rows_that_have_them(tmp_path):
    rows = [{"step": 1, "rare": 5}, *({"step": n, "padding": "x" * 99} for n in range(2, 999))]
    rows.append({"step": 999, "rare": None})
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "metrics.jsonl").write_text(text + '{"step": 1000, "rare": 6}')
    assert StoredRun(tmp_path).last_metrics(["step", "rare", "absent"]) == {"step": 999, "rare": 5}


def test_a_value_that_is_no_number_is_refused_or_read_as_nan(tmp_path):
    values = [1.5, "much", [2], 10**400, None]
    text = "".join(json.dumps({"step": 1, "loss": value}) + "\n" for value in values)
    (tmp_path / "metrics.jsonl").write_text(text)
    metrics = StoredRun(tmp_path).metrics
    np.testing.assert_array_equal(metrics.lenient("loss"), [1.5, *[np.nan] * 4])
    with pytest.raises(InputError, match="a row's loss is not a number"):
        metrics["loss"]


def test_a_wrong_config_is_still_plain_data_and_its_line_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 3\ntotal_steps: many\n")
    run = StoredRun(tmp_path)
    assert run.plain_config == {"seed": 3, "total_steps": "many"}
    with pytest.raises(InputError, match=r"config\.yaml, line 2: total_steps"):
        _ = run.config

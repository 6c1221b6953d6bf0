import csv
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest

from jaxrl.support.errors import InputError
from jaxrl.telemetry.logbook import Logbook, measure_logs
from tests.telemetry.recording import PICTURE, add_samples, add_window, episodes_at


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_episodes_follow_the_contract(tmp_path):
    logbook = Logbook(tmp_path, info_columns=["a,b"])
    logbook.add_episodes(episodes_at([]) | {"info/a,b": np.zeros(0)})
    logbook.add_episodes(episodes_at([5]) | {"step": [2_147_484_672], "info/a,b": [0.25]})
    assert list(csv.reader((tmp_path / "episodes.csv").read_text().splitlines())) == [
        [*episodes_at([]), "info/a,b"],
        ["2147484672", "1", "1", "1", "2.5", "6", "0", "1", "0.25"],
    ]


def test_values_that_are_not_finite_become_null(tmp_path):
    row = {"step": np.int64(2**40), "a": np.float32("nan"), "b": -np.inf, "c": np.float32(0.5)}
    Logbook(tmp_path).add_metrics([row])
    assert rows(tmp_path / "metrics.jsonl") == [{"step": 2**40, "a": None, "b": None, "c": 0.5}]


@pytest.mark.parametrize(
    ("values", "counted"),
    [([1, 2, 3], 3), ([500] * 4, 4), ([1e30, 1e30], 2), ([1, np.nan, np.inf], 1), ([np.nan], 0)],
)
def test_histograms_count_the_finite_values(tmp_path, values, counted):
    Logbook(tmp_path).add_histogram("h", 1, np.array(values))
    stored = rows(tmp_path / "media/index.jsonl")
    assert sum(sum(row["counts"]) for row in stored) == counted
    assert all((np.diff(row["edges"]) > 0).all() for row in stored)


def test_images_stay_in_media_and_never_replace_each_other(tmp_path):
    logbook = Logbook(tmp_path)
    for frames in (PICTURE, 255 - PICTURE, np.stack([PICTURE, 255 - PICTURE])):
        logbook.add_image("../../a b", 7, frames)
    files = [tmp_path / "media" / row["file"] for row in rows(tmp_path / "media/index.jsonl")]
    assert [file.name for file in files] == ["a-b-7.png", "a-b-7-2.png", "a-b-7.gif"]
    with PIL.Image.open(files[0]) as still, PIL.Image.open(files[2]) as animation:
        assert np.array_equal(still, PICTURE)
        assert animation.n_frames == 2
    with pytest.raises(InputError, match="float64"):
        logbook.add_image("a", 7, PICTURE / 255)


def test_cutting_back_restores_the_folder(tmp_path):
    logbook, states = Logbook(tmp_path), []
    for update in (1, 2):
        add_window(logbook, update)
        add_samples(logbook, 2)
        logbook.add_image("frame", update, PICTURE)
        logbook.fsync()
        states.append((logbook.lengths(), contents(tmp_path)))
    for log in logbook.lengths():
        with (tmp_path / log).open("a") as file:
            file.write('{"half a li')
    assert measure_logs(tmp_path) == states[1][0]
    Logbook(tmp_path, states[0][0])
    assert contents(tmp_path) == states[0][1]


def test_a_log_shorter_than_its_checkpoint_is_not_padded(tmp_path, capsys):
    logbook = Logbook(tmp_path)
    add_samples(logbook, 3)
    log = tmp_path / "system.jsonl"
    log.write_bytes(log.read_bytes()[:-5])
    add_samples(Logbook(tmp_path, logbook.lengths()), 1, start=3)
    assert [row["gpu/0/utilization_percent"] for row in rows(log)] == [0, 1, 3]
    assert "system.jsonl is shorter" in capsys.readouterr().err


def test_threads_do_not_mix_lines(tmp_path):
    logbook = Logbook(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: add_samples(logbook, 200, start=200 * n), range(12)))
    stored = [row["gpu/0/utilization_percent"] for row in rows(tmp_path / "system.jsonl")]
    assert sorted(stored) == list(range(2400))
    assert logbook.lengths() == measure_logs(tmp_path)


def test_a_full_disk_is_a_training_error_and_leaves_whole_lines(tmp_path):
    pytest.importorskip("resource")
    script = """
import resource, sys
from jaxrl.telemetry.logbook import Logbook
logbook = Logbook(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (105, 105))
for step in range(20):
    logbook.add_metrics([{"step": step}])
"""
    command = [sys.executable, "-c", script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert f"TrainingError: Cannot write {tmp_path / 'metrics.jsonl'}" in result.stderr
    assert rows(tmp_path / "metrics.jsonl") == [{"step": step} for step in range(9)]

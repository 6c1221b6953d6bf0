import numpy as np
import pytest

from jaxrl.telemetry import logbook as logbook_module
from jaxrl.telemetry.dispatcher import Cursor, end_of_window
from jaxrl.telemetry.logbook import EPISODES, Logbook, LogReader
from jaxrl.telemetry.sink import Episodes, SystemSample
from tests.telemetry.recording import add_samples, add_window, episodes_at


def shown_steps(cursor, logbook):
    steps = []
    while cursor.is_behind(logbook.lengths()):
        for record in cursor.advance(logbook.lengths()):
            if isinstance(record, Episodes):
                assert np.array_equal(record.columns["return"], record.columns["step"] / 2)
                steps += record.columns["step"].tolist()
    return steps


@pytest.mark.parametrize("block_bytes", [16, 256, 1 << 18])
def test_a_window_ends_where_a_scan_of_every_line_says(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(logbook_module, "BLOCK_BYTES", block_bytes)
    steps = np.sort(np.random.default_rng(0).integers(5, 200, 400))
    Logbook(tmp_path).add_episodes(episodes_at(steps))
    lines = (tmp_path / EPISODES).read_bytes().splitlines(True)
    ends = np.cumsum([len(line) for line in lines]).tolist()
    log = LogReader(tmp_path / EPISODES)
    for step in range(0, 205, 3):
        assert end_of_window(log, ends[0], ends[-1], step) == ends[(steps <= step).sum()]
    assert list(b"".join(log.blocks(0, ends[-1])).splitlines(True)) == lines


@pytest.mark.parametrize("block_bytes", [16, 700, 1 << 18])
def test_a_short_run_is_shown_whole(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(logbook_module, "BLOCK_BYTES", block_bytes)
    logbook = Logbook(tmp_path)
    for update in range(1, 61):
        add_window(logbook, update, episodes=16, steps=16, seconds=0.002)
    assert shown_steps(Cursor(tmp_path, 50, {}), logbook) == list(range(1, 961))


def test_whole_and_thinned_windows_may_alternate(tmp_path):
    logbook = Logbook(tmp_path)
    for update in range(1, 7):
        add_window(logbook, update, episodes=500 if update % 2 else 2, steps=500, seconds=0.002)
    shown = shown_steps(Cursor(tmp_path, 50, {}), logbook)
    assert shown == sorted(set(shown))
    counts = np.bincount((np.array(shown) - 1) // 500)
    assert counts[1::2].tolist() == [2, 2, 2]
    assert all(50 < count < 70 for count in counts[::2])  # A 32nd of the reserve of 2,000.


def test_a_fast_run_is_thinned_evenly_to_the_rate_and_replays_alike(tmp_path):
    logbook = Logbook(tmp_path)
    cursor, live = Cursor(tmp_path, 50, {}), []
    for update in range(1, 201):
        add_window(logbook, update, episodes=1000, steps=1000, seconds=0.2)
        live += shown_steps(cursor, logbook)
    assert live == shown_steps(Cursor(tmp_path, 50, {}), logbook)
    assert live == sorted(set(live))
    assert len(live) <= 50 * 40 + 2000
    settled = [step for step in live if step > 180_000]
    assert len(settled) == 50 * 4
    assert 80 < np.diff(settled).min() <= np.diff(settled).max() < 120


def test_no_episodes_at_rate_zero_and_all_without_a_rate(tmp_path):
    logbook = Logbook(tmp_path)
    add_window(logbook, 1, episodes=30_000, steps=30_000)
    assert shown_steps(Cursor(tmp_path, 0, {}), logbook) == []
    assert shown_steps(Cursor(tmp_path, None, {}), logbook) == list(range(1, 30_001))


def test_tapered_series_stay_under_100_000_points_and_never_stop(tmp_path):
    logbook = Logbook(tmp_path)
    for update in range(1, 101):  # Over 5 hours at 20 episodes a second.
        add_window(logbook, update, episodes=4000, steps=4000, seconds=200)
    add_samples(logbook, 120_000)
    cursor, steps, times = Cursor(tmp_path, 20, {}, tapers=True), [], []
    while cursor.is_behind(logbook.lengths()):
        for record in cursor.advance(logbook.lengths()):
            steps += record.columns["step"].tolist() if isinstance(record, Episodes) else []
            times += [record.time] if isinstance(record, SystemSample) else []
    assert steps[:40_000] == list(range(1, 40_001))
    assert (len(steps), len(times)) == (40_000 + 9965, 40_000 + 4754)  # 3,000 log2(10), and of 3.
    assert sum(step > 200_000 for step in steps) == 3000
    assert max(np.diff(steps)) < 200 and times[-1] > 1199


def test_a_resume_tapers_as_the_whole_run_would(tmp_path):
    logbook = Logbook(tmp_path)
    add_window(logbook, 1, episodes=45_000, steps=45_000, seconds=1e4)
    checkpoint = logbook.lengths()
    add_window(logbook, 2, episodes=45_000, steps=45_000, seconds=1e4)
    whole = shown_steps(Cursor(tmp_path, 20, {}, tapers=True), logbook)
    assert shown_steps(Cursor(tmp_path, 20, checkpoint, tapers=True), logbook) == whole[-3000:]

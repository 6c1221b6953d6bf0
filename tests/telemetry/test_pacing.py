"""Rows that are sent as one, against the same statistics of their episodes."""

import numpy as np
import pytest

from jaxrl.telemetry.pacing import Pacer, joined
from jaxrl.telemetry.sink import Metrics


def statistics(returns):
    names = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    found = {f"episode/return_{name}": f(returns) for name, f in names.items() if len(returns)}
    return found | {"episode/count": len(returns)}


def test_a_joined_row_is_that_of_one_long_window():
    generator = np.random.default_rng(0)
    windows = [generator.normal(centre, 2, count) for centre, count in [(1, 3), (0, 0), (9, 40)]]
    seconds, rows = [1, 2, 5], []
    for n, returns in enumerate(windows, 1):
        own = {"update": n, "train/loss": n * n, "speed/steps_per_second": 100 / seconds[n - 1]}
        rows.append(Metrics(100 * n, sum(seconds[:n]), own | statistics(returns)))
    row = joined(rows)
    expected = {"update": 3, "train/loss": 14 / 3, "speed/steps_per_second": 300 / 8}
    assert (row.step, row.time) == (300, 8)
    assert row.values == pytest.approx(expected | statistics(np.concatenate(windows)))


def sent(count, seconds, evaluated=()):
    pacer, rows = Pacer(), []
    for n in range(1, count + 1):
        values = {"episode/count": 1} | ({"eval/return_mean": n} if n in evaluated else {})
        rows += pacer.add(Metrics(n, n * seconds / count, values))
    rows += pacer.take()
    assert sum(row.values["episode/count"] for row in rows) == count == rows[-1].step
    return rows


def test_slow_or_few_rows_go_alone_and_fast_ones_keep_to_the_pace():
    assert len(sent(1000, seconds=300)) == 1000
    assert len(sent(50, seconds=0.1)) == 50
    assert 200 < len(sent(1000, seconds=0.1)) < 250
    assert len(sent(100_000, seconds=600)) < 600 * 5 + 300


def test_an_evaluation_keeps_its_step_and_value():
    rows = [row for row in sent(1000, 0.1, (777, 778)) if "eval/return_mean" in row.values]
    assert [(row.step, row.values["eval/return_mean"]) for row in rows] == [(777, 777), (778, 778)]

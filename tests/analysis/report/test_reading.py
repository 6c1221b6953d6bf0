import pytest

from jaxrl.analysis.report.groups import read_run
from jaxrl.runs.reader import find_runs
from jaxrl.support.errors import InputError
from tests.analysis.report.made_runs import evaluated, make_run


def test_runs_are_found_at_any_depth_and_once(tmp_path):
    runs = [make_run(tmp_path / name) for name in ("alone", "study/a=1/seed-0", "study/seed-1")]
    (tmp_path / "study/loop").symlink_to(tmp_path / "study")
    (tmp_path / "latest").symlink_to(runs[0])
    assert find_runs([runs[0], tmp_path / "study", runs[1], tmp_path]) == runs


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        find_runs([tmp_path])
    with pytest.raises(InputError, match="typo is not a folder"):
        find_runs([make_run(tmp_path / "run"), tmp_path / "typo"])
    with pytest.raises(InputError, match="newer"):
        read_run(make_run(tmp_path / "future", format_version=99))


def test_the_training_score_weighs_the_last_hundred_episodes(tmp_path):
    windows = [(500, 0.0), (90, 10.0), (30, 50.0)]
    metrics = [
        {"step": step, "episode/count": count, "episode/return_mean": value}
        for step, (count, value) in enumerate(windows)
    ]
    run = read_run(make_run(tmp_path, metrics=[*metrics, {"step": 9, "episode/count": 0}]))
    assert run.scores.own == {"training": (90 * 10 + 30 * 50) / 120}


def test_a_killed_run_is_read_from_its_logs(tmp_path):
    metrics = [{"step": 2**33 + i, "eval/return_mean": v} for i, v in enumerate([5, 90, 40, None])]
    make_run(tmp_path, metrics=metrics, status="running", steps=7, **evaluated(5))
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 99999999999, "eval/ret')
    run = read_run(tmp_path)
    assert (run.steps, run.scores.own) == (2**33 + 3, {"final": 40, "best": 90})


def test_a_damaged_log_costs_only_that_log(tmp_path):
    make_run(tmp_path, returns={10: 3}, **evaluated(8, 9))
    (tmp_path / "system.jsonl").write_text("garbage\n")
    run = read_run(tmp_path)
    assert run.scores.own == {"final": 8, "best": 9, "training": 3}
    assert "system.jsonl is damaged" in run.damage[0]


def test_a_long_noisy_log_is_averaged_rather_than_sampled(tmp_path):
    run = read_run(make_run(tmp_path, returns={step: step % 2 * 100 for step in range(1, 2001)}))
    curve = run.curves["steps"]
    assert curve.y.tolist() == [50] * 200
    assert curve.x[-1] == 2000


@pytest.mark.parametrize("compiling", [0, 12])
def test_a_cold_cache_does_not_shift_the_time_axis(tmp_path, compiling):
    metrics = [{"step": 50 * n, "time": compiling + n, "episode/return_mean": 0} for n in (1, 2, 4)]
    curve = read_run(make_run(tmp_path, metrics=metrics)).curves["time"]
    assert curve.x.tolist() == pytest.approx([1, 2, 4])


def test_device_curves_combine_machines_and_skip_idle_gpus(tmp_path):
    def sample(time, node, busy, live):
        readings = {"0/utilization_percent": busy, "0/jax_live_gib": live}
        readings["1/utilization_percent"] = 0
        return {"time": time} | {f"node/{node}/gpu/{k}": v for k, v in readings.items()}

    system = [sample(time, time % 2, *[(80, 1), (60, 3)][time % 2]) for time in range(6)]
    curves = read_run(make_run(tmp_path, system=system)).curves
    assert curves["gpu/utilization_percent"].y.tolist() == [80, 70, 70, 70, 70, 60]
    assert curves["gpu/jax_live_gib"].y.tolist() == [1, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("status", ["finished", "failed", "running"])
@pytest.mark.parametrize(("stored", "expected"), [(95, 95), (60, 90)])
def test_the_best_score_may_have_no_row_in_the_log(tmp_path, status, stored, expected):
    metrics = [{"step": 1, "eval/return_mean": 90}, {"step": 2, "eval/return_mean": 40}]
    run = read_run(make_run(tmp_path, metrics=metrics, status=status, **evaluated(40, stored)))
    assert run.scores.own == {"final": 40, "best": expected}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [({"best": 9, "best_by": "storm"}, 9), ({"best": 2, "best_by": "storm"}, 7), ({"best": 99}, 7)],
)
def test_the_best_score_is_always_that_of_the_scenario_that_chooses_it(tmp_path, stored, expected):
    metrics = [{"step": 1, "eval/return_mean": 90, "eval/storm/return_mean": 7}]
    settings = {"evaluation.best_by": "storm"}
    make_run(tmp_path, 0, settings, metrics=metrics, status="failed", evaluation=stored)
    assert read_run(tmp_path).scores.own == {"final": 90, "best": expected}

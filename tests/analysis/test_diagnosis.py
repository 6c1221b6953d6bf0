"""Real runs are diagnosed end to end. `scripts/plant_faults.py` does that for every kind."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import gymnax
import numpy as np
import pytest

import jaxrl
from jaxrl.analysis import diagnosis
from jaxrl.analysis.history import History, input_size
from jaxrl.cli.main import main
from jaxrl.config.loading import load_config, to_yaml
from jaxrl.runs.reader import StoredRun
from jaxrl.training import watching
from tests.small_runs import PPO, assert_identical

STORED = Path(__file__).parents[1] / "stored" / "version_1"
LONGER = {"total_steps": 8000}
RUINED = LONGER | {"algorithm.learning_rate": 3.0, "logging.sinks": ["console"]}


def codes(folder):
    return [finding.code for finding in jaxrl.load_run(folder).diagnose()]


@pytest.fixture(scope="module")
def ruined(tmp_path_factory):
    return jaxrl.fit(PPO, RUINED, run_dir=tmp_path_factory.mktemp("ruined"))


@pytest.mark.parametrize(
    ("key", "value", "code", "direction"),
    [
        ("learning_rate", 3.0, "steps_too_large", "Lower"),
        ("learning_rate", 1e-7, "steps_too_small", "Raise"),
        ("entropy_weight", 50.0, "entropy_bonus_too_large", "Lower"),
        ("gamma", 0.1, "discount_too_short", "Raise"),
    ],
)
def test_a_bad_setting_is_named_and_the_advice_mends_it(tmp_path, key, value, code, direction):
    key = f"algorithm.{key}"
    bad = jaxrl.fit(PPO, LONGER | {key: value}, run_dir=tmp_path / "bad")
    (finding,) = jaxrl.load_run(bad.path).diagnose()
    assert finding.code == code and 0 < finding.step <= bad.summary["steps"]
    advised = re.match(rf"{direction} {key} from {value:g} to (\S+)\.", finding.advice)[1]
    good = jaxrl.fit(PPO, {"total_steps": 24_000, key: advised}, run_dir=tmp_path / "good")
    before, after = (run.episodes["return"].tail(20).mean() for run in (bad, good))
    assert after > 1.3 * before
    assert code not in codes(good.path)


def test_a_finding_is_said_once_while_training_and_again_at_the_end(
    ruined, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(watching, "_SHORTEST_WAIT", 0)
    monkeypatch.setattr(watching, "_SHARE_OF_TIME", 1e9)
    run = jaxrl.fit(PPO, RUINED | {"checkpoint.every_steps": 1000}, run_dir=tmp_path)
    out, err = capsys.readouterr()
    assert err.count("warning: steps_too_large at step ") == 1
    assert f"Finding: {jaxrl.load_run(run.path).diagnose()[0]}\n" in out
    assert_identical(run, ruined)


@pytest.mark.slow
def test_a_study_ends_with_the_findings_of_each_point(tmp_path, capsys):
    settings = {key: value for key, value in RUINED.items() if key != "algorithm.learning_rate"}
    grid = {"algorithm.learning_rate": [RUINED["algorithm.learning_rate"], 1e-9]}
    runs = jaxrl.sweep(PPO, settings, seeds=range(2), grid=grid, run_dir=tmp_path)
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Finding")]
    large, small = (jaxrl.load_run(run.path).diagnose()[0] for run in runs[::2])
    assert (large.code, small.code) == ("steps_too_large", "steps_too_small")
    assert said == [
        f"Finding in 2 of 2 seeds, as in {runs[0].path}: {large}",
        f"Finding in 2 of 2 seeds, as in {runs[2].path}: {small}",
    ]


def test_a_run_records_how_many_shared_its_process(ruined, tmp_path):
    runs = jaxrl.sweep(PPO, seeds=range(2), run_dir=tmp_path)
    assert [run.summary["trained_together"] for run in (ruined, *runs)] == [1, 2, 2]


def test_a_slow_environment_is_named_while_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(watching, "_SHORTEST_WAIT", 0)
    # The readings are given, as the real ones depend on the machine and take ten seconds.
    monkeypatch.setattr(History, "median", lambda *_: 90.0)
    monkeypatch.setattr(diagnosis, "_while_training", lambda *_: 4.0)
    jaxrl.fit(PPO, {"logging.sinks": ["console"], "checkpoint.every_steps": 256}, run_dir=tmp_path)
    assert capsys.readouterr().err.count("warning: slow_environment at step ") == 1


def test_a_fault_in_diagnosis_does_not_harm_the_run(ruined, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(watching, "_SHORTEST_WAIT", 0)
    monkeypatch.setattr(diagnosis, "diagnose", lambda history: 1 / 0)
    run = jaxrl.fit(PPO, RUINED, run_dir=tmp_path)
    assert capsys.readouterr().err.count("cannot be diagnosed") == 1
    assert run.summary["status"] == "finished"
    assert_identical(run, ruined)


def test_a_run_that_diverges_is_told_what_to_change(tmp_path, capsys):
    with pytest.raises(jaxrl.TrainingError):
        jaxrl.fit(PPO, {"algorithm.learning_rate": 1e30}, run_dir=tmp_path)
    assert codes(tmp_path) == ["diverged"]
    assert "Lower algorithm.learning_rate from 1e+30" in capsys.readouterr().err


@pytest.mark.slow
def test_the_size_of_inputs_is_read_from_the_optimizer(tmp_path):
    class Millimetres(type(gymnax.make("CartPole-v1")[0])):
        def get_obs(self, *arguments, **options):
            return 1000 * super().get_obs(*arguments, **options)

    seen = []
    watch = jaxrl.batched(lambda steps: seen.append(steps.observation))
    run = jaxrl.fit(PPO, run_dir=tmp_path, env=Millimetres(), on_step=watch)
    true = np.sqrt(np.square(np.concatenate(seen)).mean(axis=0)).max()
    assert true / 5 < input_size(History(StoredRun(run.path))) < true * 5
    assert codes(run.path) == ["observations_out_of_scale"]
    assert 0 < run.summary["callbacks"]["share"] < 1


def test_the_command_on_a_run_and_on_a_study_with_a_damaged_run(ruined, tmp_path, capsys):
    (finding,) = jaxrl.load_run(ruined.path).diagnose()
    assert main(["diagnose", str(ruined.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [asdict(finding)]

    (tmp_path / "study.json").write_text("{}")
    for name in ("seed-0", "seed-1"):
        shutil.copytree(ruined.path, tmp_path / name)
    (tmp_path / "seed-0" / "metrics.jsonl").write_text("<html>\n")
    assert main(["diagnose", str(tmp_path)]) == 2
    out, err = capsys.readouterr()
    assert out == f"{tmp_path / 'seed-1'}: {finding}\n"
    assert "seed-0/metrics.jsonl is damaged" in err


def test_stored_runs_are_diagnosed_without_heavy_imports():
    script = (
        "import sys; from jaxrl.cli.main import main;"
        "assert [main(['diagnose', path, '--json']) for path in sys.argv[1:]] == [0, 0, 0];"
        "assert not {'jax', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    folders = [STORED / "study", STORED / "gru" / "run", STORED / "cartpole" / "run"]
    done = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "budget_too_short" in done.stdout  # They were trained for a moment.


def written(folder, algorithm, returns, metrics=(), config=(), system=(), **summary):
    """A run of 100 windows, whose returns follow a line through the given points."""
    config = load_config({"algorithm": {"name": algorithm}, "total_steps": 10**6}, dict(config))
    (folder / "config.yaml").write_text(to_yaml(config))
    manifest = {"format_version": 1, "id": "", "name": "", "status": "finished", "steps": 10**6}
    manifest |= {"solved_at_step": None, "devices": ["cpu"]}
    (folder / "run.json").write_text(json.dumps(manifest | summary))
    spread, rows = 5 * (len(returns) > 1), []
    means = np.interp(range(100), np.linspace(0, 99, len(returns)), returns)
    for n, mean in enumerate(means, start=1):
        stats = {"mean": mean, "std": spread, "min": mean - 5 * spread, "max": mean + 5 * spread}
        row = {"step": n * 10**4, "update": n * 100, "time": n, "episode/count": 100}
        row |= {f"episode/return_{name}": value for name, value in stats.items()}
        rows.append(row | {"episode/length_mean": 100} | dict(metrics))
    samples = [{"time": n, "step": n * 10**4} | dict(system) for n in range(100)]
    for name, lines in {"metrics": rows, "system": samples}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


LEARNS, FLAT = [20, 300, 300, 300], [20, 20]
GPU = {"gpu/0/jax_live_gib": 1, "gpu/0/utilization_percent": 3}
SLOW = {"metrics": {"speed/steps_per_second": 90}, "system": {"host/process_cpu_percent": 4}}
GREEDY = {"config": {"evaluation.greedy": True}}
SIGNS = [
    ("no_reward", "ppo dqn sac", [0], {}),
    ("same_return", "reinforce pqn td3", [-200], {}),
    ("no_progress", "reinforce ppo pqn dqn sac td3", FLAT, {}),
    ("score_collapsed", "reinforce ppo pqn dqn sac td3", [20, 300, 300, 30, 30], {}),
    ("budget_too_short", "ppo sac", [20, 30, 40, 60], {}),
    ("evaluation_disagrees", "ppo", LEARNS, {"metrics": {"eval/return_mean": 40}} | GREEDY),
    ("values_out_of_range", "pqn dqn sac td3", FLAT, {"metrics": {"train/q_value": 1e4}}),
    ("actions_saturated", "sac td3", FLAT, {"metrics": {"train/action_saturation": 0.99}}),
    ("critic_explains_nothing", "ppo pqn", FLAT, {"metrics": {"train/explained_variance": 0}}),
    ("rewards_out_of_scale", "dqn", [1e6, 1e6], {"metrics": {"train/q_value": 5}}),
    ("target_too_slow", "dqn sac td3", FLAT, {"config": {"algorithm.tau": 1e-7}}),
    ("buffer_too_small", "dqn sac", FLAT, {"config": {"algorithm.buffer_size": 300}}),
    ("learning_starts_late", "td3", FLAT, {"config": {"algorithm.learning_starts": 10**7}}),
    ("slow_callback", "ppo", LEARNS, {"callbacks": {"seconds": 90.0, "share": 0.9}}),
    ("slow_environment", "ppo", LEARNS, SLOW),
    ("slow_environment", "ppo", LEARNS, SLOW | {"group": "study", "trained_together": 5}),
    ("idle_gpu", "ppo", LEARNS, {"system": GPU, "devices": ["H100"]}),
]


@pytest.mark.parametrize(
    ("code", "algorithm", "returns", "signs"),
    [(code, name, *rest) for code, names, *rest in SIGNS for name in names.split()],
)
def test_advice_names_keys_that_the_algorithm_has(tmp_path, code, algorithm, returns, signs):
    (finding,) = jaxrl.load_run(written(tmp_path, algorithm, returns, **signs)).diagnose()
    assert finding.code == code and "nan" not in str(finding)
    changes = re.findall(
        r"(?i)(?:raise|lower|set) ([\w.]+) (?:from \S+ )?to ([^\s,]*\w)", finding.advice
    )
    changes = dict(change for change in changes if change[1] != "keep")
    assert changes or code == "slow_callback"
    changes = {key: {"true": True, "false": False}.get(x, x) for key, x in changes.items()}
    before = load_config(tmp_path / "config.yaml")
    assert all(load_config(before, {key: x}) != before for key, x in changes.items())


@pytest.mark.parametrize(
    ("returns", "signs"),
    [
        (LEARNS, {"metrics": {"train/explained_variance": 0, "train/action_saturation": 1}}),
        (LEARNS, {"config": {"algorithm.learning_rate": 0.1, "algorithm.gamma": 0.5}}),
        ([20, 300, 30, 300, 300], {}),
        ([500], {"config": {"init_from": "a-solved-run"}}),
        ([0], {"status": "running", "config": {"total_steps": 10**7}}),
        (LEARNS, {"system": GPU | {"gpu/0/utilization_percent": 80}, "devices": ["H100"]}),
        (LEARNS, SLOW | {"devices": ["H100"]}),
        (LEARNS, SLOW | {"group": "study", "trained_together": 50}),
        (LEARNS, SLOW | {"group": "an-older-study"}),
    ],
)
def test_what_only_looks_like_trouble_draws_no_finding(tmp_path, returns, signs):
    assert codes(written(tmp_path, "ppo", returns, **signs)) == []


@pytest.mark.parametrize(
    ("wins", "reward", "status", "found"),
    [
        (1, 0.2, "running", []),
        (1, 0.2, "finished", ["no_reward"]),
        (10, 0.2, "finished", ["no_progress"]),
        (1, 1e-4, "finished", ["rewards_out_of_scale"]),
        (60, 0.02, "finished", ["rewards_out_of_scale"]),
    ],
)
def test_a_rare_reward_is_not_taken_for_a_tiny_one(tmp_path, wins, reward, status, found):
    returns = np.array([reward] * wins + [0] * (100 - wins))
    stats = ("mean", "std", "min", "max")
    metrics = {f"episode/return_{name}": getattr(returns, name)() for name in stats}
    metrics["train/value_loss"] = 0.001
    written(tmp_path, "ppo", [0], metrics, {"total_steps": 2 * 10**6}, status=status)
    assert codes(tmp_path) == found
    if found == ["no_reward"]:
        assert "about 100 of 10,000 episodes" in jaxrl.load_run(tmp_path).diagnose()[0].evidence


@pytest.mark.parametrize(
    ("status", "last_weight", "found"),
    [("running", 0, True), ("running", 0.1, False), ("finished", 0.1, True)],
)
def test_collapsed_entropy_is_given_time_while_its_bonus_grows(
    tmp_path, status, last_weight, found
):
    config = {"algorithm.anneal.entropy_weight": last_weight}
    written(tmp_path, "ppo", FLAT, {"train/entropy": 0.001}, config, status=status)
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text().replace('"train/entropy": 0.001', '"train/entropy": 0.7', 1))
    assert ("entropy_collapsed" in codes(tmp_path)) == found

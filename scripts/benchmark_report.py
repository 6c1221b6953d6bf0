"""Time the whole `jaxrl report` command over 256 runs against 10. The target is under 30 times.

The runs are synthetic, with logs as long as a default run's. They are timed as seeds of one
setting, and as a sweep with four seeds for each setting.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxrl.config.loading import load_config
from jaxrl.config.writing import to_yaml
from jaxrl.runs.folder import RunFolder
from jaxrl.telemetry.logbook import Logbook

TARGET = 30
WINDOW_STEPS = 500


def write_run(path: Path, seed: int, setting: int, windows: int) -> None:
    generator = np.random.default_rng([seed, setting])
    progress = np.linspace(-4, 4, windows) + generator.normal()
    returns = 500 / (1 + np.exp(-progress)) + generator.normal(0, 10, windows)
    others = ["episode/return_min", "episode/return_max", "episode/return_std", "train/loss"]
    others += ["episode/length_mean", "train/entropy", "speed/steps_per_second"]
    metrics = [
        {"step": WINDOW_STEPS * window, "update": window, "time": window / 10}
        | {"episode/count": 16, "episode/return_mean": float(value)}
        | dict.fromkeys(others, float(value))
        for window, value in enumerate(returns, start=1)
    ]
    readings = ["gpu/0/utilization_percent", "gpu/0/memory_used_gib", "gpu/0/jax_live_gib"]
    readings += ["gpu/0/power_watts", "host/cpu_percent", "host/process_memory_gib"]
    system = [
        {"time": second, "step": 10 * WINDOW_STEPS * second}
        | dict.fromkeys(readings, generator.uniform(40, 60))
        for second in range(windows // 10)
    ]
    config = load_config({"seed": seed, "algorithm": {"learning_rate": (setting + 1) / 1000}})
    folder = RunFolder.create(path, "benchmark")
    folder.write_config(to_yaml(config))
    logbook = Logbook(path)
    logbook.add_metrics(metrics)
    logbook.add_system(system)
    evaluation = {"final": returns[-1], "best": returns.max()}
    folder.update(status="finished", steps=WINDOW_STEPS * windows, evaluation=evaluation)
    folder.close()


def time_report(runs: list[Path], output: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "jaxrl", "report", *map(str, runs), "-o", str(output)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=10)
    parser.add_argument("--many", type=int, default=256)
    parser.add_argument("--windows", type=int, default=1000, help="rows of each metrics.jsonl")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| Runs | {arguments.few} runs (s) | {arguments.many} runs (s) | Ratio |")
    print("|---|--:|--:|--:|")
    ratios = []
    for layout, seeds in {"One setting": arguments.many, "Four seeds a setting": 4}.items():
        with tempfile.TemporaryDirectory() as scratch:
            runs = [Path(scratch, f"run-{index}") for index in range(arguments.many)]
            for index, path in enumerate(runs):
                write_run(path, index % seeds, index // seeds, arguments.windows)
            output = Path(scratch, "report")
            time_report(runs[:1], output)  # Fills matplotlib's font cache.
            pairs = [
                (time_report(runs[: arguments.few], output), time_report(runs, output))
                for _ in range(arguments.repeats)
            ]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        ratios.append(many / few)
        print(f"| {layout} | {few:.1f} | {many:.1f} | {many / few:.1f} |")
    return int(max(ratios) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())

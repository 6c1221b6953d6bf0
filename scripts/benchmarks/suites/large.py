"""REINFORCE on CartPole at the sizes that fill a GPU, with default logging and the monitor. The
pole's limits are lifted, so that every episode lasts 500 steps.
"""

from statistics import median

from benchmarks.harness import Harness
from benchmarks.tables import TARGET_HEADINGS, at_least, cell, first, table
from benchmarks.workloads import UNFALLING, reinforce_config

_OBSERVERS = (4096, 16_384, 65_536)


def measure(harness: Harness) -> None:
    jobs = {}
    for observers in _OBSERVERS:  # Rising, because the device's peak memory never falls.
        size = harness.size(observers, observers // 2048)
        job = {"task": "steady", "config": reinforce_config(size), "overrides": UNFALLING}
        jobs[f"{observers:,}"] = job | {"steps": 10 * 500 * size}
    harness.run("jaxrl", jobs)


def report(harness: Harness) -> list[str]:
    speeds = {f"{n:,}": harness.series("jaxrl", f"{n:,}", "speed") for n in _OBSERVERS}
    rows = [
        [
            case,
            harness.problem("jaxrl", case) or cell(speed),
            cell(harness.series("jaxrl", case, "episode_length")),
            cell(first(harness.series("jaxrl", case, "compile_seconds")), ".1f"),
            cell(harness.series("jaxrl", case, "gpu_gib"), ".2f"),
        ]
        for case, speed in speeds.items()
    ]
    best = max(speeds.values(), key=lambda speed: median(speed.values() or [0]))
    share = {repeat: speed / 1e8 for repeat, speed in best.items()}
    return [
        table(("Observers", "Steps/s", "Episode length", "Compile s", "GPU GiB"), rows),
        table(TARGET_HEADINGS, [at_least("best / 100M steps/s, the aim on an H100", share, 1)]),
    ]

"""The CPU time that the console, TensorBoard, offline W&B (its own process included) and the
monitor take while REINFORCE trains on CartPole at 16 observers, in a run of about 15 steady
windows. On a noisy machine this resolves what comparing speeds cannot.
"""

from benchmarks.harness import Harness
from benchmarks.suites.logging import EVERYTHING
from benchmarks.tables import TARGET_HEADINGS, at_most, table
from benchmarks.workloads import reinforce_config


def measure(harness: Harness) -> None:
    learning = {"config": reinforce_config(16), "steps": harness.size(1_000_000, 20_000)}
    jobs = {
        "warm-up": learning | {"task": "steady", "remember": "speed"},
        "everything": learning | {"task": "upkeep", "like": "speed", "overrides": EVERYTHING},
    }
    harness.run("jaxrl", jobs)


def report(harness: Harness) -> list[str]:
    percent = harness.series("jaxrl", "everything", "machine_percent")
    return [table(TARGET_HEADINGS, [at_most("percent of the machine's CPU time", percent, 5)])]

"""PPO on Gymnasium's CartPole-v1 against Stable-Baselines3 (sb3), at the ppo suite's small shape.
The score is the mean return of 100 sampled episodes.
"""

from benchmarks.harness import Harness
from benchmarks.tables import TARGET_HEADINGS, at_least, cell, first, ratio, table
from benchmarks.workloads import SHAPES, TINY_SHAPE, ppo_config


def _trainers(harness: Harness) -> list[str]:
    return ["jaxrl", "sb3"] if "sb3" in harness.peers.chosen else ["jaxrl"]


def measure(harness: Harness) -> None:
    shape = SHAPES["small"] | harness.size({"steps": 2**15}, TINY_SHAPE)
    config = ppo_config(shape | {"env": f"gymnasium:{shape['env']}"})
    for who in harness.in_turn(_trainers(harness)):
        harness.run(who, {"small": shape | {"task": "ppo", "config": config}})


def report(harness: Harness) -> list[str]:
    rows = [
        [
            who,
            harness.problem(who, "small") or cell(harness.series(who, "small", "speed")),
            cell(first(harness.series(who, "small", "compile_seconds")), ".1f"),
            cell(harness.series(who, "small", "peak_mib")),
            cell(harness.series(who, "small", "score")),
            cell(first(harness.series(who, "small", "steps"))),
        ]
        for who in _trainers(harness)
    ]
    lead = ratio(*(harness.series(who, "small", "speed") for who in ("jaxrl", "sb3")))
    return [
        table(("Trainer", "Steps/s", "Compile s", "Peak MiB", "Score", "At step"), rows),
        table(TARGET_HEADINGS, [at_least("jaxrl / sb3", lead, 4)]),
    ]

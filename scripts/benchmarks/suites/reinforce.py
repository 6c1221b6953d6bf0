"""REINFORCE on CartPole against a plain JAX version of the same training (workers/plain.py): the
same network, loss and leave-one-out baseline, with a vmapped `env.step` in one scan and no logging.
Each is timed from when its episodes first average 450 steps, and only real steps count. The score
is the mean training return over the last tenth of the steps before "At step".
"""

from benchmarks.harness import Harness, Job
from benchmarks.tables import TARGET_HEADINGS, at_least, cell, first, ratio, table
from benchmarks.workloads import LONG_EPISODE, reinforce_config

_STEPS = {16: 1_000_000, 1024: 12_000_000}
_HEADINGS = ("Observers", "Trainer", "Steps/s", "Episode length", "Compile s", "Score", "At step")


def _job(harness: Harness, observers: int) -> Job:
    steps, observers = harness.size((_STEPS[observers], observers), (20_000, min(observers, 32)))
    return {
        "task": "reinforce",
        "config": reinforce_config(observers),
        "observers": observers,
        "steps": steps,
        "long_episode": harness.size(LONG_EPISODE, 30),
    }


def measure(harness: Harness) -> None:
    for who in harness.in_turn(["jaxrl", "plain"]):
        harness.run(who, {str(observers): _job(harness, observers) for observers in _STEPS})


def report(harness: Harness) -> list[str]:
    rows, targets = [], []
    for case in map(str, _STEPS):
        rows += [
            [
                case,
                who,
                harness.problem(who, case) or cell(harness.series(who, case, "speed")),
                cell(harness.series(who, case, "episode_length")),
                cell(first(harness.series(who, case, "compile_seconds")), ".1f"),
                cell(harness.series(who, case, "score")),
                cell(first(harness.series(who, case, "steps"))),
            ]
            for who in ("jaxrl", "plain")
        ]
        lead = ratio(*(harness.series(who, case, "speed") for who in ("jaxrl", "plain")))
        targets.append(at_least(f"{case} observers: jaxrl / plain", lead, 2.5))
    return [table(_HEADINGS, rows), table(TARGET_HEADINGS, targets)]

"""Time for each step at ten times the observers (CartPole, every episode 500 steps), and time and
peak host memory at ten times the steps (REINFORCE, about 20 steps an episode). The two lengths each
have a process of their own and a warm cache, so that the compiler's memory hides nothing.
"""

from benchmarks.harness import Harness
from benchmarks.tables import TARGET_HEADINGS, Series, at_most, cell, first, ratio, table
from benchmarks.workloads import SHAPES, UNFALLING, ppo_config, reinforce_config

_PAIRS = (
    ("REINFORCE, 100 observers", "REINFORCE, 1,000 observers"),
    ("PPO, 16 observers", "PPO, 160 observers"),
    ("short run", "long run"),
)


def measure(harness: Harness) -> None:
    shrink, seconds = harness.size(1, 8), harness.options.seconds
    configs = [reinforce_config(observers // shrink) for observers in (100, 1000)]
    configs += [ppo_config(SHAPES["wide"] | {"observers": n // shrink}) for n in (16, 160)]
    jobs = {
        case: {
            "task": "steady",
            "config": config,
            "overrides": UNFALLING,
            "steps": config["num_observers"] * (2500 if "REINFORCE" in case else 320),
        }
        for case, config in zip((*_PAIRS[0], *_PAIRS[1]), configs, strict=True)
    }
    short = {"config": reinforce_config(100 // shrink, learning_rate=0), "steps": 20_000}
    if not harness.repeat:
        jobs["sizing"] = short | {"task": "steady", "seconds": seconds / 2}
    harness.run("jaxrl", {case: jobs[case] for case in harness.in_turn(list(jobs))})
    if speed := harness.series("jaxrl", "sizing", "speed").get(0):
        for case, factor in harness.in_turn([("short run", 1), ("long run", 10)]):
            steps = factor * int(speed * seconds / 2)
            harness.run("jaxrl", {case: short | {"task": "once", "steps": steps}})


def report(harness: Harness) -> list[str]:
    def nanoseconds(case: str) -> Series:
        return {r: 1e9 / speed for r, speed in harness.series("jaxrl", case, "speed").items()}

    rows = [
        [
            case,
            harness.problem("jaxrl", case) or cell(nanoseconds(case)),
            cell(first(harness.series("jaxrl", case, "steps_taken"))),
            cell(harness.series("jaxrl", case, "peak_mib")),
        ]
        for pair in _PAIRS
        for case in pair
    ]
    targets = [
        at_most(f"time: {large} / {small}", ratio(nanoseconds(large), nanoseconds(small)), 1)
        for small, large in _PAIRS
    ]
    growth = ratio(*(harness.series("jaxrl", case, "peak_mib") for case in reversed(_PAIRS[-1])))
    targets.append(at_most("peak memory: long run / short run", growth, 1.1))
    headings = ("Run", "ns for each step", "Steps", "Peak MiB")
    return [table(headings, rows), table(TARGET_HEADINGS, targets)]

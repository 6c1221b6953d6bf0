"""What logging costs REINFORCE on CartPole. The runs of a repeat share a process and a seed.

Sinks are measured at 16 observers, on the very same training. "Everything" is the console,
TensorBoard, offline W&B and the monitor. By default a run has 1,000 logging windows however short
it is, so they are also measured with windows as long as a one-minute run has. The run folder and
the callbacks, which do nothing, are measured at 1,024 observers with about 20 steps an episode.
"Outside" is the time that `fit` takes before its first window and after its last.
"""

from benchmarks.harness import Harness, Job
from benchmarks.tables import TARGET_HEADINGS, at_least, cell, ratio, table
from benchmarks.workloads import reinforce_config

_NONE = {"logging.sinks": [], "monitor.enabled": False}
EVERYTHING = {"logging.sinks": ["console", "tensorboard", "wandb"], "logging.wandb.mode": "offline"}
_SINKS: dict[str, Job] = {
    "no sinks": {"overrides": _NONE},
    "default": {},
    "everything": {"overrides": EVERYTHING},
    "no sinks, minute": {"overrides": _NONE, "as_if_seconds": 60},
    "everything, minute": {"overrides": EVERYTHING, "as_if_seconds": 60},
    "sleeping sink": {"overrides": _NONE, "attach": "sleeper"},
}
_CALLBACKS = (
    "on_episode, batched",
    "on_episode",
    "on_episode, with_trajectory",
    "on_step, batched",
    "on_step",
)
_COMPARED_WITH = {
    "no sinks": None,
    "default": "no sinks",
    "everything": "no sinks",
    "sleeping sink": "no sinks",
    "no sinks, minute": None,
    "everything, minute": "no sinks, minute",
    "bare chunks": None,
    "run folder": "bare chunks",
} | dict.fromkeys(_CALLBACKS, "run folder")
_HELD_TO_TARGET = ("everything", "everything, minute", "sleeping sink")


def measure(harness: Harness) -> None:
    learning = {"config": reinforce_config(16), "steps": harness.size(1_000_000, 20_000)}
    observers = harness.size(1024, 16)
    short = {"config": reinforce_config(observers, learning_rate=0), "overrides": _NONE}
    short |= {"task": "steady", "steps": 100 * observers}
    brief = {"seconds": harness.options.seconds / 2}
    jobs = {
        "warm-up": learning | brief | {"task": "steady", "overrides": _NONE, "remember": "long"},
        "loading W&B": learning | {"task": "once", "overrides": EVERYTHING, "steps": 20_000},
    }
    for case in harness.in_turn(list(_SINKS)):
        jobs[case] = learning | {"task": "once", "like": "long"} | _SINKS[case]
    jobs["run folder"] = short | {"remember": "short"}
    jobs["bare chunks"] = short | {"task": "bare", "like": "short"}
    for case in _CALLBACKS:
        jobs[case] = short | brief | {"attach": case}
    harness.run("jaxrl", jobs)


def report(harness: Harness) -> list[str]:
    rows, targets = [], []
    for case, base in _COMPARED_WITH.items():
        speed = harness.series("jaxrl", case, "speed")
        share = ratio(speed, harness.series("jaxrl", base, "speed")) if base else {}
        rows.append(
            [
                case,
                harness.problem("jaxrl", case) or cell(speed),
                f'{cell(share, ".1%")} of "{base}"' if share else "-",
                cell(harness.series("jaxrl", case, "episode_length")),
                cell(harness.series("jaxrl", case, "outside_seconds"), ".1f"),
            ]
        )
        if case in _HELD_TO_TARGET:
            targets.append(at_least(f"{case} / {base}", share, 0.95))
    headings = ("Run", "Steps/s", "Share", "Episode length", "Outside s")
    return [table(headings, rows), table(TARGET_HEADINGS, targets)]

"""PPO at equal work: separate 64x64 tanh actor and critic on flattened observations, with the same
batch, epochs, minibatches and hyperparameters. Each library keeps its own initialisation and way
of clipping. jaxrl logs by default and runs its monitor; the peers neither log nor evaluate.

Compiling and peak host memory come from the first repeat, which compiles each shape afresh in a
process of its own. The score is the mean return of 100 sampled episodes; each repeat is a seed.
Stable-Baselines3 (sb3) steps Gymnasium's CartPole, runs once, and is too slow to be scored here.
"""

from statistics import median

from benchmarks.harness import Harness, Job
from benchmarks.tables import TARGET_HEADINGS, at_least, cell, first, geometric, ratio, table
from benchmarks.workloads import SHAPES, TINY_SHAPE, flops_for_each_step, ppo_config

_HEADINGS = ("Shape", "Trainer", "Steps/s", "Compile s", "Peak MiB", "Of peak", "Score", "At step")


def _job(harness: Harness, who: str, name: str) -> Job:
    shape = SHAPES[name] | harness.size({}, TINY_SHAPE)
    extra = {"jaxrl": {"config": ppo_config(shape)}, "sb3": {"steps": None}}.get(who, {})
    return shape | {"task": "ppo"} | extra


def measure(harness: Harness) -> None:
    trainers = ["jaxrl", *harness.peers.chosen]
    if harness.repeat:
        for who in harness.in_turn([who for who in trainers if who != "sb3"]):
            harness.run(who, {name: _job(harness, who, name) for name in SHAPES})
        return
    harness.run("plain", {"peak": {"task": "matrix_product", "size": harness.size(2048, 64)}})
    for name in SHAPES:
        for who in trainers:
            if (who, name) != ("sb3", "pixels"):
                harness.run(who, {name: _job(harness, who, name)})


def report(harness: Harness) -> list[str]:
    peak = harness.series("plain", "peak", "flops").get(0)
    rows, targets, leads = [], [], []
    for name, shape in SHAPES.items():
        speeds = {w: harness.series(w, name, "speed") for w in ["jaxrl", *harness.peers.chosen]}
        for who, speed in speeds.items():
            if not speed:
                rows.append([name, who, harness.problem(who, name) or "has no such environment"])
                continue
            flops, score = flops_for_each_step(shape), harness.series(who, name, "score")
            rows.append(
                [
                    name,
                    who,
                    cell(speed),
                    cell(first(harness.series(who, name, "compile_seconds")), ".1f"),
                    cell(first(harness.series(who, name, "peak_mib"))),
                    f"{median(speed.values()) * flops / peak:.1%}" if peak else "-",
                    cell(score, ".1f"),
                    cell(first(harness.series(who, name, "steps"))),
                ]
            )
        rivals = [who for who in harness.peers.chosen if speeds[who]]
        best = max(rivals, key=lambda who: median(speeds[who].values()), default="no peer")
        leads.append(ratio(speeds["jaxrl"], speeds.get(best, {})))
        targets.append(at_least(f"{name}: jaxrl / {best}", leads[-1], 1.3))
    targets.append(at_least("geometric mean", geometric(leads), 2))
    peak_line = [f"A large matrix product peaks at {peak / 1e9:,.0f} GFLOP/s."] if peak else []
    return [table(_HEADINGS, rows), table(TARGET_HEADINGS, targets), *peak_line]

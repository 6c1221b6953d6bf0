"""Seconds from the command to its exit with CartPole solved, with an empty compilation cache (cold)
and then a full one (warm). jaxrl runs `python -m jaxrl.train --config cartpole`, and is solved when
100 training episodes average 475.

rejax and Ajax use rejax's published CartPole settings, and stop once 100 sampled episodes, played
every 5,000 steps, average 475. Stable-Baselines3 (sb3) uses RL Zoo's, stops once its last 20
training episodes do, and has no cache. After the first repeat only the fastest peers run. A peer
that runs out of steps is charged only for the time until then.
"""

from statistics import median

from benchmarks.harness import Harness
from benchmarks.tables import TARGET_HEADINGS, Series, at_least, at_most, cell, ratio, table

IMPORTS = "import jax, flax.linen, optax, gymnax, tensorboardX"
_CASES = ("cold", "warm")
_SOLVE = {
    "task": "solve",
    "env": "CartPole-v1",
    "observers": 5,
    "ticks": 100,
    "epochs": 5,
    "minibatches": 5,
    "learning_rate": 7.5e-4,
    "block": 5000,
}


def _seconds(harness: Harness, who: str, case: str) -> Series:
    return harness.series(who, "cold" if who == "sb3" else case, "process_seconds")


def _fastest_peer(harness: Harness, case: str) -> str | None:
    times = {who: _seconds(harness, who, case) for who in harness.peers.chosen}
    return min(filter(times.get, times), key=lambda w: median(times[w].values()), default=None)


def measure(harness: Harness) -> None:
    peers = list(harness.peers.chosen)
    if harness.repeat:
        peers = [who for who in peers if who in {_fastest_peer(harness, case) for case in _CASES}]
    else:
        harness.time_command("imports", "filling the disk cache", ["-c", IMPORTS], "imports")
    command = ["-m", "jaxrl.train", "--config", "cartpole", f"seed={harness.repeat}"]
    for who in harness.in_turn(["jaxrl", *peers]):
        cache = f"{who}-{harness.repeat}"
        for case in _CASES:
            if who == "jaxrl":
                harness.time_command(who, case, command, cache)
                harness.time_command("imports", case, ["-c", IMPORTS], cache)
            elif (who, case) != ("sb3", "warm"):
                harness.run(who, {case: _SOLVE | {"steps": harness.size(500_000, 5000)}}, cache)


def report(harness: Harness) -> list[str]:
    rows, targets = [], []
    for who in ("imports", "jaxrl", *harness.peers.chosen):
        row = [who, *(cell(_seconds(harness, who, case), ".1f") for case in _CASES)]
        if problem := harness.problem(who, "cold"):
            row = [who, problem]
        elif who != "imports":
            solved = harness.series(who, "cold", "solved_at_step")
            row += [f"{len(solved)} of {len(_seconds(harness, who, 'cold'))}", cell(solved)]
        rows.append(row)
    for case, most, least in (("cold", 2, 2), ("warm", 1.2, 1.5)):
        solved, best = harness.series("jaxrl", case, "solved_at_step"), _fastest_peer(harness, case)
        ours = {r: time for r, time in _seconds(harness, "jaxrl", case).items() if r in solved}
        overhead = ratio(ours, _seconds(harness, "imports", case))
        lead = ratio(_seconds(harness, best, case), ours) if best else {}
        targets.append(at_most(f"{case}: jaxrl / imports", overhead, most))
        targets.append(at_least(f"{case}: {best or 'no peer'} / jaxrl", lead, least))
    return [
        table(("Command", "Cold s", "Warm s", "Solved", "At step"), rows),
        table(TARGET_HEADINGS, targets),
        f'"imports" is `python -c "{IMPORTS}"`, run after each of jaxrl\'s commands.',
    ]

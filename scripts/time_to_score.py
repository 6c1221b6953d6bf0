"""Time whole commands from a cold start to a target score: python scripts/time_to_score.py out.json

Run it on a quiet machine. It goes on from what the file holds, so it can be stopped at any time.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.harness import clean_environment, table
from benchmarks.peers import FOLDER, PEERS, Environments, last_line
from benchmarks.races import RACES

from jaxrl.analysis.figures import COLOURS, new_figure, style_axes, to_png
from jaxrl.support.files import write_file

NAMES = {"jaxrl": "jaxrl", "sb3": "Stable-Baselines3", "sbx": "SBX", "rejax_race": "rejax"}
Results = dict[str, dict[str, dict[str, dict[str, Any]]]]
"""By task, library and seed."""


def race(task: str, library: str, seed: int, limit: float, peers: Environments) -> dict[str, Any]:
    target = RACES[task].target
    if library == "jaxrl":
        keys = [f"seed={seed}", f"stop_at_return={target}", "evaluation.episodes=0"]
        command = [sys.executable, "-m", "jaxrl", "train", *RACES[task].jaxrl, *keys]
        command += ["--run-dir", "run"]
    elif problem := peers.problem(library):
        sys.exit(f"{library} is {problem}")
    else:
        job = json.dumps(RACES[task].peers[library] | {"seed": seed, "target": target})
        command = [str(peers.python(library)), "-m", "benchmarks.trainers", library, job]
    with TemporaryDirectory() as folder:
        options: Any = {"cwd": folder, "env": clean_environment() | {"XDG_CACHE_HOME": folder}}
        began = time.perf_counter()
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=limit, **options)
        except subprocess.TimeoutExpired:
            return {"reached": False, "seconds": limit, "timed_out": True}
        seconds = {"seconds": round(time.perf_counter() - began, 1)}
        if done.returncode:
            sys.exit(f"{library} failed on {task}: {last_line(done.stderr)}")
        if library != "jaxrl":
            return json.loads(last_line(done.stdout)) | seconds
        summary = json.loads(Path(folder, "run", "run.json").read_text())
        return {
            "reached": summary["solved_at_step"] is not None,
            "steps": summary["steps"],
        } | seconds


class Median(NamedTuple):
    seconds: float
    is_bound: bool
    """Whether the true median is higher, by an unknown amount."""


def median_seconds(library: str, seeds: dict[str, dict[str, Any]]) -> Median:
    """A failure never favours jaxrl.

    A peer's counts as if it had got there as it ended, and jaxrl's as slower than any other run.
    """
    true = median(run["seconds"] if run["reached"] else math.inf for run in seeds.values())
    least = median(run["seconds"] for run in seeds.values())
    seconds = true if library == "jaxrl" and true < math.inf else least
    return Median(seconds, true > seconds)


def is_settled(run: dict[str, Any] | None, limit: float) -> bool:
    """One that a shorter limit cut off might yet get there."""
    return run is not None and not (run.get("timed_out") and run["seconds"] < limit)


def cell(library: str, seeds: dict[str, dict[str, Any]]) -> str:
    reached = [run["seconds"] for run in seeds.values() if run["reached"]]
    seconds, is_bound = median_seconds(library, seeds)
    shown = f"over {seconds:.0f}"
    if not is_bound:
        shown = f"{seconds:.0f} ({min(reached):.0f} to {max(reached):.0f})"
    failed = len(seeds) - len(reached)
    return f"{shown}, {failed} failed" if failed else shown


def page(results: Results) -> str:
    rows, ratios, lost, bound = [], [], [], ""
    for task, each in results.items():
        ours = median_seconds("jaxrl", each["jaxrl"])
        fastest = min(median_seconds(library, each[library]) for library in RACES[task].peers)
        cells = [cell(library, each[library]) if library in each else "" for library in NAMES]
        if ours.is_bound:
            lost.append(task)
            ratio = "none"
        else:
            ratios.append(fastest.seconds / ours.seconds)
            over = "over " * fastest.is_bound
            ratio, bound = f"{over}{ratios[-1]:.1f}", bound or over
        rows.append([task, f"{RACES[task].target:g}", *cells, ratio])
    if lost:
        mean = f"none, as jaxrl mostly failed on {', '.join(lost)}"
    else:
        mean = f"{bound}{geometric_mean(ratios):.2f}"
    headings = ["Task", "Target", *NAMES.values(), "Fastest peer ÷ jaxrl"]
    return f"{table(headings, rows)}\n\nGeometric mean: {mean}"


def picture(results: Results) -> bytes:
    """A bar for each median, and a dot for each seed, or a cross where it failed."""
    figure = new_figure(8, 4.4)
    axes, row, middles = figure.subplots(), 0.0, []
    colours, bars = dict(zip(NAMES, COLOURS, strict=False)), {}
    for each in results.values():
        middles.append(row + (len(each) - 1) / 2)
        for library in filter(each.get, NAMES):
            seconds, is_bound = median_seconds(library, each[library])
            bars[NAMES[library]] = axes.barh(row, seconds, color=colours[library])
            if is_bound:
                axes.annotate("at least", (seconds / 2, row), c="w", size=7, va="center")
            for run in each[library].values():
                axes.plot(run["seconds"], row, "." if run["reached"] else "x", color="k", ms=5)
            row += 1
        row += 0.8
    style_axes(axes, "Seconds from a cold start. A dot is a seed, and a cross one that failed.", "")
    axes.set_yticks(middles, [f"{task} to {RACES[task].target:g}" for task in results])
    axes.invert_yaxis()
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=len(bars), frameon=False)
    return to_png(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path)
    add("--tasks", nargs="+", choices=RACES, default=list(RACES))
    add("--seeds", type=int, default=5, help="how many (default: 5)")
    add("--limit", type=float, default=300, help="seconds until a run has failed (default: 300)")
    add("--picture", type=Path, help="a PNG file to draw the results in")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    for file in filter(None, [options.out, options.picture]):
        file.parent.mkdir(parents=True, exist_ok=True)
    results: Results = json.loads(options.out.read_text()) if options.out.exists() else {}
    asked: Results = {}  # The file may hold other tasks and seeds, which only some libraries ran.
    peers = Environments(FOLDER, list(PEERS))
    for seed in range(options.seeds):
        for task in options.tasks:
            libraries = ["jaxrl", *RACES[task].peers]
            for library in libraries[:: -1 if seed % 2 else 1]:  # So that drift favours none.
                seeds = results.setdefault(task, {}).setdefault(library, {})
                if not is_settled(seeds.get(str(seed)), options.limit):
                    seeds[str(seed)] = found = race(task, library, seed, options.limit, peers)
                    print(task, library, seed, found, file=sys.stderr, flush=True)
                    write_file(options.out, json.dumps(results, indent=1).encode())
                asked.setdefault(task, {}).setdefault(library, {})[str(seed)] = seeds[str(seed)]
    print(page(asked))
    if options.picture:
        write_file(options.picture, picture(asked))


if __name__ == "__main__":
    main()

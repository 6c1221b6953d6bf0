"""Time whole commands that train many CartPole seeds, against the targets for studies.

32 logged seeds must take at most 3 times as long as one. 256 seeds must fit in 4 GB and in a
limit of 1,024 open files. The ratio is taken with the compilation cache empty, and with it filled.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MOST_RATIO = 3
MOST_BYTES = 4e9
MOST_FILES = 1024


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    peak_files: int
    """Sampled. The limit itself is enforced by the system."""
    solved: int


def limit_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES, MOST_FILES))


def train(seeds: int, settings: list[str], cache: str) -> Cost:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "jaxrl.train", "--config", "cartpole", *settings]
        command += ["--run-dir", scratch, *(["--seeds", f"0-{seeds - 1}"] if seeds > 1 else [])]
        environ = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        started, files = time.perf_counter(), 0
        child = subprocess.Popen(
            command, env=environ, stdout=log, stderr=log, preexec_fn=limit_files
        )
        watched = psutil.Process(child.pid)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                files = max(files, watched.num_fds())
            time.sleep(0.02)
        seconds, (_, status, usage) = time.perf_counter() - started, ended
        child.returncode = os.waitstatus_to_exitcode(status)
        runs = [json.loads(file.read_text()) for file in Path(scratch).rglob("run.json")]
        if child.returncode or [run["status"] for run in runs] != ["finished"] * seeds:
            log.seek(0)
            sys.exit(f"{' '.join(command)} did not finish every run:\n{log.read()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    solved = sum(run["solved_at_step"] is not None for run in runs)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak, files, solved)


def row(seeds: int, cache: str, cost: Cost) -> str:
    return (
        f"| {seeds} | {cache} | {cost.seconds:.1f} | {cost.cpu_seconds:.1f} | "
        f"{cost.peak_bytes / 1e9:.2f} | {cost.peak_files:.0f} | {cost.solved:.0f} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--few", type=int, default=32)
    parser.add_argument("--many", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Seeds | Cache | Wall (s) | CPU (s) | Peak memory (GB) | Open files | Solved |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    cold, warm = [], []
    for seeds in (1, arguments.few):
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (
                train(seeds, arguments.settings, cache) for _ in range(1 + arguments.repeats)
            )
        cold.append(first)
        warm.append(Cost(*map(statistics.median, zip(*later, strict=True))))
        print(row(seeds, "cold", first), row(seeds, "warm", warm[-1]), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        many = train(arguments.many, arguments.settings, cache)
    print(row(arguments.many, "cold", many))
    ratios = [few.seconds / one.seconds for one, few in (cold, warm)]
    print(f"\n{arguments.few} seeds against one: {ratios[0]:.2f}x cold, {ratios[1]:.2f}x warm.")
    return int(max(ratios) > MOST_RATIO or many.peak_bytes > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())

"""Kill one run many times, resume it each time, and compare it with a run never stopped.

    python scripts/kill_and_resume.py --kills 50
    python scripts/kill_and_resume.py --kills 50 --gymnasium
    python scripts/kill_and_resume.py --kills 10 --gymnasium LunarLander-v3 Hopper-v5

Each kill is a SIGKILL at a random point of training; every third waits for a checkpoint to be
half written. The exit status is 0 only if the two runs are the same.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from jaxrl.cli import main as command
from jaxrl.cli.process import use_compilation_cache

# Has every kind of state: a schedule, both normalisers, and episodes that span updates.
CONFIG = {
    "num_observers": 16,
    "algorithm": {"name": "ppo", "rollout_steps": 16, "epochs": 1, "schedule": "linear"},
    "network": {"hidden": [8]},
    "normalize": {"observations": True, "rewards": True},
    "logging": {"sinks": ["tensorboard"], "every_steps": 1500},
    "evaluation": {"episodes": 4, "every_steps": 10_000},
    "checkpoint": {"every_steps": 2000},
}
# Adds what only workers hold: Python environments, and a wrapper with a state of its own.
GYMNASIUM = {
    "workers": 2,
    "wrappers": [{"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}],
}
STEPS_FOR_EACH_KILL = 25_000
CURVES = ("train/loss", "episode/return_mean", "eval/return_mean")

# Forking from a process that has imported these saves seconds on each start.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = ["jaxrl.training.session", "gymnasium", "matplotlib.pyplot", "seaborn"]


def start(config: Path, run: Path) -> BaseProcess:
    arguments = ["train", "--config", str(config), "--run-dir", str(run), "--resume"]
    process = PROCESSES.Process(target=command.run, args=(arguments,), daemon=True)
    process.start()
    return process


def finish(config: Path, run: Path) -> None:
    process = start(config, run)
    process.join()
    if process.exitcode:
        raise SystemExit(f"Training in {run} exited with {process.exitcode}.")


def wait_until(condition: Callable[[], bool], process: BaseProcess) -> None:
    while not condition():
        if not process.is_alive():
            raise SystemExit(f"Training exited with {process.exitcode} before it was killed.")
        time.sleep(0.0005)


def logged_bytes(run: Path) -> int:
    return (run / "episodes.csv").stat().st_size if (run / "episodes.csv").exists() else 0


def drafts(run: Path) -> set[Path]:
    return set((run / "checkpoints").glob(".jaxrl-*.partial"))


def kill_once(config: Path, run: Path, at_bytes: int, in_save: bool, delay: float) -> bool:
    """Return whether the kill left a checkpoint half written."""
    at_bytes, left_before = max(at_bytes, logged_bytes(run)), drafts(run)

    def is_saving() -> bool:
        return bool(drafts(run) - left_before)

    process = start(config, run)
    wait_until(lambda: logged_bytes(run) > at_bytes, process)
    if in_save:
        wait_until(is_saving, process)
    else:
        time.sleep(delay)
    process.kill()
    process.join()
    return is_saving()


def contents(run: Path) -> dict[str, Any]:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    files = sorted((run / "tensorboard").iterdir())
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    points = [(v.tag, e.step, v.simple_value) for e in events for v in e.summary.value]
    return {
        "last checkpoint": arrays(max((run / "checkpoints").glob("step-*.npz"))),
        "best checkpoint": arrays(run / "checkpoints" / "best.npz"),
        "episodes.csv": (run / "episodes.csv").read_bytes(),
        "metrics.jsonl": [[row.get(key) for key in ("step", "update", *CURVES)] for row in rows],
        "histograms": (run / "media" / "index.jsonl").read_bytes(),
        "TensorBoard": [point for point in points if point[0] in CURVES],
    }


def arrays(checkpoint: Path) -> dict[str, bytes]:
    with np.load(checkpoint) as archive:
        return {name: archive[name].tobytes() for name in archive if name != "notes.json"}


def compare(folder: Path, keys: dict[str, Any], kills: int, chance: random.Random) -> bool:
    config, whole, killed = folder / "config.json", folder / "whole", folder / "killed"
    config.write_text(json.dumps(keys | {"total_steps": STEPS_FOR_EACH_KILL * (kills + 6)}))
    finish(config, whole)
    # Episodes lengthen as the agent learns, so the moments are drawn in steps and not in bytes.
    lines = (whole / "episodes.csv").read_bytes().splitlines(keepends=True)
    steps = [int(line.partition(b",")[0]) for line in lines[1:]]
    offsets = np.cumsum([len(line) for line in lines])
    moments = sorted(chance.randrange(STEPS_FOR_EACH_KILL * kills) for _ in range(kills))
    in_saves = sum(
        kill_once(config, killed, int(offset), index % 3 == 1, chance.uniform(0, 0.02))
        for index, offset in enumerate(offsets[np.searchsorted(steps, moments)])
    )
    finish(config, killed)

    task = keys.get("env", {}).get("id", "CartPole-v1")
    print(f"Killed {kills} times on {task}, {in_saves} of them with a checkpoint half written.")
    expected, found = contents(whole), contents(killed)
    same = {name: bool(expected[name]) and expected[name] == found[name] for name in expected}
    for name, is_same in same.items():
        print(f"{name}: {'same' if is_same else 'DIFFERENT'}")
    return all(same.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--folder", type=Path, help="keep the two runs in this new folder")
    parser.add_argument(
        "--gymnasium",
        nargs="*",
        metavar="ID",
        help="train these in worker processes (default: CartPole-v1)",
    )
    arguments = parser.parse_args()
    ids = [None] if arguments.gymnasium is None else arguments.gymnasium or ["CartPole-v1"]
    os.environ["JAX_PLATFORMS"] = "cpu"
    use_compilation_cache()
    PROCESSES.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as temporary:
        same = []
        for name in ids:
            keys = CONFIG | ({"env": GYMNASIUM | {"id": f"gymnasium:{name}"}} if name else {})
            folder = arguments.folder or Path(temporary, "runs")
            folder = folder / str(name) if len(ids) > 1 else folder
            folder.mkdir(parents=True)
            same.append(compare(folder, keys, arguments.kills, random.Random(arguments.seed)))
        return 0 if all(same) else 1


if __name__ == "__main__":
    raise SystemExit(main())

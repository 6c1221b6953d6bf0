"""Score the defaults on a suite of tasks, from 0 for random play to 1 for the best that is known.

python scripts/score_defaults.py out                      # the held-out half, with only env.id
python scripts/score_defaults.py out --half choosing      # the half to try a change on
python scripts/score_defaults.py out --algorithm sac      # beside Stable-Baselines3's defaults
python scripts/score_defaults.py out --half choosing network.layer_norm=false

Each score is kept in the folder, and is not measured again. Empty it after changing the defaults.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers import PEERS, Environments, Peer
from scipy.stats import trim_mean

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.parsing import parse_overrides

QUIET = {"logging.sinks": [], "monitor.enabled": False}
FIRST_SEED = 1000
STEPS_BESIDE_SB3 = {"ppo": 100_000, "dqn": 100_000, "sac": 10_000, "td3": 10_000}


@dataclass(frozen=True)
class Task:
    id: str
    best: float | str
    """The median of our best preset, a published or the highest possible score, or else the name
    of a preset, which is then trained on this task for the same steps."""
    actions: str = ""
    """`discrete` or `continuous`, if Gymnasium has the task too, and so Stable-Baselines3."""
    keys: dict[str, Any] = field(default_factory=dict)

    @property
    def in_gymnasium(self) -> str:
        return self.id.removeprefix("gymnasium:")


HALVES = {
    "choosing": [
        Task("CartPole-v1", 500, "discrete"),
        Task("MountainCar-v0", -98.5, "discrete"),
        Task("Pendulum-v1", -146.8, "continuous"),
        Task("FourRooms-misc", 1),
        Task("MemoryChain-bsuite", 1),
        Task("Breakout-MinAtar", "breakout"),
        Task("gymnasium:InvertedDoublePendulum-v5", 9360, "continuous"),
        Task("gymnasium:Hopper-v5", 3800, "continuous"),  # The task's own reward threshold.
        Task("brax:inverted_pendulum", 1000),
        Task("jaxmarl:MPE_simple_spread_v3", "simple-spread"),
        Task("pgx:tic_tac_toe", "tic-tac-toe"),
    ],
    "held-out": [
        Task("Acrobot-v1", -66.05, "discrete"),
        # It has had a part in one choice: PPO's network and rate for continuous actions.
        Task("MountainCarContinuous-v0", 95.21, "continuous"),
        Task("Catch-bsuite", 1),
        Task("SpaceInvaders-MinAtar", "space-invaders"),
        Task("gymnasium:Taxi-v4", 7.93, "discrete"),  # The mean of optimal play.
        Task("gymnasium:LunarLander-v3", 278.8, "discrete"),
        Task("gymnasium:LunarLanderContinuous-v3", 260, "continuous"),  # RL Zoo's SAC.
        Task("gymnasium:InvertedPendulum-v5", 1000, "continuous"),
        Task("jumanji:Snake-v1", 31),  # In ten times the steps. In these, it is below random.
        Task("navix:Navix-DoorKey-5x5-v0", 1),
        Task("playground:CartpoleBalance", 999.4),
        Task("pettingzoo:mpe2.simple_v3", "simple-spread", keys={"total_steps": 100_000}),
        Task("pgx:connect_four", "connect-four"),
    ],
}


def train(config: str | None, keys: dict[str, Any], seeds: range) -> list[float]:
    """A seed that fails counts as the lowest possible score, which is later raised to 0."""
    with tempfile.TemporaryDirectory() as folder:
        runs = jaxrl.sweep(config, keys | QUIET, seeds=seeds, run_dir=Path(folder, "study"))
        return [run.summary["evaluation"].get("final", -1e30) for run in runs]


def play_at_random(task: Task) -> float:
    from jaxrl.core.team import make_agent
    from jaxrl.policy.evaluation import evaluate
    from jaxrl.policy.policy import Trained
    from jaxrl.support.components import NO_OBJECTS

    agent = make_agent(load_config(None, {"env.id": task.id}), NO_OBJECTS)
    own = agent.own_hyperparameters
    untrained = Trained(agent, agent.untrained(agent.initial_params(own), own), 0, "random")
    return evaluate(untrained, 200, "random").mean


def train_sb3(python: Path, algorithm: str, task: Task, seed: int) -> float:
    script, steps = Path(__file__).with_name("sb3_defaults.py"), STEPS_BESIDE_SB3[algorithm]
    command = [python, script, algorithm, task.in_gymnasium, str(steps), str(seed)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def kept(folder: Path, name: list[Any], measure: Callable[[], Any]) -> Any:
    file, key = folder / "scores.jsonl", json.dumps(name)
    known = dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}
    if key not in known:
        known[key] = measure()
        with file.open("a") as lines:
            lines.write(json.dumps([key, known[key]]) + "\n")
    return known[key]


def scale(folder: Path, task: Task) -> tuple[float, float]:
    """The returns that count as 0 and 1."""
    best, same = task.best, {"env.id": task.id, "total_steps": 500_000} | task.keys
    if isinstance(best, str):
        seeds = range(FIRST_SEED, FIRST_SEED + 1)
        (best,) = kept(folder, ["preset", task.id], partial(train, best, same, seeds))
    return kept(folder, ["random", task.id], partial(play_at_random, task)), best


def sb3_python(folder: Path) -> Path:
    needs = (*PEERS["sb3"].requirements, "gymnasium[box2d,mujoco]", "imageio")
    PEERS["sb3"] = Peer(PEERS["sb3"].module, needs, uses_jax=False)
    environments = Environments(folder, ["sb3"])
    if problem := environments.problem("sb3"):
        raise SystemExit(f"Stable-Baselines3 is {problem}")
    return environments.python("sb3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--algorithm", choices=STEPS_BESIDE_SB3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sb3-seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the tasks whose id has this text")
    arguments = parser.parse_intermixed_args()
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    tasks = [task for task in HALVES[arguments.half] if arguments.only in task.id]
    keys = parse_overrides(arguments.overrides)
    if algorithm := arguments.algorithm:
        kinds = {"ppo": ("discrete", "continuous"), "dqn": ("discrete",)}
        tasks = [task for task in tasks if task.actions in kinds.get(algorithm, ("continuous",))]
        keys = {"algorithm.name": algorithm, "total_steps": STEPS_BESIDE_SB3[algorithm]} | keys

    def theirs(task: Task, seed: int) -> float:
        name = ["sb3", algorithm, task.in_gymnasium, seed]
        return kept(folder, name, lambda: train_sb3(sb3_python(folder), algorithm, task, seed))

    pooled: dict[str, list[float]] = {}
    for task in tasks:
        # Beside Stable-Baselines3, both play Gymnasium's own environment.
        own = {"env.id": f"gymnasium:{task.in_gymnasium}" if algorithm else task.id}
        own, seeds = own | task.keys | keys, range(FIRST_SEED, FIRST_SEED + arguments.seeds)
        returns = {"jaxrl": kept(folder, [own, len(seeds)], partial(train, None, own, seeds))}
        if algorithm and arguments.sb3_seeds:
            returns["SB3"] = [theirs(task, FIRST_SEED + x) for x in range(arguments.sb3_seeds)]
        low, high = scale(folder, task)
        cells = [task.id, f"{low:.4g}", f"{high:.4g}"]
        for name, each in returns.items():
            scores = [max((x - low) / (high - low), 0) for x in each]
            pooled.setdefault(name, []).extend(scores)
            cells += [", ".join(f"{x:.4g}" for x in each), f"{statistics.mean(scores):.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    for name, scores in pooled.items():
        print(f"IQM of {name}: {trim_mean(scores, 0.25):.2f}")


if __name__ == "__main__":
    main()

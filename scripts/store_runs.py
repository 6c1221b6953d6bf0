"""Make the small runs that every later release must open, act with, export and resume.

Run it once for each released format, with that release installed: `store_runs.py FOLDER`.
It never replaces what is there, and a test holds the hash of each stored run.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrl

COMMON = {
    "total_steps": 512,
    "num_observers": 4,
    "network.hidden": [8],
    "logging": {"sinks": [], "every_steps": 256},
    "monitor.enabled": False,
    "evaluation.episodes": 4,
    "checkpoint.keep": 1,
}
PPO = {"name": "ppo", "rollout_steps": 16, "epochs": 2, "minibatches": 2, "learning_rate": 0.02}
PQN = {"name": "pqn", "rollout_steps": 8, "learning_rate": 0.02}
RANDOM = np.random.default_rng(0)

REPLAY = {"buffer_size": 400, "learning_starts": 64, "batch_size": 16, "learning_rate": 0.02}
DQN = REPLAY | {"name": "dqn", "n_step": 2, "target_period": 20}
SAC = REPLAY | {"name": "sac"}
PENDULUM = {"id": "Pendulum-v1", "time_limit": 20}
SEARCH = {"seeds": "0", "grid": {"algorithm.gamma": "0.9..0.99"}, "trials": 2}

# Each with observations to decide on.
RUNS: dict[str, tuple[dict[str, Any], Any]] = {
    "dqn": ({"algorithm": DQN}, RANDOM.normal(0, 0.5, (32, 4)).round(3)),
    "sac": (
        {"env": PENDULUM, "algorithm": SAC | {"buffer_size": 4000}, "normalize.rewards": True},
        RANDOM.normal(0, 0.5, (16, 3)).round(3),
    ),
    "composite": (
        {"env.id": "gymnasium:stored_envs:StoredStall-v0", "algorithm": PPO},
        {
            "goal": RANDOM.uniform(0, 3, (16, 2)).round(3),
            "action_mask": 1 - np.eye(4, dtype=int)[RANDOM.integers(4, size=16)],
        },
    ),
    "wrapped": (
        {
            "env": {
                "id": "gymnasium:Pendulum-v1",
                "params": {"g": 5.0},
                "time_limit": 20,
                "wrappers": [
                    "gymnasium.wrappers:RecordEpisodeStatistics",
                    {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}},
                ],
            },
            "algorithm": PPO,
            "normalize.observations": True,
            "evaluation": {"every_steps": 256, "scenarios": {"heavy": {"g": 12.0}}},
            "evaluation.best_by": "heavy",
        },
        RANDOM.normal(0, 0.5, (16, 2, 3)).round(3),
    ),
    "extra": (
        {
            "algorithm": PPO | {"name": "stored_algorithms:Centred", "inertia": 0.5},
            "stop_rule": "smoothed_worst",
        },
        RANDOM.normal(0, 0.5, (32, 4)).round(3),
    ),
    "search": ({"algorithm": PQN}, RANDOM.normal(0, 0.5, (32, 4)).round(3)),
}
# Only their episodes are kept, which the same config and seed must give again.
EPISODES: dict[str, dict[str, Any]] = {
    "reinforce": {"algorithm.learning_rate": 0.02},
    "ppo": {"env": PENDULUM, "algorithm": PPO, "normalize.observations": True},
    "pqn": {"algorithm": PQN},
    "dqn": {"algorithm": DQN},
    "sac": {"env": PENDULUM, "algorithm": SAC | {"learning_rate": 0.003}},
    "td3": {"env": PENDULUM, "algorithm": REPLAY | {"name": "td3", "learning_rate": 0.003}},
}


def as_lists(tree: Any) -> Any:
    return jax.tree.map(np.ndarray.tolist, tree)


def store(folder: Path, name: str, config: dict[str, Any], observations: Any) -> None:
    options: dict[str, Any] = SEARCH if name == "search" else {}

    def train(run_dir: Path, **more: Any) -> jaxrl.Run:
        changes = config | more
        if options:
            return jaxrl.sweep(COMMON, changes, run_dir=run_dir, resume=True, **options)[-1]
        return jaxrl.fit(COMMON, changes, run_dir=run_dir, resume=True)

    run = train(folder / "run")
    decisions = as_lists({"observations": observations, "actions": run.policy(observations)})
    (folder / "decisions.json").write_text(json.dumps(decisions) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for file in folder.rglob("run.json"):
        manifest = json.loads(file.read_text()) | {"command": "store_runs.py", "git_commit": None}
        file.write_text(json.dumps(manifest, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder / "run", Path(scratch, "run"))
        # A search goes on with another trial, and a run with more steps.
        if options:
            runs = jaxrl.sweep(COMMON, config, run_dir=copy, resume=True, **SEARCH | {"trials": 3})
            resumed = runs[2]
        else:
            resumed = train(copy, total_steps=run.config.total_steps + 512)
        shutil.copy(resumed.path / "episodes.csv", folder / "resumed.csv")


def main(root: Path) -> None:
    sys.path.insert(0, str(root.parent.resolve()))
    for name, (config, observations) in RUNS.items():
        if not (root / name).exists():
            store(root / name, name, config, observations)
    for name, config in EPISODES.items():
        if not (folder := root / "episodes" / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                run = jaxrl.fit(COMMON, config | {"total_steps": 1024}, run_dir=scratch)
                folder.mkdir(parents=True)
                for file in ("config.yaml", "episodes.csv"):
                    shutil.copy(run.path / file, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

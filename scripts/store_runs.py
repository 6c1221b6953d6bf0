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

# Each with observations to decide on. For a network with memory, they are [time, observer].
RUNS: dict[str, tuple[dict[str, Any], np.ndarray]] = {
    "off_centre": (
        {"env.id": "stored_envs:OffCentre", "algorithm": PPO, "normalize.observations": True},
        RANDOM.uniform(0, 4, (16, 2)).round(3),
    ),
    "frames_first": (
        {
            "env.id": "gymnasium:stored_envs:StoredFrames-v0",
            "algorithm": PPO,
            "network": {"kind": "cnn", "channels": [4]},
            "total_steps": 4096,
        },
        RANDOM.integers(0, 5, (9, 3, 8, 10))
        + 5 * np.tile(np.eye(3, dtype=int), (3, 1))[..., None, None],
    ),
    "gru": (
        {"algorithm": PPO, "network": {"kind": "gru", "memory": 4, "dropout": 0.1}},
        RANDOM.normal(0, 0.5, (6, 8, 4)).round(3),
    ),
    "study": ({"algorithm": PQN}, RANDOM.normal(0, 0.5, (32, 4)).round(3)),
}
# Only their episodes are kept, which the same config and seed must give again.
EPISODES: dict[str, dict[str, Any]] = {
    "reinforce": {"algorithm.learning_rate": 0.02},
    "reinforce_value": {
        "algorithm": {"baseline": "value", "learning_rate": 0.02, "reduction": "mean_over_steps"},
        "normalize": {"observations": True, "rewards": True},
    },
    "ppo": {"algorithm": PPO | {"schedule": "cosine"}, "network.shared": True},
    "ppo_continuous": {
        "env": {"id": "Pendulum-v1", "time_limit": 20},
        "algorithm": PPO,
        "network.initial_std": 1,
        "normalize.rewards": True,
    },
    "ppo_gymnasium": {"env.id": "gymnasium:CartPole-v1", "algorithm": PPO},
    "pqn": {"algorithm": PQN},
}


def decide(run: jaxrl.Run, observations: np.ndarray) -> list[Any]:
    if run.config.network.kind != "gru":
        return run.policy(observations).tolist()
    state, actions = run.policy.initial_state(observations.shape[1]), []
    for now in observations:
        state, action = run.policy.step(state, now)
        actions.append(action.tolist())
    return actions


def store(folder: Path, name: str, config: dict[str, Any], observations: np.ndarray) -> None:
    options: dict[str, Any] = {}
    if name == "study":
        options = {"seeds": "0-1", "grid": {"algorithm.gamma": [0.9, 0.99]}}

    def train(run_dir: Path, **more: Any) -> jaxrl.Run:
        changes = config | more
        if options:
            return jaxrl.sweep(COMMON, changes, run_dir=run_dir, resume=True, **options)[-1]
        return jaxrl.fit(COMMON, changes, run_dir=run_dir, resume=True)

    run = train(folder / "run")
    decisions = {"observations": observations.tolist(), "actions": decide(run, observations)}
    (folder / "decisions.json").write_text(json.dumps(decisions) + "\n")
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for file in folder.rglob("run.json"):
        manifest = json.loads(file.read_text()) | {"command": "store_runs.py", "git_commit": None}
        file.write_text(json.dumps(manifest, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder / "run", Path(scratch, "run"))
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

"""Make the tiny run that every later release must open, evaluate and resume.

Once format 1 is released, the stored run must never be made again: that is its whole point.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import jaxrl

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "runs" / "version_1"
CONFIG = {
    "total_steps": 1024,
    "num_observers": 4,
    "algorithm": {"name": "ppo", "rollout_steps": 16, "epochs": 1, "schedule": "linear"},
    "network": {"hidden": [8]},
    "normalize": {"observations": True, "rewards": True},
    "logging": {"sinks": [], "every_steps": 256},
    "evaluation": {"episodes": 4, "every_steps": 512},
    "checkpoint": {"keep": 1},
}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    run = jaxrl.fit(CONFIG, run_dir=FOLDER / "run")
    (run.path / ".lock").unlink(missing_ok=True)
    manifest = run.summary | {"command": [Path(__file__).name], "git_commit": None}
    (run.path / "run.json").write_text(json.dumps(manifest, indent=2) + "\n")
    observations = np.random.default_rng(0).normal(0, 0.1, (32, 4)).round(3)
    decisions = {
        "observations": observations.tolist(),
        "actions": run.policy(observations).tolist(),
    }
    (FOLDER / "decisions.json").write_text(json.dumps(decisions) + "\n")


if __name__ == "__main__":
    main()

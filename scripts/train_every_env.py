"""Train briefly on every task of each JAX suite that needs no download, and check its logs.

python scripts/train_every_env.py [--suite jumanji] [key=value ...]
"""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import jax
import numpy as np

import jaxrl
from jaxrl.config.parsing import parse_overrides

TASKS = {
    "gymnax": lambda: import_module("gymnax").registered_envs,
    "brax": lambda: import_module("brax.envs")._envs,
    "jumanji": lambda: import_module("jumanji").registered_environments(),
    "navix": lambda: import_module("navix").registry(),
    # Its other tasks clone their robots.
    "playground": lambda: import_module("mujoco_playground").dm_control_suite.ALL_ENVS,
    # The others need a package or a trained enemy, or give no dicts by agent.
    "jaxmarl": lambda: [
        name
        for name in import_module("jaxmarl").registered_envs
        if not name.startswith(("JaxRobotarium", "Learned", "storm"))
    ],
    "pgx": lambda: import_module("pgx").available_envs(),
}
NEEDS_A_DOWNLOAD = {"MNISTBandit-bsuite", "Sokoban-v0"}
# The first passes `jnp.clip` an argument that JAX has removed. The others call `MjSpec.find_body`,
# which the MuJoCo that is installed with them lacks.
BROKEN = {"swimmer", "ReacherEasy", "ReacherHard"}
BRIEF = {
    "total_steps": 20_000,
    "num_observers": 4,
    "network": {"hidden": [16]},
    "logging": {"sinks": []},
    "monitor": {"enabled": False},
    "evaluation": {"episodes": 0},
}
# Their steps are slow, and some have no time limit. A shorter one of their own stays.
BRIEFER = {"total_steps": 4000, "env.time_limit": 100}


def describe(run: "jaxrl.Run") -> str:
    """Raise if the run logged no episode, or did not learn from finite, non-zero gradients."""
    returns, gradients = run.episodes["return"], run.metrics["train/gradient_norm"].dropna()
    if returns.empty or not np.isfinite(returns).all():
        raise ValueError("no episode ended, or a return is not finite")
    if not (np.isfinite(gradients).all() and gradients.max() > 0):
        raise ValueError("the gradient was never positive, or was not finite")
    return f"{len(returns):7,} episodes, mean return {returns.mean():.4g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--suite", choices=TASKS, action="append", help="default: all")
    arguments = parser.parse_intermixed_args()
    overrides = parse_overrides(arguments.overrides)
    if overrides.get("algorithm.name", "ppo") in ("reinforce", "ppo"):
        # The bonus keeps the gradient above zero where a brief run meets no reward.
        overrides.setdefault("algorithm.entropy_weight", 0.01)
    env_ids = [
        name if suite == "gymnax" else f"{suite}:{name}"
        for suite in arguments.suite or TASKS
        for name in sorted(set(TASKS[suite]()) - NEEDS_A_DOWNLOAD - BROKEN)
    ]
    trained = 0
    for env_id in env_ids:
        config = BRIEF | (BRIEFER if ":" in env_id else {})
        keys = overrides | {"env.id": env_id}
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = describe(jaxrl.fit(config, keys, run_dir=Path(folder)))
                trained += 1
            except Exception as error:
                outcome = f"FAILED: {type(error).__name__}: {error}"
        print(f"{env_id:48}{outcome}", flush=True)
        jax.clear_caches()
    print(f"{trained} of {len(env_ids)} trained.")
    return 0 if trained == len(env_ids) else 1


if __name__ == "__main__":
    sys.exit(main())

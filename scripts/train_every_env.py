"""Train briefly on every gymnax environment that needs no download, and check each run's logs.

python scripts/train_every_env.py [key=value ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gymnax
import numpy as np

import jaxrl
from jaxrl.config.loading import parse_overrides

NEEDS_A_DOWNLOAD = {"MNISTBandit-bsuite"}
BRIEF = {
    "total_steps": 20_000,
    "num_observers": 4,
    "network": {"hidden": [16]},
    "logging": {"sinks": []},
    "monitor": {"enabled": False},
    "evaluation": {"episodes": 0},
}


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
    overrides = parse_overrides(parser.parse_args().overrides)
    if overrides.get("algorithm.name") != "pqn":
        # The bonus keeps the gradient above zero where a brief run meets no reward.
        overrides.setdefault("algorithm.entropy_weight", 0.01)
    env_ids = sorted(set(gymnax.registered_envs) - NEEDS_A_DOWNLOAD)
    trained = 0
    with tempfile.TemporaryDirectory() as folder:
        for env_id in env_ids:
            try:
                run = jaxrl.fit(BRIEF, overrides | {"env.id": env_id}, run_dir=Path(folder, env_id))
                outcome = describe(run)
                trained += 1
            except Exception as error:
                outcome = f"FAILED: {type(error).__name__}: {error}"
            print(f"{env_id:28}{outcome}", flush=True)
    print(f"{trained} of {len(env_ids)} trained.")
    return 0 if trained == len(env_ids) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Check Playground's Warp back end, as jaxrl runs it: python scripts/check_warp.py

Each task plays the same episodes on Warp and on MJX's JAX back end, with resets on the way, and a
run on Warp must resume exactly. A vision task is set against its own pictures, and trained.
Warp compiles its kernels once, which takes a few minutes. It needs the playground extra.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

import jaxrl
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env

OBSERVERS, LENGTH = 4, 12
TASKS = {"CartpoleSwingup": {}, "CheetahRun": {"naconmax": 400}, "FingerSpin": {"naconmax": 400}}
TOLERANCE = 0.02
"""Of the largest number in an observation. The two solvers differ where bodies touch."""
BASE = {
    "total_steps": 3 * OBSERVERS * LENGTH,
    "num_observers": OBSERVERS,
    "algorithm": {"name": "ppo", "rollout_steps": 9, "minibatches": 1, "learning_rate": 0},
    "evaluation.episodes": 3,
    "logging.sinks": [],
}


def heavier(model: Any, keys: Any) -> tuple[Any, Any]:
    scales = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=3))(keys)
    in_axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=model.body_mass * scales), in_axes


def seen(folder: Path, env: dict[str, Any], **more: Any) -> np.ndarray:
    """Every observation that a run's steps led to."""
    steps: list[Any] = []
    note = jaxrl.batched(lambda batch: steps.append(batch.next_observation))
    jaxrl.fit(BASE | {"env": env}, more, run_dir=folder, resume=True, on_step=note)
    return np.concatenate(steps)


def checks(scratch: Path) -> Iterator[tuple[str, float, float]]:
    """What was compared, how far apart they were, and how far they may be."""
    for name, params in TASKS.items():
        envs = {
            impl: {
                "id": f"playground:{name}",
                "params": params | {"impl": impl, "episode_length": LENGTH},
                "randomize_model": f"{__name__}:heavier",
            }
            for impl in ("jax", "warp")
        }
        on_jax, on_warp = (seen(scratch / name / impl, env) for impl, env in envs.items())
        yield f"{name}, against JAX", abs(on_warp - on_jax).max() / abs(on_jax).max(), TOLERANCE
    folder = scratch / "resumed"
    parts = seen(folder, envs["warp"], total_steps=36), seen(folder, envs["warp"])
    yield f"{name}, resumed", abs(np.concatenate(parts) - on_warp).max(), 0

    from mujoco_playground import registry

    vision = {"id": "playground:CartpoleBalance", "params": {"vision": True}}
    ours, keys = make_env(EnvConfig(**vision)), jax.random.split(jax.random.key(0), OBSERVERS)
    own = registry.load(
        "CartpoleBalance", None, {"vision": True, "vision_config.nworld": OBSERVERS}
    )
    push, length = np.ones((OBSERVERS, 1), "f4"), np.ones(OBSERVERS, "i4")
    step = jax.jit(lambda: ours.step(keys, ours.reset(keys, {})[0], push, length, {}))()
    state = jax.jit(lambda: jax.vmap(own.step)(jax.vmap(own.reset)(keys), push))()
    pictures = (each["pixels/view_0"] for each in (step.view.observation, state.obs))
    yield "Vision, against its own pictures", abs(np.subtract(*pictures)).max(), 1e-6
    run = jaxrl.fit(BASE | {"env": vision, "network.kind": "cnn"}, run_dir=scratch / "vision")
    yield "Vision, episodes that scored no number", np.isnan(run.evaluate(2).returns).sum(), 0


def main() -> int:
    with TemporaryDirectory() as scratch:
        rows = list(checks(Path(scratch)))
    for name, difference, most in rows:
        print(f"{name}: {difference:.2g}, {'within' if difference <= most else 'OVER'} {most:g}")
    return int(not all(difference <= most for _, difference, most in rows))


if __name__ == "__main__":
    sys.exit(main())

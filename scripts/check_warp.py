"""Check Playground's Warp back end, as jaxrl runs it: python scripts/check_warp.py

Runs must play the same episodes on Warp and on MJX's JAX back end, with resets on the way, and one
on Warp must resume exactly. Where bodies collide hard the two solvers differ, so such a task, and a
vision task, are set against Playground's own wrapper on Warp. It needs the playground extra.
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
TASKS = {"CartpoleSwingup": {}, "CheetahRun": {"naconmax": 400}}
TOLERANCE = 1e-3
"""Of the largest number in an observation."""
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


def from_wrapper(name: str, params: dict[str, Any], observers: int) -> float:
    """The largest difference in an observation, with randomised models and random actions."""
    from mujoco_playground import registry, wrapper

    params, keys = params | {"impl": "warp"}, jax.random.split(jax.random.PRNGKey(0), observers)
    ours = make_env(
        EnvConfig(id=f"playground:{name}", params=params, randomize_model=f"{__name__}:heavier")
    )
    sized = {"vision_config.nworld": observers} if params.get("vision") else {}
    theirs = wrapper.BraxDomainRandomizationVmapWrapper(
        registry.load(name, None, params | sized), lambda model: heavier(model, keys)
    )
    models, length = ours.draw_models(keys), np.ones(observers, "i4")

    def advance(states: Any, action: Any) -> Any:
        step, state = (
            ours.step(keys, states[0], action, length, models),
            theirs.step(states[1], action),
        )
        return (step.state, state), jax.tree.map(
            jax.numpy.subtract, step.view.observation, state.obs
        )

    def play(actions: Any) -> Any:
        return jax.lax.scan(advance, (ours.reset(keys, models)[0], theirs.reset(keys)), actions)[1]

    actions = np.random.default_rng(0).uniform(-1, 1, (LENGTH, observers, theirs.action_size))
    return max(float(abs(x).max()) for x in jax.tree.leaves(jax.jit(play)(actions.astype("f4"))))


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

    yield "FingerSpin, against its wrapper", from_wrapper("FingerSpin", {"naconmax": 2000}, 64), 0
    yield "Vision, against its wrapper", from_wrapper("CartpoleBalance", {"vision": True}, 4), 0
    vision = {"id": "playground:CartpoleBalance", "params": {"vision": True}}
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

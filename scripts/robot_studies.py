"""Measure what a privileged critic and randomised physics gain: python scripts/robot_studies.py

Each study trains two settings on ten seeds. It exits with 1 unless the second is ahead by a
one-sided Mann-Whitney test at 5%.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from scipy import stats
from textbook import textbook

import jaxrl

SEEDS = range(10)
LEVEL = -150
UNSEEN = {"slow": {"motor_lag": 0.85}, "slower": {"motor_lag": 0.9}}
RANGES = {"motor_lag": [0.0, 0.8]}
DRONE = textbook(
    {
        "total_steps": 2**18,
        "algorithm": {"name": "ppo", "entropy_weight": 0, "rollout_steps": 64},
        "normalize": {"observations": True, "rewards": True},
        "evaluation.greedy": True,
        "logging.sinks": [],
        "monitor.enabled": False,
    }
)


@struct.dataclass
class Params:
    max_steps_in_episode: int = 100
    sensor_noise: float = 1.0
    wind: float = 0.7
    motor_lag: float = 0.0
    """The share of its last thrust that a motor keeps."""


@struct.dataclass
class State:
    place: jax.Array
    speed: jax.Array
    thrust: jax.Array
    wind: jax.Array
    time: jax.Array


class Hover(environment.Environment):
    """Hold a drone at the origin, by noisy sensors, in a wind that only the simulator knows."""

    default_params = Params()

    def action_space(self, params: Any = None) -> Any:
        return spaces.Box(-1, 1, (2,))

    def reset_env(self, key: jax.Array, params: Params) -> Any:
        key, start = jax.random.split(key)
        place, wind = jax.random.uniform(start, (2, 2), minval=-1)
        state = State(3 * place, jnp.zeros(2), jnp.zeros(2), params.wind * wind, jnp.int32(0))
        return self._observe(key, state, params), state

    def step_env(self, key: jax.Array, state: State, action: jax.Array, params: Params) -> Any:
        thrust = params.motor_lag * state.thrust + (1 - params.motor_lag) * action
        speed = 0.95 * state.speed + 0.1 * (thrust + state.wind)
        state = State(state.place + 0.1 * speed, speed, thrust, state.wind, state.time + 1)
        return self._observe(key, state, params), state, -jnp.linalg.norm(state.place), False, {}

    def _observe(self, key: jax.Array, state: State, params: Params) -> Any:
        true = jnp.concatenate([state.place, state.speed])
        sensed = true + params.sensor_noise * jax.random.normal(key, (4,))
        return {"state": sensed, "privileged_state": jnp.concatenate([true, state.wind])}


def steps_to_learn(folder: Path, critic_inputs: list[str]) -> list[float]:
    """Until an evaluation reaches `LEVEL`. Infinite for a seed that never does."""
    config = DRONE | {"network.critic_inputs": critic_inputs, "evaluation.every_steps": 2**11}
    tables = (run.metrics for run in jaxrl.sweep(config, env=Hover, seeds=SEEDS, run_dir=folder))
    return [min(x["step"][x["eval/return_mean"] >= LEVEL], default=np.inf) for x in tables]


def unseen_scores(folder: Path, ranges: dict[str, list[float]]) -> list[float]:
    """The mean return with motors that are slower than any that either setting trains on."""
    keys = {"env.randomize": ranges, "evaluation.scenarios": UNSEEN, "total_steps": 2**20}
    keys["env.params"] = {"sensor_noise": 0.02, "wind": 0.0}
    runs = jaxrl.sweep(DRONE, keys, env=Hover, seeds=SEEDS, run_dir=folder)
    return [np.mean(list(run.summary["evaluation"]["scenarios"].values())) for run in runs]


def compare(title: str, settings: dict[str, list[float]], better: str) -> bool:
    print(f"{title}, as the median (and range) of {len(SEEDS)} seeds:")
    for name, values in settings.items():
        print(f"  {name}: {np.median(values):,.6g} ({min(values):,.6g} to {max(values):,.6g})")
    first, second = settings.values()
    chance = stats.mannwhitneyu(second, first, alternative=better).pvalue
    print(f"  p = {chance:.2g}", flush=True)
    return chance < 0.05


def main() -> int:
    with TemporaryDirectory() as name:
        scratch = Path(name)
        critics = {
            "symmetric": steps_to_learn(scratch / "symmetric", ["state"]),
            "asymmetric": steps_to_learn(scratch / "asymmetric", ["privileged_state"]),
        }
        sooner = compare(f"Steps until the drone scores {LEVEL}", critics, "less")
        physics = {
            "fixed": unseen_scores(scratch / "fixed", {}),
            "randomised": unseen_scores(scratch / "drawn", RANGES),
        }
        robust = compare("Return on unseen motors", physics, "greater")
    return int(not (sooner and robust))


if __name__ == "__main__":
    sys.exit(main())

"""What `tune` tries: a few variants of the program, and a range for each real-valued key."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.config.algorithms import ADAPTIVE_RATES, PPOConfig, SACConfig, TD3Config
from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.core.idle_keys import is_read

Range = Callable[[float], float]
"""From a place between 0 and 1 to a value."""


def variants(config: Config, agent: Agent) -> list[dict[str, Any]]:
    """The first is the config itself. Each of the others costs a compilation."""
    kind, found = agent.config.network.kind, []
    is_small = agent.task.spaces.feature_count <= 2000
    # A grid of symbols is no picture, and a rare symbol may be what matters.
    flat = {"normalize.observations": True} if kind == "cnn" else {}
    if kind == "cnn" and is_small:
        found.append({"network.kind": "mlp"} | flat)
    if not agent.has_storage and (kind == "mlp" or (kind == "cnn" and is_small)):
        found.append({"network.kind": "gru"} | flat)
    if isinstance(config.algorithm, SACConfig | TD3Config):
        found.append({"algorithm.noise_color": "red"})
    return [{}, *(each for each in found if not any(map(config.layer, each)))]


def ranges(config: Config, agent: Agent) -> dict[str, Range]:
    """Call it once the agent has been traced. A key that the user wrote stays as it is."""
    algorithm = agent.task.with_defaults(config).algorithm
    slowest, fastest = algorithm.learning_rate / 4, algorithm.learning_rate * 5
    if algorithm.schedule == "adaptive":
        slowest, fastest = ADAPTIVE_RATES
    is_continuous = agent.actions.deviations == agent.actions.size
    found = {
        "learning_rate": _log(slowest, fastest),
        "gamma": _below_one(0.9, 0.999),
        "entropy_weight": _log(1e-4, 0.03) if is_continuous else _log(0.003, 0.15),
        "q_lambda": _below_one(0.5, 0.95),
        "epsilon_fraction": _log(0.05, 0.8),
        "epsilon_end": _log(0.01, 0.2),
        "exploration_noise": _log(0.05, 0.6),
    }
    if isinstance(algorithm, PPOConfig):
        found["gae_lambda"] = _below_one(0.6, 0.98)
    if isinstance(algorithm, SACConfig | TD3Config):
        found["tau"] = _log(0.003, 0.05)
    keys = {f"algorithm.{name}": own for name, own in found.items() if name in algorithm.traced()}
    return {
        key: own
        for key, own in keys.items()
        if not config.layer(key) and is_read(agent, key, "init")
    }


def settings_at(place: Sequence[float], own: dict[str, Range]) -> dict[str, float]:
    """An empty `place` leaves every key as it is."""
    return {key: own[key](min(max(x, 0), 1)) for key, x in zip(own, place, strict=False)}


def _log(low: float, high: float) -> Range:
    return lambda place: float(f"{low * math.exp(place * math.log(high / low)):.2g}") if low else 0


def _below_one(low: float, high: float) -> Range:
    return lambda place: round(1 - _log(1 - high, 1 - low)(place), 4)

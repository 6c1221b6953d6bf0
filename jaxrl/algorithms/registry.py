"""The class for an `algorithm.name`."""

from importlib import import_module
from typing import Any

from jaxrl.algorithms.base import Algorithm
from jaxrl.imports import import_object, require_given

_BUILT_IN = {
    "reinforce": "Reinforce",
    "ppo": "PPO",
    "pqn": "PQN",
    "dqn": "DQN",
    "sac": "SAC",
    "td3": "TD3",
}


def find_algorithm(name: str, given: Any) -> type[Algorithm]:
    if name in _BUILT_IN:
        return getattr(import_module(f"jaxrl.algorithms.{name}"), _BUILT_IN[name])
    require_given(name, given, "algorithm")
    return given or import_object(name, "algorithm.name")

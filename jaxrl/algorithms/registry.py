"""The class for an `algorithm.name`."""

from importlib import import_module

from jaxrl.algorithms.base import Algorithm
from jaxrl.support.components import Component

_BUILT_IN = {
    "reinforce": "Reinforce",
    "ppo": "PPO",
    "pqn": "PQN",
    "dqn": "DQN",
    "sac": "SAC",
    "td3": "TD3",
}


def find_algorithm(component: Component) -> type[Algorithm]:
    if component.is_users:
        return component.object
    return getattr(import_module(f"jaxrl.algorithms.{component.name}"), _BUILT_IN[component.name])

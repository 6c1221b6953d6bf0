"""What the keys that a user leaves out become. Every entry point gets them from here.

A run stores what was chosen, so changing this file changes no stored run.
`scripts/score_defaults.py` judges any change.
"""

import inspect
import math
from functools import lru_cache
from typing import Any, NamedTuple

from jaxrl.config.algorithms import AlgorithmConfig, built_in_base
from jaxrl.config.schema import Config

DEFAULT_ALGORITHM = "ppo"
_PPO_STEPS = 1024
"""In one update, unless there are so many observers that rollouts would be too short."""
_REPLAY = {"schedule": "linear", "batch_size": 128, "n_step": 3}
_ACTOR_CRITIC = _REPLAY | {"learning_rate": 3e-3, "tau": 0.02, "noise_color": "pink"}
_ALGORITHMS: dict[str, dict[str, Any]] = {
    "reinforce": {"learning_rate": 3e-3, "schedule": "linear"},
    "ppo": {
        "learning_rate": 2e-3,
        "schedule": "linear",
        "gae_lambda": 0.95,
        "standardize_advantages": True,
    },
    "pqn": {"learning_rate": 2e-3, "schedule": "linear"},
    "dqn": _REPLAY | {"learning_rate": 2e-3, "target_period": 50, "epsilon_fraction": 0.2},
    "sac": _ACTOR_CRITIC | {"temperature": 0.01},
    "td3": _ACTOR_CRITIC | {"exploration_noise": 0.2},
}
# A policy that grows sure of itself no longer meets the positions that weak play leads to.
_SELF_PLAY = {"entropy_weight": 0.1, "gae_lambda": 0.5, "standardize_advantages": False}
_RATES_AFTER_IMITATION = 3e-4, 1e-3
"""The rate for continuous actions, whose narrow deviation a long step would leave, and others."""


class Traits(NamedTuple):
    """What the choices depend on, of a task."""

    has_images: bool = False
    is_in_scale: bool = False
    """It shows only images and one-hot vectors. Normalising would blow up their rare values."""
    has_choices: bool = True
    """Some part of the action is discrete."""
    critic_sees_more: bool = False
    is_game: bool = False


@lru_cache(32)
def chosen_keys(section: type[AlgorithmConfig]) -> frozenset[str]:
    """The dotted keys that are chosen for an algorithm. A default in a user's class stands."""
    own = {
        f"algorithm.{key}"
        for base in section.__mro__
        if not base.__module__.startswith(("jaxrl.", "pydantic."))
        for key in inspect.get_annotations(base)
    }
    blank = Config.model_validate({"algorithm": {}}, context=built_in_base(section))
    return frozenset(_choices(_family(section), blank, Traits()).keys() - own)


def with_defaults(config: Config, traits: Traits) -> Config:
    if not config.left_out:
        return config
    choices = _choices(_family(type(config.algorithm)), config, traits)
    return config.with_values({key: choices[key] for key in config.left_out & choices.keys()})


def _family(section: type[AlgorithmConfig]) -> str:
    """The name of the built-in algorithm that it is or extends, if any."""
    return built_in_base(section).model_fields["name"].default


def _choices(family: str, config: Config, traits: Traits) -> dict[str, Any]:
    """For one algorithm, the keys are the same whatever the task."""

    def given(key: str, otherwise: Any) -> Any:
        return otherwise if key in config.left_out else config.value_of(key)

    has_buffer = family in ("dqn", "sac", "td3")
    imitates = config.imitate.policy is not None
    kind = given("network.kind", "cnn" if traits.has_images else "mlp")
    observers = given("num_observers", 4 if has_buffer and config.devices == 1 else 16)
    keys: dict[str, Any] = {
        "num_observers": observers,
        "normalize.observations": not traits.is_in_scale,
        "normalize.rewards": True,
        "network.kind": kind,
        "network.hidden": (128,) if kind == "cnn" else (64, 64),
        "network.activation": "relu",
    }
    # PQN has it anyway. With it, DQN never finds the top in MountainCar.
    if family in ("reinforce", "ppo", "sac", "td3"):
        keys["network.layer_norm"] = True
    own = dict(_ALGORITHMS.get(family, {}))
    if family == "ppo":
        ticks = given("algorithm.rollout_steps", max(_PPO_STEPS // observers, 32))
        has_own_critic = traits.critic_sees_more or config.network.critic_hidden is not None
        keys["network.shared"] = kind == "cnn" and not (has_own_critic or imitates)
        own["rollout_steps"] = ticks
        own["epochs"] = 4 if kind in ("cnn", "gru") or traits.is_game or imitates else 8
        own["minibatches"] = (
            math.gcd(2, observers) if kind == "gru" else math.gcd(4, observers * ticks)
        )
        own["entropy_weight"] = 0.01 if traits.has_choices else 0.0
        if not (traits.has_choices or imitates or kind == "cnn"):
            # A quicker learner narrows its deviation before it has found a distant reward.
            keys |= {"network.activation": "tanh", "network.layer_norm": None}
            own["learning_rate"] = 1e-3
        own |= _SELF_PLAY if traits.is_game else {}
    if has_buffer:
        own["rollout_steps"] = ticks = given("algorithm.rollout_steps", -(-16 // observers))
    if family == "dqn":
        own["gradient_steps"] = -(-observers * ticks // 4)
    if family in ("sac", "td3") and kind != "cnn":
        keys["network.hidden"] = (128, 128)
    if imitates and family in ("ppo", "reinforce"):
        own["learning_rate"] = _RATES_AFTER_IMITATION[traits.has_choices]
    return keys | {f"algorithm.{key}": value for key, value in own.items()}

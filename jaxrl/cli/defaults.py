"""The config for `jaxrl train env.id=...`, when no other is given."""

from collections.abc import Mapping
from typing import Any

from jaxrl.config.loading import NamedConfig, load_config
from jaxrl.config.raw import flatten
from jaxrl.config.schema import EncodingConfig


def default_config(overrides: Mapping[str, Any]) -> NamedConfig:
    """PPO, set to suit the environment's spaces. The overrides go on top."""
    config = load_config({"algorithm.name": "ppo"}, overrides)

    from jaxrl.envs.registry import make_env

    spaces = make_env(config.env, None, EncodingConfig(carried=())).spaces  # Training probes it.
    images = [
        field
        for name, field in spaces.fields.items()
        if field.height_axis is not None
        and name != f"observation.{spaces.mask_key}"
        and (field.bound or len(field.shape) > 2)
        and min(field.shape[field.height_axis :][:2]) >= 5
    ]
    # One-hot vectors and images are in scale already, and a rare value would be blown up.
    in_scale = all(field.categories or field in images for field in spaces.fields.values())
    keys: dict[str, Any] = {"normalize": {"observations": not in_scale, "rewards": True}}
    if images and "network.kind" not in flatten(overrides):
        keys["network"] = {"kind": "cnn", "activation": "relu", "shared": True, "hidden": [128]}
    if config.algorithm.name == "ppo":
        has_choices = spaces.actions.deviations < spaces.actions.size
        keys["algorithm"] = {
            "name": "ppo",
            "learning_rate": 1e-3,
            "schedule": "linear",
            "rollout_steps": 64,
            "epochs": 4 if images else 8,
            "entropy_weight": 0.01 if has_choices else 0.0,
        }
    return NamedConfig(config.env.id.rpartition(":")[2], keys)

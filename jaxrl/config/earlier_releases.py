"""The guess at whether a config file that is given by itself was stored by an earlier release.

A run's folder states its format, and `runs.migration` goes by that. A `config.yaml` that is passed
to `--config` has nothing to go by but its keys.
"""

from typing import Any

from jaxrl.config.raw import flatten

# Every release has stored all of these, and nobody writes them all by hand.
_ALWAYS_STORED = {
    "env": "id time_limit time_limit_is_terminal workers",
    "algorithm": "name gamma learning_rate schedule max_grad_norm adam_epsilon rollout_steps",
    "network": "kind hidden activation channels memory layer_norm dropout shared initial_std dtype",
    "normalize": "observations rewards",
    "logging": "sinks every_steps info console.interval wandb.mode mlflow.experiment",
    "monitor": "enabled interval flush_interval",
    "evaluation": "every_steps episodes greedy gif",
    "checkpoint": "every_steps every_seconds keep",
    "callbacks": "on_episode on_step",
}


def is_from_earlier_release(values: dict[str, Any]) -> bool:
    """Earlier releases stored an `encoding` block that has a version, or no such block."""
    keys = flatten(values).keys()
    if "encoding" in values:
        return "encoding.version" in keys
    stored = (f"{block}.{key}" for block, own in _ALWAYS_STORED.items() for key in own.split())
    return all(key in keys for key in stored)

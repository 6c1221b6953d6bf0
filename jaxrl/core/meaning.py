"""What a network's inputs and outputs stand for. Its parameters fit only where that is the same."""

from collections.abc import Sequence
from itertools import islice

from jaxrl.config.schema import EncodingConfig
from jaxrl.envs.composite import action_parts
from jaxrl.envs.inputs import Inputs
from jaxrl.envs.spaces import Spaces
from jaxrl.support.errors import InputError

_MOST_RECORDED = 1000
"""A config may hold only so many values."""


def with_meaning(
    encoding: EncodingConfig,
    stored: EncodingConfig,
    spaces: Spaces,
    inputs: Inputs,
    *,
    has_critic: bool,
    any_shape: bool,
) -> EncodingConfig:
    """Refuses what differs from the record in `stored`. A user's torso may take `any_shape`."""
    fields = spaces.fields

    def describe(name: str) -> str:
        if known := fields[name].categories:
            return f"{name} {known[0]}..{known[-1]}"
        return name if any_shape else f"{name} {list(fields[name].encoded_shape)}"

    parts = {
        "inputs": map(describe, inputs.policy),
        "critic_inputs": map(describe, inputs.critic if has_critic else ()),
        "actions": action_parts(spaces.actions),
    }
    now = {key: tuple(islice(lines, _MOST_RECORDED)) for key, lines in parts.items()}
    whose = "init_from: its" if stored.is_new else "The trained"
    for key, who in zip(now, ("policy read", "critics read", "policy chose"), strict=True):
        if stored[key] and now[key] and stored[key] != now[key]:
            raise InputError(
                f"{whose} {who} {_own(stored[key], now[key])}, and here that would be "
                f"{_own(now[key], stored[key])}. Its parameters would mean something else. Keep "
                "the names, the order and the spaces as they were."
            )
    return encoding.model_copy(update=now) if stored.is_new else encoding


def _own(lines: Sequence[str], others: Sequence[str]) -> str:
    """Those that set it apart, or all where only the order does."""
    return ", ".join(([line for line in lines if line not in others] or lines)[:8])

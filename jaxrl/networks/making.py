"""From the `network` block, or a module that the user passed, to a `Network`."""

from typing import Any

import flax.linen as nn
import jax

from jaxrl.config.schema import NetworkConfig
from jaxrl.envs.spaces import Spaces
from jaxrl.errors import InputError, did_you_mean
from jaxrl.imports import import_object, require_given
from jaxrl.networks.network import Heads, Network
from jaxrl.networks.torsos import TORSOS


def make_network(config: NetworkConfig, spaces: Spaces, heads: Heads, given: Any = None) -> Network:
    torso = _find_torso(config, given)
    ranks = {len(field.shape) for field in jax.tree.leaves(spaces.observation)}
    if config.kind == "cnn" and not ranks & {2, 3}:
        raise InputError("network.kind: cnn needs an observation that is a grid or an image.")
    try:
        return Network(torso, spaces, heads, shared=config.shared, initial_std=config.initial_std)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"network.kind: {config.kind} cannot be used ({cause}).") from error


def _find_torso(config: NetworkConfig, given: Any) -> nn.Module:
    require_given(config.kind, given, "network")
    if given is None and ":" not in config.kind:
        if config.kind not in TORSOS:
            hint = did_you_mean(config.kind, TORSOS)
            raise InputError(f"network.kind: there is no network {config.kind!r}. {hint}")
        return TORSOS[config.kind](config)
    torso = import_object(config.kind, "network.kind") if given is None else given
    try:
        torso = torso if isinstance(torso, nn.Module) else torso()
    except TypeError as error:
        raise InputError(f"network.kind: cannot make {config.kind} ({error}).") from error
    if not isinstance(torso, nn.Module):
        raise InputError(f"network.kind: {config.kind} is not a Flax Linen module.")
    return torso

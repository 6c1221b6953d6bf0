"""Which arrays of the observation the policy reads, and which the critics."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxrl.config.schema import NetworkConfig, is_within
from jaxrl.envs.spaces import Spaces
from jaxrl.support.errors import InputError, did_you_mean

_PRIVILEGED = ("privileged_state", "world_state", "critic")


class ObservationGroups(NamedTuple):
    """Each holds names as in `Spaces.fields`."""

    every: tuple[str, ...]
    policy: tuple[str, ...]
    critic: tuple[str, ...]
    own: str | None = None
    """The entry that is an agent's whole observation, if that has been put beside a global state.
    A network that reads nothing else gets it as the environment gave it."""

    @property
    def unread(self) -> tuple[str, ...]:
        """By the policy."""
        policy = set(self.policy)
        return tuple(name for name in self.every if name not in policy)

    def only(self, observation: PyTree[Any], names: Collection[str]) -> PyTree[Any]:
        """A dict loses its other entries, and a named tuple has None for them."""
        if len(names) == len(self.every):
            return observation
        leaves, structure = jax.tree.flatten(observation)
        kept = set(names)
        pairs = zip(self.every, leaves, strict=True)
        leaves = [leaf if name in kept else None for name, leaf in pairs]
        read = _without_none(jax.tree.unflatten(structure, leaves))
        return read[self.own] if self.own and list(read) == [self.own] else read

    def for_torso(self, features: PyTree[Any]) -> PyTree[Any]:
        """A torso that takes an agent's vector takes it with the global state as a longer one."""
        leaves = jax.tree.leaves(features)
        is_vector = isinstance(features, dict) and hasattr(features.get(self.own), "ndim")
        if not (is_vector and all(leaf.ndim == 2 for leaf in leaves)):
            return features
        return jnp.concatenate(leaves, axis=1)


def choose_groups(
    spaces: Spaces, network: NetworkConfig, hidden: Sequence[str] | None
) -> ObservationGroups:
    """`hidden` has the privileged entries."""
    every = tuple(spaces.fields)
    privileged = tuple(x for x in every if any(is_within(entry_name(x), y) for y in hidden or ()))
    policy = tuple(name for name in every if name not in privileged)
    if network.policy_inputs is not None:
        policy = _named(network.policy_inputs, every, "network.policy_inputs")
    elif not policy:
        raise InputError(
            "network.policy_inputs: every entry of the observation is privileged. Name those that "
            "the policy may read."
        )
    critic = every
    if network.critic_inputs is not None:
        critic = _named(network.critic_inputs, every, "network.critic_inputs")
    return ObservationGroups(every, policy, critic)


def privileged_entries(spaces: Spaces) -> tuple[str, ...]:
    paths = (entry_name(field).split(".") for field in spaces.fields)
    found = (x[: at + 1] for x in paths for at, part in enumerate(x) if part in _PRIVILEGED)
    return tuple(dict.fromkeys(map(".".join, found)))


def entry_name(field: str) -> str:
    return field.partition(".")[2]


def _named(entries: Sequence[str], every: Sequence[str], key: str) -> tuple[str, ...]:
    if list(every) == ["observation"]:
        raise InputError(f"{key}: the observation is one array, and has no entries to choose from.")
    if not entries:
        raise InputError(f"{key}: name at least one entry, or set it to null.")
    found: set[str] = set()
    for entry in entries:
        if not (own := [x for x in every if is_within(x, f"observation.{entry}")]):
            hint = did_you_mean(entry, map(entry_name, every))
            raise InputError(f"{key}: the observation has no entry {entry!r}. {hint}")
        found.update(own)
    return tuple(name for name in every if name in found)


def _without_none(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without_none(part) for key, part in tree.items() if jax.tree.leaves(part)}

"""Applying `env.params` to a gymnax environment, so that no setting is silently ignored."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs.composite import describe_actions
from jaxrl.envs.interface import Numbers
from jaxrl.errors import InputError, did_you_mean

_LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")


def replace(params: Any, changes: Mapping[str, Any]) -> Any:
    return dataclasses.replace(params, **changes) if changes else params


def time_limit(params: Any) -> int | None:
    limits = (getattr(params, name, None) for name in _LIMIT_FIELDS)
    return next((int(limit) for limit in limits if limit is not None), None)


def checked_overrides(defaults: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each override to its default's type, or say why it cannot be."""
    if not overrides:
        return {}
    if not dataclasses.is_dataclass(defaults):
        raise InputError(
            "env.params: the environment's default_params must be a dataclass to be changed, "
            f"and is a {type(defaults).__name__}."
        )
    types = {field.name: field.type for field in dataclasses.fields(defaults)}
    checked = {}
    for name, value in overrides.items():
        if name not in types:
            hint = did_you_mean(name, types)
            raise InputError(f"env.params.{name}: the environment has no such parameter. {hint}")
        default = getattr(defaults, name)
        if name in _LIMIT_FIELDS:
            default = 1
        elif types[name] in (float, "float") and isinstance(default, int):
            default = float(default)
        checked[name] = _like(default, value, f"env.params.{name}")
        if name in _LIMIT_FIELDS and not 1 <= checked[name] < 2**31:
            raise InputError(f"env.params.{name}: must be from 1 to {2**31 - 1}, not {value!r}.")
    return checked


def _like(default: Any, value: Any, key: str) -> Any:
    template = np.asarray(default)
    if template.dtype.kind not in "biuf":
        return value
    kind = {"b": "true or false", "f": "a number"}.get(template.dtype.kind, "a whole number")
    wanted = f"a list of shape {list(template.shape)}, each {kind}" if template.shape else kind
    problem = InputError(f"{key}: expected {wanted}, not {value!r}.")
    try:
        numbers = np.asarray(value, float)
    except (TypeError, ValueError):
        raise problem from None
    if numbers.shape != template.shape or not (abs(numbers) <= np.finfo(np.float32).max).all():
        raise problem
    if (np.asarray(value).dtype == bool) != (template.dtype == bool):
        raise problem
    converted = numbers.astype(template.dtype)
    if template.dtype.kind != "f" and (converted != numbers).any():
        raise problem
    if not template.shape:
        return converted.item()
    # The environment may read a tuple or a NumPy array in Python, which a JAX array would break.
    if isinstance(default, tuple | list) and len(jax.tree.leaves(default)) == template.size:
        return jax.tree.unflatten(jax.tree.structure(default), converted.ravel().tolist())
    return converted if isinstance(default, np.ndarray) else jnp.asarray(converted)


def traceable(
    env: Any, params: Any, overrides: Mapping[str, Any], play: Callable[[Numbers], Any]
) -> dict[str, float]:
    """The overrides that can vary without compiling again. One that nothing reads is refused."""
    numbers = {}
    for field in dataclasses.fields(params) if overrides else ():
        name, value = field.name, overrides.get(field.name)
        if name not in overrides or name in _LIMIT_FIELDS or _bounds_actions(env, params, name):
            continue
        static = not field.metadata.get("pytree_node", True)
        if _can_be_traced(play, name, value) and isinstance(value, float) and not static:
            numbers[name] = value
    return numbers


def _bounds_actions(env: Any, params: Any, name: str) -> bool:
    """The bounds are compiled in, so what sets them cannot be traced."""
    value = getattr(params, name)
    if not isinstance(value, int | float | jax.Array | np.ndarray | tuple | list):
        return False
    nudged = jax.tree.map(lambda x: x if isinstance(x, str) else x + 1, value)
    now, moved = (
        repr(describe_actions(env.action_space(replace(params, {name: each}))))
        for each in (value, nudged)
    )
    return now != moved


def _can_be_traced(play: Callable[[Numbers], Any], name: str, value: Any) -> bool:
    try:
        program = jax.make_jaxpr(play)({name: value}).jaxpr
    except (TypeError, ValueError, IndexError):
        return False  # It is text, or is read in Python, for instance to size an array.
    reads = [*program.outvars, *(read for op in program.eqns for read in op.invars)]
    if program.invars and not set(map(id, program.invars)) & set(map(id, reads)):
        raise InputError(f"env.params.{name}: the environment never reads this parameter.")
    return True


def with_cartpole_sums(params: Any, overridden: Mapping[str, Any]) -> Any:
    """gymnax stores two of CartPole's derived quantities and never derives them again."""
    derived = {}
    if {"masscart", "masspole"} & overridden.keys() and "total_mass" not in overridden:
        derived["total_mass"] = params.masscart + params.masspole
    if {"masspole", "length"} & overridden.keys() and "polemass_length" not in overridden:
        derived["polemass_length"] = params.masspole * params.length
    return params.replace(**derived)

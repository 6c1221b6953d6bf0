"""Applying `env.params` to a gymnax environment, so that no setting is silently ignored."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs.interface import Numbers
from jaxrl.errors import InputError, did_you_mean

LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")


def checked_overrides(defaults: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each override to its default's type, or say why it cannot be."""
    fields = dataclasses.fields(defaults) if dataclasses.is_dataclass(defaults) else ()
    names = [field.name for field in fields]
    checked = {}
    for name, value in overrides.items():
        if name not in names:
            hint = did_you_mean(name, names)
            raise InputError(f"env.params.{name}: the environment has no such parameter. {hint}")
        declared = fields[names.index(name)].type
        default = getattr(defaults, name)
        if name in LIMIT_FIELDS:
            default = 1
        elif declared in (float, "float") and isinstance(default, int):
            default = float(default)
        checked[name] = _like(default, value, f"env.params.{name}")
        if name in LIMIT_FIELDS and not 1 <= checked[name] < 2**31:
            raise InputError(f"env.params.{name}: must be from 1 to {2**31 - 1}, not {value!r}.")
    return checked


def _like(default: Any, value: Any, key: str) -> Any:
    template = np.asarray(default)
    if template.dtype.kind not in "biuf":
        return value
    kind = {"b": "true or false", "f": "a number"}.get(template.dtype.kind, "a whole number")
    wanted = f"a list of shape {template.shape}" if template.shape else kind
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
    return jnp.asarray(converted) if template.shape else converted.item()


def traceable(params: Any, overrides: Mapping[str, Any]) -> dict[str, float]:
    """The overrides that can vary without compiling again: real numbers, unless marked static."""
    return {
        field.name: overrides[field.name]
        for field in (dataclasses.fields(params) if overrides else ())
        if isinstance(overrides.get(field.name), float) and field.metadata.get("pytree_node", True)
    }


def with_cartpole_sums(params: Any, overridden: Mapping[str, Any]) -> Any:
    """gymnax stores two of CartPole's derived quantities and never derives them again."""
    derived = {}
    if {"masscart", "masspole"} & overridden.keys() and "total_mass" not in overridden:
        derived["total_mass"] = params.masscart + params.masspole
    if {"masspole", "length"} & overridden.keys() and "polemass_length" not in overridden:
        derived["polemass_length"] = params.masspole * params.length
    return params.replace(**derived)


def refuse_unused(play: Callable[[Numbers], Any], overrides: Mapping[str, Any]) -> None:
    """Trace `play` with each override in turn, and refuse one that no operation reads."""
    for name, value in overrides.items():
        if name in LIMIT_FIELDS or not isinstance(value, int | float | jax.Array):
            continue
        try:
            program = jax.make_jaxpr(play)({name: value}).jaxpr
        except (TypeError, ValueError, IndexError):
            continue  # It is read in Python, for instance to size an array.
        reads = [*program.outvars, *(read for op in program.eqns for read in op.invars)]
        if not any(read is program.invars[0] for read in reads):
            raise InputError(f"env.params.{name}: the environment never reads this parameter.")

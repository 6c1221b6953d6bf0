"""Applying `env.params` to a JAX environment, so that no setting is silently ignored."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config.arguments import unquoted
from jaxrl.envs.actions import describe_actions
from jaxrl.envs.protocol import TracedParams
from jaxrl.support.errors import InputError, describe_error, did_you_mean

_LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")


class Found(NamedTuple):
    """A JAX environment, not yet traced."""

    env: Any
    defaults: Any
    fields: Mapping[str, Any] = {}
    """The part of `env.params` that its constructor has not had."""
    keywords: Sequence[str] = ()
    """What its constructor takes."""
    adapter: Any = None
    """Its suite's class. None for one with gymnax's interface."""
    constructor: Any = None
    """The user's class or function that made it."""
    remake: Any = None
    """From some dotted keys of `env.params` to the `Found` that has those values."""


@dataclasses.dataclass(frozen=True)
class Limit:
    """The parameters of a suite other than gymnax: a time limit, which jaxrl enforces."""

    max_steps_in_episode: int | None


def checked_count(value: Any, name: str) -> int:
    value = unquoted(value)
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 or float(value) < 1:
        raise InputError(f"env.params.{name}: expected a whole number, not {value!r}.")
    if float(value) >= 2**31:
        raise InputError(f"env.params.{name}: must be from 1 to {2**31 - 1}, not {value!r}.")
    return int(float(value))


@contextmanager
def refusing_params(name: str, params: Mapping[str, Any]) -> Iterator[None]:
    """Around making a suite's environment, which is then taken to have failed for its params."""
    try:
        yield
    except (TypeError, ValueError, LookupError, MemoryError, jax.errors.JaxRuntimeError) as error:
        if not params or isinstance(error, InputError):
            raise
        cause = describe_error(error)
        raise InputError(f"env.params: {name} refuses {', '.join(params)}: {cause}.") from error


def field_names(params: Any) -> list[str]:
    fields = dataclasses.fields(params) if dataclasses.is_dataclass(params) else ()
    return [field.name for field in fields]


def replace(params: Any, changes: Mapping[str, Any]) -> Any:
    if not changes:
        return params
    is_named_tuple = isinstance(params, tuple)
    return params._replace(**changes) if is_named_tuple else dataclasses.replace(params, **changes)


def limit_fields(params: Any) -> dict[str, int]:
    limits = {name: getattr(params, name, None) for name in _LIMIT_FIELDS}
    return {name: int(limit) for name, limit in limits.items() if limit is not None}


def inherits_limit(params: Any) -> bool:
    """Whether its limit is merely the default of 1 in gymnax's base class."""
    name = "max_steps_in_episode"
    owners = (base for base in type(params).__mro__ if name in vars(base))
    module = next(owners, type(params)).__module__
    return module == "gymnax.environments.environment" and getattr(params, name) == 1


def checked_overrides(found: Found, block: str = "env.params") -> dict[str, Any]:
    """Convert each override to its default's type, or say why it cannot be."""
    defaults, overrides = found.defaults, copy.deepcopy(found.fields)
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
            hint = did_you_mean(name, [*types, *found.keywords])
            raise InputError(f"{block}.{name}: the environment has no such parameter. {hint}")
        default = getattr(defaults, name)
        if name in _LIMIT_FIELDS:
            default = 1
        elif types[name] in (float, "float") and isinstance(default, int):
            default = float(default)
        checked[name] = _like(default, value, f"{block}.{name}")
        if name in _LIMIT_FIELDS and not 1 <= checked[name] < 2**31:
            raise InputError(f"env.params.{name}: must be from 1 to {2**31 - 1}, not {value!r}.")
    return checked


def _like(default: Any, value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(default) and isinstance(value, Mapping):
        return replace(default, checked_overrides(Found(None, default, value), key))
    if isinstance(value, jax.core.Tracer):
        return value
    template = np.asarray(default)
    if template.dtype.kind not in "biuf":
        return value
    value = unquoted(value)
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
    env: Any,
    params: Any,
    overrides: Mapping[str, Any],
    play: Callable[[TracedParams], Any],
    whole: Collection[str],
) -> dict[str, float]:
    """The overrides that can vary without compiling again. One that nothing reads is refused.

    Of the integers, only those named in `whole` do.
    """
    traced: dict[str, Any] = {}
    for field in dataclasses.fields(params) if overrides else ():
        name, value = field.name, overrides.get(field.name)
        if name not in overrides or name in _LIMIT_FIELDS or _bounds_actions(env, params, name):
            continue
        static = not field.metadata.get("pytree_node", True)
        varies = isinstance(value, float) or (type(value) is int and name in whole)
        if can_be_traced(play, name, value) and varies and not static:
            traced[name] = value
    return traced


def _bounds_actions(env: Any, params: Any, name: str) -> bool:
    """The bounds are compiled in, so what sets them cannot be traced."""
    value = getattr(params, name)
    if not isinstance(value, int | float | jax.Array | np.ndarray | tuple | list):
        return False
    nudged = jax.tree.map(lambda x: x if isinstance(x, str) else x + 1, value)
    before, moved = (
        repr(describe_actions(env.action_space(replace(params, {name: each}))))
        for each in (value, nudged)
    )
    return before != moved


def can_be_traced(play: Callable[[TracedParams], Any], name: str, value: Any) -> bool:
    try:
        program = jax.make_jaxpr(play)({name: value}).jaxpr
    except (TypeError, ValueError, IndexError, RuntimeError):
        return False  # It is text, or is read in Python, for instance to size an array.
    reads = [*program.outvars, *(read for op in program.eqns for read in op.invars)]
    if program.invars and not set(map(id, program.invars)) & set(map(id, reads)):
        raise InputError(f"env.params.{name}: the environment never reads this parameter.")
    return True

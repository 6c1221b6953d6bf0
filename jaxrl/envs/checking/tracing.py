"""The mistakes that show when a JAX environment is traced, before anything runs."""

import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import errors

from jaxrl.envs.actions import describe_actions
from jaxrl.envs.checking.findings import Finding, raised
from jaxrl.envs.jax.gymnax import declared_observation_space, has_plain_auto_reset
from jaxrl.envs.protocol import any_key
from jaxrl.support.errors import where

_TRACING_MISTAKES = (
    (
        (errors.TracerBoolConversionError,),
        "branches in Python on a traced value",
        "Use jnp.where or jax.lax.cond for `if`, and &, | and ~ for `and`, `or` and `not`.",
    ),
    (
        (errors.TracerArrayConversionError,),
        "passes a traced value to NumPy",
        "Use jax.numpy, and make an array a jnp array before indexing it.",
    ),
    (
        (errors.ConcretizationTypeError, errors.TracerIntegerConversionError),
        "needs a traced value as a Python number",
        "Avoid int(), float(), range() and list indexing on it, and keep shapes fixed.",
    ),
    (
        (errors.NonConcreteBooleanIndexError,),
        "indexes with a traced mask, so a shape would change",
        "Use jnp.where.",
    ),
)


def check_tracing(env: Any, params: Any) -> Iterator[Finding]:
    bare = has_plain_auto_reset(type(env))
    for method in ("reset", "step", "action_space"):
        if not hasattr(env, method) and not (bare and hasattr(env, f"{method}_env")):
            yield Finding(f"The environment has no {method} method.")
            return
    reset, step = (env.reset_env, env.step_env) if bare else (env.reset, env.step)
    key = jax.eval_shape(any_key)
    try:
        action = describe_actions(env.action_space(params)).env_shapes()
    except Exception as error:
        yield raised("action_space", error)
        return

    start, findings = _trace("reset", env, lambda key: reset(key, params), key)
    yield from findings
    if findings:
        return
    if not isinstance(start, tuple | list) or len(start) != 2:
        yield Finding("The reset must return two values: (observation, state).")
        return
    after, findings = _trace(
        "step", env, lambda *given: step(*given, params), key, start[1], action
    )
    yield from findings
    if findings:
        return
    if not isinstance(after, tuple | list) or len(after) not in (5, 6):
        yield Finding(
            "The step must return (observation, state, reward, terminated, truncated, info), "
            "or those with one flag for the two."
        )
        return
    yield from _changes("observation", start[0], after[0])
    yield from _changes("state", start[1], after[1])
    names = ["reward", *(["terminated", "truncated"] if len(after) == 6 else ["done"])]
    for name, value in zip(names, after[2:-1], strict=True):
        if getattr(value, "size", None) != 1:
            yield Finding(f"The step's {name} must be one number, not {_shapes(value)}.")
    if not isinstance(after[-1], dict):
        yield Finding("The step's info must be a dict; return {} if there is nothing to say.")
    yield from _against_declared(env, params, start[0])


def _trace(
    method: str, env: Any, function: Callable[..., Any], *arguments: Any
) -> tuple[Any, list[Finding]]:
    generators = _python_generators()
    try:
        shapes = jax.eval_shape(function, *arguments)
    except Exception as error:
        for kinds, mistake, advice in _TRACING_MISTAKES:
            if isinstance(error, kinds):
                return None, [Finding(f"The {method} {mistake}{where(error)}. {advice}")]
        return None, [raised(method, error)]
    findings = [
        Finding(
            f"The {method} keeps a traced value in self.{name}, where it is lost. "
            "Whatever changes belongs in the state."
        )
        for name, value in getattr(env, "__dict__", {}).items()
        if isinstance(value, jax.core.Tracer)
    ]
    if _python_generators() != generators:
        findings.append(
            Finding(
                f"The {method} draws from NumPy's or Python's random generator, which runs once, "
                "when it is compiled. Use jax.random with the key."
            )
        )
    return shapes, findings


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _changes(name: str, first: Any, later: Any) -> Iterator[Finding]:
    structure: Any = jax.tree.structure(first)
    if structure != jax.tree.structure(later):
        yield Finding(
            f"The {name} changes structure: {_shapes(first)} after the reset, and "
            f"{_shapes(later)} after a step."
        )
        return
    for (path, old), new in zip(
        jax.tree.leaves_with_path(first), jax.tree.leaves(later), strict=True
    ):
        part = name + jax.tree_util.keystr(path)
        for aspect in ("shape", "dtype"):
            before, after = getattr(old, aspect), getattr(new, aspect)
            if before != after:
                yield Finding(
                    f"The {aspect} of {part} changes: {before} after the reset, and {after} "
                    "after a step. Give it one throughout."
                )


def _against_declared(env: Any, params: Any, observation: Any) -> Iterator[Finding]:
    try:
        declared = tuple(declared_observation_space(env, params).shape)
    except (AttributeError, TypeError):
        return
    if getattr(observation, "shape", declared) != declared:
        yield Finding(
            f"The observation has shape {observation.shape} and its space declares {declared}; "
            "training goes by the observation.",
            is_fault=False,
        )


def _shapes(tree: Any) -> str:
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)).replace("'", "")

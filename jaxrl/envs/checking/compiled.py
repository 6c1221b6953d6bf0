"""Checking a JAX environment: trace it, then play it at random just as training would."""

import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import errors
from jaxtyping import Array

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.actions import describe_actions
from jaxrl.envs.checking.remarks import Expected, RandomPlay, Remark, judge, notes, raised
from jaxrl.envs.info import by_agent
from jaxrl.envs.jax.gymnax import builtin_name, declared_observation_space, has_plain_auto_reset
from jaxrl.envs.jax.observer import ObserverEnvironment, random_action
from jaxrl.envs.jax.params import Found
from jaxrl.envs.protocol import any_key
from jaxrl.envs.registry import adapt
from jaxrl.envs.spaces import View
from jaxrl.numerics import trees
from jaxrl.support.errors import InputError, where

_EPISODES = 32


def check_compiled(found: Found, config: EnvConfig, expected: Expected) -> Iterator[Remark]:
    raw, params = found.env, found.defaults
    built_in = found.adapter is not None or builtin_name(raw) is not None
    # Our adapters allow for what their suites do, such as a dtype that widens after the reset.
    traced = [] if found.adapter else list(check_tracing(raw, params))
    yield from traced
    if any(remark.is_fault for remark in traced):
        return
    try:
        env = adapt(found, config, EncodingConfig())
        env.require_room(_EPISODES)
        played, clock_stands = _play(env, min(env.limit or expected.steps, expected.steps))
    except InputError:
        raise
    except Exception as error:
        yield raised("environment", error)
        return
    yield from notes(env, config)
    yield from judge(played, expected._replace(fixed_start=expected.fixed_start or built_in), "key")
    if clock_stands:
        yield Remark(
            "The step does not advance state.time, so the environment's own time limit never "
            "ends an episode."
        )


def _play(env: ObserverEnvironment, horizon: int) -> tuple[RandomPlay, bool]:
    def flag(first: Array, now: Array, length: Array) -> Array:
        return jnp.where((first < 0) & now, length, first)

    def inspect(seen: dict[str, Array], view: View) -> dict[str, Array]:
        length, broken = seen["lengths"], ~trees.all_finite(view.observation)
        stuck = jnp.array([~part.any() for part in jax.tree.leaves(view.mask)], bool).any()
        return seen | {
            "bad_observation": flag(seen["bad_observation"], broken, length),
            "bad_mask": flag(seen["bad_mask"], stuck & ~seen["ended"], length),
        }

    def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        key, state, view, seen = loop
        key, action_key, step_key = jax.random.split(key, 3)
        length, action = seen["lengths"] + 1, random_action(env.spaces.actions, action_key, view)
        outcome = env.step_one(step_key, state, action, length, env.traced_params)
        pairs = jax.tree.map(jnp.not_equal, view.observation, outcome.view.observation)
        changed = jnp.array([pair.any() for pair in jax.tree.leaves(pairs)]).any()
        rewards = jnp.array([outcome.reward, *by_agent(outcome.info).values()])
        seen = seen | {
            "lengths": length,
            "ended": outcome.terminated | outcome.truncated,
            "rewarded": seen["rewarded"] | rewards.any(),
            "observation_changed": seen["observation_changed"] | changed,
            "bad_reward": flag(seen["bad_reward"], ~jnp.isfinite(outcome.reward), length),
        }
        return key, outcome.state, outcome.view, inspect(seen, outcome.view)

    def episode(bits: Array) -> Any:
        reset_key, key = jax.random.split(jax.random.wrap_key_data(bits, impl="threefry2x32"))
        state, view = env.reset_one(reset_key, env.traced_params)
        seen = {"lengths": jnp.int32(0)}
        seen |= dict.fromkeys(("ended", "rewarded", "observation_changed"), jnp.asarray(False))
        seen |= dict.fromkeys(("bad_observation", "bad_reward", "bad_mask"), jnp.int32(-1))
        _, last, _, seen = jax.lax.while_loop(
            lambda loop: ~loop[3]["ended"] & (loop[3]["lengths"] < horizon),
            advance,
            (key, state, view, inspect(seen, view)),
        )
        return (state, view), getattr(last, "time", None), seen

    # One at a time: an environment without batching compiles sooner.
    bits = np.random.SeedSequence(0).generate_state(2 * _EPISODES).reshape(-1, 2)
    starts, time, seen = jax.device_get(jax.jit(lambda bits: jax.lax.map(episode, bits))(bits))
    differ = any(len({row.tobytes() for row in leaf}) > 1 for leaf in jax.tree.leaves(starts))
    # Behind an auto-reset, the last state is already the next episode's.
    timed = getattr(env, "bare", False) and isinstance(time, np.ndarray)
    clock_stands = timed and (time == starts[0].time).all() and seen["lengths"].max() > 1
    return RandomPlay(env.limit, differ, **seen), bool(clock_stands)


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


def check_tracing(env: Any, params: Any) -> Iterator[Remark]:
    bare = has_plain_auto_reset(type(env))
    for method in ("reset", "step", "action_space"):
        if not hasattr(env, method) and not (bare and hasattr(env, f"{method}_env")):
            yield Remark(f"The environment has no {method} method.")
            return
    reset, step = (env.reset_env, env.step_env) if bare else (env.reset, env.step)
    key = jax.eval_shape(any_key)
    try:
        action = describe_actions(env.action_space(params)).env_shapes()
    except Exception as error:
        yield raised("action_space", error)
        return

    start, remarks = _trace("reset", env, lambda key: reset(key, params), key)
    yield from remarks
    if remarks:
        return
    if not isinstance(start, tuple | list) or len(start) != 2:
        yield Remark("The reset must return two values: (observation, state).")
        return
    after, remarks = _trace("step", env, lambda *given: step(*given, params), key, start[1], action)
    yield from remarks
    if remarks:
        return
    if not isinstance(after, tuple | list) or len(after) not in (5, 6):
        yield Remark(
            "The step must return (observation, state, reward, terminated, truncated, info), "
            "or those with one flag for the two."
        )
        return
    yield from _changes("observation", start[0], after[0])
    yield from _changes("state", start[1], after[1])
    names = ["reward", *(["terminated", "truncated"] if len(after) == 6 else ["done"])]
    for name, value in zip(names, after[2:-1], strict=True):
        if getattr(value, "size", None) != 1:
            yield Remark(f"The step's {name} must be one number, not {_shapes(value)}.")
    if not isinstance(after[-1], dict):
        yield Remark("The step's info must be a dict; return {} if there is nothing to say.")
    yield from _against_declared(env, params, start[0])


def _trace(
    method: str, env: Any, function: Callable[..., Any], *arguments: Any
) -> tuple[Any, list[Remark]]:
    generators = _python_generators()
    try:
        shapes = jax.eval_shape(function, *arguments)
    except Exception as error:
        for kinds, mistake, advice in _TRACING_MISTAKES:
            if isinstance(error, kinds):
                return None, [Remark(f"The {method} {mistake}{where(error)}. {advice}")]
        return None, [raised(method, error)]
    remarks = [
        Remark(
            f"The {method} keeps a traced value in self.{name}, where it is lost. "
            "Whatever changes belongs in the state."
        )
        for name, value in getattr(env, "__dict__", {}).items()
        if isinstance(value, jax.core.Tracer)
    ]
    if _python_generators() != generators:
        remarks.append(
            Remark(
                f"The {method} draws from NumPy's or Python's random generator, which runs once, "
                "when it is compiled. Use jax.random with the key."
            )
        )
    return shapes, remarks


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _changes(name: str, first: Any, later: Any) -> Iterator[Remark]:
    structure: Any = jax.tree.structure(first)
    if structure != jax.tree.structure(later):
        yield Remark(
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
                yield Remark(
                    f"The {aspect} of {part} changes: {before} after the reset, and {after} "
                    "after a step. Give it one throughout."
                )


def _against_declared(env: Any, params: Any, observation: Any) -> Iterator[Remark]:
    try:
        declared = tuple(declared_observation_space(env, params).shape)
    except (AttributeError, TypeError):
        return
    if getattr(observation, "shape", declared) != declared:
        yield Remark(
            f"The observation has shape {observation.shape} and its space declares {declared}; "
            "training goes by the observation.",
            is_fault=False,
        )


def _shapes(tree: Any) -> str:
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)).replace("'", "")

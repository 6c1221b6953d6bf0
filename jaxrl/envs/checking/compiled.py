"""Checking a JAX environment: trace it, then play it at random just as training would."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.checking.findings import Expected, Finding, RandomPlay, judge, notes, raised
from jaxrl.envs.checking.tracing import check_tracing
from jaxrl.envs.jax.gymnax import builtin_name
from jaxrl.envs.jax.observer import ObserverEnvironment, random_action
from jaxrl.envs.jax.params import Found
from jaxrl.envs.registry import adapt
from jaxrl.envs.spaces import View
from jaxrl.numerics import trees
from jaxrl.support.errors import InputError

_EPISODES = 32


def check_compiled(found: Found, config: EnvConfig, expected: Expected) -> Iterator[Finding]:
    raw, params = found.env, found.defaults
    built_in = found.adapter is not None or builtin_name(raw) is not None
    # Our adapters allow for what their suites do, such as a dtype that widens after the reset.
    traced = [] if found.adapter else list(check_tracing(raw, params))
    yield from traced
    if any(finding.is_fault for finding in traced):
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
        yield Finding(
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
        seen = seen | {
            "lengths": length,
            "ended": outcome.terminated | outcome.truncated,
            "rewarded": seen["rewarded"] | (outcome.reward != 0),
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

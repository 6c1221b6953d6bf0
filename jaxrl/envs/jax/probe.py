"""Finding where compiled observers would not play as the user's own object does by hand."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from jaxrl.envs.jax.observer import ObserverEnvironment
from jaxrl.envs.protocol import TimeStep, any_key
from jaxrl.envs.spaces import View
from jaxrl.numerics import jaxprs, trees
from jaxrl.numerics.compiling import run_once
from jaxrl.numerics.streams import env_keys
from jaxrl.support.errors import InputError

EPISODES = 4
_LONGEST = 2000
"""Steps to wait for an episode's end, where there is no limit."""
_OF_A_LOG_WRAPPER = re.compile(r"^(returned_)?episode_(returns|lengths)$|^timestep$")


def tracing_warnings(calls: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]) -> Iterator[str]:
    """`calls` has the reset and the step, each with its arguments, of which the key is first."""
    draws = uses_key = False
    for name, (method, shapes) in calls.items():
        if (first := jaxprs.traced_alike(method, *shapes)) is None:
            raise InputError(
                f"The environment's {name} gives something else each time that its Python runs, "
                "and that is only once, when it is compiled. Keep what changes in the state and "
                "not on self, and draw from the key and not from NumPy."
            )
        draws |= "random_bits" in str(first.jaxpr)
        uses_key |= dce_jaxpr(first.jaxpr, [True] * len(first.jaxpr.outvars))[1][0]
    if draws and not uses_key:
        yield (
            "The environment draws from a fixed key, and never from the one that it is given, so "
            "every observer and every episode gets the same numbers."
        )


def carried_state(
    env: ObserverEnvironment, state_types: Any, shows_its_resets: bool
) -> dict[str, bool]:
    """Those parts of the state that survive the environment's own reset and show later.

    Each part is nudged just before an episode's last step, to see what of that is left after it.
    A part's value here says whether play depends on it, and not only `info`.
    """

    def step(key: Array, state: Any, action: Any, length: Array) -> tuple[Array, TimeStep]:
        outcome = env.step_one(key, state, action, length, env.traced_params)
        assert outcome.restart is not None
        return outcome.restart[0], outcome

    # Splitting keys would take most of the time to compile, so they are counted instead.
    def key_for(episode: Array, length: Array) -> Array:
        return env_keys(jnp.stack([episode, length]).astype(jnp.uint32))

    def play(episode: Array) -> Any:
        def arguments(state: Any, view: View, length: Array) -> tuple[Any, ...]:
            noise = actions.noise(jnp.asarray(uniform)[episode, length % uniform.shape[1]])
            action = actions.for_env(actions.random(noise, actions.flat_mask(view.mask)))
            return state, action, length

        def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            state, view, (*_, length), _ = loop
            last = arguments(state, view, length + 1)
            ended, outcome = step(key_for(episode, length + 1), *last)
            return outcome.state, outcome.view, last, ended

        start, view = env.reset_one(key_for(episode, jnp.int32(0)), env.traced_params)
        after, _, (before, *rest), ended = jax.lax.while_loop(
            lambda loop: ~loop[3] & (loop[2][2] < (env.own_limit or _LONGEST)),
            advance,
            (start, view, arguments(start, view, jnp.int32(0)), jnp.asarray(False)),
        )
        key = key_for(episode, rest[1])
        leaves, structure = jax.tree.flatten(before)

        def nudged(which: Array) -> tuple[Array, list[Array]]:
            moved = (jnp.where(which == i, _moved(x), x) for i, x in enumerate(leaves))
            still_ends, outcome = step(key, jax.tree.unflatten(structure, moved), *rest)
            return still_ends, jax.tree.leaves(outcome.state)

        still_ends, states = jax.lax.map(nudged, jnp.array([-1, *suspects]))
        differs = jnp.array([(x[1:] != x[:1]).reshape(len(suspects), -1).any(1) for x in states])
        survives = ended & (differs & still_ends[None, 1:]).any(1)
        return ended, survives, *(jax.tree.leaves(each) for each in (start, before, after))

    actions, paths = env.spaces.actions, jax.tree.leaves_with_path(state_types)
    shape = EPISODES, 251, actions.noise_size
    uniform = np.random.default_rng(0).uniform(1e-4, 1 - 1e-4, shape).astype(np.float32)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    in_play, in_info = _ever_seen(env)
    logged = (i for i in in_info if not _OF_A_LOG_WRAPPER.search(names[i]))
    suspects = [i for i in sorted({*in_play, *logged}) if not _is_key(paths[i][1])]
    if not suspects:
        return {}
    ended, survives, *states = run_once(partial(jax.lax.map, play), np.arange(EPISODES))
    # As a clock does: the same at every start, something else later, and back again at the end.
    comes_back = any(
        (start == start[:1]).all()
        and (after[ended] == start[ended]).all()
        and (before[ended] != start[ended]).any()
        for start, before, after in zip(*states, strict=True)
    )
    kept = (i for i in suspects if (shows_its_resets or comes_back) and survives[:, i].any())
    return {names[i] or "the state": i in in_play for i in kept}


def _ever_seen(env: ObserverEnvironment) -> tuple[list[int], list[int]]:
    """The indices of the state's leaves that ever reach play, and that reach play or `info`."""

    def step(state: Any, action: Any) -> Any:
        outcome = env.step_one(any_key(), state, action, jnp.int32(1), env.traced_params)
        return outcome._replace(info={}), outcome.info

    state = trees.shapes_of(jax.eval_shape(lambda: env.reset_one(any_key(), env.traced_params)[0]))
    program, shapes = jax.make_jaxpr(step, return_shape=True)(
        state, env.spaces.actions.env_shapes()
    )
    size, in_play, in_info = (len(jax.tree.leaves(part)) for part in (state, *shapes))

    def reaching(with_info: bool) -> list[int]:
        bears = [False] * size
        while True:
            wanted = bears + [True] * (in_play - size) + [with_info] * in_info
            if (found := dce_jaxpr(program.jaxpr, wanted)[1][:size]) == bears:
                return np.flatnonzero(bears).tolist()
            bears = found

    return reaching(with_info=False), reaching(with_info=True)


def _moved(leaf: Array) -> Array:
    return ~leaf if leaf.dtype == bool else leaf + 1


def _is_key(leaf: Any) -> bool:
    """A new one serves as well as the old."""
    is_raw = leaf.dtype == np.uint32 and leaf.shape == (2,)
    return is_raw or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

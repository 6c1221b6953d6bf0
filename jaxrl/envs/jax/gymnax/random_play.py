"""Short random play of a JAX environment, for what tracing it cannot show."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxrl.envs.actions import Actions
from jaxrl.envs.protocol import Outcome
from jaxrl.envs.spaces import View


def run_once(play: Callable[[Any], Any], rows: Any) -> Any:
    """Map over rows. Compiling takes far longer than the play, so nothing is optimised."""
    quickly: dict[str, Any] = {"xla_backend_optimization_level": 0}
    if jax.__version__.startswith("0.10."):  # XLA refuses an option that it does not know.
        quickly["xla_cpu_use_fusion_emitters"] = False
    return jax.device_get(jax.jit(partial(jax.lax.map, play), compiler_options=quickly)(rows))


def random_action(actions: Actions, key: Key[Array, ""], view: View) -> Any:
    noise = actions.noise(jax.random.uniform(key, (actions.noise_size,), jnp.float32, 1e-7))
    # A clipped policy often takes the bounds themselves, and so does wider noise.
    wider = np.arange(actions.noise_size) >= actions.noise_size - actions.deviations
    return actions.for_env(actions.random(noise * (1 + 3 * wider), actions.flat_mask(view.mask)))


def random_episode(
    start: tuple[Any, View],
    step: Callable[[Array, Any, Any, Array], Outcome],
    actions: Actions,
    key: Key[Array, ""],
    horizon: Any,
) -> tuple[Array, Any]:
    """Its length, up to `horizon`, and the largest magnitude in each array of its observations."""

    def peaks(view: View) -> Any:
        return jax.tree.map(lambda x: abs(x.astype("f4")).max(initial=0), view.observation)

    def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        length, _, state, view, seen = loop
        action_key, step_key = jax.random.split(jax.random.fold_in(key, length))
        outcome = step(step_key, state, random_action(actions, action_key, view), length + 1)
        seen = jax.tree.map(jnp.maximum, seen, peaks(outcome.view))
        ended = outcome.terminated | outcome.truncated
        return length + 1, ended, outcome.state, outcome.view, seen

    first = (jnp.int32(0), jnp.asarray(False), *start, peaks(start[1]))
    last = jax.lax.while_loop(lambda loop: ~loop[1] & (loop[0] < horizon), advance, first)
    return last[0], last[-1]

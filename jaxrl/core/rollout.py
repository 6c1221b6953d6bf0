"""Observers acting in a JAX environment: a fixed number of ticks, or one whole episode each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxrl.core.agent import Actor, Agent
from jaxrl.core.rows import scan_rows
from jaxrl.core.state import Observers
from jaxrl.core.tuning import Tuning
from jaxrl.envs.info import info_entry
from jaxrl.envs.protocol import JaxEnvironment, Numbers
from jaxrl.networks.products import full_precision
from jaxrl.numerics import streams, trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Draw, Purpose, Stream

_OCTAVES = 8


class Draws(NamedTuple):
    """The randomness of a rollout. Drawing it in bulk is much faster than tick by tick."""

    noise: Float[Array, "time observer noise"]
    dropout: UInt32[Array, "time observer 1"] | None
    step: UInt32[Array, "time observer 2"]
    reset: UInt32[Array, "time observer 2"]


def draw_ticks(
    agent: Agent, stream: Stream, ticks: Int[Array, " time"], observers: Int[Array, " observer"]
) -> Draws:
    def white(stream: Stream, ticks: Any) -> Array:
        bits = stream.bits(Draw.ACTION, ticks, observers, agent.actions.noise_size)
        return agent.actions.noise(streams.to_uniform(bits))

    is_training = stream.purpose == Purpose.TRAINING
    if agent.noise_color == "white" or not is_training:
        noise = white(stream, ticks)
    else:
        # Octave k is white noise that is held for 2^k ticks (Voss's method), so nothing is stored.
        octaves = np.arange(_OCTAVES, dtype=np.uint32)
        held = (jnp.uint32(stream.update) * agent.ticks + ticks.astype("u4"))[None] >> octaves[
            :, None
        ]
        parts = white(stream._replace(update=held.reshape(-1, 1)), octaves.repeat(len(ticks)))
        power = {"pink": 1.0, "red": 2.0}[agent.noise_color] ** octaves
        weights = np.sqrt(power / power.sum(), dtype="f4")[:, None, None, None]
        noise = (weights * parts.reshape(_OCTAVES, -1, *parts.shape[1:])).sum(0)
    return Draws(
        noise,
        stream.bits(Draw.DROPOUT, ticks, observers, 1)
        if agent.has_dropout and is_training
        else None,
        stream.bits(Draw.STEP, ticks, observers, 2),
        stream.bits(Draw.RESET, ticks, observers, 2),
    )


def to_steps(inputs: Batch, decision: Batch, **outcome: Any) -> Batch:
    """Join what observers saw, what they chose and what came of it. `memory` is from before."""
    return Batch(**vars(decision) | vars(inputs) | outcome)


def until_done(steps: Batch) -> Bool[Array, "time observer"]:
    """Each observer's steps up to the first that ends an episode."""
    done = steps.terminated | steps.truncated
    time = jnp.arange(len(done), dtype=jnp.int32)[:, None]
    return time <= jnp.where(done, time, len(done)).min(axis=0, keepdims=True)


def zero_padding(steps: Batch) -> Batch:
    return trees.select(steps.valid, steps, jax.tree.map(jnp.zeros_like, steps))


def named_info(info: Any, names: Sequence[str], logged: Sequence[str]) -> dict[str, Any]:
    """Entries of the observers' `info`. Those that are logged are one number each."""
    entries = {name: info_entry(info, name) for name in names}
    return {name: x.reshape(len(x)) if name in logged else x for name, x in entries.items()}


@dataclass(frozen=True)
class VectorEnv:
    """A set of observers, and the numbers that their environments run with."""

    agent: Agent
    numbers: Numbers
    indices: Int[Array, " observer"]
    """Among all the run's observers, so that random streams do not depend on the devices."""
    tuning: Tuning
    info: tuple[str, ...] = ()
    """The entries of each step's `info` to keep."""

    @property
    def env(self) -> JaxEnvironment:
        assert isinstance(self.agent.env, JaxEnvironment)
        return self.agent.env

    def start(self, stream: Stream) -> Observers:
        return self._reset(stream.bits(Draw.RESET, jnp.zeros(1, "i4"), self.indices, 2)[0])

    @full_precision()
    def advance(self, actor: Actor, observers: Observers, draws: Draws) -> tuple[Observers, Batch]:
        """Take one step with every observer, starting no new episode."""
        inputs = self.agent.inputs(observers.view, observers.memory, draws.dropout)
        decision, length = actor(inputs, draws.noise), observers.length + 1
        outcome = jax.vmap(self.env.step, in_axes=(0, 0, 0, 0, None))(
            streams.env_keys(draws.step),
            observers.env_state,
            self.agent.actions.for_env(decision.action),
            length,
            self.numbers,
        )
        if self.tuning.joined_width:
            # Otherwise each user of the outcome computes it again, from a copy of the old state.
            free: Any = None
            held = jax.lax.optimization_barrier(outcome._replace(view=free, info=free))
            outcome = held._replace(view=outcome.view, info=outcome.info)
        steps = to_steps(
            inputs,
            decision,
            next=self.agent.inputs(outcome.view, decision.memory),
            reward=outcome.reward,
            terminated=outcome.terminated,
            truncated=outcome.truncated,
            info=named_info(outcome.info, self.info, self.agent.config.logging.info),
        )
        view = outcome.view
        if outcome.restart is not None:
            has_restarted, view = outcome.restart
            length = jnp.where(has_restarted, 0, length)
        return Observers(outcome.state, view, decision.memory, length), steps

    def play_ticks(
        self, actor: Actor, observers: Observers, stream: Stream
    ) -> tuple[Observers, Batch]:
        """Play a rollout of fixed length, starting a new episode wherever one ends."""
        draws = draw_ticks(self.agent, stream, jnp.arange(self.agent.ticks), self.indices)
        fresh = None
        if (
            trees.byte_count(trees.without_keys(observers)) * len(draws.reset)
            <= self.tuning.reset_bytes
        ):
            fresh = jax.vmap(self._reset)(draws.reset)

        def play(observers: Observers, given: tuple[Draws, Any]) -> tuple[Observers, Batch]:
            draws, fresh = given
            observers, steps = self.advance(actor, observers, draws)
            done = steps.terminated | steps.truncated

            def restart(observers: Observers) -> Observers:
                first = fresh or self._reset(draws.reset)
                if self.env.carried:  # Where it has reset itself, its own state goes on.
                    own = observers._replace(memory=first.memory)
                    first = trees.select(observers.length == 0, own, first)
                return trees.select(done, first, observers)

            return self.tuning.only_if(done.any(), restart, observers), steps

        return self._scan(play, observers, (draws, fresh))

    def play_episodes(self, actor: Actor, stream: Stream) -> Batch:
        """One whole episode each. The rows after its end are zeros."""
        limit = self.agent.ticks
        rows = limit + -limit % self._stride(limit)

        def store(rollout: Batch, start: Array, steps: Batch) -> Batch:
            return trees.put_rows(rollout, start, zero_padding(steps))

        def empty(steps: Batch) -> Batch:
            return jax.tree.map(lambda like: jnp.zeros((rows, *like.shape[1:]), like.dtype), steps)

        return trees.take(self.until_all_end(actor, stream, limit, store, empty), slice(limit))

    def until_all_end(
        self,
        actor: Actor,
        stream: Stream,
        limit: int,
        add: Callable[[Any, Array, Batch], Any],
        initial: Callable[[Batch], Any],
    ) -> Any:
        """Play one episode each, a few ticks at a time, with `total = add(total, start, steps)`.

        Steps that are not `valid` hold anything at all, NaN included. `initial` gives the first
        total from the steps' shapes.
        """
        stride = self._stride(limit)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def play(start: Array, alive: Array, observers: Observers) -> tuple[Observers, Batch]:
            ticks = start + jnp.arange(stride, dtype=jnp.int32)
            draws = draw_ticks(self.agent, stream, ticks, self.indices)
            observers, steps = self._scan(partial(self.advance, actor), observers, draws)
            valid = until_done(steps) & alive[None] & (ticks < limit)[:, None]
            return observers, steps.replace(valid=valid)

        def turn(loop: tuple[Array, Array, Observers, Any]) -> tuple[Array, Array, Observers, Any]:
            start, *now, total = loop
            observers, steps = play(start, *now)
            alive = steps.valid[-1] & ~steps.terminated[-1] & ~steps.truncated[-1]
            return start + stride, alive, observers, add(total, start, steps)

        first = (jnp.int32(0), jnp.ones(self.indices.shape, bool), self.start(stream))
        total = initial(jax.eval_shape(play, *first)[1])
        with jax.named_scope("until_all_end"):
            return jax.lax.while_loop(
                lambda loop: (loop[0] < limit) & loop[1].any(), turn, (*first, total)
            )[-1]

    def _stride(self, limit: int) -> int:
        return trees.even_block(limit, self.tuning.ticks_between_checks)

    def _scan(
        self, play: Callable[..., tuple[Observers, Batch]], observers: Observers, ticks: Any
    ) -> tuple[Observers, Batch]:
        return scan_rows(play, observers, ticks, self.tuning.joined_width * len(self.indices))

    @full_precision()
    def _reset(self, bits: UInt32[Array, "observer 2"]) -> Observers:
        reset = jax.vmap(self.env.reset, in_axes=(0, None))
        env_state, view = reset(streams.env_keys(bits), self.numbers)
        memory = self.agent.initial_memory(len(bits))
        return Observers(env_state, view, memory, jnp.zeros(len(bits), jnp.int32))

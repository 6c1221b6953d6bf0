"""Observers acting in a JAX environment: a fixed number of ticks, or one whole episode each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxrl import streams, trees
from jaxrl.batch import Batch
from jaxrl.core.agent import Actor, Agent
from jaxrl.core.state import Observers
from jaxrl.core.tuning import Tuning
from jaxrl.envs.info import info_entry
from jaxrl.envs.interface import JaxEnvironment, Numbers
from jaxrl.streams import Draw, Purpose, Stream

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

    if agent.noise_color == "white" or stream.purpose != Purpose.TRAINING:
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
        stream.bits(Draw.DROPOUT, ticks, observers, 1) if agent.has_dropout else None,
        stream.bits(Draw.STEP, ticks, observers, 2),
        stream.bits(Draw.RESET, ticks, observers, 2),
    )


def to_steps(inputs: Batch, decision: Batch, **outcome: Any) -> Batch:
    """Join what observers saw, what they chose and what came of it. `memory` is from before."""
    return Batch(**vars(decision) | vars(inputs) | outcome)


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

    def advance(self, actor: Actor, observers: Observers, draws: Draws) -> tuple[Observers, Batch]:
        """Take one step with every observer, starting no new episode."""
        inputs = self.agent.inputs(observers.percept, observers.memory, draws.dropout)
        decision, length = actor(inputs, draws.noise), observers.length + 1
        outcome = jax.vmap(self.env.step, in_axes=(0, 0, 0, 0, None))(
            streams.env_keys(draws.step),
            observers.env_state,
            self.agent.actions.for_env(decision.action),
            length,
            self.numbers,
        )
        steps = to_steps(
            inputs,
            decision,
            reward=outcome.reward,
            terminated=outcome.terminated,
            truncated=outcome.truncated,
            info=named_info(outcome.info, self.info, self.agent.config.logging.info),
        )
        return Observers(outcome.state, outcome.percept, decision.memory, length), steps

    def play_ticks(
        self, actor: Actor, observers: Observers, stream: Stream
    ) -> tuple[Observers, Batch]:
        def play(observers: Observers, draws: Draws) -> tuple[Observers, Batch]:
            observers, steps = self.advance(actor, observers, draws)
            steps = steps.replace(next=self.agent.inputs(observers.percept, observers.memory))
            done = steps.terminated | steps.truncated

            def restart(observers: Observers) -> Observers:
                return trees.select(done, self._reset(draws.reset), observers)

            if self.tuning.skip_idle_resets:
                return jax.lax.cond(done.any(), restart, lambda same: same, observers), steps
            return restart(observers), steps

        draws = draw_ticks(self.agent, stream, jnp.arange(self.agent.ticks), self.indices)
        return jax.lax.scan(play, observers, draws)

    def play_episodes(self, actor: Actor, stream: Stream) -> Batch:
        """Rows after the end of an observer's episode hold anything at all, NaN included."""
        ticks = self.agent.ticks
        draws = draw_ticks(self.agent, stream, jnp.arange(ticks), self.indices)
        advance = jax.jit(lambda observers, draws: self.advance(actor, observers, draws))

        def play(index: Array, alive: Array, carry: tuple[Observers, Batch]) -> tuple[Array, Any]:
            observers, steps = advance(carry[0], trees.row(draws, index))
            done = steps.terminated | steps.truncated
            return done, (observers, trees.put_row(carry[1], index, steps))

        observers = self.start(stream)
        _, shapes = jax.eval_shape(advance, observers, trees.take(draws, 0))
        played, (observers, rollout) = self.until_all_end(
            play, (observers, trees.zeros(ticks, shapes)), ticks
        )
        # With no resets, each step leads to the next row. Unless it is used, this costs nothing.
        last = self.agent.inputs(observers.percept, observers.memory)
        rows = Batch(**{name: getattr(rollout, name) for name in vars(last)}).replace(dropout=None)
        later = jax.tree.map(lambda column: jnp.roll(column, -1, axis=0), rows)
        return rollout.replace(next=trees.put_row(later, played - 1, last))

    def until_all_end(
        self, play: Callable[[Array, Array, Any], tuple[Array, Any]], carry: Any, limit: int
    ) -> tuple[Int[Array, ""], Any]:
        """Repeat `done, carry = play(tick, alive, carry)` until every observer has been done.

        Returns the number of ticks, and the carry.
        """
        most = self.tuning.ticks_between_checks
        stride = max(size for size in range(1, most + 1) if limit % size == 0)

        def once(loop: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            index, alive, carry = loop
            done, carry = play(index, alive, carry)
            return index + 1, alive & ~done, carry

        def several(loop: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            return jax.lax.fori_loop(0, stride, lambda _, loop: once(loop), loop)

        return jax.lax.while_loop(
            lambda loop: (loop[0] < limit) & loop[1].any(),
            once if stride == 1 else several,
            (jnp.int32(0), jnp.ones(self.indices.shape, bool), carry),
        )[::2]

    def _reset(self, bits: UInt32[Array, "observer 2"]) -> Observers:
        reset = jax.vmap(self.env.reset, in_axes=(0, None))
        env_state, percept = reset(streams.env_keys(bits), self.numbers)
        memory = self.agent.initial_memory(len(bits))
        return Observers(env_state, percept, memory, jnp.zeros(len(bits), jnp.int32))

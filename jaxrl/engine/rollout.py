"""Observers acting: a fixed number of ticks, or one whole episode each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxrl import streams, trees
from jaxrl.engine.agent import Actor, Agent
from jaxrl.engine.state import Observers
from jaxrl.engine.tuning import Tuning
from jaxrl.envs.interface import JaxEnvironment, Numbers
from jaxrl.envs.spaces import Percept
from jaxrl.networks.distributions import Distribution
from jaxrl.streams import Draw, Stream


class Wanted(NamedTuple):
    """What the host asked for, beyond what learning needs."""

    transitions: bool = False
    info: tuple[str, ...] = ()


class Tick(NamedTuple):
    """One step of every observer, raw; stacked over time, a rollout. None where not needed."""

    percept: Percept
    memory: PyTree[Array]
    dropout: UInt32[Array, "*time observer 1"] | None
    action: Array
    behaviour: Distribution
    value: Float[Array, "*time observer"] | None
    reward: Float[Array, "*time observer"]
    terminated: Bool[Array, "*time observer"]
    truncated: Bool[Array, "*time observer"]
    next_percept: Percept | None
    info: dict[str, Any]

    @property
    def done(self) -> Bool[Array, "*time observer"]:
        return self.terminated | self.truncated


class Draws(NamedTuple):
    """The randomness of a rollout. Drawing it in bulk is much faster than tick by tick."""

    noise: Float[Array, "time observer noise"]
    dropout: UInt32[Array, "time observer 1"] | None
    step: UInt32[Array, "time observer 2"]
    reset: UInt32[Array, "time observer 2"]


def draw_ticks(
    agent: Agent, stream: Stream, ticks: Int[Array, " time"], observers: Int[Array, " observer"]
) -> Draws:
    action_bits = stream.bits(Draw.ACTION, ticks, observers, agent.network.noise_size)
    return Draws(
        agent.network.noise(streams.to_uniform(action_bits)),
        stream.bits(Draw.DROPOUT, ticks, observers, 1) if agent.network.has_dropout else None,
        stream.bits(Draw.STEP, ticks, observers, 2),
        stream.bits(Draw.RESET, ticks, observers, 2),
    )


@dataclass(frozen=True)
class Stage:
    """A set of observers, and the numbers that their environments run with."""

    agent: Agent
    numbers: Numbers
    indices: Int[Array, " observer"]
    """Among all the run's observers, so that streams do not depend on the devices."""
    tuning: Tuning
    wanted: Wanted = field(default_factory=Wanted)

    @property
    def env(self) -> JaxEnvironment:
        assert isinstance(self.agent.env, JaxEnvironment)
        return self.agent.env

    def start(self, stream: Stream) -> Observers:
        return self._reset(stream.bits(Draw.RESET, jnp.zeros(1, "i4"), self.indices, 2)[0])

    def advance(self, actor: Actor, observers: Observers, draws: Draws) -> tuple[Observers, Tick]:
        """Take one step with every observer, starting no new episode."""
        decision = actor(observers.percept, observers.memory, draws.noise, draws.dropout)
        length = observers.length + 1
        outcome = jax.vmap(self.env.step, in_axes=(0, 0, 0, 0, None))(
            streams.env_keys(draws.step),
            observers.env_state,
            self.env.spaces.actions.for_env(decision.action),
            length,
            self.numbers,
        )
        network = self.agent.network
        tick = Tick(
            observers.percept,
            observers.memory,
            draws.dropout,
            decision.action,
            decision.behaviour,
            None if network.value_can_wait else decision.value,
            outcome.reward,
            outcome.terminated,
            outcome.truncated,
            outcome.percept if network.has_value or self.wanted.transitions else None,
            {name: outcome.info[name] for name in self.wanted.info},
        )
        return Observers(outcome.state, outcome.percept, decision.memory, length), tick

    def play_ticks(
        self, actor: Actor, observers: Observers, stream: Stream
    ) -> tuple[Observers, Tick]:
        def play(observers: Observers, draws: Draws) -> tuple[Observers, Tick]:
            observers, tick = self.advance(actor, observers, draws)

            def restart(observers: Observers) -> Observers:
                return trees.select(tick.done, self._reset(draws.reset), observers)

            if self.tuning.skip_idle_resets:
                return jax.lax.cond(tick.done.any(), restart, lambda same: same, observers), tick
            return restart(observers), tick

        draws = draw_ticks(self.agent, stream, jnp.arange(self.agent.ticks), self.indices)
        return jax.lax.scan(play, observers, draws)

    def play_episodes(self, actor: Actor, stream: Stream) -> Tick:
        """Rows after an observer's first `done` hold anything at all, NaN included."""
        ticks = self.agent.ticks
        draws = draw_ticks(self.agent, stream, jnp.arange(ticks), self.indices)
        advance = jax.jit(lambda observers, draws: self.advance(actor, observers, draws))

        def play(index: Array, alive: Array, carry: tuple[Observers, Tick]) -> tuple[Array, Any]:
            observers, rollout = carry
            observers, tick = advance(observers, trees.row(draws, index))
            return tick.done, (observers, trees.put_row(rollout, index, tick))

        observers = self.start(stream)
        _, tick_shapes = jax.eval_shape(advance, observers, trees.take(draws, 0))
        return self.until_all_end(play, (observers, trees.zeros(ticks, tick_shapes)), ticks)[1]

    def until_all_end(
        self, play: Callable[[Array, Array, Any], tuple[Array, Any]], carry: Any, limit: int
    ) -> Any:
        """Repeat `done, carry = play(tick, alive, carry)` until every observer has been done."""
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
        )[2]

    def _reset(self, bits: UInt32[Array, "observer 2"]) -> Observers:
        reset = jax.vmap(self.env.reset, in_axes=(0, None))
        env_state, percept = reset(streams.env_keys(bits), self.numbers)
        memory = self.agent.network.initial_memory(len(bits))
        return Observers(env_state, percept, memory, jnp.zeros(len(bits), jnp.int32))

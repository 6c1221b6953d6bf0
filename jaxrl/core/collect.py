"""The compiled collector: observers playing a fixed number of ticks, or one whole episode each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer, UInt32

from jaxrl.core.agent import Actor, Agent
from jaxrl.core.state import Observers
from jaxrl.core.tuning import Tuning
from jaxrl.envs.info import info_entry
from jaxrl.envs.protocol import JaxEnvironment, TimeStep, TracedParams
from jaxrl.envs.roster import TURNS, Turn
from jaxrl.envs.variation import Stage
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
    agent: Agent,
    stream: Stream,
    ticks: Integer[Array, " time"],
    observers: Integer[Array, " observer"],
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
        since_start = jnp.uint32(stream.update) * agent.ticks + ticks.astype("u4")
        held = since_start[None] >> octaves[:, None]
        parts = white(stream._replace(update=held.reshape(-1, 1)), octaves.repeat(len(ticks)))
        power = {"pink": 1.0, "red": 2.0}[agent.noise_color] ** octaves
        weights = np.sqrt(power / power.sum(), dtype="f4")[:, None, None, None]
        noise = (weights * parts.reshape(_OCTAVES, -1, *parts.shape[1:])).sum(0)
    drops_units = agent.has_dropout and is_training
    return Draws(
        agent.completed_noise(noise, observers),
        stream.bits(Draw.DROPOUT, ticks, observers, 1) if drops_units else None,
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
class Collector:
    """A set of observers, and the params that their environments run with."""

    agent: Agent
    traced_params: TracedParams
    indices: Int[Array, " observer"]
    """Among all the run's observers, so that random streams do not depend on the devices."""
    tuning: Tuning
    info: tuple[str, ...] = ()
    """The entries of each step's `info` to keep."""
    stage: Stage = None

    @property
    def env(self) -> JaxEnvironment:
        assert isinstance(self.agent.env, JaxEnvironment)
        return self.agent.env

    def start(self, stream: Stream) -> Observers:
        bits = stream.bits(Draw.RESET, jnp.zeros(1, "i4"), self.indices, 2)
        return self._reset(stream, bits[0])

    def tick_draws(self, stream: Stream, tick: Int[Array, ""]) -> Draws:
        return trees.take(draw_ticks(self.agent, stream, tick[None], self.indices), 0)

    @full_precision()
    def advance(self, actor: Actor, observers: Observers, draws: Draws) -> tuple[Observers, Batch]:
        """Take one step with every observer, starting no new episode."""
        inputs = self.agent.inputs(observers.view, observers.memory, draws.dropout)
        decision = actor(inputs, draws.noise)
        action = self.agent.actions.for_env(decision.action)
        observers, step = self.take_action(
            observers._replace(memory=decision.memory), action, draws
        )
        return observers, to_steps(
            inputs,
            decision,
            next=self.agent.inputs(step.view, decision.memory),
            reward=step.reward,
            terminated=step.terminated,
            truncated=step.truncated,
            info=step.info,
        )

    @full_precision()
    def take_action(
        self, observers: Observers, action: Any, draws: Draws
    ) -> tuple[Observers, TimeStep]:
        """`action` is as the environment takes it."""
        keys, length = streams.env_keys(draws.step), observers.length + 1
        params = {**self.traced_params, **(observers.params or {})}
        step = self.env.step(keys, observers.env_state, action, length, params)
        step = step._replace(view=self.agent.carried(step.view, barrier=True))
        if self.tuning.joined_width:
            # Otherwise each user of the step computes it again, from a copy of the old state.
            free: Any = None
            held = jax.lax.optimization_barrier(step._replace(view=free, info=free))
            step = held._replace(view=step.view, info=step.info)
        view = step.view
        if step.restart is not None:
            has_restarted, view = step.restart[0], self.agent.carried(step.restart[1], barrier=True)
            length = jnp.where(has_restarted, 0, length)
        info = named_info(step.info, self.info, self.agent.logged_info.names)
        observers = observers._replace(env_state=step.state, view=view, length=length)
        return observers, step._replace(info=info)

    def play_ticks(
        self, actor: Actor, observers: Observers, stream: Stream, ticks: int | None = None
    ) -> tuple[Observers, Batch]:
        """Play a rollout of fixed length, starting a new episode wherever one ends."""
        draws = draw_ticks(self.agent, stream, jnp.arange(ticks or self.agent.ticks), self.indices)
        fresh, size = None, trees.byte_count(trees.without_keys(observers)) * len(draws.reset)
        if size <= self.tuning.reset_bytes and self.env.has_independent_copies:
            fresh = jax.vmap(partial(self._reset, stream))(draws.reset)

        def play(observers: Observers, tick: tuple[Draws, Any]) -> tuple[Observers, Batch]:
            draws, fresh = tick
            observers, steps = self.advance(actor, observers, draws)
            done = steps.terminated | steps.truncated

            def restart(observers: Observers) -> Observers:
                first = fresh or self._reset(stream, draws.reset)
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
            observers, steps = self._scan(partial(self._advance_to_end, actor), observers, draws)
            valid = until_done(steps) & alive[None] & (ticks < limit)[:, None]
            return observers, steps.replace(valid=valid)

        def turn(loop: tuple[Array, Array, Observers, Any]) -> tuple[Array, Array, Observers, Any]:
            start, alive, observers, total = loop
            observers, steps = play(start, alive, observers)
            alive = steps.valid[-1] & ~steps.terminated[-1] & ~steps.truncated[-1]
            return start + stride, alive, observers, add(total, start, steps)

        first = (jnp.int32(0), jnp.ones(len(self.indices), bool), self.start(stream))
        total = initial(jax.eval_shape(play, *first)[1])
        with jax.named_scope("until_all_end"):
            return jax.lax.while_loop(
                lambda loop: (loop[0] < limit) & loop[1].any(), turn, (*first, total)
            )[-1]

    def _advance_to_end(
        self, actor: Actor, observers: Observers, draws: Draws
    ) -> tuple[Observers, Batch]:
        """Of several agents, none acts past the end, so a user's rule sees only real positions."""
        after, steps = self.advance(actor, observers, draws)
        if not self.env.roster:
            return after, steps
        is_over = (observers.view.observation[TURNS] == Turn.TERMINATED).all(axis=1)
        is_over |= steps.terminated | steps.truncated
        seen = after.view.observation
        turns = jnp.where(is_over[:, None], np.int8(Turn.TERMINATED), seen[TURNS])
        return after._replace(view=after.view._replace(observation=seen | {TURNS: turns})), steps

    def _stride(self, limit: int) -> int:
        return trees.even_block(limit, self.tuning.ticks_between_checks)

    def _scan(
        self, play: Callable[..., tuple[Observers, Batch]], observers: Observers, ticks: Any
    ) -> tuple[Observers, Batch]:
        return scan_rows(play, observers, ticks, self.tuning.joined_width * len(self.indices))

    @full_precision()
    def _reset(self, stream: Stream, bits: UInt32[Array, "observer 2"]) -> Observers:
        def uniform(name: int) -> Float[Array, " observer"]:
            return streams.to_uniform(streams.philox([np.uint32(name)], [*bits.T])[0])

        params = self.env.variation.values(self.stage, uniform)
        if self.agent.config.env.randomize_model:
            params |= self.env.draw_models(model_keys(stream, self.indices))
        env_state, view = self.env.reset(streams.env_keys(bits), {**self.traced_params, **params})
        view, memory = self.agent.carried(view, barrier=True), self.agent.initial_memory(len(bits))
        return Observers(env_state, view, memory, jnp.zeros(len(bits), jnp.int32), params or None)


def model_keys(stream: Stream, observers: Int[Array, " observer"]) -> UInt32[Array, "observer 2"]:
    """The same in each of an observer's episodes: its row of `split(PRNGKey(seed), observers)`.

    Evaluation takes rows that training never reaches.
    """
    first = np.uint32(2**31 * (stream.purpose == Purpose.EVALUATION))
    key = streams.env_keys(jnp.stack([jnp.uint32(0), jnp.uint32(stream.seed)]))
    keys = jax.vmap(partial(jax.random.fold_in, key))(first + observers.astype(jnp.uint32))
    return jax.random.key_data(keys)


def scan_rows(play: Callable[..., Any], first: Any, ticks: Any, most_entries: int) -> Any:
    """`lax.scan`, in which the arrays with up to `most_entries` in a tick are stored as one.

    A GPU takes a launch for each array that it stores.
    """
    shapes: list[Any] = []

    def is_joined(leaf: Any) -> bool:
        return 0 < leaf.size <= most_entries and leaf.dtype in (np.float32, np.int32, np.bool)

    def play_and_join(carry: Any, tick: Any) -> Any:
        carry, steps = play(carry, tick)
        shapes[:] = [jax.eval_shape(lambda: steps)]
        leaves = jax.tree.leaves(steps)
        parts = [part for leaf in leaves if is_joined(leaf) for part in _to_floats(leaf)]
        others = [leaf for leaf in leaves if not is_joined(leaf)]
        return carry, (jnp.concatenate(parts) if parts else None, others)

    last, (joined, others) = jax.lax.scan(play_and_join, first, ticks)
    taken = 0

    def take(like: Any) -> Float[Array, "time *shape"]:
        nonlocal taken
        taken += like.size
        return joined[:, taken - like.size : taken].reshape(-1, *like.shape)

    def column(like: Any) -> Array:
        if not is_joined(like):
            return others.pop(0)
        if like.dtype == np.int32:
            return take(like).astype("i4") << 16 | take(like).astype("i4")
        return take(like).astype(like.dtype)

    return last, jax.tree.map(column, shapes[0])


def _to_floats(leaf: Array) -> list[Float[Array, " entry"]]:
    """Exactly, and so that gradients pass, which they would not through a bitcast."""
    halves = [leaf >> 16, leaf & 0xFFFF] if leaf.dtype == np.int32 else [leaf]
    return [half.ravel().astype(jnp.float32) for half in halves]

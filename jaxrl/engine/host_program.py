"""The compiled programs for environments on the host. Each takes one member, with no axis."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from jaxrl import trees
from jaxrl.engine.agent import Agent
from jaxrl.engine.chunk import Report, add_update, empty_report
from jaxrl.engine.host_acting import Cue, Stance, act, blank_memory, decide, draw
from jaxrl.engine.program import Program
from jaxrl.engine.rollout import Tick
from jaxrl.engine.state import Settings, State
from jaxrl.engine.update import Summary
from jaxrl.envs.spaces import Percept
from jaxrl.errors import InputError
from jaxrl.streams import Purpose


class Played(NamedTuple):
    """What the host knows of a rollout."""

    first_memory: PyTree[Array]
    percept: Percept
    fresh: Bool[Array, "time observer"] | None
    dropout: UInt32[Array, "time observer 1"] | None
    action: Array
    reward: Float[Array, "time observer"]
    terminated: Bool[Array, "time observer"]
    done: Bool[Array, "time observer"]
    next_percept: Percept
    info: dict[str, Any]


class HostProgram(Program):
    def _trace(self) -> dict[str, Any]:
        agent, observers = self.agent, self.layout.observers_here
        if len(self.layout.devices) > 1:
            raise InputError(
                f"devices: {agent.config.env.id} runs on the host, so it trains on one device of "
                "one machine. Set devices to 1; env.workers spreads it over cores."
            )

        def trace(function: Any, *arguments: Any, **options: Any) -> Any:
            here = self.layout.everywhere
            jitted = jax.jit(function, in_shardings=here, out_shardings=here, **options)
            return jitted.trace(*self._example(arguments))

        def empty(status: Array) -> Report:
            return empty_report(summary, status, self.layout.members, 1)

        def advance(state: State, report: Report, settings: Settings, played: Played) -> Any:
            state, summary = update(state, settings, played)
            return state, add_update(report, state, summary), settings.share_done(state.progress)

        settings = self._example(trees.take(agent.settings([agent.config]), 0))
        start = trace(self._fresh_state, settings)
        state, played = self._example(start.out_info), self._played_shapes()
        update = jax.jit(self._update)  # Traced once, for its shapes and for `advance`.
        summary = jax.eval_shape(update, state, settings, played)[1]
        self.episodes_in_update = len(summary.ended)
        report = trace(empty, state.progress.status)
        address = np.zeros(4, np.uint32)
        traced = {
            "update": trace(
                advance, state, report.out_info, settings, played, donate_argnums=(0, 1)
            ),
            "start": start,
            "report": report,
            "share_done": trace(Settings.share_done, settings, state.progress),
            "draw": trace(partial(draw, agent, Purpose.TRAINING, observers), address),
        }
        noise, dropout = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), traced["draw"].out_info
        )
        fresh: Any = np.zeros(observers, bool) if agent.network.recurrent else None
        cue = Cue(agent.env.spaces.percept_shapes(observers), fresh, noise, dropout)
        stance = stance_of(state, settings, traced["share_done"].out_info)
        acting = (stance, played.first_memory, cue)
        traced["act"] = trace(partial(act, agent, "sampled"), *acting)
        if agent.config.evaluation.episodes:
            traced["evaluation_act"] = trace(partial(act, agent, agent.evaluation_manner), *acting)
            drawing = partial(draw, agent, Purpose.EVALUATION, observers)
            traced["evaluation_draw"] = trace(drawing, address)
        return traced

    def compiled(self, name: str) -> Any:
        return self._compiled[name].result()

    def _played_shapes(self) -> Played:
        agent, observers = self.agent, self.layout.observers_here
        network, spaces = agent.network, agent.env.spaces

        def column(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((agent.ticks, observers, *shape), dtype)

        percepts = spaces.percept_shapes(agent.ticks, observers)
        return Played(
            self._example(blank_memory(agent, observers)),
            percepts,
            column(bool) if network.recurrent else None,
            column(np.uint32, 1) if network.has_dropout else None,
            column(np.int32) if network.discrete else column(np.float32, spaces.actions.size),
            column(np.float32),
            column(bool),
            column(bool),
            percepts,
            {name: column(np.float32) for name in self.wanted.info},
        )

    def _update(self, state: State, settings: Settings, played: Played) -> tuple[State, Summary]:
        network = self.agent.network
        stance = stance_of(state, settings, settings.share_done(state.progress))
        memory, decisions = _decide_again(self.agent, stance, played)
        rollout = Tick(
            percept=played.percept,
            memory=memory,
            dropout=played.dropout,
            action=played.action,
            behaviour=decisions.behaviour,
            value=None if network.value_can_wait else decisions.value,
            reward=played.reward,
            terminated=played.terminated,
            truncated=played.done & ~played.terminated,
            next_percept=played.next_percept,
            info=played.info,
        )
        return self._learn(state, settings, rollout)


def stance_of(state: State, settings: Settings, share_done: Any) -> Stance:
    return Stance(state.learner.params, state.normalizers, settings, share_done)


def _decide_again(agent: Agent, stance: Stance, played: Played) -> Any:
    """Repeating the network's work here costs less than fetching it on every tick."""
    noise = jnp.zeros((*played.reward.shape, agent.network.noise_size), jnp.float32)

    def repeat(memory: PyTree[Array], cue: Cue) -> Any:
        memory, decision = decide(agent, "sampled", stance, memory, cue)
        return decision.memory, (memory, decision)

    cues = Cue(played.percept, played.fresh, noise, played.dropout)
    return jax.lax.scan(repeat, played.first_memory, cues)[1]

"""Training on a JAX environment, in three compiled programs: start, chunk and evaluate."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent
from jaxrl.core.collect import Collector
from jaxrl.core.evaluate import Scores, play_evaluation
from jaxrl.core.state import Hyperparameters, PolicyState, State
from jaxrl.core.stopping import Snapshot
from jaxrl.core.update import Core, Recording
from jaxrl.drivers.chunk import NO_LIMITS, ChunkResult, Limits, run_chunk
from jaxrl.drivers.driver import Executables, Play
from jaxrl.drivers.layout import SHARED, Layout
from jaxrl.drivers.threads import Threads
from jaxrl.numerics import trees
from jaxrl.numerics.streams import Purpose, Stream

# Where the observer axis is in each part.
_axes: Any = SHARED, 0, 1, 2
_NONE, _FIRST, _SECOND, _THIRD = _axes
_STATE = State(_NONE, _NONE, _NONE, unfinished=_FIRST, peak=_NONE, storage=_FIRST)
_NO_STORAGE = _STATE.with_storage(None)
_REPORT = ChunkResult(*[_NONE] * len(ChunkResult._fields))._replace(
    episode_count=_FIRST, episode_update=_SECOND, episodes=_SECOND, transitions=_THIRD
)


class CompiledProgram:
    def __init__(self, agent: Agent, layout: Layout, recording: Recording) -> None:
        layout = layout.for_one_call()
        self.agent, self.layout = agent, layout
        core = Core(agent, layout.tuning, layout.device_axis, recording)

        traced: dict[str, Any] = {}

        def trace(
            name: str, function: Any, shapes: Any, takes: Any, gives: Any, **more: Any
        ) -> Any:
            spread = layout.spread(function, takes, gives)
            more.setdefault("out_shardings", layout.shardings(gives))
            jitted = jax.jit(spread, in_shardings=layout.shardings(takes), **more)
            traced[name] = jitted.trace(*shapes)
            return traced[name].out_info

        def for_members(one: Any) -> Any:
            return trees.shapes_of(trees.stack([one] * layout.members))

        def start(each: Any, hyperparameters: Hyperparameters) -> State:
            return each(core.init)(hyperparameters)

        def chunk(each: Any, storage: Any, state: State, *rest: Any) -> tuple[State, ChunkResult]:
            return run_chunk(core, layout.sharers, each, state.with_storage(storage), *rest)

        hyperparameters = for_members(agent.own_hyperparameters)
        self.state_shapes = state = trace("start", start, (hyperparameters,), (SHARED,), _STATE)
        self.member_shapes = jax.eval_shape(
            lambda x: trees.take(trees.without_keys(x), 0), trees.shapes_of(state)
        )
        if agent.config.evaluation.episodes:
            policy = trees.shapes_of(state.peak.policy)
            shapes, takes = (
                (policy, hyperparameters, for_members(np.int32(Play.NOT))),
                (SHARED,) * 3,
            )
            trace(
                "evaluate", self._evaluate, shapes, takes, SHARED, out_shardings=layout.everywhere
            )
        # Only the storage is donated, so that the rest outlasts a chunk that raises.
        trace(
            "chunk",
            chunk,
            (state.storage, state.with_storage(None), hyperparameters, for_members(NO_LIMITS)),
            (_FIRST, _NO_STORAGE, SHARED, SHARED),
            (_STATE, _REPORT),
            donate_argnums=0,
            out_shardings=(layout.shardings(_STATE), layout.everywhere),
        )
        slowest_first = {"chunk": traced["chunk"]} | traced
        self.executables = Executables(slowest_first, agent, layout)

    def driver(self, configs: Sequence[Config]) -> "CompiledDriver":
        return CompiledDriver(self, configs)

    def _evaluate(
        self, each: Any, snapshot: Snapshot, hyperparameters: Any, orders: Array
    ) -> Scores:
        agent, info = self.agent, self.agent.logged_info
        episodes = agent.config.evaluation.episodes

        def score(agent: Agent, policy: PolicyState, update: Array, samples: Array) -> Scores:
            hyperparameters = policy.hyperparameters
            collector = Collector(
                agent, hyperparameters.env, jnp.arange(episodes), self.layout.tuning, info.names
            )
            stream = Stream(hyperparameters.seed, Purpose.EVALUATION, update)
            scores = play_evaluation(collector, agent.actor(policy, samples), stream, info)
            return scores._replace(
                scenarios={
                    name: score(other, agent.in_scenario(name, policy), update, samples)
                    for name, other in agent.scenarios.items()
                }
            )

        def play(policy: PolicyState, update: Array, order: Int[Array, ""]) -> Scores:
            nothing = partial(Scores.zeros, episodes, info, agent.scenarios)
            scoring = partial(score, agent.evaluated, policy, update, order == int(Play.SAMPLED))
            return jax.lax.cond(order != int(Play.NOT), scoring, nothing)

        return each(play)(PolicyState.of(snapshot, hyperparameters), snapshot.updates, orders)


class CompiledDriver:
    runs_ahead, simulator_seconds = True, 0.0

    def __init__(self, program: CompiledProgram, configs: Sequence[Config]) -> None:
        self._run, self._layout, self._shapes = (
            program.executables,
            program.layout,
            program.state_shapes,
        )
        hyperparameters = [program.agent.hyperparameters(config) for config in configs]
        width = self._layout.members
        self._calls = [slice(first, first + width) for first in range(0, len(configs), width)]
        self._hyperparameters = [
            self._layout.place(trees.stack(hyperparameters[call])) for call in self._calls
        ]
        self._threads = Threads(self._layout.calls_at_once)
        self._before: deque[list[State]] = deque(maxlen=2)
        """Without storage, the states that the chunks in flight began from."""

    def start(self) -> None:
        self.states: list[State] = list(map(self._run["start"], self._hyperparameters))

    def chunk(self, limits: Limits) -> list[ChunkResult]:
        self._before.append(rest := [state.with_storage(None) for state in self.states])
        storages = [state.storage for state in self.states]
        results = self._run_each("chunk", limits, storages, rest)
        self.states = [state for state, _ in results]
        return [report for _, report in results]

    def go_back(self, updates: Sequence[int]) -> None:
        for states in reversed(self._before):
            with suppress(jax.errors.JaxRuntimeError):  # It may have come from the failed chunk.
                reached = np.concatenate([state.progress.updates for state in states])
                if reached.tolist() == list(updates):
                    self.states = states
                    return

    def evaluate(self, orders: Int[np.ndarray, " member"], peak: bool = False) -> Scores:
        policies = [state.peak.policy if peak else state.snapshot() for state in self.states]
        return trees.merge_leading_axes(trees.stack(self._run_each("evaluate", orders, policies)))

    def snapshot(self) -> list[State]:
        return [
            one for part in self.states for one in trees.unstack(self._layout.fetch_state(part))
        ]

    def restore(self, states: Sequence[State]) -> None:
        self.states = []  # Frees the storage first.
        for call in self._calls:
            placed = self._layout.place(trees.stack(states[call]), _STATE)
            self.states.append(trees.with_keys(placed, self._shapes))

    def _run_each(self, name: str, by_member: Any, *by_call: Sequence[Any]) -> list[Any]:
        calls = [
            partial(self._run[name], *own, values, self._layout.place(trees.take(by_member, call)))
            for *own, values, call in zip(*by_call, self._hyperparameters, self._calls, strict=True)
        ]
        if min(len(calls), self._layout.calls_at_once) == 1:
            return [call() for call in calls]
        # XLA runs one thread's calls in turn, and those of different threads side by side.
        results = [self._threads.submit(lambda f: jax.block_until_ready(f()), x) for x in calls]
        wait(results)
        return [result.result() for result in results]

    def close(self) -> None:
        self._threads.close()

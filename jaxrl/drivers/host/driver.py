"""Training on environments that live on the host: Python runs the loops that a chunk compiles."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent, Selection
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import Hyperparameters, PolicyState, State, Unfinished
from jaxrl.core.update import Core, Recording
from jaxrl.drivers.chunk import (
    NO_LIMITS,
    ChunkResult,
    Limits,
    add_update,
    empty_result,
    keep_sound,
    may_go_on,
)
from jaxrl.drivers.driver import Executables, Play
from jaxrl.drivers.host.actors import HostPolicy, evaluation_pool, ticks_for_each_message
from jaxrl.drivers.host.collect import (
    Address,
    HostCollector,
    ObserverGroup,
    blank_memory,
    episode_seeds,
    rollout_shapes,
    with_decisions,
)
from jaxrl.drivers.host.lanes import Lanes
from jaxrl.drivers.host.trail import Stored, Trail, from_stored, to_stored
from jaxrl.drivers.layout import Layout
from jaxrl.envs.host.adapter import PythonEnvironment
from jaxrl.envs.host.pool import Pool
from jaxrl.envs.host.replay import Replay, unsaved_in
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Purpose
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.messages import say, warn
from jaxrl.support.signals import Abandoned, abandonable

_LONGEST_CHUNK = 0.25
"""Seconds after which a chunk starts no update, since a Python step may take any time."""


class HostProgram:
    """Its functions take one member, with no member axis."""

    def __init__(self, agent: Agent, layout: Layout, recording: Recording) -> None:
        if len(layout.devices) > 1:
            raise InputError(
                f"devices: {agent.config.env.id} runs on the host, so it trains on one device of "
                "one machine. Set devices to 1; env.workers spreads it over cores."
            )
        self.agent, self.layout, self.recording = agent, layout, recording
        core = Core(agent, layout.tuning, recording=recording)

        def trace(function: Any, *arguments: Any, **options: Any) -> Any:
            here = layout.everywhere
            jitted = jax.jit(function, in_shardings=here, out_shardings=here, **options)
            return jitted.trace(*trees.shapes_of(arguments))

        @jax.jit  # Traced once, for its shapes and for `update`.
        def learn(state: State, hyperparameters: Hyperparameters, played: Any) -> Any:
            actor = agent.actor(state.for_acting(hyperparameters), "greedy")
            return core.learn(state, hyperparameters, with_decisions(agent, actor, *played))

        def begin(progress: Any, limits: Limits) -> tuple[ChunkResult, Array]:
            result = empty_result(update_result, progress.status, layout.sharers, 1)
            return result, may_go_on(
                progress, result, limits, len(update_result.ended), core.device_axis
            )

        def update(
            state: State, result: ChunkResult, hyperparameters: Any, limits: Limits, played: Any
        ) -> Any:
            after, update_result = learn(state, hyperparameters, played)
            state = keep_sound(state, after)
            result = add_update(result, state.progress, update_result, True)
            going = may_go_on(
                state.progress, result, limits, len(update_result.ended), core.device_axis
            )
            return state, result, going

        hyperparameters, limits = agent.own_hyperparameters, NO_LIMITS
        self.rollout_shapes = rollout_shapes(agent, recording.info)
        played = blank_memory(agent, agent.config.num_observers), self.rollout_shapes
        played = trees.shapes_of(played)
        traced = {"start": trace(core.init, hyperparameters)}
        self.state_shapes = state = trees.shapes_of(traced["start"].out_info)
        self.member_shapes = jax.eval_shape(trees.without_keys, state)
        update_result = jax.eval_shape(learn, state, trees.shapes_of(hyperparameters), played)[1]
        traced["begin"] = trace(begin, state.progress, limits)
        arguments = (state, traced["begin"].out_info[0], hyperparameters, limits, played)
        traced = {"update": trace(update, *arguments, donate_argnums=(0, 1))} | traced
        self.executables = Executables(traced, agent, layout)

    def driver(self, configs: Sequence[Config]) -> "HostDriver":
        return HostDriver(self, configs)


@dataclass
class _MemberState:
    seed: int
    hyperparameters: Hyperparameters
    collector: HostCollector
    state: Any = None
    group: ObserverGroup | None = None
    before: Any = None
    """The state that the latest chunk began from, on the host and without its storage."""
    trail: Trail | None = None
    """None while no episode goes on from one update to the next."""
    first_seeds: Sequence[int] = ()
    stage: list[int] | None = None
    """Of the curriculum, as the workers have it."""
    stored: Stored | None = None
    """How to restore its environments, where there is no trail to tell."""

    @property
    def pool(self) -> Pool:
        return self.collector.pool

    @property
    def updates(self) -> int:
        return int(np.array(self.state.progress.updates))


class HostDriver:
    """Members are dealt to lanes. Those of one lane take turns, in the same workers."""

    runs_ahead, simulator_seconds = False, 0.0

    def __init__(self, program: HostProgram, configs: Sequence[Config]) -> None:
        self._program, self._run, self._agent = program, program.executables, program.agent
        assert isinstance(program.agent.env, PythonEnvironment)
        self._env = program.agent.env
        self._failure: TrainingError | Abandoned | None = None
        agent, info, runs = self._agent, program.recording.info, len(configs)
        observers, at_once = agent.config.num_observers, ticks_for_each_message(agent)
        self._lanes = lanes = Lanes(self._env.lanes(observers, runs))
        self._collectors = [
            HostCollector(agent, self._env.pool(observers, info, at_once, runs, lanes.count))
            for _ in range(lanes.count)
        ]
        self._members = [
            _MemberState(config.seed, self._place(agent.hyperparameters(config)), collector)
            for config, collector in zip(configs, cycle(self._collectors))
        ]
        self._policy = HostPolicy(agent, self._collectors[0].pool, "sampled", Purpose.TRAINING)
        self._evaluators: dict[tuple[Agent, int], HostCollector] = {}
        """By lane."""
        self._evaluated: dict[tuple[Agent, Selection], HostPolicy] = {}

    def start(self) -> None:
        for member in self._members:
            member.state = self._run["start"](member.hyperparameters)

    def chunk(self, limits: Limits) -> list[ChunkResult]:
        """Updates that came before a failure are reported, and the next call raises it."""
        if self._failure:
            raise self._failure
        for member in self._members:
            member.before = self._program.layout.fetch_state(member.state.with_storage(None))
            if member.trail:
                member.trail.forget_before(member.updates)
        each, results = trees.unstack(limits), {}

        def train(index: int) -> None:
            results[index] = self._train(index, each[index])

        try:
            self._lanes.run(train, len(each), lambda lane: self._collectors[lane].pool.kill())
            with abandonable():  # A worker that died of the run's own signal is no failure.
                if isinstance(self._failure, TrainingError):
                    raise self._failure
        except (TrainingError, Abandoned) as error:
            self._failure = error
        return trees.take(jax.device_get([results[index] for index in range(len(each))]), None)

    def go_back(self, updates: Sequence[int]) -> None:
        for member in self._members:
            like = self._program.state_shapes.with_storage(None)
            member.state = trees.with_keys(self._place(member.before), like)

    def evaluate(self, orders: Int[np.ndarray, " member"], peak: bool = False) -> Scores:
        if self._failure:
            raise self._failure
        agent = self._agent
        episodes = agent.config.evaluation.episodes

        # An opponent may be the user's rule, which is not written to be called from two threads.
        lanes = self._lanes if agent.opponent_name is None else Lanes(1)
        scores = [Scores.zeros(episodes, agent.logged_info, agent.scenarios)] * len(orders)

        def play(index: int) -> None:
            if orders[index] == Play.NOT:
                return
            member = self._members[index]
            selection: Selection = "sampled" if orders[index] == Play.SAMPLED else "greedy"
            snapshot = member.state.peak.policy if peak else member.state.snapshot()
            policy = PolicyState.of(snapshot, member.hyperparameters)
            when = member.seed, int(np.array(snapshot.updates))
            score = partial(self._score, lanes, index % lanes.count, policy, selection, *when)
            others = {name: score(other) for name, other in agent.scenarios.items()}
            scores[index] = score(agent.evaluated)._replace(scenarios=others)

        def kill(lane: int) -> None:
            for (_, its_lane), collector in [*self._evaluators.items()]:
                if its_lane == lane:
                    collector.pool.kill()

        lanes.run(play, len(orders), kill)
        return trees.stack(scores)

    def snapshot(self) -> list[State]:
        """In place of the observers, each has what it takes to replay their episodes."""
        fetch = self._program.layout.fetch_state
        return [
            _with_observers(fetch(member.state), self._stored(index))
            for index, member in enumerate(self._members)
        ]

    def restore(self, states: Sequence[State]) -> list[Bool[np.ndarray, " observer"]]:
        cuts, failures = [], 0
        for index, (member, state) in enumerate(zip(self._members, states, strict=True)):
            member.state = member.group = member.trail = None  # Frees the storage first.
            member.stored, member.first_seeds = cast(Any, state.unfinished.observers), ()
            failed = self._replay(index, int(state.progress.updates), state.progress.stage)
            failures, sums = failures + failed.sum(), state.unfinished.sums
            cuts.append(failed & (sums.length > 0))
            sums = jax.tree.map(partial(_cleared, failed), sums)
            placed = self._place(state._replace(unfinished=Unfinished(None, sums)))
            member.state = trees.with_keys(placed, self._program.state_shapes)
        lacks_episodes = any(each.updates and each.stored is None for each in self._members)
        if failures:
            why = "the same seeds and actions did not give the same steps again"
            why = why if self._env.can_replay else "a vector environment's state cannot be saved"
            warn(
                f"{failures:,} of the environment's copies could not be restored: {why}. They "
                f"start afresh, which drops {np.sum(cuts):,} episodes that get no row in "
                "episodes.csv. run.json counts them in dropped_episodes."
            )
        elif lacks_episodes and not self._agent.plays_whole_episodes:
            say("The checkpoint holds no unfinished episodes, so each observer starts a new one.")
        return cuts

    def close(self) -> None:
        for collector in (*self._collectors, *self._evaluators.values()):
            collector.pool.close()
        self._lanes.close()

    def _score(
        self,
        lanes: Lanes,
        lane: int,
        policy: PolicyState,
        selection: Selection,
        seed: int,
        update: int,
        agent: Agent,
    ) -> Scores:
        """The workers and the compiled policy are kept for the next evaluation."""
        episodes = agent.config.evaluation.episodes
        with lanes.alone:
            if (agent, lane) not in self._evaluators:
                pool = evaluation_pool(agent, episodes, lanes.count)
                self._evaluators[agent, lane] = HostCollector(agent, pool)
            pool = (collector := self._evaluators[agent, lane]).pool
            if (key := (agent, selection)) not in self._evaluated:
                self._evaluated[key] = HostPolicy(agent, pool, selection, Purpose.EVALUATION)
        return collector.scores(self._evaluated[key].actor(policy, pool), seed, update, episodes)

    def _place(self, tree: Any) -> Any:
        return self._program.layout.place(tree)

    def _stored(self, index: int) -> Stored | None:
        member = self._members[index]
        if member.trail:
            return member.trail.stored(member.updates)
        if member.first_seeds and (anchors := member.pool.anchors_now(index)):
            pairs = zip(member.first_seeds, anchors, strict=True)
            member.stored = to_stored([Replay(*pair) for pair in pairs], None)
        return member.stored

    def _replay(self, index: int, update: int, stage: Any) -> Bool[np.ndarray, " observer"]:
        """Bring a member's environments to where they were. Gives those that could not be."""
        member, observers = self._members[index], self._agent.config.num_observers
        is_episodic = self._agent.plays_whole_episodes
        if not self._env.can_replay:
            return np.full(observers, update > 0 and not is_episodic)
        if member.stored is None or self._failure:
            return np.zeros(observers, bool)
        blank = None if is_episodic else blank_memory(self._agent, observers)
        if (found := from_stored(member.stored, observers, blank)) is None:
            member.stored = {}
            return np.ones(observers, bool)
        replays, memory = found
        unsaved = {name for replay in replays for name in unsaved_in(replay.anchor)}
        if lost := sorted(unsaved and unsaved & self._env.probe.lasting_collections()):
            warn(
                f"The environment's {' and '.join(lost)} outlasts episodes, and a checkpoint "
                "cannot hold it, so it starts afresh. If play depends on it, the run now differs "
                "from one never stopped."
            )
        seeds = episode_seeds(member.seed, Purpose.FIRST_EPISODES, update, observers)
        try:
            self._set_stage(index, stage)
            records, failed = member.pool.restore(index, replays, seeds, restarts=not is_episodic)
        except (TrainingError, Abandoned) as error:  # The run is saved as it was found.
            self._failure = error
            return np.zeros(observers, bool)
        for observer in np.flatnonzero(failed):
            replays[observer] = Replay(int(seeds[observer]))
        member.first_seeds = [replay.seed for replay in replays]
        if not is_episodic:
            member.group = ObserverGroup(index, records, memory, None)
            member.trail = Trail(replays, records.dtype["action"], update, memory)
            member.trail.mark(update, records, memory, member.pool.new_anchors(index))
        return failed

    def _set_stage(self, index: int, stage: Int[Array, " param"] | None) -> None:
        member = self._members[index]
        if stage is not None and (now := np.array(stage).tolist()) != member.stage:
            member.pool.set_stage(index, now)
            member.stage = now

    def _train(self, index: int, limits: Limits) -> ChunkResult:
        member, limits = self._members[index], self._place(limits)
        deadline = time.monotonic() + _LONGEST_CHUNK * self._lanes.count / len(self._members)
        result, going = self._run["begin"](member.state.progress, limits)
        updates = count(member.updates)
        while going and not self._failure:
            began = time.monotonic()
            try:
                played = self._play(index, next(updates))
            except (TrainingError, Abandoned) as error:
                self._failure = self._failure or error
                break
            self.simulator_seconds += (time.monotonic() - began) / self._lanes.count
            arguments = (member.state, result, member.hyperparameters, limits, played)
            member.state, result, going = self._run["update"](*arguments)
            going = np.asarray(going) and time.monotonic() < deadline
        return result

    def _play(self, index: int, update: int) -> tuple[PyTree[Any], Batch]:
        """The memory that an update's rollout began with, and the rollout."""
        member, restarts = self._members[index], not self._agent.plays_whole_episodes
        self._set_stage(index, member.state.progress.stage)
        if member.group is None or not restarts:
            seeds = episode_seeds(
                member.seed, Purpose.FIRST_EPISODES, update, member.pool.observers
            )
            member.group = member.collector.start(index, seeds, restarts, traced=True)
            if self._env.can_replay:
                member.first_seeds = member.first_seeds or seeds.tolist()
            if self._env.can_replay and restarts:
                replays, action = list(map(Replay, seeds.tolist())), member.group.records["action"]
                member.trail = Trail(replays, action.dtype, update, member.group.memory)
        group, trail, first_memory = member.group, member.trail, member.group.memory
        actor = self._policy.actor(member.state.for_acting(member.hyperparameters), member.pool)
        address, shapes = Address(member.seed, update), self._program.rollout_shapes
        rollout = member.collector.rollout(
            actor, group, address, shapes, trail.add if trail else None
        )
        if trail:
            trail.mark(update + 1, group.records, group.memory, member.pool.new_anchors(index))
        return first_memory, rollout


def _cleared(observers: Bool[np.ndarray, " observer"], rows: np.ndarray) -> np.ndarray:
    rows = np.array(rows)
    rows[observers] = 0
    return rows


def _with_observers(state: State, observers: Any) -> State:
    return state._replace(unfinished=state.unfinished._replace(observers=observers))

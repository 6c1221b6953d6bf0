"""Training on environments that live on the host: Python runs the loops that a chunk compiles."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxrl.config.schema import Config
from jaxrl.core.agent import Agent, Selection
from jaxrl.core.evaluation import Scores
from jaxrl.core.rollout import to_steps, until_done, zero_padding
from jaxrl.core.state import Hyperparameters, PolicyState, State, Unfinished
from jaxrl.core.step import Core, Recording
from jaxrl.drivers.chunk import (
    NO_LIMITS,
    Limits,
    Report,
    add_update,
    empty_report,
    keep_sound,
    may_go_on,
)
from jaxrl.drivers.driver import Executables, Play
from jaxrl.drivers.host.player import (
    ObserverGroup,
    Player,
    blank_memory,
    decide,
    episode_seeds,
    evaluation_pool,
    ticks_for_each_message,
)
from jaxrl.drivers.host.trail import Stored, Trail, from_stored, to_stored
from jaxrl.drivers.layout import Layout
from jaxrl.envs.host.anchors import unsaved_in
from jaxrl.envs.host.tracing import Replay
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.envs.spaces import View
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Purpose
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.messages import say, warn
from jaxrl.support.signals import Abandoned

_LONGEST_CHUNK = 0.25
"""Seconds after which a chunk starts no update, since a Python step may take any time."""
_BYTES_AT_ONCE = 2**22


class HostRollout(NamedTuple):
    """What the host knows of a rollout."""

    first_memory: PyTree[Array]
    view: View
    first: Bool[Array, "time observer"]
    dropout: UInt32[Array, "time observer 1"] | None
    action: Any
    reward: Float[Array, "time observer"]
    terminated: Bool[Array, "time observer"]
    done: Bool[Array, "time observer"]
    next_view: View
    info: dict[str, Any]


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
        def learn(state: State, numbers: Hyperparameters, played: HostRollout) -> Any:
            return core.learn(state, numbers, self._decide_again(state.for_acting(numbers), played))

        def begin(progress: Any, limits: Limits) -> tuple[Report, Array]:
            report = empty_report(result, progress.status, layout.members, 1)
            return report, may_go_on(progress, report, limits, len(result.ended), core.whole)

        def update(state: State, report: Report, numbers: Any, limits: Limits, played: Any) -> Any:
            after, result = learn(state, numbers, played)
            state = keep_sound(state, after)
            report = add_update(report, state.progress, result, True)
            going = may_go_on(state.progress, report, limits, len(result.ended), core.whole)
            return state, report, going

        numbers, played = agent.own_hyperparameters, self._rollout_shapes()
        self.rollout_shapes, limits = played, NO_LIMITS
        traced = {"start": trace(core.init, numbers)}
        self.state_shapes = state = trees.shapes_of(traced["start"].out_info)
        self.member_shapes = jax.eval_shape(trees.without_keys, state)
        result = jax.eval_shape(learn, state, trees.shapes_of(numbers), played)[1]
        traced["begin"] = trace(begin, state.progress, limits)
        given = (state, traced["begin"].out_info[0], numbers, limits, played)
        traced = {"update": trace(update, *given, donate_argnums=(0, 1))} | traced
        self.executables = Executables(traced, agent, layout)

    def driver(self, configs: Sequence[Config]) -> "HostDriver":
        return HostDriver(self, configs)

    def _rollout_shapes(self) -> HostRollout:
        agent, leading = self.agent, (self.agent.ticks, self.agent.config.num_observers)

        def column(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((*leading, *shape), dtype)

        views = agent.env.spaces.view_shapes(*leading)
        return HostRollout(
            trees.shapes_of(blank_memory(agent, leading[1])),
            views,
            column(bool),
            column(np.uint32, 1) if agent.has_dropout else None,
            agent.actions.drawn_shapes(*leading),
            column(np.float32),
            column(bool),
            column(bool),
            views,
            {name: column(np.float32) for name in self.recording.info},
        )

    def _decide_again(self, now: PolicyState, played: HostRollout) -> Batch:
        """Repeating the network's work here costs less than fetching it on every tick."""
        agent, actor = self.agent, self.agent.actor(now, "greedy")

        def repeat(memory: PyTree[Array], tick: tuple[View, Array, Any]) -> Any:
            inputs, decision = decide(agent, actor, memory, *tick[:2], None, tick[2])
            return decision.memory, (inputs.replace(observation=None), decision)

        ticks = (played.view, played.first, played.dropout)
        inputs, decisions = jax.lax.scan(repeat, played.first_memory, ticks)[1]
        steps = to_steps(
            inputs,
            decisions,
            observation=played.view.observation,  # The scan would have copied it.
            action=played.action,
            reward=played.reward,
            terminated=played.terminated,
            truncated=played.done & ~played.terminated,
            next=agent.inputs(played.next_view, decisions.memory),
            info=played.info,
        )
        if agent.plays_whole_episodes:
            return zero_padding(steps.replace(valid=until_done(steps)))
        return steps


@dataclass
class _MemberState:
    seed: int
    numbers: Hyperparameters
    state: Any = None
    group: ObserverGroup | None = None
    before: Any = None
    """On the host and without its buffer: the state that the latest chunk began from."""
    trail: Trail | None = None
    """None while no episode goes on from one update to the next."""
    first_seeds: Sequence[int] = ()
    stored: Stored | None = None
    """Without a trail, the latest that is known of its environments."""

    @property
    def updates(self) -> int:
        return int(np.array(self.state.progress.updates))


class HostDriver:
    """Members train in turn, each with its own observers in the same workers."""

    runs_ahead = False

    def __init__(self, program: HostProgram, configs: Sequence[Config]) -> None:
        self._program, self._run, self._agent = program, program.executables, program.agent
        assert isinstance(program.agent.env, HostEnvironment)
        self._env = program.agent.env
        self._members = [
            _MemberState(config.seed, self._place(self._agent.hyperparameters(config)))
            for config in configs
        ]
        self._failure: TrainingError | Abandoned | None = None
        agent, info = self._agent, program.recording.info
        self._pool: Any = self._env.pool(
            agent.config.num_observers, info, ticks_for_each_message(agent), len(configs)
        )
        self._player = Player(agent, self._pool, "sampled", Purpose.TRAINING)
        self._evaluation_pools: dict[Agent, Any] = {}
        self._evaluators: dict[tuple[Agent, Selection], Player] = {}

    def start(self) -> None:
        for member in self._members:
            member.state = self._run["start"](member.numbers)

    def chunk(self, limits: Limits) -> list[Report]:
        """Updates that came before a failure are reported, and the next call raises it."""
        if self._failure:
            raise self._failure
        for member in self._members:
            member.before = self._program.layout.fetch_state(member.state.with_buffer(None))
            if member.trail:
                member.trail.forget_before(member.updates)
        reports = [self._train(*each) for each in enumerate(trees.unstack(limits))]
        return trees.take(jax.device_get(reports), None)

    def go_back(self, updates: Sequence[int]) -> None:
        for member in self._members:
            like = self._program.state_shapes.with_buffer(None)
            member.state = trees.with_keys(self._place(member.before), like)

    def evaluate(self, orders: Int[np.ndarray, " member"], peak: bool = False) -> Scores:
        if self._failure:
            raise self._failure
        agent = self._agent
        episodes, info = agent.config.evaluation.episodes, agent.config.logging.info

        def play(member: _MemberState, order: int) -> Scores:
            if order == Play.NOT:
                return Scores.zeros(episodes, info, agent.scenarios)
            selection: Selection = "sampled" if order == Play.SAMPLED else "greedy"
            policy = member.state.peak.policy if peak else member.state.snapshot()
            now = PolicyState(policy.params, policy.normalizers, policy.steps, member.numbers)
            given = (now, member.seed, int(np.array(policy.updates)), episodes)
            others = {
                name: self._evaluator(other, selection).evaluate(*given)
                for name, other in agent.scenarios.items()
            }
            return self._evaluator(agent, selection).evaluate(*given)._replace(scenarios=others)

        return trees.stack(list(map(play, self._members, orders)))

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
            member.state = member.group = member.trail = None  # Frees the buffer first.
            member.stored, member.first_seeds = cast(Any, state.unfinished.observers), ()
            failed = self._replay(index, int(state.progress.updates))
            failures, sums = failures + failed.sum(), state.unfinished.sums
            cuts.append(failed & (sums.length > 0))
            sums = jax.tree.map(lambda x, failed=failed: np.where(failed, x.dtype.type(0), x), sums)
            placed = self._place(state._replace(unfinished=Unfinished(None, sums)))
            member.state = trees.with_keys(placed, self._program.state_shapes)
        if failures:
            warn(
                f"{failures:,} of the environment's copies could not be restored: the same seeds "
                "and actions did not give the same steps again. They start afresh, which drops "
                f"{np.sum(cuts):,} episodes that get no row in episodes.csv. run.json counts them "
                "in dropped_episodes."
            )
        is_bare = any(each.updates and each.stored is None for each in self._members)
        if is_bare and not self._agent.plays_whole_episodes:
            say("The checkpoint holds no unfinished episodes, so each observer starts a new one.")
        return cuts

    def close(self) -> None:
        for pool in (self._pool, *self._evaluation_pools.values()):
            pool.close()

    def _evaluator(self, agent: Agent, selection: Selection) -> Player:
        if agent not in self._evaluation_pools:
            self._evaluation_pools[agent] = evaluation_pool(agent, agent.config.evaluation.episodes)
        if (agent, selection) not in self._evaluators:
            pool = self._evaluation_pools[agent]
            self._evaluators[agent, selection] = Player(agent, pool, selection, Purpose.EVALUATION)
        return self._evaluators[agent, selection]

    def _place(self, tree: Any) -> Any:
        return self._program.layout.place(tree)

    def _stored(self, index: int) -> Stored | None:
        member = self._members[index]
        if member.trail:
            return member.trail.stored(member.updates)
        if member.first_seeds and (anchors := self._pool.anchors_now(index)):
            pairs = zip(member.first_seeds, anchors, strict=True)
            member.stored = to_stored([Replay(*pair) for pair in pairs], None)
        return member.stored

    def _replay(self, index: int, update: int) -> Bool[np.ndarray, " observer"]:
        """Bring a member's environments to where they were. Gives those that could not be."""
        member, observers = self._members[index], self._pool.observers
        if member.stored is None or self._failure:
            return np.zeros(observers, bool)
        whole = self._agent.plays_whole_episodes
        blank = None if whole else blank_memory(self._agent, observers)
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
            records, failed = self._pool.restore(index, replays, seeds, restarts=not whole)
        except (TrainingError, Abandoned) as error:  # The run is saved as it was found.
            self._failure = error
            return np.zeros(observers, bool)
        for observer in np.flatnonzero(failed):
            replays[observer] = Replay(int(seeds[observer]))
        member.first_seeds = [replay.seed for replay in replays]
        if not whole:
            member.group = ObserverGroup(index, records, memory, None)
            member.trail = Trail(replays, records.dtype["action"], update, memory)
            member.trail.mark(update, records, memory, self._pool.new_anchors(index))
        return failed

    def _train(self, index: int, limits: Limits) -> Report:
        member, limits = self._members[index], self._place(limits)
        deadline = time.monotonic() + _LONGEST_CHUNK / len(self._members)
        report, going = self._run["begin"](member.state.progress, limits)
        updates = count(member.updates)
        while going and not self._failure:
            try:
                played = self._play(index, next(updates))
            except (TrainingError, Abandoned) as error:
                self._failure = error
                break
            given = (member.state, report, member.numbers, limits, played)
            member.state, report, going = self._run["update"](*given)
            going = np.asarray(going) and time.monotonic() < deadline
        return report

    def _play(self, index: int, update: int) -> HostRollout:
        agent, member = self._agent, self._members[index]
        whole = agent.plays_whole_episodes
        if whole or member.group is None:
            seeds = episode_seeds(member.seed, Purpose.FIRST_EPISODES, update, self._pool.observers)
            member.group = self._player.start(index, seeds, restarts=not whole)
            member.first_seeds = member.first_seeds or seeds.tolist()
            if not whole:
                replays, action = list(map(Replay, seeds.tolist())), member.group.records["action"]
                member.trail = Trail(replays, action.dtype, update, member.group.memory)
        first_memory, before = member.group.memory, member.group.records
        shapes, rollout = self._program.rollout_shapes, None
        now = member.state.for_acting(member.numbers)
        ticks = self._player.play(now, member.group, agent.ticks, member.seed, update)
        # Several ticks are written at a time, which is quicker, but no more than a few images.
        batch, start = max(_BYTES_AT_ONCE // before.nbytes, 1), 0
        while some := list(islice(ticks, batch)):
            actions, dropouts, records = zip(*some, strict=True)
            rows = _stacked((before, *records))
            after = rows[1:]
            if member.trail:
                member.trail.add(after)
            played = HostRollout(
                None,
                self._env.view(rows["now"][:-1]),
                rows["done"][:-1],
                _stacked(dropouts) if agent.has_dropout else None,
                _stacked(actions),
                after["reward"],
                after["terminated"],
                after["done"],
                self._env.view(after["next"]),
                {name: after["info"][name] for name in self._program.recording.info},
            )
            if len(some) == agent.ticks:
                rollout = played
                continue
            rollout = rollout or jax.tree.map(_aligned_zeros, shapes)
            for column, part in zip(*map(jax.tree.leaves, (rollout[1:], played)), strict=True):
                column[start : start + len(some)] = part
            before, start = records[-1], start + len(some)
        assert rollout is not None
        if member.trail:
            anchors = self._pool.new_anchors(index)
            member.trail.mark(update + 1, member.group.records, member.group.memory, anchors)
        return rollout._replace(first_memory=first_memory)


def _with_observers(state: State, observers: Any) -> State:
    return state._replace(unfinished=state.unfinished._replace(observers=observers))


def _stacked(rows: Sequence[np.ndarray]) -> Any:
    """Joining bytes is much faster than `np.stack` on records."""
    joined = b"".join([row.tobytes() for row in rows])
    return np.frombuffer(joined, rows[0].dtype).reshape(len(rows), *rows[0].shape)


def _aligned_zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """On a CPU, JAX uses a large array in place if it starts on a multiple of 64 bytes."""
    size = like.size * like.dtype.itemsize
    if size < _BYTES_AT_ONCE:
        return np.zeros(like.shape, like.dtype)
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(like.dtype).reshape(like.shape)

"""Training on environments that live on the host: Python runs the loops that a chunk compiles."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxrl import trees
from jaxrl.config.schema import Config
from jaxrl.engine.agent import Manner
from jaxrl.engine.chunk import Orders, Report
from jaxrl.engine.evaluation import Scores, no_scores
from jaxrl.engine.host_acting import Stance, ticks_for_each_message
from jaxrl.engine.host_play import Player, Seats, episode_seeds
from jaxrl.engine.host_program import HostProgram, Played, stance_of
from jaxrl.engine.runner import Runner
from jaxrl.engine.state import Settings, State, Status
from jaxrl.envs.host import HostEnvironment
from jaxrl.errors import TrainingError
from jaxrl.streams import Purpose

_LONGEST_CHUNK = 0.25
"""Seconds after which a chunk starts no update, since a Python step may take any time."""


@dataclass
class _Trainee:
    seed: int
    settings: Settings
    state: Any = None
    share_done: Any = None
    seats: Seats | None = None

    @property
    def stance(self) -> Stance:
        return stance_of(self.state, self.settings, self.share_done)

    @property
    def updates(self) -> int:
        return int(jax.device_get(self.state.progress.updates))


class HostRunner(Runner):
    """Members train in turn, each with its own observers in the same workers."""

    program: HostProgram
    runs_ahead = False
    """`chunk` returns when its work is done, so there is nothing to overlap."""

    def __init__(self, program: HostProgram, configs: Sequence[Config]) -> None:
        self.program, self.layout = program, program.layout
        assert isinstance(program.agent.env, HostEnvironment)
        self._env = program.agent.env
        settings = program.agent.settings(configs)
        self._members = [
            _Trainee(config.seed, self._place(trees.take(settings, index)))
            for index, config in enumerate(configs)
        ]
        self._failure: TrainingError | None = None
        stretch = ticks_for_each_message(program.agent)
        self._pool = self._env.pool(self.layout.observers_here, program.wanted.info, stretch)

    def start(self) -> None:
        self._player = self._player_for("", "sampled")
        for member in self._members:
            self._take_up(member, self.program.run("start", member.settings))

    def chunk(self, orders: Orders) -> Report:
        """Updates that came before a failure are reported, and the next call raises it."""
        if self._failure:
            raise self._failure
        reports = [self._train(i, trees.take(orders, i)) for i in range(len(self._members))]
        return _stack(reports) if reports[1:] else trees.take(jax.device_get(reports[0]), None)

    def evaluate(self, due: Bool[np.ndarray, " member"]) -> Scores:
        if self._failure:
            raise self._failure
        episodes, player = self.program.agent.config.evaluation.episodes, self._evaluator
        nothing = no_scores(episodes, self.program.agent.config.logging.info)
        return _stack(
            [
                player.evaluate(member.stance, member.seed, member.updates, episodes)
                if wanted
                else nothing
                for member, wanted in zip(self._members, due, strict=True)
            ]
        )

    def snapshot(self) -> State:
        """Python environments cannot be saved, so neither are their episodes' running sums."""
        state = _stack([member.state for member in self._members])
        return state._replace(unfinished=jax.tree.map(np.zeros_like, state.unfinished))

    def restore(self, state: State) -> None:
        state = state._replace(unfinished=jax.tree.map(np.zeros_like, state.unfinished))
        for index, member in enumerate(self._members):
            self._take_up(member, self._place(trees.take(state, index)))

    def close(self) -> None:
        self._pool.close()

    @cached_property
    def _evaluator(self) -> Player:
        return self._player_for("evaluation_", self.program.agent.evaluation_manner)

    def _player_for(self, prefix: str, manner: Manner) -> Player:
        act, draw = (self.program.compiled(prefix + name) for name in ("act", "draw"))
        return Player(self.program.agent, manner, self._pool, act, draw)

    def _place(self, tree: Any) -> Any:
        return jax.device_put(tree, self.layout.everywhere, may_alias=False)

    def _take_up(self, member: _Trainee, state: State) -> None:
        member.state, member.seats = state, None
        member.share_done = self.program.run("share_done", member.settings, state.progress)

    def _train(self, index: int, orders: Orders) -> Report:
        member, taken = self._members[index], 0
        deadline = time.monotonic() + _LONGEST_CHUNK / len(self._members)
        report = self.program.run("report", member.state.progress.status)
        room = len(report.episode_update) - self.program.episodes_in_update
        began = _to_int(member.state.progress.steps)
        allowed = min(int(orders.steps), _to_int(orders.pause_at) - began)
        for _ in range(len(report.steps)):
            # Copies, since on a CPU a view would keep the arrays from being donated.
            status, ended = int(np.array(report.status)), np.array(report.episode_count).max()
            if self._failure or status != Status.RUNNING or taken >= allowed or ended > room:
                break
            try:
                played = self._play(index)
            except TrainingError as error:
                self._failure = error
                break
            member.state, report, member.share_done = self.program.run(
                "update", member.state, report, member.settings, played
            )
            taken = _to_int(member.state.progress.steps) - began
            if time.monotonic() > deadline:
                break
        return report

    def _play(self, index: int) -> Played:
        agent, member = self.program.agent, self._members[index]
        update, whole = member.updates, agent.plays_whole_episodes
        if whole or member.seats is None:
            seeds = episode_seeds(member.seed, Purpose.FIRST_EPISODES, update, self._pool.observers)
            member.seats = self._player.seat(index, seeds, restarts=not whole)
        first_memory, first = member.seats.memory, member.seats.records
        moves, alive = [], np.ones(len(first), bool)
        playing = self._player.moves(member.stance, member.seats, agent.ticks, member.seed, update)
        for move in playing:
            moves.append(move)
            if whole:
                alive &= ~move.records["done"]
                if not alive.any():
                    break
        actions, dropouts, records = zip(*moves, strict=True)
        rows = _padded((first, *records), agent.ticks + 1)
        before, after = rows[:-1], rows[1:]
        return Played(
            first_memory,
            self._env.percept(before["now"]),
            before["done"] if agent.network.recurrent else None,
            _padded(dropouts, agent.ticks) if agent.network.has_dropout else None,
            _padded(actions, agent.ticks),
            after["reward"],
            after["terminated"],
            after["done"],
            self._env.percept(after["next"]),
            {name: after["info"][name] for name in self.program.wanted.info},
        )


def _padded(rows: Sequence[np.ndarray], length: int) -> Any:
    """Stack rows, then zeros. Joining bytes is much faster than `np.stack` on records."""
    padding = bytes(rows[0].nbytes * (length - len(rows)))
    joined = b"".join([*(row.tobytes() for row in rows), padding])
    return np.frombuffer(joined, rows[0].dtype).reshape(length, *rows[0].shape)


def _stack(members: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(members))


def _to_int(words: Any) -> int:
    high, low = np.array(words).tolist()
    return high << 32 | low

"""What a run's callbacks are given, and calling them in order after each chunk."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxrl.envs.info import by_agent, own_entries, sum_columns
from jaxrl.numerics import trees
from jaxrl.numerics.histograms import Distribution
from jaxrl.training.journal import ChunkLog
from jaxrl.training.plan import Callback, Callbacks

_OUR_METRICS = {
    *("step", "update", "time", "speed/steps_per_second"),
    *("episode/count", "episode/kept", "episode/length_mean", "episode/running_reward"),
    *(f"episode/return_{statistic}" for statistic in ("mean", "min", "max", "std")),
    *("eval/return_mean", "eval/return_std", "eval/length_mean", "eval/cut_episodes"),
    *("eval/greedy_return_mean", "episode/blow_ups", "eval/blow_ups"),
    *("eval/win_rate", "eval/draw_rate", "eval/loss_rate"),
}

Columns = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Step:
    """One real transition. In a batch or a trajectory, each field has a leading axis of steps."""

    observer: Any
    episode: Any
    index: Any
    """Within the episode, from 0."""
    observation: Any
    action: Any
    """As the environment got it, clipped to its bounds."""
    reward: Any
    next_observation: Any
    """At an episode's end, its final observation."""
    terminated: Any
    truncated: Any
    log_prob: Any
    """Of the action as it was drawn, before clipping."""
    info: dict[str, Any]
    rewards: dict[str, Any] = field(default_factory=dict)
    """With several agents, each one's own. `reward` is then their mean, and the observations, the
    action and `log_prob` are dicts by agent too."""
    acts: dict[str, Any] = field(default_factory=dict)
    """With several agents, whether each one's action counted."""


@dataclass(frozen=True, slots=True)
class Episode:
    """A row of `episodes.csv`. In a batch, each field has a leading axis of episodes."""

    step: Any
    update: Any
    observer: Any
    episode: Any
    total_reward: Any
    length: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]
    """Of the last step."""
    info_sum: dict[str, Any]
    """The sums that `logging.info_sum` names."""
    returns: dict[str, Any] = field(default_factory=dict)
    """With several agents, each one's own. `total_reward` is then their mean."""
    trajectory: Any = None
    """With `with_trajectory`: the episode's steps as one `Step`; in a batch, a list of those."""


_STEP_FIELDS = [each.name for each in fields(Step)]


class Delivery:
    """Calls one run's callbacks. It keeps the steps of episodes that go on into the next chunk."""

    def __init__(
        self,
        callbacks: Callbacks,
        episodes: Int[np.ndarray, " observer"],
        lengths: Int[np.ndarray, " observer"],
    ) -> None:
        """Each observer has finished `episodes`, and is `lengths` steps into the next."""
        self._callbacks = callbacks
        self._episodes, self._lengths = episodes.astype(np.int64), lengths.astype(np.int64)
        self._unfinished: dict[int, list[Columns]] = defaultdict(list)

    def restart(self, observers: Bool[np.ndarray, " observer"]) -> None:
        self._lengths[observers] = 0

    def deliver(self, log: ChunkLog, extras: dict[int, list[dict[str, Any]]]) -> None:
        """Fill `extras` with what the callbacks return. Whatever they raise passes through."""
        taken = _OUR_METRICS | {f"train/{name}" for name in log.metric_names}
        for phase in ("episode", "eval"):
            taken |= {f"{phase}/info/{name}_mean" for name in log.episode_info}
            taken |= {f"{phase}/{name}_mean" for name in sum_columns(log.episode_sums)}
        taken |= log.curriculum.keys()
        for update in range(len(log.steps)):

            def call(callback: Callback, argument: Any, update: int = update) -> None:
                if (metrics := callback.function(argument)) is not None:
                    extras.setdefault(update, []).append(_checked(metrics, taken))

            self._deliver_update(log, update, call)

    def _deliver_update(
        self, log: ChunkLog, update: int, call: Callable[[Callback, Any], None]
    ) -> None:
        # Indexing copies, where a slice would let a callback change what is yet to be logged.
        rows = np.arange(*log.episode_edges[update : update + 2])
        info = {"info": own_entries(log.episode_info), "info_sum": own_entries(log.episode_sums)}
        info["returns"] = by_agent(log.episode_sums)
        episodes: Columns = trees.take(log.episodes | info, rows)
        episodes["total_reward"] = episodes.pop("return")
        count = len(episodes["step"])
        steps, trajectories = None, [None] * count
        if log.transitions is not None:
            steps = self._real_steps(trees.take(log.transitions, update))
            if self._callbacks.want_trajectories:
                trajectories = self._trajectories(steps)

        on_step, on_episode = self._callbacks.on_step, self._callbacks.on_episode
        for callback in on_step:
            if callback.takes_batches and steps is not None:
                call(callback, Step(**steps))
        each_step = [callback for callback in on_step if not callback.takes_batches]
        each_episode = [callback for callback in on_episode if not callback.takes_batches]
        ended = zip(_rows(episodes, Episode) if each_episode else (), trajectories, strict=False)

        def announce(episode: Episode, trajectory: Any) -> None:
            for callback in each_episode:
                wanted = callback.wants_trajectory
                call(callback, replace(episode, trajectory=trajectory) if wanted else episode)

        # Steps are in order of tick and then observer, which is the episodes' order too.
        for step in _rows(steps, Step) if steps is not None and each_step else ():
            for callback in each_step:
                call(callback, step)
            if each_episode and (step.terminated or step.truncated):
                announce(*next(ended))
        for episode, trajectory in ended:
            announce(episode, trajectory)
        for callback in on_episode:
            if callback.takes_batches and count:
                wanted = trajectories if callback.wants_trajectory else None
                call(callback, Episode(**episodes, trajectory=wanted))

    def _real_steps(self, transitions: Columns) -> Columns:
        done, valid = transitions["terminated"] | transitions["truncated"], transitions["valid"]
        observers, taken = done.shape[1], valid.cumsum(axis=0)
        # How many of this rollout's steps came before each episode. Negative if it began earlier.
        starts = np.vstack([-self._lengths, np.where(done, taken, -self._lengths)])
        starts = np.maximum.accumulate(starts)
        grid = transitions | {
            "observer": np.broadcast_to(np.arange(observers), done.shape),
            "episode": self._episodes + done.cumsum(axis=0) - done,
            "index": taken - 1 - starts[:-1],
        }
        self._episodes = self._episodes + done.sum(axis=0)
        self._lengths = taken[-1] - starts[-1]
        real = np.flatnonzero(valid)
        flat = trees.merge_leading_axes({name: grid[name] for name in _STEP_FIELDS})
        return jax.tree.map(lambda column: column.take(real, axis=0), flat)

    def _trajectories(self, steps: Columns) -> list[Any]:
        """One for each episode that these steps end, in order."""
        done = steps["terminated"] | steps["truncated"]
        by_observer = np.argsort(steps["observer"], kind="stable")
        observers = steps["observer"][by_observer]
        is_cut = done[by_observer][:-1] | (observers[1:] != observers[:-1])
        finished = {}
        for rows in np.split(by_observer, np.flatnonzero(is_cut) + 1):
            observer = int(steps["observer"][rows[0]])
            self._unfinished[observer].append(trees.take(steps, rows))
            if done[rows[-1]]:
                whole, *more = self._unfinished.pop(observer)
                if more:
                    whole = jax.tree.map(lambda *parts: np.concatenate(parts), whole, *more)
                finished[rows[-1]] = Step(**whole)
        return [finished[row] for row in sorted(finished)]


def _rows(columns: Columns, kind: type) -> Iterator[Any]:
    names = [each.name for each in fields(kind) if each.name in columns]
    count = len(columns["observer"])
    return map(kind, *(_split(columns[name], count) for name in names))


def _split(column: Any, count: int) -> Any:
    """Each row of a pytree of arrays, with single numbers as Python's own."""
    if isinstance(column, np.ndarray):
        return column.tolist() if column.ndim == 1 else column
    leaves, structure = jax.tree.flatten(column)
    rows = zip(*(_split(leaf, count) for leaf in leaves), strict=True) if leaves else [()] * count
    return (jax.tree.unflatten(structure, row) for row in rows)


def _checked(metrics: Any, taken: set[str]) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"A callback must return a dict of metrics or None, not {metrics!r}.")
    checked: dict[str, Any] = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"A callback's metric must be named by a string, not {name!r}.")
        is_spread = isinstance(value, Distribution)
        if name in taken or (is_spread and name == "episode/return"):
            raise ValueError(f"A callback cannot name a metric {name!r}, which jaxrl logs itself.")
        try:
            checked[name] = np.array(value.values, float).ravel() if is_spread else float(value)
        except (TypeError, ValueError):
            raise TypeError(
                f"A callback's metric {name!r} is not a number: {value!r:.80}. To log how several "
                "are spread, wrap them in jaxrl.histogram."
            ) from None
    return checked

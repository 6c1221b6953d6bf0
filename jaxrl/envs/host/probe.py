"""Comparing an environment's copies, and deciding from that where they must run.

Each verdict needs a replay that comes out the same, so an environment that never repeats itself
is given the benefit of the doubt. What it raises is left for training to report.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.host.objects import Path, layers, settings_of, shared_by_resets
from jaxrl.envs.host.pool import Pool
from jaxrl.envs.host.randomness import generator_states
from jaxrl.envs.host.replay import Anchors
from jaxrl.envs.host.stepping import Copies, OneInstance, Recipe, refuse_one_instance
from jaxrl.support.errors import InputError

_FEWEST_STEPS = 3
_MOST_BYTES = 2**24
"""The most that one play's records may take."""

Action = list[np.ndarray]
RandomAction = Callable[[np.random.Generator, np.ndarray], Action]
"""From a generator and one observer's records."""


class Effort(NamedTuple):
    """Each play ends at whichever comes first."""

    steps: int
    seconds: float


SHORT, LONG = Effort(300, 0.03), Effort(5000, 2.0)


class _Play(NamedTuple):
    records: list[np.ndarray]
    actions: list[Action]
    generators: list[str]
    """The final states of the generators that its steps drew from."""


class Probe:
    def __init__(self, recipe: Recipe, random_action: RandomAction, effort: Effort = SHORT) -> None:
        self._recipe, self._random_action, self._effort = recipe, random_action, effort
        self._lost: list[str | None] = []

    @cached_property
    def shares_state(self) -> bool:
        """Whether two copies in one process disturb each other."""
        if self._first is None:
            return False
        try:
            with self._copy() as ours, self._copy() as other:
                refuse_one_instance([*ours.envs, *other.envs])
                ticks = zip(self._ticks(ours, 0), self._ticks(other, 1), strict=False)
                records = [next(ticks)[0][0] for _ in self._first.records]
        except OneInstance:
            raise
        except Exception:
            return self._repeats and self._second is not None
        return not are_alike(records, self._first.records) and self._repeats

    @cached_property
    def shared_by_resets(self) -> list[str]:
        """An episode's state that all copies share, even if random play never touches it."""
        with contextlib.suppress(Exception), self._copy() as group:
            group.start([0], restarts=True)
            return shared_by_resets(group.envs[0])
        return []

    def lost_in_worker(self, meanwhile: Callable[[], Any] = tuple) -> str | None:
        """What differs there, as it does when this process has changed a module or a class.

        Starting a worker takes long enough for other work to be done `meanwhile`.
        """
        if not self._lost:
            self._lost.append(self._compare_with_worker(meanwhile))
        return self._lost[0]

    def _compare_with_worker(self, meanwhile: Callable[[], Any]) -> str | None:
        if self._first is None:
            return None
        with contextlib.suppress(Exception), self._worker() as pool:
            ours = self._settings()
            meanwhile()
            records = [pool.start(0, np.zeros(1, int), restarts=True)]
            theirs = pool.settings(0)
            if changed := _differing(ours, theirs):
                # Unless it also differs between copies here or there, as a process's id does.
                with self._worker() as other:
                    other.start(0, np.zeros(1, int), restarts=True)
                    changed -= _differing(theirs, other.settings(0))
                changed -= _differing(ours, self._settings())
            if changed:
                path = min(changed, key=lambda path: (len(path), repr(path)))
                return next((x for _, x in path[::-1] if isinstance(x, str)), "state")
            records += [pool.step(0, action) for action in self._first.actions]
            return "play" if not are_alike(records, self._first.records) and self._repeats else None
        return None

    @cached_property
    def are_twins(self) -> bool:
        """Whether its episodes vary, and yet copies with different seeds play the same."""
        first, second = self._first, self._second
        if first is None or second is None or not are_alike(first.records, second.records):
            return False
        return bool(first.generators and first.generators == second.generators) or self.carries

    @cached_property
    def carries(self) -> bool:
        """Whether an episode depends on those before it, as on a level or a place in data."""
        return self._replays == [True, False]

    def lasting_collections(self) -> set[str]:
        """The arrays and containers that playing changes, and that a reset does not put back."""
        with contextlib.suppress(Exception), self._copy() as group:
            group.start([0], restarts=True)
            before = (anchors := Anchors(group.envs[0])).digests()
            self._play(group, 1, None)
            group.start([0], restarts=True)
            return {name for name, now in anchors.digests().items() if now != before.get(name)}
        return set()

    def own_limit(self) -> int | None:
        """The step at which the environment's own code truncates, if that is before our limit."""
        lengths, deadline = set(), time.monotonic() + 8 * self._effort.seconds
        with contextlib.suppress(Exception), self._copy() as group:
            for seed in (0, 1):
                for length, (records, _) in enumerate(self._ticks(group, seed, restarts=False)):
                    if length and records["done"][0]:
                        break
                    if time.monotonic() > deadline:
                        return None
                limits = (x for x in layers(group.envs[0]) if isinstance(x, TimeLimit))
                is_ours = any(x._elapsed_steps == x._max_episode_steps for x in limits)
                if is_ours or records["terminated"][0]:
                    return None
                lengths.add(length)
            return length if len(lengths) == 1 else None
        return None

    @cached_property
    def _first(self) -> _Play | None:
        return self._alone(0, None)

    @cached_property
    def _second(self) -> _Play | None:
        return self._first and self._alone(1, len(self._first.actions))

    @cached_property
    def _replays(self) -> list[bool]:
        """Whether a new copy repeats the first play, and whether it then does so once more."""
        verdicts = []
        if first := self._first:
            with contextlib.suppress(Exception), self._copy() as group:
                for _ in range(2):
                    again = self._play(group, 0, len(first.actions))
                    verdicts.append(are_alike(again.records, first.records))
        return verdicts

    @property
    def _repeats(self) -> bool:
        return self._replays[:1] == [True]

    def _alone(self, seed: int, steps: int | None) -> _Play | None:
        with contextlib.suppress(Exception), self._copy() as group:
            return self._play(group, seed, steps)
        return None

    def _copy(self) -> closing[Copies]:
        return closing(Copies(self._recipe, 1))

    def _worker(self) -> closing[Pool]:
        return closing(Pool(self._recipe, 1, workers=1))

    def _settings(self) -> dict[Path, str]:
        """The settings of a new copy, without those that playing changes."""
        with self._copy() as group:
            group.start([0], restarts=True)
            before = settings_of(group.envs[0])
            self._play(group, 0, _FEWEST_STEPS)
            group.start([0], restarts=True)
            after = settings_of(group.envs[0])
        return {path: value for path, value in before.items() if after.get(path) == value}

    def _play(self, group: Copies, seed: int, steps: int | None) -> _Play:
        """With no number of `steps`, as many as the effort allows."""
        ticks = self._ticks(group, seed)
        play, before = _Play([next(ticks)[0]], [], []), _states(group)
        most = steps or min(self._effort.steps, _MOST_BYTES // self._recipe.record.itemsize)
        deadline = np.inf if steps else time.monotonic() + self._effort.seconds
        drawn: set[int] = set()
        for count, (records, action) in enumerate(ticks, 1):
            play.records.append(records)
            play.actions.append(action)
            if count <= _FEWEST_STEPS and not any(each["done"][0] for each in play.records[1:]):
                drawn = {i for i, state in enumerate(_states(group)) if state != before[i]}
            if count >= _FEWEST_STEPS and (count >= most or time.monotonic() > deadline):
                break
        return play._replace(generators=[x for i, x in enumerate(_states(group)) if i in drawn])

    def _ticks(
        self, group: Copies, seed: int, restarts: bool = True
    ) -> Iterator[tuple[Any, Action]]:
        """The records after the reset and after each step. Like records lead to like actions."""
        generator = np.random.default_rng(0)
        action: Action = []
        group.records.view(np.uint8)[:] = 0  # A reset leaves the last step's columns as they are.
        raw = group.start([seed], restarts)
        while True:
            yield (records := np.frombuffer(raw, group.records.dtype)), action
            raw = group.step(action := self._random_action(generator, records))


def _differing(ours: dict[Path, str], theirs: dict[Path, str]) -> set[Path]:
    return {path for path in ours.keys() & theirs.keys() if ours[path] != theirs[path]}


def _states(group: Copies) -> list[str]:
    return list(map(repr, generator_states(group.envs[0])))


def are_alike(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Up to rounding, which may differ between processes."""

    def close(ours: np.ndarray, theirs: np.ndarray) -> bool:
        if ours.dtype.names is not None:
            return all(close(ours[name], theirs[name]) for name in ours.dtype.names)
        if ours.dtype.kind != "f":
            return np.array_equal(ours, theirs)
        return np.allclose(ours, theirs, rtol=1e-4, atol=1e-7, equal_nan=True)

    joined = (b"".join(each.tobytes() for each in records) for records in (first, second))
    return close(*(np.frombuffer(each, first[0].dtype) for each in joined))


SHARES_STATE = "Copies of the environment that are in one process disturb each other."
LOST_IN_WORKER = (
    "The environment's {} is not the same in a worker process, as happens if this one has changed "
    "its module or its class. Make such a change in the function or constructor that makes it."
)
TWINS = (
    "The environment's chance, or its order of episodes, does not follow its seed, so all "
    "observers play the same. Draw from self.np_random, after super().reset(seed=seed)."
)


class Placement(NamedTuple):
    workers: int | None
    """None if any number will do."""
    is_exclusive: bool = False
    """Each copy needs a process to itself."""
    warning: str | None = None


def place(probe: Probe, asked: int | None, observers: int, groups: int) -> Placement:
    """For `groups` sets of `observers` copies. `asked` is `env.workers`."""
    is_alone = groups == 1 and (asked or 0) >= observers
    may_meet = not is_alone and observers * groups > 1

    def meanwhile() -> object:
        return may_meet and (probe.shares_state, probe.shared_by_resets), probe.carries

    lost = asked != 0 and probe.lost_in_worker(meanwhile)
    is_exclusive = may_meet and probe.shares_state
    names = probe.shared_by_resets if may_meet else []
    if is_exclusive and asked is not None and asked < observers:
        raise InputError(f"env.workers: {SHARES_STATE} Leave it out, and each gets a process.")
    if lost:
        problem = LOST_IN_WORKER.format(lost)
        if is_exclusive or names:
            raise InputError(f"{problem} Its copies share state, so each needs a worker.")
        if asked is not None:
            raise InputError(f"env.workers: {problem} Or set env.workers to 0.")
        return Placement(0, warning=f"{problem} For now, it is stepped in this process.")
    if names and not is_exclusive:
        # It may be only a log, so the user's own choice of workers stands.
        shared = f"The environment's reset clears {names[0]}, which all copies in a process share."
        if asked is None:
            return Placement(observers, True, f"{shared} So each gets a process of its own.")
        return Placement(asked, warning=f"{shared} If play reads it, leave env.workers out.")
    if not is_exclusive:
        return Placement(asked)
    warning = f"{SHARES_STATE} So each gets a process of its own." if asked is None else None
    return Placement(observers, True, warning)


def refuse_ignored_limit(probe: Probe, config: EnvConfig) -> None:
    is_asked = config.params.get("max_episode_steps") not in (None, -1)
    if not (is_asked or config.time_limit) or not (own := probe.own_limit()):
        return
    reason = f"the environment's own code truncates its episodes after {own:,} steps"
    if is_asked:
        raise InputError(f"env.params.max_episode_steps has no effect: {reason}.")
    raise InputError(f"env.time_limit has no effect: {reason}. Set it to that, or to less.")

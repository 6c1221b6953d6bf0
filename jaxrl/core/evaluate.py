"""Scoring a policy: each episode has an observer of its own, so short ones are not favoured."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl.core.agent import Actor
from jaxrl.core.blow_ups import marked
from jaxrl.core.collect import Collector
from jaxrl.envs.info import LoggedInfo
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Stream
from jaxrl.numerics.sums import add_exactly, scan_ticks

LONGEST_EPISODE = 1_000_000
"""How long evaluation waits for an episode's end, in an environment with no time limit."""
CUT_AT = 100_000
"""An episode that has not ended by then counts by only this many steps. Once some have proved
endless, no more need be played."""

Wave = Callable[[int], Iterable[tuple[Any, ...]]]
"""Plays up to that many ticks, and gives the arguments of `Scores.add` for each."""


class Scores(NamedTuple):
    """Its arrays are NumPy's for an environment on the host, and JAX's for a compiled one."""

    returns: Float[Array, " episode"]
    lengths: Int[Array, " episode"]
    info: dict[str, Float[Array, " episode"]]
    """Entries of the `info` of each episode's last step."""
    remainders: Float[Array, " episode"]
    """What rounding has left out of the returns."""
    info_sums: dict[str, tuple[Float[Array, " episode"], Float[Array, " episode"]]]
    """Each with its remainder."""
    blew_up: Bool[Array, " episode"]
    scenarios: dict[str, Any]
    """The `Scores` under each of `evaluation.scenarios`."""

    @classmethod
    def zeros(cls, episodes: int, info: LoggedInfo, scenarios: Iterable[str] = ()) -> "Scores":
        def zeros(dtype: type = np.float32) -> Any:
            return np.zeros(episodes, dtype)

        last, sums = {x: zeros() for x in info.last}, {x: (zeros(), zeros()) for x in info.summed}
        others = {name: cls.zeros(episodes, info) for name in scenarios}
        return cls(zeros(), zeros(np.int32), last, zeros(), sums, zeros(bool), others)

    def add(
        self, alive: Bool[Array, " episode"], reward: Array, done: Array, info: Any
    ) -> "Scores":
        """Count one step of the episodes that are still going."""
        xp = alive.__array_namespace__()
        blows_up = alive & done & ~xp.isfinite(reward)
        counts = alive & ~blows_up
        last = {key: xp.where(alive, info[key].astype("f4"), old) for key, old in self.info.items()}
        sums = {x: add_entry(sums, info[x], counts) for x, sums in self.info_sums.items()}
        returns, remainders = add_exactly(
            self.returns, self.remainders, xp.where(counts, reward, 0)
        )
        blew_up = self.blew_up | blows_up
        return Scores(
            returns, self.lengths + alive, last, remainders, sums, blew_up, self.scenarios
        )


def add_entry(sums: tuple[Any, Any], entry: Any, counts: Any) -> tuple[Any, Any]:
    """Add an entry of `info` to its sum and remainder. A step that lacks it adds nothing."""
    xp, entry = counts.__array_namespace__(), entry.astype("f4")
    return add_exactly(*sums, xp.where(counts & ~xp.isnan(entry), entry, 0))


def whole_or_cut(scores: Scores, starts: Scores) -> Scores:
    """`starts` has what each episode had reached by step `CUT_AT`."""
    is_whole = scores.lengths < LONGEST_EPISODE
    return jax.tree.map(partial(is_whole.__array_namespace__().where, is_whole), scores, starts)


def cut_episodes(scores: Scores, limit: int | None) -> int:
    """How many of the returns are of only the start of an episode."""
    return 0 if limit else int((np.asarray(scores.lengths) == CUT_AT).sum())


def cut_notice(cut: int) -> str:
    return (
        f"{cut:,} of the episodes did not end, and count by their first {CUT_AT:,} "
        "steps alone. Set env.time_limit to play them for longer, or for less."
    )


def play_evaluation(collector: Collector, actor: Actor, stream: Stream, info: LoggedInfo) -> Scores:
    def add_tick(both: tuple[Scores, Any], tick: tuple[Array, ...]) -> tuple[Any, None]:
        scores, starts = both[0].add(*tick), both[1]
        return (scores, starts and trees.select(scores.lengths <= CUT_AT, scores, starts)), None

    def add(both: tuple[Scores, Any], _: Array, steps: Batch) -> tuple[Scores, Any]:
        reward = marked(steps.reward, steps.truncated, steps.next.observation)
        done = steps.terminated | steps.truncated
        return scan_ticks(add_tick, both, (steps.valid, reward, done, steps.info))[0]

    limit, nothing = collector.env.limit, Scores.zeros(len(collector.indices), info)
    first = nothing, None if limit else nothing
    scores, starts = collector.until_all_end(
        actor, stream, limit or LONGEST_EPISODE, add, lambda _: first
    )
    return scores if limit else whole_or_cut(scores, starts)


def score_in_waves(waves: Iterable[Wave], limit: int | None, info: LoggedInfo) -> Scores:
    """The same for ticks that Python plays, with a few episodes in each wave."""
    found, longest = [], limit or LONGEST_EPISODE
    for wave in waves:
        for tick, (alive, *step) in enumerate(wave(longest)):
            if not tick:
                played, scores = alive.copy(), Scores.zeros(len(alive), info)
            scores = scores.add(alive, *step)
            if tick < CUT_AT:
                starts = scores
        if limit is None:
            longest = CUT_AT if (scores.lengths[played] == LONGEST_EPISODE).all() else longest
            scores = whole_or_cut(scores, starts)
        found.append(trees.take(scores, played))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

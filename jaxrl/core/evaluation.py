"""Scoring a policy: each episode has an observer of its own, so short ones are not favoured."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl.core.agent import Actor
from jaxrl.core.rollout import VectorEnv, draw_ticks
from jaxrl.core.state import Observers
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Stream
from jaxrl.numerics.sums import add_exactly, scan_ticks

LONGEST_EPISODE = 1_000_000
"""How long evaluation waits for an episode's end, in an environment with no time limit."""
CUT_AT = 100_000
"""An episode that has not ended by then counts by only this many steps. Once some have proved
endless, no more need be played."""


class Scores(NamedTuple):
    """Its arrays are NumPy's for an environment on the host, and JAX's for a compiled one."""

    returns: Float[Array, " episode"]
    lengths: Int[Array, " episode"]
    info: dict[str, Float[Array, " episode"]]
    """Entries of the `info` of each episode's last step."""
    remainders: Float[Array, " episode"]
    """What rounding has left out of the returns."""
    scenarios: dict[str, Any]
    """The `Scores` under each of `evaluation.scenarios`."""

    @classmethod
    def zeros(cls, episodes: int, info: Sequence[str], scenarios: Iterable[str] = ()) -> "Scores":
        def zeros(dtype: type = np.float32) -> Any:
            return np.zeros(episodes, dtype)

        others = {name: cls.zeros(episodes, info) for name in scenarios}
        return cls(zeros(), zeros(np.int32), {name: zeros() for name in info}, zeros(), others)

    def add(self, alive: Bool[Array, " episode"], reward: Array, info: Any) -> "Scores":
        """Count one step of the episodes that are still going."""
        where = alive.__array_namespace__().where
        latest = {key: where(alive, info[key].astype("f4"), old) for key, old in self.info.items()}
        returns, remainders = add_exactly(self.returns, self.remainders, where(alive, reward, 0))
        return Scores(returns, self.lengths + alive, latest, remainders, self.scenarios)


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


def evaluation_tick(
    envs: VectorEnv, actor: Actor, stream: Stream, index: Array, observers: Observers
) -> tuple[Observers, Batch]:
    draws = draw_ticks(envs.agent, stream, index[None], envs.indices)
    return envs.advance(actor, observers, trees.take(draws, 0))


def play_evaluation(envs: VectorEnv, actor: Actor, stream: Stream) -> Scores:
    def add_tick(both: tuple[Scores, Any], tick: tuple[Array, ...]) -> tuple[Any, None]:
        scores, starts = both[0].add(*tick), both[1]
        return (scores, starts and trees.select(scores.lengths <= CUT_AT, scores, starts)), None

    def add(both: tuple[Scores, Any], _: Array, steps: Batch) -> tuple[Scores, Any]:
        return scan_ticks(add_tick, both, (steps.valid, steps.reward, steps.info))[0]

    limit, nothing = envs.env.limit, Scores.zeros(len(envs.indices), envs.info)
    first = nothing, None if limit else nothing
    scores, starts = envs.until_all_end(
        actor, stream, limit or LONGEST_EPISODE, add, lambda _: first
    )
    return scores if limit else whole_or_cut(scores, starts)

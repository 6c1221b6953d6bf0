"""A run's scores, and what stands in for one that it lacks, so that no mean is of survivors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.runs.reader import Log, finite_number

LAST_EPISODES = 100
STAND_INS = (
    "A seed without its score counts by a stand-in: its last evaluation, else its last training "
    "return, else the lowest return that any run logged on its environment."
)


@dataclass(frozen=True)
class SeedScore:
    value: float
    stand_in: str | None = None
    """What the value is, if it is not the score that was asked for."""


@dataclass(frozen=True)
class RunScores:
    own: dict[str, float]
    """Those of `final`, `best` and `training` that the run has."""
    ends_evaluated: bool
    """Whether `final` is of the policy that the run ended with, and not of an earlier one."""
    best_by: str | None
    """The scenario that `best` was scored in."""
    first: float | None
    """Its first training return, which is about that of an untrained policy."""
    lowest: float | None
    """The lowest return that it logged."""

    def counted(self, name: str, floor: float | None) -> SeedScore | None:
        """The score or its stand-in. `floor` is the `lowest_return` of the environment's runs."""
        if name in self.own and (name != "final" or self.ends_evaluated):
            return SeedScore(self.own[name])
        if name != "best" or self.best_by is None:  # A scenario may be harder than the rest.
            for other, meaning in (("final", "last evaluation"), ("training", "training return")):
                if other in self.own:
                    return SeedScore(self.own[other], meaning)
        return None if floor is None else SeedScore(floor, "lowest return")


def lowest_return(runs: Iterable[RunScores]) -> float | None:
    return min((run.lowest for run in runs if run.lowest is not None), default=None)


def read_scores(manifest: dict[str, Any], metrics: Log, best_by: str | None = None) -> RunScores:
    """`best_by` is the config's, for a run whose `run.json` does not have it yet."""
    stored = manifest.get("evaluation")
    stored = stored if isinstance(stored, dict) else {}
    finished, best_by = manifest.get("status") == "finished", best_by or stored.get("best_by")
    evaluations = _finite(metrics, "eval/return_mean")
    contenders = _finite(metrics, f"eval/{best_by}/return_mean") if best_by else evaluations

    final = stored_final = _score(stored.get("final"))
    if evaluations and (final is None or not finished):  # run.json lags behind the log.
        final = evaluations[-1]
    # run.json's best may have no row in the log. After a resume that changed the scenario, the
    # log's earlier rows do not compare with it.
    best = _score(stored.get("best")) if stored.get("best_by") == best_by else None
    if contenders and not (finished and best_by and best is not None):
        best = max(contenders if best is None else [best, *contenders])

    returns = _finite(metrics, progress_metric(metrics))
    training = None if is_contest(metrics) else _last_training_return(metrics)
    scores = {"final": final, "best": best, "training": training}
    own = {name: score for name, score in scores.items() if score is not None}
    return RunScores(
        own=own,
        ends_evaluated=final == stored_final or (finished and not stored),
        best_by=str(best_by) if best_by else None,
        first=returns[0] if returns else None,
        lowest=min([*returns, *evaluations, *contenders, *own.values()], default=None),
    )


def is_contest(metrics: Log) -> bool:
    """Whether the run is of a game, which is scored against a fixed opponent."""
    return "eval/win_rate" in metrics.names


def progress_metric(metrics: Log) -> str:
    """The return of self-play says nothing."""
    return "eval/return_mean" if is_contest(metrics) else "episode/return_mean"


def episode_counts(metrics: Log) -> Float[np.ndarray, " row"]:
    return np.fmax(metrics.lenient("episode/count"), 1)


def _score(stored: Any) -> float | None:
    return None if finite_number(stored) is None else float(stored)


def _finite(metrics: Log, name: str) -> list[float]:
    values = metrics.lenient(name)
    return values[np.isfinite(values)].tolist()


def _last_training_return(metrics: Log) -> float | None:
    returns = metrics.lenient("episode/return_mean")
    finite = np.isfinite(returns)
    if not finite.any():
        return None
    returns, counts = returns[finite][::-1], episode_counts(metrics)[finite][::-1]
    windows = np.searchsorted(counts.cumsum(), LAST_EPISODES) + 1
    return float(np.average(returns[:windows], weights=counts[:windows]))

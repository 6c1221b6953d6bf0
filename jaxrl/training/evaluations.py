"""A run's evaluations so far, and which of them was the best."""

import json
import math
import zlib
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl.config.schema import EvaluationConfig
from jaxrl.core.agent import Agent, Selection
from jaxrl.core.evaluate import Scores, cut_episodes
from jaxrl.core.team import results
from jaxrl.envs.info import sum_columns
from jaxrl.runs.checkpoints import Notes

_SHARE_OF_STEPS = 0.04
"""An evaluation that takes no more of the run's steps than this needs no other reason."""
_CLEAR = 3
"""Standard errors by which one score must pass another to be clearly higher."""
_RECENT_EPISODES = 100
_RATES = {1: "win_rate", 0: "draw_rate", -1: "loss_rate"}


class Scored(NamedTuple):
    scores: Scores
    selection: Selection
    greedy: float | None = None
    """The mean return of greedy play, if that was passed over."""


class Evaluations:
    def __init__(self, notes: Notes, config: EvaluationConfig, is_contest: bool = False) -> None:
        self.scores: dict[str, Any] = notes.evaluation
        """As `run.json` has them, once there has been an evaluation."""
        self.latest_step: int | None = notes.evaluated_at
        self.unsaved_best: Literal["last", "peak"] | None = None
        """Which policy is the best, if `best.npz` does not hold it yet."""
        self._config, self._is_contest = config, is_contest
        changes = json.dumps(config.model_dump()["scenarios"].get(config.best_by), sort_keys=True)
        # A digest, as the changes may hold a secret.
        self._scenario = None if config.best_by is None else zlib.crc32(changes.encode())
        if config.opponent is not None:
            self._scenario = zlib.crc32(config.opponent.encode(), self._scenario or 0)
        self._scenario_of_best = notes.scenario_of_best
        self._selection_of_best: Selection | None = notes.selection_of_best
        self._latest: Scores | None = None
        self._recent: list[float] = list(notes.recent_returns)
        self.selection: Selection = notes.selection or "greedy"
        """How the latest policy is played."""
        if config.greedy is not None:
            self.selection = "greedy" if config.greedy else "sampled"
        self.peak_notes = Notes(selection=self.selection)
        """For a checkpoint of the peak's policy."""

    def noted(self, notes: Notes) -> Notes:
        """With what a resumed run needs to carry on these evaluations."""
        return replace(
            notes,
            evaluation=self.scores,
            evaluated_at=self.latest_step,
            selection=self.selection,
            recent_returns=self._recent,
            selection_of_best=self._selection_of_best,
            scenario_of_best=self._scenario_of_best,
        )

    def note_training(self, returns: Float[np.ndarray, " episode"]) -> None:
        latest = returns[-_RECENT_EPISODES:]
        self._recent = [*self._recent, *latest[np.isfinite(latest)].tolist()][-_RECENT_EPISODES:]

    @property
    def training_mean(self) -> float:
        return float(np.mean(self._recent)) if self._recent else math.nan

    def doubts_greedy(self, scores: Scores, trained: float) -> bool:
        """Whether sampled play, which got `trained` in training, is worth an evaluation too."""
        if self._config.greedy is not None or not self._recent:
            return False
        return (
            self._is_contest or self._shortfall(scores, trained, float(np.std(self._recent))) > 0.5
        )

    def choose(self, first: Scores, sampled: Scores | None) -> Scored:
        if sampled is not None:
            returns = _returns(sampled)
            # A few episodes say little of their own spread.
            spread = returns.std() if len(returns) >= 10 else np.std([*self._recent, *returns])
            if self._shortfall(first, returns.mean(), float(spread)) > 1:
                return Scored(sampled, "sampled", float(_returns(first).mean()))
        return Scored(first, "sampled" if self._config.greedy is False else "greedy")

    def add(
        self, scored: Scored, step: int, agent: Agent, baseline: Scores | None = None
    ) -> dict[str, float]:
        """Return the metrics to log. `baseline` is of the same episodes."""
        scores, self.selection = scored.scores, scored.selection
        metrics, means = _metrics("eval", scores, agent), {}
        for name, own in scores.scenarios.items():
            metrics |= _metrics(f"eval/{name}", own, agent.scenarios[name])
            means[name] = metrics[f"eval/{name}/return_mean"]
        best = {key: value for key, value in self.scores.items() if key.startswith("best")}
        self.scores = {"final": metrics["eval/return_mean"]} | best
        if self._is_new_best(scored, step):
            self.unsaved_best = "last"
        self.scores |= {"scenarios": means} if means else {}
        self.scores |= {x: metrics[f"eval/{x}"] for x in _RATES.values() if f"eval/{x}" in metrics}
        if baseline is not None:
            metrics |= _metrics("eval/baseline", baseline, agent)
            gaps = _returns(scores) - _returns(baseline)
            metrics["eval/baseline/gap_std"] = float(gaps.std())
            self.scores["baseline"] = metrics["eval/baseline/return_mean"]
        if scored.greedy is not None:
            self.scores["greedy"] = metrics["eval/greedy_return_mean"] = scored.greedy
        cut = sum(int(x) for name, x in metrics.items() if name.endswith("/cut_episodes"))
        self.scores |= {"cut": cut} if cut else {}
        self.latest_step, self._latest = step, scores
        return metrics

    def wants_peak(self, score: float, episodes: int, step: int) -> bool:
        """At a run's end: whether to evaluate the policy that had the highest training return."""
        if self._latest is None or step in (self.latest_step, self.scores.get("best_step")):
            return False
        if not math.isfinite(score) or not math.isfinite(self.scores["final"]):
            return math.isfinite(score)
        error = _returns(self._latest).std() / math.sqrt(episodes)
        if self._config.every_steps:  # Those evaluations are the measure, unless they missed it.
            best = self.scores.get("best", -math.inf)
            return self._config.best_by is None and score > best + _CLEAR * error
        every = [self._latest, *self._latest.scenarios.values()]
        cost = sum(np.sum(each.lengths, dtype=np.int64) for each in every)
        is_cheap = cost <= _SHARE_OF_STEPS * (self.latest_step or 0)
        return bool(is_cheap or score > self.scores["final"] + _CLEAR * error)

    def add_peak(self, scored: Scored, step: int) -> None:
        if self._is_new_best(scored, step):
            self.unsaved_best, score = "peak", float(_returns(scored.scores).mean())
            self.peak_notes = Notes(
                evaluation={"final": score}, evaluated_at=step, selection=scored.selection
            )

    @property
    def last_is_clearly_worse(self) -> bool:
        if self._latest is None or "best" not in self.scores:
            return False
        last, best = _returns(self._judged(self._latest)), self.scores["best"]
        error = last.std() * math.sqrt(2 / len(last))
        return not best - last.mean() <= max(_CLEAR * error, 0.02 * abs(best))

    def summary(self, is_last: bool) -> dict[str, Any]:
        """For `run.json`. The latest scores are final only if they are the last policy's."""
        return {key: x for key, x in self.scores.items() if key.startswith("best") or is_last}

    def _shortfall(self, greedy: Scores, mean: float, spread: float) -> float:
        """Above 1 if greedy play is far below returns of this mean and spread, and not by luck."""
        returns = _returns(greedy)
        error = math.sqrt((returns.var() + spread**2) / len(returns))
        far = max(_CLEAR * error, 0.02 * abs(mean), min(abs(mean) / 4, 2 * spread), 1e-30)
        return float(mean - returns.mean()) / far

    def _judged(self, scores: Scores) -> Scores:
        return scores if self._config.best_by is None else scores.scenarios[self._config.best_by]

    def _is_new_best(self, scored: Scored, step: int) -> bool:
        score = float(_returns(self._judged(scored.scores)).mean())
        # A resumed run may be judged by another scenario or selection, whose scores do not compare.
        is_alike = self._config.greedy is None or self._selection_of_best in (None, self.selection)
        rival = self.scores if is_alike and self._scenario == self._scenario_of_best else {}
        # Of equal scores the later wins: it has trained for longer.
        if not (score, step) >= (rival.get("best", -math.inf), rival.get("best_step", 0)):
            return False
        self.scores = {key: value for key, value in self.scores.items() if key != "best_by"}
        self.scores |= {"best": score, "best_step": step}
        self.scores |= {} if self._config.best_by is None else {"best_by": self._config.best_by}
        self._scenario_of_best, self._selection_of_best = self._scenario, scored.selection
        return True


def _returns(scores: Scores) -> Float[np.ndarray, " episode"]:
    return np.asarray(scores.returns, np.float64)


def _metrics(prefix: str, scores: Scores, agent: Agent) -> dict[str, float]:
    returns = _returns(scores)
    means = {"length": scores.lengths} | {f"info/{name}": x for name, x in scores.info.items()}
    means |= sum_columns({name: sums[0] for name, sums in scores.info_sums.items()})
    metrics = {"return_mean": returns.mean(), "return_std": returns.std()}
    if agent.is_contest and (roster := agent.env.roster):
        won = results(scores, roster.names)
        metrics |= {name: np.mean(won == result) for result, name in _RATES.items()}
        for seat, name in enumerate(roster.names):  # Only the games in which it was the policy's.
            if len(own := means.pop(f"return/{name}")[seat :: len(roster.names)]):
                means[f"return/{name}"] = own
    metrics |= {f"{name}_mean": np.mean(column, dtype=np.float64) for name, column in means.items()}
    if blow_ups := np.sum(scores.blew_up):
        metrics["blow_ups"] = blow_ups
    if cut := cut_episodes(scores, agent.env.limit):
        metrics["cut_episodes"] = cut
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}

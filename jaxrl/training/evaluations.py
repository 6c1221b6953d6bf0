"""A run's evaluations so far, and which of them was the best."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.config.schema import EvaluationConfig
from jaxrl.core.evaluation import Scores


class Evaluations:
    def __init__(self, notes: Mapping[str, Any], config: EvaluationConfig) -> None:
        self.scores: dict[str, Any] = notes.get("evaluation", {})
        """As `run.json` has them, once there has been an evaluation."""
        self.latest_step: int = notes.get("evaluated_at", 0)
        self.best_is_unsaved = False
        self._best_by = config.best_by
        changes = json.dumps(config.model_dump()["scenarios"].get(config.best_by), sort_keys=True)
        # A digest, as the changes may hold a secret.
        self._scenario = config.best_by and zlib.crc32(changes.encode())
        self._scenario_of_best = notes.get("scenario_of_best")

    def notes(self) -> dict[str, Any]:
        notes = {"evaluation": self.scores, "evaluated_at": self.latest_step}
        return notes | {"scenario_of_best": self._scenario_of_best}

    def add(self, scores: Scores, step: int) -> dict[str, float]:
        """Return the metrics to log."""
        metrics, means = _metrics("eval", scores), {}
        for name, own in scores.scenarios.items():
            metrics |= _metrics(f"eval/{name}", own)
            means[name] = metrics[f"eval/{name}/return_mean"]
        final = metrics["eval/return_mean"]
        score = final if self._best_by is None else means[self._best_by]
        best = {key: value for key, value in self.scores.items() if key.startswith("best")}
        # A resumed run may be judged by another scenario, whose scores do not compare.
        comparable = self._scenario == self._scenario_of_best
        # Of equal scores the later wins: it has trained for longer.
        self.best_is_unsaved = not comparable or score >= best.get("best", -math.inf)
        if self.best_is_unsaved:
            best, self._scenario_of_best = {"best": score, "best_step": step}, self._scenario
            best |= {} if self._best_by is None else {"best_by": self._best_by}
        self.latest_step = step
        self.scores = {"final": final} | best | ({"scenarios": means} if means else {})
        return metrics

    def summary(self, is_finished: bool) -> dict[str, Any]:
        """For `run.json`. Only a finished run's latest scores are final."""
        return {key: x for key, x in self.scores.items() if key.startswith("best") or is_finished}


def _metrics(prefix: str, scores: Scores) -> dict[str, float]:
    returns = np.asarray(scores.returns, np.float64)
    means = {"length": scores.lengths} | {f"info/{name}": x for name, x in scores.info.items()}
    metrics = {"return_mean": returns.mean(), "return_std": returns.std()}
    metrics |= {f"{name}_mean": np.mean(column, dtype=np.float64) for name, column in means.items()}
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}

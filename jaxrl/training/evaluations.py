"""A run's evaluations so far, and which of them was the best."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core.evaluation import Scores


class Evaluations:
    def __init__(self, notes: Mapping[str, Any]) -> None:
        self.scores: dict[str, Any] = notes.get("evaluation", {})
        """`final`, `best` and `best_step`, once there has been an evaluation."""
        self.latest_step: int = notes.get("evaluated_at", 0)
        self.best_is_unsaved = False

    def notes(self) -> dict[str, Any]:
        return {"evaluation": self.scores, "evaluated_at": self.latest_step}

    def add(self, scores: Scores, step: int) -> dict[str, float]:
        """Return the metrics to log."""
        returns = np.asarray(scores.returns, np.float64)
        mean = float(returns.mean())
        self.latest_step = step
        self.scores = self.scores | {"final": mean}
        # Of equal scores the later wins: it has trained for longer.
        self.best_is_unsaved = mean >= self.scores.get("best", -math.inf)
        if self.best_is_unsaved:
            self.scores |= {"best": mean, "best_step": step}
        info = {name: np.mean(column, dtype=np.float64) for name, column in scores.info.items()}
        return {
            "eval/return_mean": mean,
            "eval/return_std": float(returns.std()),
            "eval/length_mean": float(np.mean(scores.lengths)),
            **{f"eval/info/{name}_mean": float(value) for name, value in info.items()},
        }

    def summary(self, is_finished: bool) -> dict[str, Any]:
        """For `run.json`. Only a finished run's latest score is final."""
        return {key: score for key, score in self.scores.items() if key != "final" or is_finished}

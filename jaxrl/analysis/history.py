"""What a run folder says about a run, as the numbers that the checks compare."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxrl.runs.checkpoints import load_latest, of_policy
from jaxrl.runs.reader import Log, StoredRun
from jaxrl.support.components import is_users
from jaxrl.support.errors import InputError
from jaxrl.support.messages import warn


class Returns(NamedTuple):
    """Statistics of some training episodes. With no episodes, they are NaN."""

    episodes: float = 0
    mean: float = math.nan
    std: float = math.nan
    lowest: float = math.nan
    highest: float = math.nan
    length: float = math.nan


class History:
    """A stretch of a run is given as shares of its steps so far: (0.9, 1) is the last tenth."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self.config, self.summary = run.config, run.manifest
        self.metrics = _with_steps(run.metrics)
        self.steps = int(self.metrics["step"].max(initial=0))
        self.updates = int(np.fmax.reduce(self.metrics["update"], initial=0))

    @property
    def is_finished(self) -> bool:
        return self.summary["status"] == "finished"

    @property
    def starts_trained(self) -> bool:
        return bool(self.config.init_from or self.config.imitate.policy)

    @property
    def is_below_baseline(self) -> bool:
        """It has ended, and by more than the luck of the episodes that both played."""
        if not (self.is_finished and self.config.evaluation.baseline):
            return False
        mean, spread = (
            self.median(f"eval/baseline/{x}", 0.999) for x in ("return_mean", "gap_std")
        )
        error = spread / math.sqrt(self.config.evaluation.episodes or 1)
        return mean - self.final_evaluation > max(2 * error, 1e-3 * abs(mean))

    def setting(self, key: str) -> float:
        """A number in the `algorithm` block, or NaN if this algorithm has none of that name."""
        value = getattr(self.config.algorithm, key, None)
        return value if isinstance(value, int | float) else math.nan

    def series(
        self, name: str, start: float = 0, end: float = 1
    ) -> tuple[Float[np.ndarray, " point"], Float[np.ndarray, " point"]]:
        """The steps at which a metric was logged, and its values."""
        rows = self._rows(start, end) & np.isfinite(self.metrics[name])
        return self.metrics["step"][rows], self.metrics[name][rows]

    def median(self, name: str, start: float = 0, end: float = 1) -> float:
        values = np.sort(self.series(name, start, end)[1])
        return float(values[len(values) // 2]) if len(values) else math.nan

    def first(self, name: str) -> float:
        return float(next(iter(self.series(name)[1]), math.nan))

    def last(self, name: str) -> float:
        return float(next(iter(self.series(name)[1][::-1]), math.nan))

    def onset(self, name: str, low: float = -math.inf, high: float = math.inf) -> int:
        """The first step at which a metric was outside a range."""
        steps, values = self.series(name)
        return int(next(iter(steps[(values < low) | (values > high)]), self.steps))

    def returns(self, start: float = 0, end: float = 1) -> Returns:
        return self._pooled(self._rows(start, end))

    @cached_property
    def first_returns(self) -> Returns:
        """Of the first few episodes of each observer. The very first to end are the shortest."""
        counts = np.nan_to_num(self.metrics["episode/count"])
        earlier, observers = counts.cumsum() - counts, self.config.num_observers
        is_early = (earlier < max(4 * observers, 20)) & self._rows(0, 0.05)
        return self._pooled(is_early | (earlier < min(observers, 16)))

    @cached_property
    def last_returns(self) -> Returns:
        """Of the last tenth, or of as many more windows as it takes to hold 10 episodes."""
        counts = np.nan_to_num(self.metrics["episode/count"])
        return self._pooled((counts.sum() - counts.cumsum() < 10) | self._rows(0.9, 1))

    @cached_property
    def all_returns(self) -> Returns:
        return self.returns()

    @property
    def score(self) -> float:
        """The latest mean return. Where noise is forced on the policy, evaluation says more."""
        is_forced = self.setting("epsilon_end") > 0 or self.setting("exploration_noise") > 0
        evaluated = self.final_evaluation if is_forced else math.nan
        return float(np.fmax(self.last_returns.mean, evaluated))

    @property
    def final_evaluation(self) -> float:
        return float(next(iter(self.series("eval/return_mean", 0.999)[1][::-1]), math.nan))

    @property
    def is_flat(self) -> bool:
        """Whether the return has gained little, beside how much episodes differ anyway."""
        first, last = self.first_returns, self.last_returns
        gain, noise = self.score - first.mean, max(first.std, last.std)
        # A run that starts from a trained policy need not gain anything.
        return gain < -noise if self.starts_trained else gain <= noise / 2

    @cached_property
    def is_poor(self) -> bool:
        """Nobody tells us what a task allows, so a run is held to its own best episode.

        A healthy run is far below that for a long time. So until the end it must be flat too.
        """
        if self.summary["solved_at_step"] is not None:
            return False
        if not self.is_finished or self.starts_trained:
            return self.is_flat and self.has_spent(0.25)
        start = self.first_returns.mean
        return self.is_flat or self.score - start < 0.75 * (self.all_returns.highest - start)

    @property
    def has_rivals(self) -> bool:
        """Whether one agent's return falls as another's rises. Their mean then says little."""
        names = [x for x in self.metrics.names if re.fullmatch("episode/return/.+_mean", x)]
        if len(names) < 2:
            return False
        curves = np.array([self.metrics[name] for name in names])
        curves = curves[:, np.isfinite(curves).all(axis=0)]
        return curves.shape[1] > 2 and bool((np.corrcoef(curves) < -0.5).any())

    def has_spent(self, share: float) -> bool:
        """Whether it has run long enough to judge: this share of its budget, or 5M steps."""
        return self.is_finished or self.steps >= min(share * self.config.total_steps, 5e6)

    @property
    def gradient_steps(self) -> float:
        if (counted := self.checkpoint.get("optimizer/count")) is not None and self.is_finished:
            return float(counted.max())
        if (start := self.setting("learning_starts")) >= 0:
            each = self.setting("gradient_steps") * self.updates / max(self.steps, 1)
            return max(self.steps - start, 0) * (each if each > 0 else 1)
        return self.updates * float(
            np.nanprod([self.setting("epochs"), self.setting("minibatches")])
        )

    @cached_property
    def system(self) -> Log:
        return _with_steps(self._run.system)

    @cached_property
    def checkpoint(self) -> Mapping[str, np.ndarray]:
        """The arrays of the latest checkpoint, if any. Of several policies, the first's."""
        try:
            latest = load_latest(self._run.path)
        except InputError as error:
            warn(f"{error} The checks that need it are left out.")
            latest = None
        if latest and self.config.encoding.policies:
            latest = of_policy(latest, self.config.encoding.policies[0])
        return latest.arrays if latest else {}

    def _rows(self, start: float, end: float) -> Bool[np.ndarray, " row"]:
        steps = self.metrics["step"]
        return (steps > start * self.steps) & (steps <= end * self.steps)

    def _pooled(self, rows: Bool[np.ndarray, " row"]) -> Returns:
        rows = rows & (self.metrics["episode/count"] > 0)
        if not rows.any():
            return Returns()
        names = ("count", "return_mean", "return_std", "return_min", "return_max", "length_mean")
        counts, means, stds, lows, highs, lengths = (
            self.metrics[f"episode/{name}"][rows] for name in names
        )
        shares = counts / counts.sum()
        mean = shares @ means
        std = math.sqrt(shares @ (stds**2 + (means - mean) ** 2))
        return Returns(
            *map(float, (counts.sum(), mean, std, lows.min(), highs.max(), shares @ lengths))
        )


class GameHistory(History):
    """The return of self-play says nothing, so the games against a fixed opponent stand for it."""

    @cached_property
    def first_returns(self) -> Returns:
        first = self._pooled(np.isfinite(self.metrics["eval/return_mean"]).cumsum() == 1)
        # Random play against itself scores 0, and the first evaluation comes after some learning.
        is_zero_sum = np.allclose(self.series("episode/return_mean")[1], 0, atol=1e-6)
        return (
            first._replace(mean=0)
            if self.config.evaluation.opponent == "random" and is_zero_sum
            else first
        )

    @cached_property
    def last_returns(self) -> Returns:
        latest = self.series("eval/return_mean")[0].max(initial=0)
        return self._pooled(self._rows(0.9, 1) | (self.metrics["step"] == latest))

    @property
    def is_flat(self) -> bool:
        first, last = self.first_returns, self.last_returns
        noise = 3 * last.std / math.sqrt(last.episodes or 1)
        gain = last.mean - first.mean
        return gain < -noise if self.starts_trained else gain <= noise

    @cached_property
    def is_poor(self) -> bool:
        """No episode shows what the opponent allows, so only a score that has not held is poor."""
        if self.summary["solved_at_step"] is not None or not self.has_spent(0.25):
            return False
        best, start = self.series("eval/return_mean")[1].max(initial=-math.inf), self.first_returns
        is_best_possible = self.last("eval/loss_rate") == 0
        return not is_best_possible and (
            self.is_flat or self.score - start.mean < (best - start.mean) / 2
        )

    def _pooled(self, rows: Bool[np.ndarray, " row"]) -> Returns:
        rows = rows & np.isfinite(self.metrics["eval/return_mean"])
        if not rows.any():
            return Returns()
        names = ("return_mean", "return_std", "length_mean")
        means, stds, lengths = (self.metrics[f"eval/{name}"][rows] for name in names)
        mean, std = means.mean(), math.sqrt(np.mean(stds**2) + means.var())
        episodes = rows.sum() * self.config.evaluation.episodes
        return Returns(*map(float, (episodes, mean, std, mean - std, mean + std, lengths.mean())))


def _with_steps(log: Log) -> Log:
    if not all(isinstance(row.get("step"), int) for row in log.rows):
        raise InputError(f"{log.file} is damaged: a line is not a JSON object with a step.")
    return log


def largest_bias(run: History) -> float:
    """Of the policy, or NaN if the network is not a new one of ours.

    Biases start at 0, so this is how far training has moved it.
    """
    if run.starts_trained or is_users(run.config.network.kind):
        return math.nan
    names = (n for n in run.checkpoint if re.fullmatch(r"params/policy_\w+/.*bias", n))
    return max(
        (float(np.abs(run.checkpoint[name]).max(initial=0)) for name in names), default=math.nan
    )


def input_size(run: History) -> float:
    """The typical size of the largest number that the network is given.

    A weight's gradient is its input times its bias's gradient, and Adam keeps the mean square of
    both. So inputs need not be logged, and training pays nothing.
    """
    if run.config.network.kind not in ("mlp", "gru"):
        return math.nan
    for name, squares in run.checkpoint.items():
        if match := re.fullmatch(r"(optimizer/nu/\w*torso/Dense_0/)kernel", name):
            of_biases = run.checkpoint[match[1] + "bias"].sum(dtype=float)
            if of_biases > 1e-25:  # Below that, float32 has lost the squares.
                return math.sqrt(squares.sum(axis=-1, dtype=float).max() / of_biases)
    return math.nan

"""What a run folder says about a run, as the numbers that the checks compare."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxrl.runs.checkpoints import load_latest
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
        return gain < -noise if self.config.init_from else gain <= noise / 2

    @cached_property
    def is_poor(self) -> bool:
        """Nobody tells us what a task allows, so a run is held to its own best episode.

        A healthy run is far below that for a long time. So until the end it must be flat too.
        """
        if self.summary["solved_at_step"] is not None:
            return False
        if not self.is_finished or self.config.init_from:
            return self.is_flat and self.has_spent(0.25)
        start = self.first_returns.mean
        return self.is_flat or self.score - start < 0.75 * (self.all_returns.highest - start)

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
        """The arrays of the latest checkpoint, if there is one."""
        try:
            latest = load_latest(self._run.path)
        except InputError as error:
            warn(f"{error} The checks that need it are left out.")
            latest = None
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


def _with_steps(log: Log) -> Log:
    if not all(isinstance(row.get("step"), int) for row in log.rows):
        raise InputError(f"{log.file} is damaged: a line is not a JSON object with a step.")
    return log


def largest_bias(run: History) -> float:
    """Of the policy, or NaN if the network is not a new one of ours.

    Biases start at 0, so this is how far training has moved it.
    """
    if run.config.init_from or is_users(run.config.network.kind):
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

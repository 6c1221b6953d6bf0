"""Searching for settings with Optuna: what it may try, and its rounds of trials."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxrl.analysis.run import Run
from jaxrl.config.loading import ConfigSource
from jaxrl.config.raw import flatten
from jaxrl.runs.reader import WINNER
from jaxrl.studies import outcome
from jaxrl.studies.grid import Point, checked_values, is_range, make_point
from jaxrl.studies.study import Study
from jaxrl.studies.trainer import Extras, Results, StudyTrainer
from jaxrl.support.components import import_extra
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.messages import warn

_FEWEST_FRESH_SEEDS = 5


class Space:
    """A range or a list of choices for each key.

    A trial's `params` are Optuna's: a number for a range, and an index for a choice.
    """

    def __init__(
        self, source: ConfigSource | None, overrides: Mapping[str, Any], grid: Mapping[str, Any]
    ) -> None:
        self._source, self._overrides = source, overrides
        axes = flatten(grid)
        if not axes:
            raise InputError("Say what to search, as in algorithm.learning_rate=1e-4..1e-1:log.")
        self._ranges = {key: _range(key, text) for key, text in axes.items() if is_range(text)}
        self._values = {
            key: list(self._ranges[key][:2]) if key in self._ranges else checked_values(key, values)
            for key, values in axes.items()
        }
        first = {key: values[0] for key, values in self._values.items()}
        self._probes = {
            key: [make_point(source, overrides, first | {key: value}) for value in values]
            for key, values in self._values.items()
        }

    @property
    def probes(self) -> list[Point]:
        """Between them, these have every choice and both ends of every range."""
        return [point for points in self._probes.values() for point in points]

    def description(self) -> dict[str, Any]:
        """For `study.json`."""
        description: dict[str, Any] = {}
        for key, points in self._probes.items():
            values = [point.settings[key] for point in points]
            if key in self._ranges:
                description[key] = f"{values[0]}..{values[1]}{':log' * self._ranges[key][2]}"
            else:
                description[key] = values
        return description

    def distributions(self) -> dict[str, Any]:
        from optuna import distributions

        made: dict[str, Any] = {}
        for key, points in self._probes.items():
            if key in self._ranges:
                # The config has turned `gamma=0..1` into reals, and `total_steps` into integers.
                low, high = (point.settings[key] for point in points)
                is_integer = isinstance(low, int) and isinstance(high, int)
                kind = (
                    distributions.IntDistribution if is_integer else distributions.FloatDistribution
                )
                made[key] = kind(low, high, log=self._ranges[key][2])
            else:
                made[key] = distributions.CategoricalDistribution(range(len(points)))
        return made

    def point(self, params: Mapping[str, Any]) -> Point:
        chosen = {
            key: params[key] if key in self._ranges else values[params[key]]
            for key, values in self._values.items()
        }
        return make_point(self._source, self._overrides, chosen)


def _range(key: str, text: str) -> tuple[float, float, bool]:
    low_text, _, high_text = text.removesuffix(":log").partition("..")
    try:
        low, high = (
            int(end) if re.fullmatch(r"[-+]?\d+", end) else float(end)
            for end in (low_text, high_text)
        )
    except ValueError:
        raise InputError(f"{key}: write a range as LOW..HIGH or LOW..HIGH:log.") from None
    if key == "seed":
        raise InputError("seed cannot be searched. Give several with --seeds.")
    if not low < high < math.inf or high_text.startswith("."):
        raise InputError(f"{key}: a range needs two finite numbers, the lower first.")
    if text.endswith(":log") and low <= 0:
        raise InputError(f"{key}: a log range must lie above 0.")
    return low, high, text.endswith(":log")


def run_search(
    study: Study, space: Space, seeds: list[int], trials: int, at_once: int, extras: Extras
) -> list[Run]:
    for name, count in {"trials": trials, "trials_at_once": at_once}.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise InputError(f"{name} must be a whole number, at least 1, not {count!r}.")
    if not all(point.config.evaluation.episodes for point in space.probes):
        raise InputError("evaluation.episodes: a search scores trials by evaluating them.")
    import_extra("optuna", "optuna")
    config = space.probes[0].config
    seeds = study.manifest["seeds"] = seeds or [config.seed]
    fresh = fresh_seeds(seeds)
    study.expect(list(space.description()), space.description())
    study.check_winner()
    trials = max(trials, len(study.manifest["trials"]))
    with closing(StudyTrainer(study, extras, config, trials * len(seeds) + len(fresh))) as trainer:
        trainer.check(space.probes)
        results = _run_trials(study, trainer, space, seeds, trials, at_once)
        # Of equal scores, such as a task's highest, the one that took the fewest steps wins.
        results.sort(key=lambda result: (-_score(result[1]), _steps(result[1])))
        if not results or _score(results[0][1]) == -math.inf:
            outcome.list_failures(results)
            raise TrainingError(f"No trial in {study.path} finished with every seed.")
        winner, its_runs = results[0]
        study.write_winner(winner.config)
        rescored = trainer.train([replace(winner, folder=f"{winner.folder}-fresh")], fresh)
    if "console" in config.logging.sinks:
        lines = [
            *outcome.table(results),
            f"The winner is {winner.folder}, whose {_score(its_runs):.5g} was picked for being "
            f"the highest. On {len(fresh)} fresh seeds:",
            *outcome.table(rescored),
            f"Its config: {study.path / WINNER}",
        ]
        outcome.show([*lines, *outcome.where(study.path)])
    results.sort(key=lambda result: int(result[0].folder.removeprefix("trial-")))
    outcome.list_failures(results + rescored)
    return [run for _, runs in results + rescored for run in runs]


def fresh_seeds(seeds: Sequence[int]) -> list[int]:
    """Seeds that had no part in choosing the winner."""
    count, used = max(len(seeds), _FEWEST_FRESH_SEEDS), set(seeds)
    after = ((max(seeds) + step) % 2**32 for step in range(1, 2 * count + 1))
    return [seed for seed in after if seed not in used][:count]


def _run_trials(
    study: Study, trainer: StudyTrainer, space: Space, seeds: list[int], trials: int, at_once: int
) -> Results:
    asked: list[dict[str, Any]] = study.manifest["trials"]
    scores: list[float] = []
    results: Results = []
    while len(scores) < trials:
        if len(asked) == len(scores):  # Otherwise it is resumed, and those come first.
            asked += suggest(space, asked, scores, min(at_once, trials - len(asked)))
        numbers = range(len(scores), len(asked))
        points = {n: p for n in numbers if (p := _trial(trainer, space, n, asked[n], len(seeds)))}
        trained = trainer.train(list(points.values()), seeds) if points else []
        runs = {number: result[1] for number, result in zip(points, trained, strict=True)}
        scores += [_score(runs[number]) if number in runs else -math.inf for number in numbers]
        results += trained
    return results


def suggest(
    space: Space, asked: Sequence[dict[str, Any]], scores: Sequence[float], count: int
) -> list[dict[str, Any]]:
    """The next trials depend on the earlier ones alone, so resuming changes nothing."""
    import optuna

    # The constant liar keeps trials that are asked for together from being alike.
    sampler = optuna.samplers.TPESampler(seed=len(asked), constant_liar=True)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        history = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    distributions = space.distributions()
    history.add_trials(
        optuna.trial.create_trial(params=params, distributions=distributions, value=score)
        for params, score in zip(asked, scores, strict=True)
    )
    return [history.ask(distributions).params for _ in range(count)]


def _trial(
    trainer: StudyTrainer, space: Space, number: int, params: dict[str, Any], runs: int
) -> Point | None:
    try:
        point = replace(space.point(params), folder=f"trial-{number:03}")
        trainer.check([point])
    except InputError as error:  # Values that are each allowed may not go together.
        warn(f"Trial {number} is left out: {error}")
        trainer.progress.skip(runs)
        return None
    return point


def _score(runs: Sequence[Run]) -> float:
    """One failed seed fails the trial: the mean of the survivors would flatter it."""
    scores = outcome.final_scores([run.summary for run in runs])
    return statistics.mean(scores) if len(scores) == len(runs) else -math.inf


def _steps(runs: Sequence[Run]) -> int:
    return sum(run.summary["steps"] for run in runs)

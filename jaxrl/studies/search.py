"""Searching for settings with Optuna, a round of trials at a time."""

import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxrl.analysis.run import Run
from jaxrl.runs.reader import WINNER
from jaxrl.studies import outcome
from jaxrl.studies.grid import Point
from jaxrl.studies.space import Space
from jaxrl.studies.study import Study
from jaxrl.studies.trainer import Extras, Results, StudyTrainer
from jaxrl.support.components import import_extra
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.messages import warn

_FEWEST_FRESH_SEEDS = 5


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

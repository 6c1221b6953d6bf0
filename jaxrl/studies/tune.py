"""`tune`: training the rounds that `halving` plans, until a number of minutes are over."""

import json
import math
import statistics
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxrl.analysis.run import Run
from jaxrl.config.loading import ConfigSource, config_name, load_config, naming, to_plain
from jaxrl.config.raw import flatten
from jaxrl.runs.reader import STUDY, WINNER, StoredRun
from jaxrl.studies import outcome
from jaxrl.studies.grid import Point, make_point
from jaxrl.studies.halving import STAGES, WINNERS_MARGIN, Log, Planner, Round
from jaxrl.studies.study import Study
from jaxrl.studies.trainer import Extras, Results, StudyTrainer
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.files import digest
from jaxrl.support.messages import say, warn
from jaxrl.training.plan import checked_run_dir

_MOST_STEPS, _FEWEST_UPDATES, _TIMED_STEPS = 10**7, 100, 50_000
_HOST_EPISODES = 20
_TRIAL_KEYS = {
    "logging.sinks": [],
    "monitor.enabled": False,
    "evaluation.baseline": None,
    "evaluation.every_steps": None,
    "evaluation.gif": False,
}


def tune(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    minutes: float = 10,
    run_dir: str | PathLike[str] | None = None,
    resume: bool = False,
    env: Any = None,
    network: Any = None,
    algorithm: Any = None,
    optimizer: Any = None,
) -> Run:
    """Search for settings, train the winner on fresh seeds, and return the best of those runs.

    All that takes no longer than `minutes`. A key that you set stays as it is, and `total_steps`
    is the most that one run may take. The other arguments are as for `fit`.
    """
    began = time.monotonic()
    if isinstance(minutes, bool) or not (isinstance(minutes, int | float) and 0 < minutes < 1e6):
        raise InputError(f"minutes must be a positive number, not {minutes!r:.80}.")
    objects = UserObjects(env, network, algorithm, optimizer)
    loaded = load_config(config, overrides, objects)
    if not loaded.evaluation.episodes:
        raise InputError("evaluation.episodes: tune scores its trials by evaluating them.")
    if loaded.max_seconds is not None:
        raise InputError("max_seconds: tune shares out its time itself. Give it minutes.")
    path, name = checked_run_dir(run_dir, resume), config_name(config, loaded.env.id)
    changes = flatten(overrides or {}) | naming(objects)
    with closing(Study(path, name, resume)) as study:
        return _Tuner(study, config, changes, objects, began).run(60 * minutes)


class _Tuner:
    def __init__(
        self,
        study: Study,
        source: ConfigSource | None,
        overrides: dict[str, Any],
        objects: UserObjects,
        began: float,
    ) -> None:
        self._study, self._source, self._overrides = study, source, overrides
        self._config = config = load_config(source, overrides)
        task = {key: x for key, x in to_plain(config).items() if key not in ("logging", "monitor")}
        task_id = digest(json.dumps(task, sort_keys=True).encode())[:12]
        study.expect([], {"tune": config.env.id, "config": task_id})
        study.check_winner()
        try:  # Only numbers are read back, so a folder cannot name a key, a path or any code.
            self._log = Log.model_validate(study.manifest.get("tuning", {}))
        except ValidationError:
            raise InputError(f"Cannot read {study.path / STUDY}: it is damaged.") from None
        self._began, self._spent_before = began, self._log.seconds
        self._is_quiet = "console" not in config.logging.sinks
        quiet = config.changed("logging", sinks=())
        self._trainer = StudyTrainer(study, Extras(objects), quiet, STAGES[-1].seeds)
        self._deadline = math.inf
        self._fresh: Results = []
        self._compiled: set[int] = set()

    def run(self, seconds: float) -> Run:
        # Only now, so that bad input is answered without the seconds that importing JAX takes.
        from jaxrl.envs.protocol import HostEnvironment
        from jaxrl.studies.ranges import variants

        self._deadline = self._began + max(seconds - self._spent_before, seconds / 2)
        agent = self._trainer.agent(self._config)
        if isinstance(agent.env, HostEnvironment) and not self._config.layer("evaluation.episodes"):
            self._overrides = self._overrides | {"evaluation.episodes": _HOST_EPISODES}
        self._variants = variants(self._config, agent)
        update = agent.config.num_observers * (agent.config.algorithm.rollout_steps or 100)
        if any(trial.variant >= len(self._variants) for trial in self._log.trials):
            raise InputError(f"Cannot read {self._study.path / STUDY}: it is damaged.")
        most = self._config.total_steps if self._config.layer("total_steps") else _MOST_STEPS
        fewest = min(max(_FEWEST_UPDATES * update, 10**4), 10**5, most)
        self._ranges = cache(self._find_ranges)
        self._planner = Planner(
            self._log, self._config.seed, fewest, most, lambda: len(self._ranges(0))
        )
        self._trainer.least_seconds = max(seconds / 60, 1)
        try:
            self._time_variants()
            for index, stage in enumerate(STAGES):
                if not self._log.rounds_of(*(each.name for each in STAGES[index:])):
                    self._planner.plan(stage, self._left)
                for each in self._log.rounds_of(stage.name):
                    self._train(each)
        finally:
            if self._log.rounds and self._log.rounds[0].scores:
                self._save()
        return self._conclude()

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _time_variants(self) -> None:
        """Train each briefly with its defaults, while its compiling is worth the time."""
        for variant in range(len(self._variants)):
            if not any(each.variant == variant for each in self._log.rounds_of("timing")):
                if variant and not self._suits(variant):
                    continue
                is_late = len(self._log.rounds) > len(self._log.rounds_of("timing"))
                if variant and (is_late or not self._planner.can_afford_variant(self._left)):
                    keys = " ".join(f"{key}={x}" for key, x in self._variants[variant].items())
                    warn(f"There is no time to try {keys}. Give tune more minutes for that.")
                    continue
                steps = min(_TIMED_STEPS, self._planner.most_steps)
                self._planner.add_round("timing", [self._log.add_trial(variant, [])], 2, steps)
            for each in (each for each in self._log.rounds_of("timing") if each.variant == variant):
                self._train(each)

    def _suits(self, variant: int) -> bool:
        try:
            self._trainer.check([self._point(variant, {}, "")])
        except InputError:  # It does not go with a key that the user set.
            return False
        return True

    def _find_ranges(self, variant: int) -> dict[str, Any]:
        from jaxrl.studies.ranges import ranges

        return ranges(self._config, self._trainer.traced_agent(self._point(variant, {}, "").config))

    def _settings(self, trial: int) -> dict[str, Any]:
        from jaxrl.studies.ranges import settings_at

        variant, place = self._log.trials[trial].variant, self._log.trials[trial].place
        return settings_at(place, self._ranges(variant)) if place else {}

    def _point(self, variant: int, settings: dict[str, Any], folder: str, **more: Any) -> Point:
        point = make_point(self._source, self._overrides | more, self._variants[variant] | settings)
        return replace(point, folder=folder)

    def _train(self, this: Round) -> None:
        is_fresh, is_timing, trainer = this.stage == "fresh", this.stage == "timing", self._trainer
        if this.scores and not is_fresh:
            return
        keys = {"total_steps": this.steps, **({} if is_fresh else _TRIAL_KEYS)}
        points = [
            self._point(this.variant, self._settings(x), f"trial-{x:03}-{this.stage}", **keys)
            for x in this.trials
        ]
        self._note()
        earlier = [
            each for each in self._log.rounds if each.variant == this.variant and each.step_seconds
        ]
        runs, began = len(points) * len(this.seeds), time.monotonic()
        trainer.deadline = -math.inf
        if not is_timing:
            cost, spare = earlier[-1], self._left
            if not is_fresh:  # Slow trials must leave the winner time for whole runs.
                (length,) = (each.length for each in STAGES if each.name == this.stage)
                winner = cost.run_seconds + this.steps / length * cost.step_seconds
                spare -= WINNERS_MARGIN * STAGES[-1].seeds * winner
            trainer.deadline = began + spare - 2 - 1.5 * runs * cost.run_seconds
            if trainer.deadline < began and not is_fresh:
                this.scores, this.is_cut = [None] * len(points), True
                return
        results = trainer.train(points, this.seeds)
        if is_fresh:
            self._fresh = results
        if this.scores:
            return
        ended = time.monotonic()
        first, last = trainer.trained_between or (ended, ended)
        steps = sum(run.summary["steps"] for _, own in results for run in own)
        # Only a first round compiles, but each run copies its teacher.
        is_usual = earlier or self._config.imitate.policy
        this.run_seconds = (ended - last + (first - began) * bool(is_usual)) / runs
        this.step_seconds, this.start_seconds = (
            max(last - first, 1e-3) / max(steps, 1),
            first - began,
        )
        if earlier and this.variant not in self._compiled:  # It was resumed, which spoils both.
            this.run_seconds, this.step_seconds = earlier[-1].run_seconds, earlier[-1].step_seconds
        self._compiled.add(this.variant)
        this.scores = [_score(own) for _, own in results]
        finished = outcome.final_scores([run.summary for _, own in results for run in own])
        if not finished and (is_fresh or this is self._log.rounds[0]):
            outcome.list_failures(results)
            this.scores = []
            raise TrainingError(f"No run of {points[0].folder} in {self._study.path} finished.")
        effort = f"{this.stage}: {runs} run{'s' * (runs > 1)} of {steps // runs:,} steps"
        is_cut = any(run.summary["out_of_time"] for _, own in results for run in own)
        if is_cut and not (is_fresh or is_timing) and 2 * steps < runs * this.steps:
            this.scores, this.is_cut = [None] * len(points), True
            warn(f"{effort} is too short to judge, as time ran out, and does not count.")
        elif not self._is_quiet and (best := max(filter(None, this.scores), default=None)):
            say(f"{effort}. The best trial's mean return is {best[0]:.5g}.")
        self._save()

    def _note(self) -> None:
        self._log.seconds = round(self._spent_before + time.monotonic() - self._began, 3)
        self._study.manifest["tuning"] = self._log.model_dump()

    def _save(self) -> None:
        self._note()
        self._study.record([])

    def _conclude(self) -> Run:
        ((winner, runs),) = self._fresh
        self._study.write_winner(winner.config)
        if any(run.summary["out_of_time"] for run in runs):
            warn(f"Time ran out before the winner's {winner.config.total_steps:,} steps.")
        if not any(any(each.scores) for each in self._log.rounds_of("wide")):
            warn("The time was enough only for the defaults. Give tune more minutes.")
        finished = [run for run in runs if outcome.final_scores([run.summary])]
        best = max(finished, key=lambda run: run.summary["evaluation"]["final"])
        if not self._is_quiet:
            path: Path = self._study.path
            head = f"The winner: {winner.label or 'the defaults'}."
            lines = [head, f"On {len(runs)} fresh seeds, for {best.summary['steps']:,} steps:"]
            lines += outcome.table([(replace(winner, settings={}), runs)])
            outcome.show([*lines, f"Its config: {path / WINNER}", f"Its best run: {best.path}"])
        outcome.list_failures(self._fresh)
        return best


def _score(runs: list[Run]) -> list[float] | None:
    """Of trials that end level, the one that got there sooner has the higher training return."""
    finals = outcome.final_scores([run.summary for run in runs])
    if len(finals) < len(runs):
        return None
    returns = [x for run in runs for x in StoredRun(run.path).metrics["episode/return_mean"]]
    returns = list(filter(math.isfinite, returns))
    return [statistics.mean(finals), float(statistics.fmean(returns or [0]))]

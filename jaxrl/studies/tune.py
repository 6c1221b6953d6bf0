"""`tune`: the best settings that a number of minutes can find, by successive halving.

Many trials get a short run, and only the best get a longer one. Each run starts afresh on a new
seed, so that its schedules are whole and luck does not carry over.
"""

import json
import math
import random
import statistics
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, NonNegativeInt, ValidationError

from jaxrl.analysis.run import Run
from jaxrl.config.loading import ConfigSource, config_name, load_config, naming, to_plain
from jaxrl.config.raw import flatten
from jaxrl.runs.reader import STUDY, WINNER, StoredRun
from jaxrl.studies import outcome
from jaxrl.studies.grid import Point, make_point
from jaxrl.studies.study import Study
from jaxrl.studies.trainer import Extras, Results, StudyTrainer
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, TrainingError
from jaxrl.support.files import digest
from jaxrl.support.messages import say, warn
from jaxrl.training.plan import checked_run_dir


class Stage(NamedTuple):
    name: str
    trials: int
    seeds: int
    length: float
    """Of its runs, as a share of the winner's."""


_STAGES = (
    Stage("wide", 15, 1, 0.25),
    Stage("near", 6, 1, 0.25),
    Stage("longer", 4, 1, 0.5),
    Stage("final", 2, 2, 1),
    Stage("fresh", 1, 4, 1),
)
_MOST_STEPS, _FEWEST_UPDATES, _TIMED_STEPS = 10**7, 100, 50_000
_SHARE_TO_PLAN = 0.85
"""Of the time that is left, as speeds vary."""
_WINNERS_MARGIN = 1.5
_MOST_TIMES_THE_TRIALS = 4
"""Time that longer runs cannot use goes to more trials."""
_HOST_EPISODES = 20
_TRIAL_KEYS = {
    "logging.sinks": [],
    "monitor.enabled": False,
    "evaluation.baseline": None,
    "evaluation.every_steps": None,
    "evaluation.gif": False,
}


class Trial(BaseModel):
    variant: NonNegativeInt
    place: list[float]
    """In each range, from 0 to 1. Empty for the variant's defaults."""


class Round(BaseModel):
    """Trials of one variant that train together."""

    stage: str
    variant: NonNegativeInt
    trials: list[NonNegativeInt]
    seeds: list[NonNegativeInt]
    steps: int
    scores: list[list[float] | None] = []
    """For each trial, its evaluation and its mean training return. None if it failed."""
    step_seconds: float = 0
    run_seconds: float = 0
    """What a run costs besides its steps."""
    start_seconds: float = 0


class _Log(BaseModel):
    """What `study.json` holds of the tuning so far."""

    seconds: float = 0
    trials: list[Trial] = []
    rounds: list[Round] = []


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
            self._log = _Log.model_validate(study.manifest.get("tuning", {}))
        except ValidationError:
            raise InputError(f"Cannot read {study.path / STUDY}: it is damaged.") from None
        self._rounds, self._trials, self._began = self._log.rounds, self._log.trials, began
        self._spent_before = self._log.seconds
        self._is_quiet = "console" not in config.logging.sinks
        quiet = config.changed("logging", sinks=())
        self._trainer = StudyTrainer(study, Extras(objects), quiet, _STAGES[-1].seeds)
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
        self._fewest_steps = min(max(_FEWEST_UPDATES * update, 10**4), 10**5, self._most_steps)
        self._trainer.least_seconds = max(seconds / 60, 1)
        try:
            self._time_variants()
            for index, stage in enumerate(_STAGES):
                if not self._rounds_of(*(each.name for each in _STAGES[index:])):
                    self._plan(stage, _STAGES[index:])
                for each in self._rounds_of(stage.name):
                    self._train(each)
        finally:
            if self._rounds and self._rounds[0].scores:
                self._save()
        return self._conclude()

    # Planning.

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def _most_steps(self) -> int:
        return self._config.total_steps if self._config.layer("total_steps") else _MOST_STEPS

    def _time_variants(self) -> None:
        """Train each briefly with its defaults, while its compiling is worth the time."""
        for variant in range(len(self._variants)):
            if not any(each.variant == variant for each in self._rounds_of("timing")):
                if variant and not self._has_time_to_compile(variant):
                    continue
                steps = min(_TIMED_STEPS, self._most_steps)
                self._add_round("timing", [self._add_trial(variant, [])], 2, steps)
            for each in (each for each in self._rounds_of("timing") if each.variant == variant):
                self._train(each)

    def _has_time_to_compile(self, variant: int) -> bool:
        first = self._rounds[0]
        needed = first.start_seconds + 2 * first.run_seconds
        needed = max(5 * needed, 10 * self._fewest_steps * first.step_seconds)
        if self._left < needed or len(self._rounds) > len(self._rounds_of("timing")):
            return False
        try:
            self._trainer.check([self._point(variant, {}, "")])
        except InputError:  # It does not go with a key that the user set.
            return False
        return True

    def _plan(self, stage: Stage, to_come: tuple[Stage, ...]) -> None:
        """Share the time that is left among the stages that are, by the latest speeds."""
        ranked, timed = self._ranking(), [each.variant for each in self._rounds_of("timing")]
        in_play = timed if stage.name == "wide" else [self._trials[x].variant for x in ranked[:2]]
        latest = {each.variant: each for each in self._rounds if each.step_seconds}
        costs = [latest[x] for x in (in_play[:1] if stage.name == "fresh" else in_play)]
        per_step = statistics.mean(each.step_seconds for each in costs)
        per_run = statistics.mean(each.run_seconds for each in costs)

        def seconds(stages: tuple[Stage, ...], steps: float) -> float:
            return sum(x.trials * x.seeds * (per_run + x.length * steps * per_step) for x in stages)

        left = _SHARE_TO_PLAN * self._left
        if len(to_come) > 1:
            to_come = (*to_come[:-1], to_come[-1]._replace(length=_WINNERS_MARGIN))
        fixed = seconds(to_come, 0)
        steps = min((left - fixed) / (seconds(to_come, 1) - fixed), self._most_steps)
        # Runs that are too short tell nothing, so with little time there are fewer trials.
        steps = max(steps, self._fewest_steps)
        if stage.name == "fresh":
            self._add_round(stage.name, ranked[:1], stage.seeds, int(steps))
            return
        share = (left - seconds(to_come[-1:], steps)) / seconds(to_come[:-1], steps)
        most = _MOST_TIMES_THE_TRIALS if stage.name in ("wide", "near") else 1
        count, steps = round(stage.trials * min(share, most)), math.ceil(stage.length * steps)
        if stage.name == "wide":
            trials = self._new_trials(timed, count, [])
        elif stage.name == "near" and len(ranked) > 1:
            trials = self._new_trials(timed, count, ranked[:3])
            steps = self._rounds_of("wide")[0].steps
        elif min(count, len(ranked)) < 2:
            trials = []
        elif stage.name == "longer":  # Short runs may have been unfair to the defaults.
            trials = list(dict.fromkeys([0, *ranked]))[:count]
        else:
            trials = ranked[:count]
        for variant in timed:
            if own := [trial for trial in trials if self._trials[trial].variant == variant]:
                self._add_round(stage.name, own, stage.seeds, steps)

    def _new_trials(self, timed: list[int], count: int, leaders: list[int]) -> list[int]:
        """Around the leaders or, with none, each variant's defaults and then anywhere."""
        if count < 2 or (leaders and not self._ranges(0)):
            return []
        trials = [] if leaders else [each.trials[0] for each in self._rounds_of("timing")]
        for index in range(len(trials), count if self._ranges(0) else 0):
            draws = random.Random(f"{self._config.seed} {len(self._trials)}")
            place = [draws.random() for _ in self._ranges(0)]
            variant = timed[index % len(timed)]
            if leaders:
                leader = leaders[index % len(leaders)]
                centre = self._trials[leader].place or [0.5] * len(place)
                place, variant = (
                    [draws.gauss(x, 0.15) for x in centre],
                    self._trials[leader].variant,
                )
            trials.append(self._add_trial(variant, place))
        return trials

    def _ranking(self) -> list[int]:
        """The trials of the last stage that was scored, best first. Earlier ones win ties."""
        for stages in (["final"], ["longer"], ["wide", "near"]):
            pairs = (x for each in self._rounds_of(*stages) for x in zip(each.trials, each.scores))  # noqa: B905
            if scores := {trial: score for trial, score in sorted(pairs) if score}:
                return sorted(scores, key=lambda trial: scores[trial], reverse=True)
        return [0]

    def _add_trial(self, variant: int, place: list[float]) -> int:
        self._trials.append(Trial(variant=variant, place=place))
        return len(self._trials) - 1

    def _add_round(self, stage: str, trials: list[int], seeds: int, steps: int) -> None:
        """The trials of a stage share their seeds, which no other stage has."""
        number = ["timing", *(each.name for each in _STAGES)].index(stage)
        own = [(self._config.seed + 10 * number + index) % 2**32 for index in range(seeds)]
        variant = self._trials[trials[0]].variant
        self._rounds.append(
            Round(stage=stage, variant=variant, trials=trials, seeds=own, steps=steps)
        )

    def _rounds_of(self, *stages: str) -> list[Round]:
        return [each for each in self._rounds if each.stage in stages]

    # Training.

    def _ranges(self, variant: int) -> dict[str, Any]:
        from jaxrl.studies.ranges import ranges

        return ranges(self._config, self._trainer.traced_agent(self._point(variant, {}, "").config))

    def _settings(self, trial: int) -> dict[str, Any]:
        from jaxrl.studies.ranges import settings_at

        variant, place = self._trials[trial].variant, self._trials[trial].place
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
            each for each in self._rounds if each.variant == this.variant and each.step_seconds
        ]
        runs, began = len(points) * len(this.seeds), time.monotonic()
        trainer.deadline = -math.inf
        if not is_timing:
            cost, spare = earlier[-1], self._left
            if not is_fresh:  # Slow trials must leave the winner time for whole runs.
                (length,) = (each.length for each in _STAGES if each.name == this.stage)
                winner = cost.run_seconds + this.steps / length * cost.step_seconds
                spare -= _WINNERS_MARGIN * _STAGES[-1].seeds * winner
            trainer.deadline = began + spare - 2 - 1.5 * runs * cost.run_seconds
            if trainer.deadline < began and not is_fresh:
                this.scores = [None] * len(points)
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
        if not finished and (is_fresh or this is self._rounds[0]):
            outcome.list_failures(results)
            this.scores = []
            raise TrainingError(f"No run of {points[0].folder} in {self._study.path} finished.")
        effort = f"{this.stage}: {runs} run{'s' * (runs > 1)} of {steps // runs:,} steps"
        is_cut = any(run.summary["out_of_time"] for _, own in results for run in own)
        if is_cut and not (is_fresh or is_timing) and 2 * steps < runs * this.steps:
            this.scores = [None] * len(points)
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
        if not any(any(each.scores) for each in self._rounds_of("wide")):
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

"""What `tune` trains next, by successive halving within the time that is left.

Many trials get a short run, and only the best get a longer one. Each run starts afresh on a new
seed, so that its schedules are whole and luck does not carry over.
"""

import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from pydantic import BaseModel, NonNegativeInt, model_validator


class Stage(NamedTuple):
    name: str
    trials: int
    seeds: int
    length: float
    """Of its runs, as a share of the winner's."""


STAGES = (
    Stage("wide", 15, 1, 0.25),
    Stage("near", 6, 1, 0.25),
    Stage("longer", 4, 1, 0.5),
    Stage("final", 2, 2, 1),
    Stage("fresh", 1, 4, 1),
)
_SHARE_TO_PLAN = 0.85
"""Of the time that is left, as speeds vary."""
WINNERS_MARGIN = 1.5
_MOST_TIMES_THE_TRIALS = 4
"""Time that longer runs cannot use goes to more trials."""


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
    is_cut: bool = False
    """Time ran out before its trials could be judged."""
    step_seconds: float = 0
    run_seconds: float = 0
    """What a run costs besides its steps."""
    start_seconds: float = 0


class Log(BaseModel):
    """What `study.json` holds of the tuning so far."""

    seconds: float = 0
    trials: list[Trial] = []
    rounds: list[Round] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for each in self.rounds:
            if not each.trials or max(each.trials) >= len(self.trials):
                raise ValueError("a round names no known trial")
            if any(self.trials[trial].variant != each.variant for trial in each.trials):
                raise ValueError("a round has a trial of another variant")
        return self

    def ranking(self) -> list[int]:
        """The trials of the last stage that was scored, best first. Earlier ones win ties."""
        for stages in (["final"], ["longer"], ["wide", "near"]):
            if "wide" not in stages and any(each.is_cut for each in self.rounds_of(*stages)):
                continue  # A leader that had no turn must not lose to one that had.
            pairs = (x for each in self.rounds_of(*stages) for x in zip(each.trials, each.scores))  # noqa: B905
            if scores := {trial: score for trial, score in sorted(pairs) if score}:
                return sorted(scores, key=lambda trial: scores[trial], reverse=True)
        return [0]

    def add_trial(self, variant: int, place: list[float]) -> int:
        self.trials.append(Trial(variant=variant, place=place))
        return len(self.trials) - 1

    def rounds_of(self, *stages: str) -> list[Round]:
        return [each for each in self.rounds if each.stage in stages]


@dataclass
class Planner:
    """Adds trials and rounds to the log."""

    log: Log
    seed: int
    fewest_steps: int
    most_steps: int
    dimensions: Callable[[], int]
    """How many ranges there are. Finding that out traces the algorithm."""

    def can_afford_variant(self, seconds_left: float) -> bool:
        """Whether compiling another takes little of the time, or time that no trial needs."""
        first = self.log.rounds[0]
        compiling = first.start_seconds + 2 * first.run_seconds
        trials = _seconds(first.run_seconds, first.step_seconds, STAGES, self.most_steps)
        usual = max(5 * compiling, 10 * self.fewest_steps * first.step_seconds)
        return seconds_left >= min(usual, 2 * compiling + trials)

    def plan(self, stage: Stage, seconds_left: float) -> None:
        """Share the time that is left among the stages that are, by the latest speeds."""
        to_come = STAGES[STAGES.index(stage) :]
        ranked, timed = self.log.ranking(), [each.variant for each in self.log.rounds_of("timing")]
        in_play = (
            timed if stage.name == "wide" else [self.log.trials[x].variant for x in ranked[:2]]
        )
        latest = {each.variant: each for each in self.log.rounds if each.step_seconds}
        costs = [latest[x] for x in (in_play[:1] if stage.name == "fresh" else in_play)]
        per_step = statistics.mean(each.step_seconds for each in costs)
        per_run = statistics.mean(each.run_seconds for each in costs)
        seconds = partial(_seconds, per_run, per_step)

        left = _SHARE_TO_PLAN * seconds_left
        if len(to_come) > 1:
            to_come = (*to_come[:-1], to_come[-1]._replace(length=WINNERS_MARGIN))
        fixed = seconds(to_come, 0)
        steps = min((left - fixed) / (seconds(to_come, 1) - fixed), self.most_steps)
        # Runs that are too short tell nothing, so with little time there are fewer trials.
        steps = max(steps, self.fewest_steps)
        if stage.name == "fresh":
            self.add_round(stage.name, ranked[:1], stage.seeds, int(steps))
            return
        share = (left - seconds(to_come[-1:], steps)) / seconds(to_come[:-1], steps)
        most = _MOST_TIMES_THE_TRIALS if stage.name in ("wide", "near") else 1
        count, steps = round(stage.trials * min(share, most)), math.ceil(stage.length * steps)
        if stage.name == "wide":
            trials = self._new_trials(timed, count, [])
        elif stage.name == "near" and len(ranked) > 1:
            trials = self._new_trials(timed, count, ranked[:3])
            steps = self.log.rounds_of("wide")[0].steps
        elif min(count, len(ranked)) < 2:
            trials = []
        elif stage.name == "longer":  # Short runs may have been unfair to the defaults.
            trials = list(dict.fromkeys([0, *ranked]))[:count]
        else:
            trials = ranked[:count]
        for variant in timed:
            if own := [trial for trial in trials if self.log.trials[trial].variant == variant]:
                self.add_round(stage.name, own, stage.seeds, steps)

    def _new_trials(self, timed: list[int], count: int, leaders: list[int]) -> list[int]:
        """Around the leaders or, with none, each variant's defaults and then anywhere."""
        if count < 2 or (leaders and not self.dimensions()):
            return []
        trials = [] if leaders else [each.trials[0] for each in self.log.rounds_of("timing")]
        for index in range(len(trials), count if self.dimensions() else 0):
            draws = random.Random(f"{self.seed} {len(self.log.trials)}")
            place = [draws.random() for _ in range(self.dimensions())]
            variant = timed[index % len(timed)]
            if leaders:
                leader = leaders[index % len(leaders)]
                centre = self.log.trials[leader].place or [0.5] * len(place)
                place, variant = (
                    [draws.gauss(x, 0.15) for x in centre],
                    self.log.trials[leader].variant,
                )
            trials.append(self.log.add_trial(variant, place))
        return trials

    def add_round(self, stage: str, trials: list[int], seeds: int, steps: int) -> None:
        """The trials of a stage share their seeds, which no other stage has."""
        number = ["timing", *(each.name for each in STAGES)].index(stage)
        own = [(self.seed + 10 * number + index) % 2**32 for index in range(seeds)]
        variant = self.log.trials[trials[0]].variant
        self.log.rounds.append(
            Round(stage=stage, variant=variant, trials=trials, seeds=own, steps=steps)
        )


def _seconds(per_run: float, per_step: float, stages: tuple[Stage, ...], steps: float) -> float:
    """What these stages take, if the winner's runs have that many steps."""
    return sum(x.trials * x.seeds * (per_run + x.length * steps * per_step) for x in stages)

"""Match groups across environments, and compare them on the environments that they all share."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxrl.analysis import statistics
from jaxrl.analysis.report.groups import Group, by_env, labels
from jaxrl.analysis.settings import differing_keys, value_of
from jaxrl.analysis.statistics import Estimate
from jaxrl.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Method:
    """The same group on several environments."""

    label: str
    groups: dict[str, Group]
    """By environment."""


@dataclass(frozen=True)
class Aggregate:
    score: str
    """Which kind of score is compared."""
    methods: list[Method]
    scales: dict[str, tuple[float, float]]
    """The returns that count as 0 and 1, for each environment that is compared."""
    left_out: list[str]
    """A sentence for each environment and each group that is not compared."""

    def groups(self, method: Method) -> list[Group]:
        return [method.groups[env] for env in self.scales]

    def seeds(self, method: Method) -> list[int]:
        return [group.scores[self.score].seeds for group in self.groups(method)]

    def stand_ins(self, method: Method) -> int:
        return sum(group.scores[self.score].stand_ins for group in self.groups(method))

    @cached_property
    def iqms(self) -> dict[Method, Estimate]:
        """The highest first."""
        found = {each: statistics.aggregate_iqm(self._normalised(each)) for each in self.methods}
        return dict(sorted(found.items(), key=lambda item: -item[1].value))

    def improvement(self, ours: Method, theirs: Method) -> Estimate:
        return statistics.probability_of_improvement(
            *([group.values(self.score) for group in self.groups(x)] for x in (ours, theirs))
        )

    def _normalised(self, method: Method) -> list[Float[np.ndarray, " seed"]]:
        # Where nothing ever scored differently, the span is 0 and so is every score.
        return [
            (np.array(method.groups[env].values(self.score)) - low) / (high - low or 1)
            for env, (low, high) in self.scales.items()
        ]


def aggregate(groups: Sequence[Group]) -> Aggregate | None:
    """None unless the groups that ran on several environments share at least two."""
    scored = [group for group in groups if group.env and group.scores]
    matched = match_groups(scored)
    methods = [method for method in matched if len(method.groups) > 1]
    peers = by_env(scored)
    lacking = {env: [each.label for each in methods if env not in each.groups] for env in peers}
    shared = [env for env in peers if methods and not lacking[env]]
    if len(shared) < 2:
        return None
    left_out = [
        f"{env} is left out, as it has no scores of {'; '.join(names)}."
        for env, names in lacking.items()
        if names
    ]
    left_out += [
        f"{env} is left out, as it has no scores."
        for env in by_env(groups)
        if env and env not in peers
    ]
    left_out += [
        f"{method.label} is left out, as it ran only on {next(iter(method.groups))}."
        for method in matched
        if method not in methods
    ]
    compared = [method.groups[env] for method in methods for env in shared]
    names = [x for x in ("final", "training") if all(x in group.scores for group in compared)]
    if not names:
        return None
    scales = {env: peers[env][0].reference or _own_scale(peers[env], names[0]) for env in shared}
    return Aggregate(names[0], methods, scales, left_out)


def match_groups(groups: Sequence[Group]) -> list[Method]:
    """Match by label, else by algorithm, and then by what tells groups on one environment apart.

    Settings that differ only between environments are ignored, as each may be tuned apart.
    """
    named = defaultdict(list)
    for group in groups:
        key = "label" if group.settings.get("label") else "algorithm.name"
        named[key, value_of(group.settings, key)].append(group)
    parts = [part for (key, _), alike in named.items() for part in _split(alike, [key])]
    settings = [{k: v for k, v in part[0].settings.items() if k in keys} for part, keys in parts]
    return [
        Method(label, {group.env: group for group in part})
        for label, (part, _) in zip(labels(settings), parts, strict=True)
    ]


def _split(groups: list[Group], keys: list[str]) -> list[tuple[list[Group], list[str]]]:
    """Split until no part has two groups on one environment. Give the keys that made each part."""
    envs = by_env(groups).values()
    if len(envs) == len(groups):
        return [(groups, keys)]
    telling = [key for peers in envs for key in differing_keys(each.settings for each in peers)]
    # The key under study has the same few values everywhere, and one that was tuned has many.
    key = min(telling, key=lambda key: len({value_of(group.settings, key) for group in groups}))
    by_value = defaultdict(list)
    for group in groups:
        by_value[value_of(group.settings, key)].append(group)
    return [part for alike in by_value.values() for part in _split(alike, [*keys, key])]


def _own_scale(peers: Sequence[Group], score: str) -> tuple[float, float]:
    """From about an untrained policy to the best seed.

    From the worst seed instead, a task that all have solved would stretch noise over the scale.
    """
    scores = [value for group in peers if score in group.scores for value in group.values(score)]
    starts = [run.scores.first for group in peers for run in group.runs]
    return min(value for value in scores + starts if value is not None), max(scores)


def checked_reference(reference: Any) -> dict[str, tuple[float, float]]:
    if not isinstance(reference, Mapping):
        example = "{'CartPole-v1': (22, 500)}"
        raise InputError(f"reference: expected such as {example}, but got {reference!r:.80}.")
    checked = {}
    for env, ends in reference.items():
        match tuple(ends) if isinstance(ends, Sequence | np.ndarray) else None:
            case (Real() as low, Real() as high) if 0 < float(high) - float(low) < math.inf:
                checked[str(env)] = float(low), float(high)
            case _:
                raise InputError(
                    f"reference: {env} needs two finite returns, the lower first, not {ends!r:.80}."
                )
    return checked


def check_reference_fits(found: Aggregate | None) -> None:
    """Some environments on the user's scale and the rest on the report's would mean nothing."""
    if found is None:
        raise InputError(
            "reference: it scales scores across environments, but the groups do not share two."
        )
    if missing := [group.env for group in found.groups(found.methods[0]) if not group.reference]:
        raise InputError(f"reference: give a low and a high return for {', '.join(missing)} too.")

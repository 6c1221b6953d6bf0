"""What a reader must know before trusting the figures."""

from collections.abc import Sequence

from jaxrl.analysis.diagnosis.finding import tally
from jaxrl.analysis.report.aggregate import aggregate
from jaxrl.analysis.report.grouping import Group
from jaxrl.analysis.report.reading import RunResult
from jaxrl.analysis.settings import show_value
from jaxrl.studies.scores import SeedScore
from jaxrl.support.components import (
    KEYS,
    is_users,
    split_id,
)


def problems(groups: Sequence[Group]) -> list[str]:
    """A sentence for each run that did not finish, lacks a score or a log, or repeats a seed."""
    found = []
    for group in groups:
        for run in group.runs:
            if run.status != "finished":
                found.append(f"{_unfinished(run)} {_how_it_counts(group, run)}")
            elif (score := _main_score(group, run)) and score.stand_in:
                found.append(f"{run.path} has no finite final score. {_how_it_counts(group, run)}")
            found += [f"{damage} The run counts without that log." for damage in run.damage]
        found += _assumed(group)
        if len(suites := {" ".join(map(str, x.suite)) for x in group.runs if x.suite[1]}) > 1:
            found.append(
                f"The seeds of {group.label} were trained with {' and '.join(sorted(suites))}, "
                "and the task may differ between those."
            )
        counted = {run.seed: run.path for run in group.runs}
        found += [
            f"{run.path} ({run.status}) has the same seed and settings as {counted[run.seed]}, "
            "so it is listed but not counted."
            for run in group.repeats
        ]
    return found


def findings(groups: Sequence[Group]) -> list[str]:
    """Each kind of trouble once for each group, with the evidence of the first seed that has it."""
    found, several = [], len({group.env for group in groups}) > 1
    for group in groups:
        name = f"{group.label} on {group.env}" if several else group.label
        for count, path, finding in tally({run.path: run.findings for run in group.runs}):
            seeds = f"{count} of {len(group.runs)} seeds, such as " * (len(group.runs) > 1)
            found.append(f"In {name} ({seeds}{path}): {finding}")
        if causes := [run.undiagnosed for run in group.runs if run.undiagnosed]:
            found.append(f"In {name}, {len(causes)} could not be diagnosed: {causes[0]}")
    return found


def _assumed(group: Group) -> list[str]:
    """Earlier releases recorded neither the user's code nor the size of an image."""
    runs = group.runs + group.repeats
    own = any(
        is_users(str(group.settings.get(key, ""))) for key in KEYS.values() if key != "env.id"
    )
    own |= is_users(split_id(str(group.settings.get("env.id")))[1])
    layers = {show_value(run.settings.values.get("network.channels")) for run in runs}
    unsure = own or (group.settings.get("network.kind") == "cnn" and len(layers) > 1)
    old = [run for run in runs if not run.settings.records_code]
    if not (unsure and old and (len(old) < len(runs) or group.repeats)):
        return []
    others = f" and {len(old) - 1:,} more" if len(old) > 1 else ""
    return [
        f"An earlier jaxrl stored {old[0].path}{others} with no record of the code. Only the "
        f"config puts {'them' if others else 'it'} in the group {group.label}. If that is wrong, "
        "add a `label` to config.yaml."
    ]


def cautions(groups: Sequence[Group]) -> list[str]:
    sizes = [len(group.runs) for group in groups]
    found = []
    if 1 in sizes:
        found.append("A group with one seed has no interval.")
    if not any("final" in group.scores for group in groups):
        found.append("No run was evaluated, so there are no final or best evaluation scores.")
    if len({group.env for group in groups} - {""}) > 1 and aggregate(groups) is None:
        found.append(
            "There is no aggregate, as the groups do not all have scores on the same two or more "
            "environments. Groups that share a label are matched across environments."
        )
    return found


def _unfinished(run: RunResult) -> str:
    verbs = {"failed": "failed", "running": "was still running, or was killed,"}
    cause = f": {run.error.rstrip('.')}" if run.error else ""
    verb = verbs.get(run.status, f"was {run.status}")
    return f"{run.path} {verb} at step {run.steps:,}{cause}."


def _main_score(group: Group, run: RunResult) -> SeedScore | None:
    return group.score_of(run, "final") or group.score_of(run, "training")


def _how_it_counts(group: Group, run: RunResult) -> str:
    score = _main_score(group, run)
    if score is None:
        return "It has no score, and no run on its environment has one to stand in."
    if "final" in run.scores.own:
        return f"It counts by its last evaluation, {score.value:.5g}."
    if "training" in run.scores.own:
        return f"It has no evaluation, and counts by its last training return, {score.value:.5g}."
    return (
        f"It logged no return, and counts as {score.value:.5g}, the lowest that any run logged on "
        "its environment."
    )

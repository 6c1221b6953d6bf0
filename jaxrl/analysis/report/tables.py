"""What a report's tables and notes say, whatever format they are written in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median

from jaxrl.analysis.diagnosis import tally
from jaxrl.analysis.report.aggregate import Aggregate, Method, aggregate
from jaxrl.analysis.report.groups import SCORES, Group, RunResult, Score, baselines, by_env
from jaxrl.analysis.scores import LAST_EPISODES, STAND_INS, SeedScore
from jaxrl.analysis.settings import ENCODING, differing_keys, show_value
from jaxrl.analysis.statistics import Estimate, unseen_share
from jaxrl.config.schema import Convention

MISSING = "\N{EN DASH}"
UNFINISHED = ("failed", "interrupted", "running")

_MEANINGS = {
    "final": "Mean return in each seed's last evaluation",
    "best": "Mean return, which luck inflates, in each seed's best evaluation",
    "training": f"Mean return of each seed's last {LAST_EPISODES} or more training episodes",
}
_INTERVALS = "Brackets hold 95% intervals across seeds. IQM is the interquartile mean."
TIED = "Tied seeds show no spread, so they give no interval."
_MOST_PAIRED = 5  # Of more groups, only the first is set against the others.
_SOLVING = "Steps to solve is the median over all seeds, so it needs more than half to solve."


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int
    """How many columns, from the left, hold words. The rest hold numbers."""
    flagged: frozenset[int] = frozenset()
    """The rows with a run that did not finish."""


class Contents:
    """All that a report says, worked out once for every format."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.aggregate = aggregate(groups)
        self.score_tables = score_tables(groups)
        self.aggregate_tables = aggregate_tables(self.aggregate)
        self.settings_table = settings_table(groups)
        self.runs_table = runs_table(groups)
        self.problems = problems(groups)
        self.findings = findings(groups)
        self.cautions = cautions(groups, self.aggregate)


# Tables of each group's scores, settings and runs.


def score_tables(groups: Sequence[Group]) -> list[Table]:
    """A table for each kind of score that any run has. The first also says how fast they solved."""
    names = [name for name in SCORES if any(name in group.scores for group in groups)] or ["final"]
    has_target = any(group.solved is not None for group in groups)
    return [_score_table(groups, name, has_target and name == names[0]) for name in names]


def settings_table(groups: Sequence[Group]) -> Table | None:
    differing = differing_keys(group.settings for group in groups)
    keys = [key for key in differing if key not in ("env.id", "label")]
    if not keys:
        return None
    header, names = _names(groups)
    rows = [
        [*name, *(show_value(group.settings.get(key, MISSING)) for key in keys)]
        for name, group in zip(names, groups, strict=True)
    ]
    caption = "Every setting that differs between the groups."
    return Table("Settings", caption, header + keys, rows, len(header) + len(keys))


def runs_table(groups: Sequence[Group]) -> Table:
    header, names = _names(groups)
    header += ["Folder", "Status"]
    scales = {score: _scales(groups, score) for score in SCORES}
    rows: list[list[str]] = []
    flagged = set()
    for name, group in zip(names, groups, strict=True):
        for run in group.runs + group.repeats:
            if run.status != "finished":
                flagged.add(len(rows))
            status = f"{run.status}, not counted" if run in group.repeats else run.status
            counts = [_count(run.steps), _count(run.solved_at_step)]
            scores = [_seed_score(group.score_of(run, s), scales[s][group.env]) for s in SCORES]
            seed = MISSING if run.seed is None else str(run.seed)
            rows.append([*name, str(run.path), status, seed, *counts, *scores])
    numbers = ["Seed", "Steps", "Solved at", "Final", "Best", "Training"]
    caption = "Every run that was found."
    if any(score.stand_ins for group in groups for score in group.scores.values()):
        caption += " A score in parentheses is a stand-in."
    return Table("Runs", caption, header + numbers, rows, len(header), frozenset(flagged))


def _score_table(groups: Sequence[Group], name: str, with_solving: bool) -> Table:
    header, names = _names(groups)
    scales = _scales(groups, name)
    rows = []
    for cells, group in zip(names, groups, strict=True):
        score = group.scores.get(name)
        row = [*cells, _seeds(group, score)]
        if score:
            row += [show_estimate(value, scales[group.env]) for value in (score.mean, score.iqm)]
        else:
            row += [MISSING, MISSING]
        if with_solving:
            solved = MISSING if group.solved is None else f"{group.solved}/{len(group.runs)}"
            row += [solved, _count(group.steps_to_solve)]
        rows.append(row)
    numbers = ["Seeds", "Mean", "IQM", *(["Solved", "Steps to solve"] if with_solving else [])]
    # With one environment no column names it, and a table in a paper must stand on its own.
    env = groups[0].env if len(by_env(groups)) == 1 else ""
    meaning = f"{_MEANINGS[name]}{env and f' on {env}'}."
    caption = " ".join([meaning, _INTERVALS, *_remarks(groups, name), *[_SOLVING] * with_solving])
    flagged = frozenset(i for i, g in enumerate(groups) if g.count("finished") < len(g.runs))
    return Table(SCORES[name], caption, header + numbers, rows, len(header), flagged)


def _remarks(groups: Sequence[Group], name: str) -> list[str]:
    """They go in the caption, which is all that a table in a paper keeps."""
    scores = [group.scores[name] for group in groups if name in group.scores]
    found = []
    scenarios = sorted({run.scores.best_by or "" for g in groups for run in g.runs} - {""})
    if name == "best" and scenarios:
        found.append(f"With best_by, it is the return in that scenario ({', '.join(scenarios)}).")
    for env, peers in by_env(groups).items() if name == "final" else ():
        for rule, score in baselines(peers).items():
            found.append(f"On the same episodes of {env}, the baseline {rule} scores {score:.4g}.")
    if any(score.stand_ins for score in scores):
        found.append(STAND_INS)
    if any(score.iqm.tied for score in scores):
        found.append(TIED)
    if seeds := min((score.seeds for score in scores if score.mean.tied), default=0):
        share = f"{unseen_share(seeds):.0%}"
        found.append(f"When {seeds} seeds tie, up to {share} of others may still score otherwise.")
    return found


def _names(groups: Sequence[Group]) -> tuple[list[str], list[list[str]]]:
    if len(by_env(groups)) == 1:
        return ["Group"], [[group.label] for group in groups]
    return ["Environment", "Group"], [[group.env, group.label] for group in groups]


def _seeds(group: Group, score: Score | None) -> str:
    count = str(score.seeds) if score else f"0 of {len(group.runs)}"
    notes = [f"{group.count(status)} {status}" for status in UNFINISHED if group.count(status)]
    if score and score.stand_ins:
        notes.append(f"{score.stand_ins} by stand-in")
    return f"{count} ({', '.join(notes)})" if notes else count


def _seed_score(score: SeedScore | None, scale: float) -> str:
    text = show_number(score.value if score else None, scale)
    return f"({text})" if score and score.stand_in else text


def _scales(groups: Sequence[Group], name: str) -> dict[str, float]:
    """The typical size of a score in each environment. One diverged group must not set it."""
    sizes = {
        env: [abs(group.scores[name].iqm.value) for group in peers if name in group.scores]
        for env, peers in by_env(groups).items()
    }
    return {env: median(filter(None, found)) if any(found) else 0 for env, found in sizes.items()}


def show_estimate(estimate: Estimate, scale: float) -> str:
    value = show_number(estimate.value, scale)
    if estimate.low is None:
        return f"{value} [tied]" if estimate.tied else value
    return f"{value} [{show_number(estimate.low, scale)}, {show_number(estimate.high, scale)}]"


def show_number(value: float | None, scale: float) -> str:
    """Give the decimals that show four digits of `scale`, so that a column lines up."""
    if value is None:
        return MISSING
    if not 1e-4 <= (scale or 1) < 1e7 or abs(value) >= 1e7:
        text = f"{value:z.4g}"
    else:
        text = f"{value:z.{max(3 - math.floor(math.log10(scale or 1)), 0)}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def _count(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


# Tables that span environments.


def aggregate_tables(found: Aggregate | None) -> list[Table]:
    """The aggregate IQM, the probability of improvement if there are rivals, and the scales."""
    if found is None:
        return []
    rivalry = [_improvement_table(found)] if len(found.methods) > 1 else []
    return [_iqm_table(found), *rivalry, _normalisation_table(found)]


def _iqm_table(found: Aggregate) -> Table:
    rows = [
        [method.label, _run_counts(found, method), show_estimate(iqm, 1)]
        for method, iqm in found.iqms.items()
    ]
    sentences = [
        f"Interquartile mean of the normalised {_subject(found)}, each weighing the same.",
        _scaling(found),
        "Brackets hold 95% intervals, stratified by environment.",
        *[TIED] * any(iqm.tied for iqm in found.iqms.values()),
        *_aggregate_remarks(found),
    ]
    return Table("Aggregate IQM", " ".join(sentences), ["Group", "Runs", "IQM"], rows, 1)


def _improvement_table(found: Aggregate) -> Table:
    ranked = list(found.iqms)
    is_cut = len(ranked) > _MOST_PAIRED
    pairs = [(ranked[0], other) for other in ranked[1:]] if is_cut else combinations(ranked, 2)
    rows = [[a.label, b.label, show_estimate(found.improvement(a, b), 1)] for a, b in pairs]
    sentences = [
        "The chance that a seed of the group beats a seed of the other, a tie counting half, in "
        f"the {_subject(found)}. Brackets hold 95% intervals, and 0.5 is no difference.",
        *["aggregate.csv has every pair."] * is_cut,
        *_aggregate_remarks(found),
    ]
    header = ["Group", "Over", "Probability"]
    return Table("Probability of improvement", " ".join(sentences), header, rows, 2)


def _normalisation_table(found: Aggregate) -> Table:
    rows = [
        [env, *(show_number(end, max(map(abs, ends))) for end in ends)]
        for env, ends in found.scales.items()
    ]
    caption = f"A normalised score is (return - low) / (high - low). {_scaling(found)}"
    if any(low == high for low, high in found.scales.values()):
        caption += " Where they are equal, every score is 0."
    return Table("Normalisation", caption, ["Environment", "Low", "High"], rows, 1)


def _subject(found: Aggregate) -> str:
    return f"{SCORES[found.score].lower()} on {len(found.scales)} environments"


def _scaling(found: Aggregate) -> str:
    if found.groups(found.methods[0])[0].reference:
        return "On each environment, 0 and 1 are the given reference returns."
    return (
        "On each environment, 0 is the lowest score or first training return of this report's "
        "runs and 1 is their highest score, so other reports' values do not compare."
    )


def _aggregate_remarks(found: Aggregate) -> list[str]:
    remarks = list(found.left_out)
    for env in found.scales:
        keys = differing_keys(method.groups[env].settings for method in found.methods)
        if keys := [key for key in keys if key.startswith("env.") and key != "env.workers"]:
            remarks.append(f"The groups' {env} differs in {', '.join(keys)}.")
    return remarks + [STAND_INS] * any(found.stand_ins(method) for method in found.methods)


def _run_counts(found: Aggregate, method: Method) -> str:
    seeds, stand_ins = found.seeds(method), found.stand_ins(method)
    each = f"{min(seeds)} to {max(seeds)}" if len(set(seeds)) > 1 else seeds[0]
    return f"{sum(seeds)} ({each} each{f', {stand_ins} by stand-in' if stand_ins else ''})"


# What a reader must know before trusting the figures.


def problems(groups: Sequence[Group]) -> list[str]:
    """A sentence for each run that did not finish, lacks a score or a log, or repeats a seed."""
    found, peers = [], by_env(groups)
    for group in groups:
        for run in group.runs:
            if run.status != "finished":
                found.append(f"{_unfinished(run)} {_how_it_counts(group, run)}")
            elif (score := _main_score(group, run)) and score.stand_in:
                found.append(f"{run.path} has no finite final score. {_how_it_counts(group, run)}")
            found += [f"{damage} The run counts without that log." for damage in run.damage]
        found += _old_conventions(group, peers[group.env])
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


def _old_conventions(group: Group, peers: Sequence[Group]) -> list[str]:
    """Say where runs of an earlier release are kept apart from new ones, or averaged with them."""
    if group.settings.get(ENCODING) == "old":
        if not any(peer.settings.get(ENCODING) == "current" for peer in peers):
            return []
        return [
            f"The runs of {group.label} are a group of their own, as they read images, integers, "
            "masks and time limits as an earlier jaxrl did. To compare them with new runs on equal "
            "terms, train them again."
        ]
    # The policy that is handed over has no bearing on a score.
    kept = {run: set(run.settings.conventions) - {Convention.GREEDY_POLICY} for run in group.runs}
    shared = set.intersection(*kept.values())
    return [
        f"{run.path} keeps the convention {', '.join(sorted(own - shared))} of an earlier jaxrl, "
        f"and other seeds of {group.label} do not. If that matters, add a `label` to config.yaml."
        for run, own in kept.items()
        if own != shared
    ][:1]


def cautions(groups: Sequence[Group], across: Aggregate | None) -> list[str]:
    sizes = [len(group.runs) for group in groups]
    found = []
    if 1 in sizes:
        found.append("A group with one seed has no interval.")
    if not any("final" in group.scores for group in groups):
        found.append("No run was evaluated, so there are no final or best evaluation scores.")
    if len({group.env for group in groups} - {""}) > 1 and across is None:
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

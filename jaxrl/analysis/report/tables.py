"""What the report's tables say, whatever format they are written in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from jaxrl.analysis.report.grouping import SCORES, Group, Score, by_env
from jaxrl.analysis.settings import differing_keys, show_value
from jaxrl.analysis.statistics import Estimate, unseen_share
from jaxrl.studies.scores import LAST_EPISODES, STAND_INS, SeedScore

MISSING = "\N{EN DASH}"
UNFINISHED = ("failed", "interrupted", "running")

_MEANINGS = {
    "final": "Mean return in each seed's last evaluation",
    "best": "Mean return, which luck inflates, in each seed's best evaluation",
    "training": f"Mean return of each seed's last {LAST_EPISODES} or more training episodes",
}
_INTERVALS = "Brackets hold 95% intervals across seeds. IQM is the interquartile mean."
TIED = "Tied seeds show no spread, so they give no interval."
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

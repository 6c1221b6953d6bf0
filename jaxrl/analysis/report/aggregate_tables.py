"""What the tables that span environments say."""

from collections.abc import Sequence
from itertools import combinations

from jaxrl.analysis.report.aggregate import Aggregate, Method, aggregate
from jaxrl.analysis.report.grouping import SCORES, Group
from jaxrl.analysis.report.tables import TIED, Table, show_estimate, show_number
from jaxrl.analysis.settings import differing_keys
from jaxrl.studies.scores import STAND_INS

_MOST_PAIRED = 5  # Of more groups, only the first is set against the others.


def aggregate_tables(groups: Sequence[Group]) -> list[Table]:
    """The aggregate IQM, the probability of improvement if there are rivals, and the scales."""
    found = aggregate(groups)
    if found is None:
        return []
    rivalry = [_improvement_table(found)] if len(found.methods) > 1 else []
    return [_iqm_table(found), *rivalry, _scales_table(found)]


def _iqm_table(found: Aggregate) -> Table:
    rows = [
        [method.label, _runs(found, method), show_estimate(iqm, 1)]
        for method, iqm in found.iqms.items()
    ]
    sentences = [
        f"Interquartile mean of the normalised {_subject(found)}, each weighing the same.",
        _scaling(found),
        "Brackets hold 95% intervals, stratified by environment.",
        *[TIED] * any(iqm.tied for iqm in found.iqms.values()),
        *_remarks(found),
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
        *_remarks(found),
    ]
    header = ["Group", "Over", "Probability"]
    return Table("Probability of improvement", " ".join(sentences), header, rows, 2)


def _scales_table(found: Aggregate) -> Table:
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


def _remarks(found: Aggregate) -> list[str]:
    remarks = list(found.left_out)
    for env in found.scales:
        keys = differing_keys(method.groups[env].settings for method in found.methods)
        if keys := [key for key in keys if key.startswith("env.") and key != "env.workers"]:
            remarks.append(f"The groups' {env} differs in {', '.join(keys)}.")
    return remarks + [STAND_INS] * any(found.stand_ins(method) for method in found.methods)


def _runs(found: Aggregate, method: Method) -> str:
    seeds, stand_ins = found.seeds(method), found.stand_ins(method)
    each = f"{min(seeds)} to {max(seeds)}" if len(set(seeds)) > 1 else seeds[0]
    return f"{sum(seeds)} ({each} each{f', {stand_ins} by stand-in' if stand_ins else ''})"

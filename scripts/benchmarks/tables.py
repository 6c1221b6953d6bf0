"""Medians, spreads and ratios, as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median

Series = dict[int, float]
"""A figure by the repeat that measured it."""

TARGET_HEADINGS = ("Ratio", "Measured", "Target", "Met")


def cell(series: Series, form: str = ",.0f") -> str:
    if not series:
        return "-"
    values = series.values()
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{spread}"


def ratio(above: Series, below: Series) -> Series:
    return {repeat: value / below[repeat] for repeat, value in above.items() if repeat in below}


def first(series: Series) -> Series:
    return {0: series[0]} if 0 in series else {}


def geometric(parts: Sequence[Series]) -> Series:
    repeats = set.intersection(*map(set, parts))
    return {repeat: geometric_mean(part[repeat] for part in parts) for repeat in repeats}


def at_least(name: str, series: Series, target: float) -> list[str]:
    met = "not measured" if not series else "yes" if median(series.values()) >= target else "NO"
    return [name, cell(series, ".2f"), f"at least {target:g}", met]


def at_most(name: str, series: Series, target: float) -> list[str]:
    met = "not measured" if not series else "yes" if median(series.values()) <= target else "NO"
    return [name, cell(series, ".2f"), f"at most {target:g}", met]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for row in (headings, ["---"] * len(headings), *rows):
        cells = [text.replace("|", "\\|") for text in row] + [""] * (len(headings) - len(row))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)

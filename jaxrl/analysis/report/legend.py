"""The look of each group, the same in every figure, and the legend that explains it."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrl.analysis.figures import COLOURS, plain_legend
from jaxrl.analysis.report.grouping import SCORES, Group, by_env
from jaxrl.analysis.report.text import printable

Style = dict[str, Any]

OTHERS: Style = {"color": "#BBBBBB", "linestyle": "-", "linewidth": 0.7, "zorder": 1.5}
_STYLES: list[Style] = [
    {"color": colour, "linestyle": dashes, "linewidth": 1.5}
    for dashes in ("-", (0, (4, 1.5)))
    for colour in COLOURS
]
_CHARACTERS_PER_INCH = 14
_LINE_INCHES = 0.2


def choose_styles(groups: Sequence[Group]) -> dict[str, Style]:
    """Return styles by label. With too many groups to tell apart, only the best get one."""
    rank: dict[str, int] = {}
    for peers in by_env(groups).values():
        for place, group in enumerate(sorted(peers, key=_merit, reverse=True)):
            rank[group.label] = min(place, rank.get(group.label, place))
    count = len(_STYLES) if len(rank) <= len(_STYLES) else len(COLOURS)
    best = sorted(rank, key=rank.__getitem__)[:count]
    labels = dict.fromkeys(group.label for group in groups if group.label in best)
    return dict(zip(labels, _STYLES, strict=False))


def _merit(group: Group) -> list[float]:
    return [group.scores[name].mean.value if name in group.scores else -math.inf for name in SCORES]


def wrap(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")


def add_legend(
    figure: Figure,
    drawn: Sequence[Group],
    styles: Mapping[str, Style],
    marks: Mapping[str, Style] | None = None,
) -> None:
    """Put a legend under the panels, and make the figure taller so that they keep their size."""
    labels = {group.label for group in drawn}
    entries = [(label, style) for label, style in styles.items() if label in labels]
    if others := len(labels) - len(entries):
        entries.append((f"{others} lower-scoring groups", OTHERS))
    entries += (marks or {}).items()
    if not entries:
        return
    room = int(figure.get_figwidth() * _CHARACTERS_PER_INCH)
    texts = [wrap(label, room - 12) for label, _ in entries]
    longest = max(len(line) for text in texts for line in text.split("\n"))
    columns = min(max(room // (longest + 7), 1), len(texts))
    rows = math.ceil(len(texts) / columns)
    lines = rows + sum(text.count("\n") for text in texts)
    figure.set_figheight(figure.get_figheight() + _LINE_INCHES * lines)
    handles = [Line2D([], [], **style) for _, style in entries]
    plain_legend(
        figure, handles, texts, loc="outside lower center", ncols=math.ceil(len(texts) / rows)
    )

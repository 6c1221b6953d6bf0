"""The look that all plots share. Nothing here touches pyplot."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import EngFormatter, MaxNLocator

# Okabe and Ito's colours, which stay apart for colour-blind readers, less their faint yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#666666"
BASELINE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1.2}
_FEWEST_POINTS, _FAR = 5, 8


class NotebookFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has loaded its inline back end."""

    def _repr_png_(self) -> bytes:
        return to_png(self)


def new_figure(width: float, height: float) -> Figure:
    return NotebookFigure(figsize=(width, height), layout="constrained", facecolor="white")


def to_png(figure: Figure, dpi: int = 110) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def style_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label, fontsize=10)
    axes.set_ylabel(y_label, fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.grid(color="#E6E6E6", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.ticklabel_format(useOffset=False)
    axes.set_xlim(left=0)


def count_steps(axes: Axes) -> None:
    """Label the x-axis 250k, 1.5M and so on."""
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def time_unit(longest_seconds: float) -> tuple[float, str]:
    """Return the seconds in the unit that suits an axis of this length, and the axis's label."""
    if longest_seconds >= 3 * 3600:
        return 3600, "Time (h)"
    return (60, "Time (min)") if longest_seconds >= 300 else (1, "Time (s)")


def keep_in_view(
    axes: Axes, curves: Sequence[Float[np.ndarray, " point"]], marks: Sequence[float]
) -> None:
    """Let first returns that are far from the rest run off the panel, rather than flatten it.

    What matters is the last four fifths of each curve, and the `marks`, such as a baseline.
    """
    later = np.concatenate([marks, *(curve[len(curve) // 5 :] for curve in curves)])
    later = later[np.isfinite(later)]
    if len(later) < _FEWEST_POINTS:
        return
    low, high = later.min(), later.max()
    span = max(high - low, 0.25 * abs(high))
    bottom, top = axes.dataLim.intervaly
    is_far = low - bottom > _FAR * span, top - high > _FAR * span
    if span and any(is_far):
        bottom, top = low - span if is_far[0] else bottom, high + span if is_far[1] else top
        axes.set_ylim(bottom - 0.05 * span, top + 0.05 * span)


def say_empty(axes: Axes, message: str) -> None:
    axes.text(0.5, 0.5, message, transform=axes.transAxes, ha="center", va="center", color=GREY)
    axes.set(xticks=[], yticks=[])


def plain_legend(
    owner: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **placement: Any
) -> Legend:
    """Add a legend that shows labels as written: matplotlib reads $...$ and drops _names."""
    legend = owner.legend(handles, ["-"] * len(labels), frameon=False, fontsize=9, **placement)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return legend

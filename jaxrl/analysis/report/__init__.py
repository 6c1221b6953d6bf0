"""Comparing runs in a report.

`groups` reads the runs and sorts them, and `aggregate` matches the groups across environments.
`tables` and `plots` say what is shown, `formats` spells it, and `report` here writes the files.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from jaxrl.analysis.figures import to_png
from jaxrl.analysis.plot import check_metrics
from jaxrl.analysis.report.aggregate import check_reference_fits, checked_reference
from jaxrl.analysis.report.formats import (
    aggregate_csv,
    body_of,
    for_markdown,
    groups_csv,
    runs_csv,
    to_html,
    to_latex,
    to_markdown,
)
from jaxrl.analysis.report.groups import group_runs, read_run
from jaxrl.analysis.report.plots import draw_plots
from jaxrl.analysis.report.tables import Contents
from jaxrl.analysis.run import Run
from jaxrl.runs.outputs import replace_outputs
from jaxrl.runs.reader import find_runs
from jaxrl.support.errors import InputError
from jaxrl.support.messages import printable, warn

PAGE = "report.html"
_RECORD = ".jaxrl-report.json"
_DPI = 200
_WARNINGS_SHOWN = 10


class Report:
    """A report that was written to the folder `path`. A notebook shows it."""

    def __init__(self, path: Path, contents: Contents, page: str) -> None:
        self.path, self._contents, self._page = path, contents, page

    def __repr__(self) -> str:
        tables = [self._contents.score_tables[0], *self._contents.aggregate_tables]
        table = "\n".join(map(to_markdown, tables))
        table = table.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
        return f"{table}\nReport: {printable(str(self.path / PAGE))}"

    def _repr_html_(self) -> str:
        return body_of(self._page)


def report(
    runs: Any,
    output: str | PathLike[str] = "report",
    *,
    metrics: str | Iterable[str] = (),
    reference: Mapping[str, tuple[float, float]] | None = None,
) -> Report:
    """Compare runs in figures, tables and one HTML page, and write those to the folder `output`.

    `runs` is a run, a folder with runs below it, or a list of those, such as `sweep` returns.
    Each name in `metrics`, such as `"train/kl"`, gets a figure of its own. `reference` gives
    the returns that count as 0 and 1 on each environment, as in `{"CartPole-v1": (22, 500)}`.
    """
    scales = {} if reference is None else checked_reference(reference)
    names = list(dict.fromkeys([metrics] if isinstance(metrics, str) else metrics))
    results = [read_run(path, names) for path in find_runs(_folders(runs))]
    if not results:
        raise InputError("A report needs at least one run folder.")
    check_metrics(names, {name for run in results for name in run.logged})
    contents = Contents(group_runs(results, scales))
    if scales:
        check_reference_fits(contents.aggregate)
    folder, files = Path(output).expanduser(), _render(contents, names)
    replace_outputs(folder, files, _RECORD)
    warnings = contents.problems + contents.findings
    for warning in warnings[:_WARNINGS_SHOWN]:
        warn(printable(warning))
    if len(warnings) > _WARNINGS_SHOWN:
        warn(f"The report lists {len(warnings) - _WARNINGS_SHOWN} more.")
    return Report(folder, contents, files[PAGE].decode())


def _folders(runs: Any) -> list[Path]:
    if isinstance(runs, Run):
        return [runs.path if runs.path.absolute() == runs._folder else runs._folder]
    if isinstance(runs, str | PathLike):
        return [Path(runs)]
    if isinstance(runs, Mapping | bytes) or not isinstance(runs, Iterable):
        raise InputError(f"runs: expected runs, folders or a list of them, but got {runs!r:.80}.")
    return [folder for each in runs for folder in _folders(each)]


def _render(contents: Contents, metrics: Sequence[str]) -> dict[str, bytes]:
    groups, files, pictures = contents.groups, {}, []
    for plot in draw_plots(groups, metrics):
        png = files[f"{plot.name}.png"] = to_png(plot.figure, _DPI)
        plot.figure.set_layout_engine("none")  # Laying out is half the cost, and it is done.
        files[f"{plot.name}.pdf"] = _to_pdf(plot.figure)
        pictures.append((plot.name, plot.caption, png))
    scores = contents.score_tables + contents.aggregate_tables
    sections = [to_markdown(table) for table in (*scores, contents.settings_table) if table]
    if notes := contents.problems + contents.findings + contents.cautions:
        # The fixed first word keeps a path such as "# a" from being read as a block's marker.
        sections += [f"Note: {for_markdown(note)}\n" for note in notes]
    texts = {
        "table.md": "\n".join(sections),
        "table.tex": "\n".join(["% Needs \\usepackage{booktabs,graphicx}", *map(to_latex, scores)]),
        "table.csv": groups_csv(groups),
        "runs.csv": runs_csv(groups),
        PAGE: to_html(contents, pictures),
    }
    if contents.aggregate:
        texts["aggregate.csv"] = aggregate_csv(contents.aggregate)
    return files | {name: text.encode() for name, text in texts.items()}


def _to_pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()

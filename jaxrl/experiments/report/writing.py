"""Write a whole report into a folder."""

import io
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from jaxrl.analysis.figures import to_png
from jaxrl.errors import InputError
from jaxrl.experiments.report.formats import groups_csv, runs_csv, to_latex, to_markdown
from jaxrl.experiments.report.grouping import Group, group_runs
from jaxrl.experiments.report.notes import cautions, problems
from jaxrl.experiments.report.page import to_html
from jaxrl.experiments.report.plots import PLOT_NAMES, draw_plots
from jaxrl.experiments.report.reading import find_runs, read_run
from jaxrl.experiments.report.tables import score_tables, settings_table
from jaxrl.experiments.report.text import for_markdown

PAGE = "report.html"
_DPI = 200


def write_report(runs: Iterable[str | PathLike[str]], output: str | PathLike[str]) -> list[Group]:
    """Compare the runs at or below the given folders. Replaces an earlier report in `output`."""
    groups = group_runs([read_run(path) for path in find_runs(runs)])
    folder = Path(output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files = _render(groups)
        if (folder / PAGE).exists():  # Its figures must not pass for this report's.
            for name in PLOT_NAMES:
                (folder / f"{name}.png").unlink(missing_ok=True)
                (folder / f"{name}.pdf").unlink(missing_ok=True)
        for name, content in files.items():
            (folder / name).unlink(missing_ok=True)  # A link there would be written through.
            (folder / name).write_bytes(content)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write the report to {folder}: {cause}.") from error
    return groups


def _render(groups: Sequence[Group]) -> dict[str, bytes]:
    files, pictures = {}, []
    for plot in draw_plots(groups):
        png = files[f"{plot.name}.png"] = to_png(plot.figure, _DPI)
        plot.figure.set_layout_engine("none")  # Laying out is half the cost, and it is done.
        files[f"{plot.name}.pdf"] = _to_pdf(plot.figure)
        pictures.append((plot.caption, png))
    scores = score_tables(groups)
    sections = [to_markdown(table) for table in (*scores, settings_table(groups)) if table]
    if notes := problems(groups) + cautions(groups):
        # The fixed first word keeps a path such as "# a" from being read as a block's marker.
        sections += [f"Note: {for_markdown(note)}\n" for note in notes]
    texts = {
        "table.md": "\n".join(sections),
        "table.tex": "\n".join(["% Needs \\usepackage{booktabs,graphicx}", *map(to_latex, scores)]),
        "table.csv": groups_csv(groups),
        "runs.csv": runs_csv(groups),
        PAGE: to_html(groups, pictures),
    }
    return files | {name: text.encode() for name, text in texts.items()}


def _to_pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()

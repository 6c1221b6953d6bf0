"""The tables as Markdown, LaTeX and CSV."""

import csv
import io
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from jaxrl.analysis.report.aggregate import Aggregate
from jaxrl.analysis.report.grouping import SCORES, Group
from jaxrl.analysis.report.tables import UNFINISHED, Table
from jaxrl.analysis.report.text import for_latex, for_markdown, for_spreadsheet
from jaxrl.analysis.settings import differing_keys, show_value


def to_markdown(table: Table) -> str:
    rows = [[for_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        width = max(3, *map(len, cells))
        is_text = index < table.text_columns
        heading, *body = (cell.ljust(width) if is_text else cell.rjust(width) for cell in cells)
        columns.append([heading, "-" * (width - 1) + ("-" if is_text else ":"), *body])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))
    return f"## {table.title}\n\n{lines}\n{for_markdown(table.caption)}\n"


def to_latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return "    " + " & ".join(map(for_latex, cells)) + r" \\"

    alignment = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    lines = [
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{for_latex(f'{table.title}. {table.caption}')}}}",
        r"  \medskip",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{alignment}}}",
        r"    \toprule",
        line(table.header),
        r"    \midrule",
        *map(line, table.rows),
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def groups_csv(groups: Sequence[Group]) -> str:
    """A row for each group, with unrounded numbers."""
    keys = differing_keys(group.settings for group in groups)
    rows = []
    for group in groups:
        row = _identify(group, keys) | {"seeds": len(group.runs)}
        row |= {status: group.count(status) for status in UNFINISHED}
        for name in SCORES:
            score = group.scores.get(name)
            row[f"{name}_seeds"] = score.seeds if score else 0
            row[f"{name}_stand_ins"] = score.stand_ins if score else 0
            for kind in ("mean", "iqm"):
                for part, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
                    row[f"{name}_{kind}{suffix}"] = score and getattr(getattr(score, kind), part)
        rows.append(row | {"solved": group.solved, "steps_to_solve": group.steps_to_solve})
    return _to_csv(rows)


def runs_csv(groups: Sequence[Group]) -> str:
    keys = differing_keys(group.settings for group in groups)
    rows = []
    for group in groups:
        for run in group.runs + group.repeats:
            scores = {name: group.score_of(run, name) for name in SCORES}
            row = _identify(group, keys)
            row |= {"path": str(run.path), "seed": run.seed, "status": run.status}
            row |= {"counted": int(run in group.runs), "steps": run.steps, "seconds": run.seconds}
            row |= {name: score and score.value for name, score in scores.items()}
            row |= {"solved_at_step": run.solved_at_step, "error": run.error}
            row |= {"findings": " ".join(finding.code for finding in run.findings)}
            row |= {f"{name}_stand_in": score and score.stand_in for name, score in scores.items()}
            rows.append(row)
    return _to_csv(rows)


def aggregate_csv(found: Aggregate) -> str:
    """A row for each group's IQM, each ordered pair of groups, and each environment's scale."""
    rows: list[dict[str, Any]] = []
    for method, iqm in found.iqms.items():
        counts = {"runs": sum(found.seeds(method)), "stand_ins": found.stand_ins(method)}
        rows.append({"statistic": "iqm", "group": method.label} | vars(iqm) | counts)
    for ours, theirs in permutations(found.iqms, 2):
        row = {"statistic": "probability_of_improvement", "group": ours.label, "over": theirs.label}
        rows.append(row | vars(found.improvement(ours, theirs)))
    for env, (low, high) in found.scales.items():
        rows.append({"statistic": "normalisation", "env": env, "low": low, "high": high})
    columns = ("statistic", "group", "over", "env", "value", "low", "high", "runs", "stand_ins")
    return _to_csv([{x: row.get(x) for x in columns} | {"score": found.score} for row in rows])


def _identify(group: Group, keys: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"env": group.env, "group": group.label}
    for key in keys:
        value = group.settings.get(key, "")
        row[f"config/{key}"] = value if type(value) in (int, float) else show_value(value)
    return row


def _to_csv(rows: Sequence[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    # Quoted text stays in one cell even where the spreadsheet's separator is a semicolon.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for cells in (list(rows[0]), *(list(row.values()) for row in rows)):
        writer.writerow(for_spreadsheet(c) if isinstance(c, str) else c for c in cells)
    return buffer.getvalue()

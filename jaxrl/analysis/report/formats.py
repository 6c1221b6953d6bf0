"""A report's contents as Markdown, LaTeX, CSV and HTML."""

import csv
import html
import io
import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from jaxrl import __version__
from jaxrl.analysis.figures import data_uri
from jaxrl.analysis.report.aggregate import Aggregate
from jaxrl.analysis.report.groups import SCORES, Group, by_env
from jaxrl.analysis.report.tables import (
    UNFINISHED,
    Contents,
    Table,
)
from jaxrl.analysis.settings import differing_keys, show_value
from jaxrl.support.messages import printable

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Bare, these would be read as arguments of the line break that ends the row before.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": "--",
}


_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_UNFOLDED = 12  # A longer list starts folded.
# Every rule is kept within the report, so that a notebook which shows it keeps its own look.
_STYLE = """
.jaxrl-report {
  font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; color-scheme: light;
  max-width: 72rem; margin: 1rem auto; padding: 1rem; overflow-wrap: break-word;
  & h1 { font-size: 1.6rem; margin: 0 }
  & h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem }
  & .caption, & figcaption { color: #555; font-size: .9rem; margin: .4rem 0 }
  & .problems { background: #fff6ec; border-left: 3px solid #d55e00; padding: .6rem 1rem;
                margin-top: 1.2rem }
  & .problems ul { margin: .3rem 0 0; padding-left: 1.2rem }
  & summary { cursor: pointer }
  & .scroll { overflow-x: auto }
  & table { border-collapse: collapse; border-block: 2px solid #333; font-size: .92rem;
            font-variant-numeric: tabular-nums; color: inherit }
  & tr { background: none }
  & th { border-bottom: 1px solid #333 }
  & th, & td { padding: .3rem .7rem; text-align: left; vertical-align: top }
  & .number { text-align: right; white-space: nowrap }
  & tr.flagged { background: #fff6ec }
  & .figures { display: grid; gap: 1.5rem 2rem;
               grid-template-columns: repeat(auto-fit, minmax(min(30rem, 100%), 1fr)) }
  & figure { margin: 0; break-inside: avoid }
  & img { width: 100% }
}
"""


# Names, settings and error messages stay plain text in each format.


def for_html(text: str) -> str:
    return html.escape(printable(text))


def for_markdown(text: str) -> str:
    # Underscores inside a word, and brackets that no link follows, are safe and read better bare.
    special = r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", printable(text))


def for_latex(text: str) -> str:
    unjoined = re.split(r"(?<=-)(?=-)|(?<=')(?=')", printable(text))  # TeX fuses -- and ''.
    return "{}".join(part.translate(str.maketrans(_LATEX)) for part in unjoined)


def for_spreadsheet(text: str) -> str:
    """A cell that starts like a formula gets the apostrophe that marks text."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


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


def to_html(contents: Contents, pictures: Sequence[tuple[str, str, bytes]]) -> str:
    """One file that loads nothing and runs nothing. `pictures` are names, captions and PNGs."""
    groups = contents.groups
    envs = [env for env in by_env(groups) if env]
    title = for_html(", ".join(envs) if 0 < len(envs) <= 3 else "Report")
    runs = sum(len(group.runs) + len(group.repeats) for group in groups)
    intro = f"{_counted(runs, 'run')} in {_counted(len(groups), 'group')}."
    headline, *other_scores = contents.score_tables
    details = [*other_scores, contents.settings_table, contents.runs_table]
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta name="generator" content="jaxrl {__version__}">',
        f"<title>{title}</title>\n</head>\n<body>",
        # The last two classes keep a notebook's MathJax away from dollar signs in a name.
        f'<style>{_STYLE}</style>\n<div class="jaxrl-report tex2jax_ignore mathjax_ignore">',
        f"<h1>{title}</h1>",
        f'<p class="caption">{for_html(" ".join([intro, *contents.cautions]))}</p>',
        _html_notes(contents.problems, "warning"),
        *map(_html_table, [headline, *contents.aggregate_tables]),
        _html_notes(contents.findings, "finding"),
        '<h2>Curves</h2>\n<div class="figures">',
        *(_html_figure(*picture) for picture in pictures),
        "</div>",
        *(_html_table(table) for table in details if table),
        "</div>\n</body>\n</html>\n",
    ]
    return "\n".join(parts)


def body_of(page: str) -> str:
    return page.partition("<body>")[2].rpartition("</body>")[0]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _html_notes(sentences: Sequence[str], noun: str) -> str:
    if not sentences:
        return ""
    items = "".join(f"<li>{for_html(sentence)}</li>" for sentence in sentences)
    state = " open" if len(sentences) <= _UNFOLDED else ""
    heading = f"<summary><strong>{_counted(len(sentences), noun)}</strong></summary>"
    return f'<details class="problems"{state}>{heading}<ul>{items}</ul></details>'


def _html_figure(name: str, caption: str, png: bytes) -> str:
    image = f'<img alt="{for_html(caption.partition(". ")[0])}" src="{data_uri(png)}">'
    return f'<figure id="{name}">{image}<figcaption>{for_html(caption)}</figcaption></figure>'


def _html_table(table: Table) -> str:
    def row(tag: str, cells: list[str], flagged: bool = False) -> str:
        texts, numbers = cells[: table.text_columns], cells[table.text_columns :]
        return "".join(
            [
                '<tr class="flagged">' if flagged else "<tr>",
                *(f"<{tag}>{for_html(cell)}</{tag}>" for cell in texts),
                *(f'<{tag} class="number">{for_html(cell)}</{tag}>' for cell in numbers),
                "</tr>\n",
            ]
        )

    body = "".join(row("td", cells, i in table.flagged) for i, cells in enumerate(table.rows))
    return (
        f'<h2>{for_html(table.title)}</h2>\n<p class="caption">{for_html(table.caption)}</p>\n'
        f'<div class="scroll"><table>\n<thead>{row("th", table.header)}</thead>\n'
        f"<tbody>{body}</tbody></table></div>"
    )

"""The report as one HTML file that loads nothing and runs nothing."""

import re
from collections.abc import Sequence

from jaxrl import __version__
from jaxrl.analysis.figures import data_uri
from jaxrl.analysis.report.aggregate_tables import aggregate_tables
from jaxrl.analysis.report.grouping import Group, by_env
from jaxrl.analysis.report.notes import cautions, findings, problems
from jaxrl.analysis.report.tables import Table, runs_table, score_tables, settings_table
from jaxrl.analysis.report.text import for_html

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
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


def to_html(groups: Sequence[Group], pictures: Sequence[tuple[str, str, bytes]]) -> str:
    """`pictures` are each figure's name, caption and PNG."""
    envs = [env for env in by_env(groups) if env]
    title = for_html(", ".join(envs) if 0 < len(envs) <= 3 else "Report")
    runs = sum(len(group.runs) + len(group.repeats) for group in groups)
    intro = f"{_some(runs, 'run')} in {_some(len(groups), 'group')}."
    headline, *other_scores = score_tables(groups)
    details = [*other_scores, settings_table(groups), runs_table(groups)]
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta name="generator" content="jaxrl {__version__}">',
        f"<title>{title}</title>\n</head>\n<body>",
        # The last two classes keep a notebook's MathJax away from dollar signs in a name.
        f'<style>{_STYLE}</style>\n<div class="jaxrl-report tex2jax_ignore mathjax_ignore">',
        f"<h1>{title}</h1>",
        f'<p class="caption">{for_html(" ".join([intro, *cautions(groups)]))}</p>',
        _notes(problems(groups), "warning"),
        *map(_table, [headline, *aggregate_tables(groups)]),
        _notes(findings(groups), "finding"),
        '<h2>Curves</h2>\n<div class="figures">',
        *(_figure(*picture) for picture in pictures),
        "</div>",
        *(_table(table) for table in details if table),
        "</div>\n</body>\n</html>\n",
    ]
    return "\n".join(parts)


def body_of(page: str) -> str:
    return page.partition("<body>")[2].rpartition("</body>")[0]


def figures_in(page: str) -> list[str]:
    return re.findall(r'<figure id="(\w+)">', page)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _notes(sentences: Sequence[str], noun: str) -> str:
    if not sentences:
        return ""
    items = "".join(f"<li>{for_html(sentence)}</li>" for sentence in sentences)
    state = " open" if len(sentences) <= _UNFOLDED else ""
    heading = f"<summary><strong>{_some(len(sentences), noun)}</strong></summary>"
    return f'<details class="problems"{state}>{heading}<ul>{items}</ul></details>'


def _figure(name: str, caption: str, png: bytes) -> str:
    image = f'<img alt="{for_html(caption.partition(". ")[0])}" src="{data_uri(png)}">'
    return f'<figure id="{name}">{image}<figcaption>{for_html(caption)}</figcaption></figure>'


def _table(table: Table) -> str:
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

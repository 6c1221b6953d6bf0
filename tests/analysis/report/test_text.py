import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from jaxrl.analysis.report.formats import for_latex, for_spreadsheet, to_markdown
from jaxrl.analysis.report.tables import Table
from jaxrl.support.messages import printable

PIECES = [*"\\`*_|<>&~$[]()!#:a1 ", "<b>", "&amp;", "[x](y)", "__", "http://a.b"]


@given(st.lists(st.sampled_from(PIECES), min_size=1).map("".join).filter(str.strip))
def test_a_markdown_parser_reads_a_cell_back_as_the_same_text(text):
    source = to_markdown(Table("T", "C", ["a", "b"], [[text, "end"]], text_columns=1))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(source)
    cell, neighbour = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "td_open")
    assert [(child.type, child.content) for child in cell.children] == [("text", text.strip())]
    assert neighbour.content == "end"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("a_b & 5% #1 $", r"a\_b \& 5\% \#1 \$"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[64] --x", "{[}64{]} -{}-x"),
    ],
)
def test_latex(text, expected):
    assert for_latex(text) == expected


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1"])
def test_a_spreadsheet_gets_no_formula(formula):
    assert for_spreadsheet(formula) == f"'{formula}"


def test_control_codes_and_stray_bytes_are_spelt_out():
    assert printable("é\n\x1b[2J\udcff") == r"é\n\x1b[2J\udcff"

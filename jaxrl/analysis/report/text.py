"""Keep names, settings and error messages as plain text in each output format."""

import html
import re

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


def printable(text: str) -> str:
    """Spell out line breaks, terminal codes and the stray bytes of a file name."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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

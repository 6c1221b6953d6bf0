"""Notices and warnings for the person watching. They go to stderr; results go to stdout."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from jaxrl.support.redaction import hide_secrets


def say(message: str) -> None:
    # A closed pipe or terminal must not end training.
    with suppress(OSError, ValueError):
        over_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        sys.stderr.write(f"{over_progress_bar}{message}\n")
        sys.stderr.flush()


def show(result: str) -> None:
    """Print text that may hold characters which the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(result.encode(encoding, "backslashreplace").decode(encoding))


def warn(message: str) -> None:
    say(f"warning: {hide_secrets(message)}")


def printable(text: str) -> str:
    """Spell out line breaks, terminal codes and the stray bytes of a file name."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], aligns: str) -> list[str]:
    """Lines of padded cells, without the empty columns. `aligns` has < or > for each column."""
    columns = []
    for align, *column in zip(aligns, header, *rows, strict=True):
        if any(column[1:]):
            column = list(map(printable, column))
            width = max(map(len, column))
            columns.append([f"{cell:{align}{width}}" for cell in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]

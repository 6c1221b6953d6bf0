"""The exceptions that cross the public interface, and help for wording them."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's input cannot be used. Commands print the message and exit with 2."""


class TrainingError(RuntimeError):
    """Training began and could not go on. Commands print the message and exit with 1."""


class StopTraining(Exception):
    """Raise this from a callback to end training cleanly."""


class Terminated(SystemExit):
    """SIGTERM arrived and the run was saved. Left uncaught, it exits with 143."""

    def __init__(self) -> None:
        super().__init__(143)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to `name`."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    return f"Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""

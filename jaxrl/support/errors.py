"""The exceptions that cross the public interface, and help for wording them."""

import difflib
import traceback
from collections.abc import Iterable
from types import FrameType

from jaxrl.support.redaction import hide_secrets

_LIBRARIES = (
    *("jax.", "jaxlib.", "flax.", "optax.", "numpy.", "jaxrl.", "contextlib.", "gymnax.wrappers."),
    *("gymnax.environments.environment.", "gymnasium.core.", "gymnasium.wrappers."),
)
_MOST_LISTED = 6


class _Discreet(Exception):
    """Hides known secrets, as its message may quote an error from the user's code."""

    def __init__(self, message: str = "") -> None:
        super().__init__(hide_secrets(str(message)).rstrip())


class InputError(_Discreet, ValueError):
    """The user's input cannot be used. Commands print the message and exit with 2."""


class TrainingError(_Discreet, RuntimeError):
    """Training began and could not go on. Commands print the message and exit with 1."""


class StopTraining(Exception):
    """Raise this from a callback to end training cleanly."""


class Terminated(SystemExit):
    """SIGTERM or SIGHUP arrived and the run was saved. Left uncaught, it exits with 143 or 129."""

    def __init__(self, signal: int = 15) -> None:
        super().__init__(128 + signal)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that names a choice that is like `name`, or else all of a few, or nothing."""
    by_folded, folded = {choice.casefold(): choice for choice in choices}, name.casefold()
    alike = difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.7)
    alike += sorted(
        (x for x in by_folded if folded in (x if len(folded) > 2 else x.split("/"))), key=len
    )
    # Two letters that changed places make a short word look quite unlike itself.
    alike += [x for x in by_folded if len(x) < 5 and sorted(x) == sorted(folded)]
    if alike:
        return f"Did you mean {by_folded[alike[0]]!r}?"
    is_few = 0 < len(by_folded) <= _MOST_LISTED
    return (
        f"There {'are' if len(by_folded) > 1 else 'is'} {', '.join(by_folded.values())}." * is_few
    )


def users_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The user's own frames and lines on the way to an error, the innermost last."""
    return [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)
    ]


def where(error: BaseException) -> str:
    innermost = users_frames(error)[-1:]
    return "".join(f" ({frame.f_code.co_filename}, line {line})" for frame, line in innermost)


def describe_error(error: BaseException) -> str:
    """An error from the user's code: its kind, its first line, and where it came from."""
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if not cause and isinstance(error, NotImplementedError):
        cause = f"{traceback.extract_tb(error.__traceback__)[-1].name} is not defined"
    return f"{type(error).__name__}{cause and ': '}{cause}{where(error)}"

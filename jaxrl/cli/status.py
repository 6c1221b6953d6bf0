"""How a command's errors and signals become its exit status."""

import traceback
from typing import NoReturn

from jaxrl.support.errors import InputError, Terminated, TrainingError
from jaxrl.support.messages import say
from jaxrl.support.redaction import hide_secrets

EXPECTED = (InputError, TrainingError, KeyboardInterrupt, Terminated)


def report(error: BaseException) -> int:
    """Say what went wrong, and return the exit status."""
    if isinstance(error, KeyboardInterrupt | Terminated):
        return int(error.args[0]) if isinstance(error, Terminated) else 130
    if isinstance(error, InputError | TrainingError):
        say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    say(hide_secrets("".join(traceback.format_exception(error))).rstrip())
    return 1


def raise_terminated(*_: object) -> NoReturn:
    """A handler for SIGTERM."""
    raise Terminated

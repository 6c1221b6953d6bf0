"""How a command ends: its errors and signals as an exit status, and leaving the process."""

import gc
import os
import select
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

from jaxrl.support.errors import InputError, Terminated, TrainingError
from jaxrl.support.messages import say
from jaxrl.support.redaction import hide_secrets

EXPECTED = (InputError, TrainingError, KeyboardInterrupt, Terminated)


def report_error(error: BaseException) -> int:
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


def reader_has_left() -> bool:
    """Whether stdout is a pipe that was closed early, as by `| head`."""
    if not hasattr(select, "poll"):
        return False
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def leave(status: int) -> NoReturn:
    _flush_results()
    gc.freeze()  # Spares the last collection, which would scan them all once more.
    if status and any(thread.name.startswith("jaxrl-xla") for thread in threading.enumerate()):
        # XLA cannot be interrupted, and a normal exit would wait for it.
        leave_at_once(status)
    raise SystemExit(status)


def leave_at_once(status: int) -> NoReturn:
    """Exit without waiting for other threads or processes. The logs must be closed."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _flush_results() -> None:
    try:
        print(end="", flush=True)  # Unlike `sys.stdout.flush`, this allows for no stdout at all.
    except BrokenPipeError:  # Python would try again as it exits, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""Keep keys and passwords out of command lines and of other libraries' errors."""

import os
import shlex
from collections.abc import Sequence

from jaxrl.config.secrets import HIDDEN, is_secret, redact

_SHORTEST_SECRET = 8  # Hiding a value such as "1" would garble every message.


def describe_error(error: BaseException) -> str:
    return hide_secrets(f"{type(error).__name__}: {error}")


def redact_command(arguments: Sequence[str]) -> str:
    return shlex.join(
        HIDDEN if _is_secret_flag(previous) else hide_secrets(argument)
        for previous, argument in zip(["", *arguments], arguments, strict=False)
    )


def _is_secret_flag(argument: str) -> bool:
    return argument.startswith("--") and "=" not in argument and is_secret(argument)


def hide_secrets(text: str) -> str:
    for name, value in os.environ.copy().items():
        # PWD is the shell's working folder, not a password.
        if len(value) >= _SHORTEST_SECRET and value in text and name != "PWD" and is_secret(name):
            text = text.replace(value, HIDDEN)
    return redact(text)

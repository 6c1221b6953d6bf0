"""Keep keys and passwords out of free text: command lines and other libraries' errors."""

import os
import re
import shlex
from collections.abc import Sequence

_MASK = "***"
_SECRET_NAME = (
    r"(?:(?:api|access|private|secret|[_.-]|\b)key|token|secret|passw(?:or)?d|credentials?"
    r"|authorization|\bauth|webhook(?:_url)?)"
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_ASSIGNMENT = rf"(?i)({_SECRET_NAME}['\"]?\s*[=:]\s*)"


def redact(text: str) -> str:
    """Mask credentials in URLs, values of secret-looking names, and secrets of the environment."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search(rf"(?i){_SECRET_NAME}$", name):
            text = text.replace(value, _MASK)
    text = _URL_CREDENTIALS.sub(_MASK, text)
    return re.sub(_ASSIGNMENT + r"(?:Bearer |Basic )?\S+", rf"\1{_MASK}", text)


def redact_command(arguments: Sequence[str]) -> str:
    safe = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if re.fullmatch(rf"(?i)-[\w.-]*{_SECRET_NAME}", previous):
            safe.append(_MASK)
        else:
            safe.append(redact(re.sub(_ASSIGNMENT + r"(?s:.+)", rf"\1{_MASK}", argument)))
    return shlex.join(safe)

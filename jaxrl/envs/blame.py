"""Wording an error from an environment's own code."""

import traceback

_LIBRARIES = ("jax.", "jaxlib.", "flax.", "numpy.", "jaxrl.", "gymnax.wrappers.", "contextlib.")
_BASES = ("gymnax.environments.environment.", "gymnasium.core.", "gymnasium.wrappers.")


def where(error: BaseException) -> str:
    """The innermost line of the environment's own code on the way to an error."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES + _BASES):
            place = f" ({frame.f_code.co_filename}, line {line})"
    return place


def describe_error(error: BaseException) -> str:
    """Its kind, the first line of its message, and where it came from."""
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if not cause and isinstance(error, NotImplementedError):
        cause = f"{traceback.extract_tb(error.__traceback__)[-1].name} is not defined"
    return f"{type(error).__name__}{cause and ': '}{cause}{where(error)}"

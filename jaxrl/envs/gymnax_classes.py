"""What the class of an environment with gymnax's interface says about it."""

from typing import Any


def builtin_name(env: Any) -> str | None:
    """The id of the gymnax environment that this is, or wraps."""
    while "_env" in getattr(env, "__dict__", ()):
        env = env._env
    return env.name if type(env).__module__.startswith("gymnax.env") else None


def has_plain_auto_reset(env_type: type) -> bool:
    """Whether `step` and `reset` only add an auto-reset, so that we may go beneath them.

    That saves a reset on every step. A wrapper, or a subclass with a `step` of its own, is
    called through the front door instead.
    """

    def owner(method: str) -> int | None:
        return next((i for i, base in enumerate(env_type.__mro__) if method in vars(base)), None)

    for outer, inner in (("step", "step_env"), ("reset", "reset_env")):
        outer_depth, inner_depth = owner(outer), owner(inner)
        if inner_depth is None or (outer_depth is not None and outer_depth <= inner_depth):
            return False
    return True

"""What a run records about the program that made it. A study looks each fact up only once."""

import json
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from jaxrl import __version__
from jaxrl.support.components import is_users, split_id
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import HIDDEN, hide_secrets, is_secret, redact

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "gymnax", "numpy")
SUITE_PACKAGES = {
    "gymnasium": "gymnasium",
    "ale_py": "ale-py",
    "minigrid": "minigrid",
    "Box2D": "Box2D",
    "mujoco": "mujoco",
    "brax": "brax",
    "jumanji": "jumanji",
    "navix": "navix",
    "mujoco_playground": "playground",
    "craftax": "craftax",
}
"""By module. Each is recorded if it has been imported by the time that a run starts."""

is_our_command = False
"""Whether the process is one of jaxrl's commands, whose arguments we understand."""


def provenance() -> dict[str, Any]:
    return {
        "versions": versions(),
        "command": stored_command(sys.orig_argv, len(sys.argv) - 1),
        # Asked again every few seconds, since a notebook's files change between its runs.
        **_git_state(Path.cwd(), time.monotonic() // 5),
    }


def versions() -> dict[str, str]:
    suites = {module: name for module, name in SUITE_PACKAGES.items() if module in sys.modules}
    packages = dict(zip(_PACKAGES, _PACKAGES, strict=True)) | suites
    found = {name: _version(module, name) for module, name in packages.items()}
    ours = {"jaxrl": __version__, "python": platform.python_version()}
    return ours | {name: version for name, version in found.items() if version}


def suite_version(manifest: dict[str, Any], env_id: str) -> tuple[str, str | None]:
    suite, found = (
        split_id(env_id)[0] or ("" if is_users(env_id) else "gymnax"),
        manifest.get("versions"),
    )
    version = found.get(suite) if isinstance(found, dict) else None
    return suite, version if isinstance(version, str) else None


def suite_changes(manifest: dict[str, Any], env_id: str) -> dict[str, tuple[str, str]]:
    """The version of the environment's suite then and now, if they differ."""
    suite, old = suite_version(manifest, env_id)
    new = versions().get(suite)
    return {suite: (old, new)} if old and new and old != new else {}


@cache
def _version(module: str, package: str) -> str | None:
    if isinstance(loaded := getattr(sys.modules.get(module), "__version__", None), str):
        return loaded
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError):
        return version(package)
    return None


def stored_command(words: Sequence[str], arguments: int) -> str:
    """The command line without secrets. Its last `arguments` words are the program's own."""
    start = max(len(words) - arguments, 0)
    before = [HIDDEN if flag == "-c" else word for flag, word in _with_previous(words[:start])]
    hide = _without_secret_value if is_our_command else _without_text
    own = [
        HIDDEN if re.fullmatch(r"--[\w-]+", flag) and is_secret(flag) else hide(word)
        for flag, word in _with_previous(words[start:])
    ]
    return shlex.join(map(hide_secrets, before + own))


def _with_previous(words: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(["", *words], words, strict=False))


def _without_secret_value(word: str) -> str:
    """Hide a setting's value wherever the stored config would."""
    from jaxrl.config.overrides import parse_grid
    from jaxrl.config.raw import gather
    from jaxrl.config.secrets import without_secrets

    if "=" not in word:
        return redact(word)
    with suppress(InputError, TypeError):
        ((key, values),) = parse_grid([word.removeprefix("--")]).items()
        plain = [json.loads(json.dumps(gather({key: x}, {}).values, default=str)) for x in values]
        if all(without_secrets(each) == each for each in plain):
            return word
    return f"{word.partition('=')[0]}={HIDDEN}"


def _without_text(word: str) -> str:
    """Of a script's arguments, keep only the names and the numbers. Any other could be a secret."""
    if re.fullmatch(r"--?[A-Za-z][A-Za-z_.-]*", word):
        return word
    name, value = re.fullmatch(r"(?s)(-{0,2}[a-z][a-z_.-]*=)?(.*)", word).groups("")  # type: ignore[union-attr]
    is_number = re.fullmatch(r"[-+]?[\d.]{1,10}(e[-+]?\d+)?", value)
    return word if is_number and not is_secret(name[:-1], 0) else name + HIDDEN


@lru_cache(maxsize=1)
def _git_state(folder: Path, _moment: float) -> dict[str, Any]:
    """The commit, and whether any tracked file differs from it."""
    found = {"git_commit": None, "git_dirty": None}
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return found
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status"]
    command += ["--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, cwd=folder, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return found
    if not (commit := re.match(rb"# branch.oid ([0-9a-f]+)", status)):
        return found
    return {"git_commit": commit[1].decode(), "git_dirty": bool(re.search(rb"(?m)^[^#]", status))}

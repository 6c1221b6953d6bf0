"""What a run records about the program that made it: versions, command, commit and code.

The user's code is recorded as fingerprints, so that two classes of one name are never taken for
one. A fingerprint covers the code that was loaded, not its file, which may have been edited since
or may be a notebook's cell. Comments, docstrings and line numbers are no part of it. A package from
an index counts by its name and its fields, or every upgrade would split a study.
"""

import dataclasses
import dis
import hashlib
import json
import platform
import re
import shlex
import site
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxrl import __version__
from jaxrl.support import redaction
from jaxrl.support.components import KEYS, import_object, instructions, is_users, split_id
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import HIDDEN, hide_secrets, is_secret, note_held_text, redact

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
    "jaxmarl": "jaxmarl",
    "pettingzoo": "pettingzoo",
    "mpe2": "mpe2",
    "pgx": "pgx",
}
"""By module. Each is recorded if it has been imported by the time that a run starts."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
# Random state, caches, and what `abc` keeps for itself.
_BOOKKEEPING = ("_np_random", "_np_random_seed", "_cached_spec", "_abc_impl")
# Pydantic's `__hash__` lists a user's `Config`'s keys, with those that it inherits from ours. Keys
# that we add later are left out, or stored runs would seem to have other code.
_ADDED_KEYS = ("desired_kl",)
_HEAP_TYPE = 1 << 9
_LOGGING_METHODS = ("append", "extend", "add")
_described: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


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
    hide = _without_secret_value if redaction.is_our_command else _without_text
    own = [
        HIDDEN if re.fullmatch(r"--[\w-]+", flag) and is_secret(flag) else hide(word)
        for flag, word in _with_previous(words[start:])
    ]
    return shlex.join(map(hide_secrets, before + own))


def _with_previous(words: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(["", *words], words, strict=False))


def _without_secret_value(word: str) -> str:
    """Hide a setting's value wherever the stored config would."""
    from jaxrl.config.parsing import parse_grid
    from jaxrl.config.raw import to_raw_config
    from jaxrl.config.secrets import without_secrets

    if "=" not in word:
        return redact(word)
    with suppress(InputError, TypeError):
        ((key, values),) = parse_grid([word.removeprefix("--")]).items()
        plain = [
            json.loads(json.dumps(to_raw_config({key: x}).values, default=str)) for x in values
        ]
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


def code_of(agent: Any) -> dict[str, Any]:
    """For `run.json`: a fingerprint for each part that is the user's, and its numeric fields."""
    # Once for all the runs of a study. An agent with the user's code is never used for another.
    if agent not in _described:
        _described[agent] = _describe(agent, KEYS)
    return _described[agent]


def code_changes(before: Any, after: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The fingerprints that differ on resuming, as `run.json` lists changes."""
    parts = [part for part in after if "." not in part and part in (before or ())]
    return {f"code.{x}": (before[x], after[x]) for x in parts if before[x] != after[x]}


def acting_code_of(agent: Any) -> dict[str, Any]:
    """Without the optimiser, which a run that is only opened must not import."""
    return _describe(agent, {part: key for part, key in KEYS.items() if part != "optimizer"})


def _describe(agent: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    config = agent.config
    parts: dict[str, Any] = {}
    suite, env_id = split_id(config.env.id)
    for part in keys:
        if part == "env" and suite:
            parts |= _registered(env_id.rpartition(":")[2]) if suite == "gymnasium" else {}
            if suite == "pettingzoo" and _is_users(module := sys.modules[env_id]):
                parts[part] = [vars(module).get(x) for x in ("parallel_env", "env", "raw_env")]
        elif (component := getattr(agent.components, part)).is_users:
            parts[part] = component.object
    if wrappers := config.env.named_wrappers():
        parts["wrappers"] = [import_object(name, "env.wrappers") for name, _ in wrappers]
    if isinstance(randomizer := config.env.randomize_model, str):
        parts["randomize_model"] = import_object(randomizer, "env.randomize_model")
    record: dict[str, Any] = {}
    for part, thing in parts.items():
        described = agent.env.fingerprinted(thing) if part == "env" else thing
        record[part] = fingerprint(described)
        record |= {f"{part}.{name}": value for name, value in _plain_fields(described)}
    return record


def fingerprint(thing: Any) -> str:
    return _Hasher().digest([thing])[:8]


def _registered(env_id: str) -> dict[str, Any]:
    """What a Gymnasium id stands for, if the user's own code is behind it."""
    from gymnasium.envs.registration import load_env_creator, registry

    versions = [x for x in registry.values() if env_id in (x.id, x.id.rpartition("-v")[0])]
    if not versions:
        return {}
    spec = max(versions, key=lambda each: each.version or 0)
    make: Any = spec.entry_point
    make = load_env_creator(make) if isinstance(make, str) else make
    if not isinstance(make, partial) and not _is_users(sys.modules.get(make.__module__)):
        return {}
    return {"env": (make, spec.kwargs, spec.max_episode_steps)}


def _plain_fields(thing: Any) -> Iterator[tuple[str, Any]]:
    """These let a report name a group `width=64`. Text is left out, as it could be a secret."""
    for each in thing if type(thing) is tuple else [thing]:
        if isinstance(each, type | FunctionType):
            continue
        note_held_text(each)
        note_held_text(getattr(each, "unwrapped", None))
        fields = each.keywords if isinstance(each, partial) else getattr(each, "__dict__", {})
        for name, value in fields.items():
            items = value if isinstance(value, list | tuple) else [value]
            is_plain = all(type(item) in (bool, int, float) for item in items)
            if not is_plain or name[0] == "_" or is_secret(name, value):
                continue
            if len(repr(value)) <= 60:
                yield name, value


@cache
def _is_installed(file: str) -> bool:
    if file.startswith("<frozen") or Path(file).is_relative_to(Path(__file__).parents[1]):
        return True
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    within = [Path(folder) for folder in folders if Path(file).is_relative_to(folder)]
    return bool(within) and not any(Path(file) in _from_source(folder) for folder in within)


@cache
def _from_source(folder: Path) -> set[Path]:
    """The files that pip installed from a folder or a repository, as users install their own."""
    from importlib.metadata import PathDistribution

    markers = folder.glob("*.dist-info/direct_url.json")
    found = [PathDistribution(x.parent) for x in markers if b"archive_info" not in x.read_bytes()]
    # Conda builds every package from a folder.
    own = [each for each in found if (each.read_text("INSTALLER") or "").strip() != "conda"]
    return {folder / file for each in own for file in each.files or ()}


def _is_users(module: ModuleType | None) -> bool:
    """A notebook's `__main__` has no file, and nor has a module that is built into Python."""
    if file := getattr(module, "__file__", None):
        return not _is_installed(file)
    return getattr(module, "__spec__", None) is None


class _Hasher:
    def __init__(self) -> None:
        # Each object is kept beside its digest, or another could get its id.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, thing: Any) -> str:
        if type(thing) in _PLAIN:
            return ascii(thing)
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "itself"
            try:
                text = " ".join(map(self.digest, self._contents(thing)))
            except Exception:  # Such as a chain that is too deep. No run may fail for that.
                text = "unreadable"
            self._seen[id(thing)] = thing, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(thing)][1]

    def _contents(self, thing: Any) -> list[Any]:
        if isinstance(thing, ModuleType):
            return [thing.__name__]
        if isinstance(thing, type):
            return _class_contents(thing)
        if isinstance(thing, FunctionType):
            return _function_contents(thing)
        if isinstance(thing, CodeType):
            steps = [(step.opname, step.argval) for step in dis.get_instructions(thing)]
            return [thing.co_varnames, *(part for step in steps for part in step)]
        if isinstance(thing, property):
            return [thing.fget]
        if isinstance(thing, list | tuple):
            return [type(thing), *thing]
        if isinstance(thing, Mapping):
            kept = [item for item in thing.items() if item[0] not in _BOOKKEEPING]
            kept.sort(key=lambda item: item[0] if isinstance(item[0], str) else "")
            return [part for item in kept for part in item]
        if isinstance(thing, set | frozenset):  # Their order differs from process to process.
            return sorted(map(fingerprint, thing))
        return _object_contents(thing)


def _object_contents(thing: Any) -> list[Any]:
    attributes = getattr(thing, "__dict__", {})
    if isinstance(thing, staticmethod | classmethod) or "__wrapped__" in attributes:  # As by `jit`.
        return [thing.__wrapped__, *(x for x in attributes.values() if type(x) is FunctionType)]
    if dataclasses.is_dataclass(thing):  # Flax numbers its modules in a private attribute.
        fields = {x.name: getattr(thing, x.name, None) for x in dataclasses.fields(thing)}
        return [type(thing), {k: v for k, v in attributes.items() if k[0] != "_"} | fields]
    try:
        if hasattr(thing, "__array_namespace__") and thing.dtype != object:
            array = np.asarray(thing)
            return [array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()]
        recipe = thing.__reduce_ex__(4)  # What pickle would make it from.
    except Exception:  # A lock or a socket, for one.
        return [type(thing), attributes]
    if isinstance(thing, itemgetter):
        return [itemgetter, tuple(key for key in recipe[1] if key not in _ADDED_KEYS)]
    if isinstance(recipe, str):
        return [recipe]
    return [type(thing), *(list(x) if isinstance(x, Iterator) else x for x in recipe[1:])]


def _class_contents(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    # A class that `exec` or a library's function made from the user's code claims another's module.
    is_made = kind.__flags__ & _HEAP_TYPE and getattr(module, kind.__name__, None) is not kind
    if not (is_made or _is_users(module)):
        return [kind.__module__.partition(".")[0], kind.__qualname__]
    members = {
        name: member
        for name, member in sorted(vars(kind).items())
        if not name.startswith("__") or isinstance(member, FunctionType)
        if not name.startswith("__annotate")  # Python 3.14 keeps annotations as a function.
    }
    return [kind.__name__, kind.__bases__, members]


def _function_contents(function: FunctionType) -> list[Any]:
    code, enclosed = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            enclosed[name] = cell.cell_contents
    if _is_installed(code.co_filename):
        if hasattr(function, "__wrapped__"):
            return [function.__wrapped__]
        return [code.co_qualname, enclosed]  # As for `optax.linear_schedule(...)`.
    steps = list(instructions(code))
    loaded = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    used = {name: function.__globals__.get(name) for name in loaded} | enclosed
    for step, following in pairwise(steps):
        if not isinstance(name := step.argval, str) or name not in used:
            continue
        # What the code itself writes to is a counter or a log, and no setting.
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
            isinstance(used[name], list | set) and following.argval in _LOGGING_METHODS
        ):
            del used[name]
    attributes = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
    modules = [x for x in used.values() if isinstance(x, ModuleType) and _is_users(x)]
    helpers = [vars(module).get(name) for module in modules for name in attributes]
    return [code, function.__defaults__, function.__kwdefaults__, used, helpers]

"""Reading what a run of format 1 stored as format 2 states it. The files are left as they are."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config.arguments import is_argument, is_tagged, unquoted, with_tags
from jaxrl.config.parsing import KeyPath, read_stored
from jaxrl.config.raw import flatten
from jaxrl.config.schema import Convention
from jaxrl.config.secrets import LEFT_OUT, USERS_DATA, without_secrets
from jaxrl.support.components import is_users
from jaxrl.support.errors import InputError
from jaxrl.support.files import digest
from jaxrl.support.redaction import HIDDEN, is_secret, scrub

_ADDED_ARRAYS = (
    *("peak/", "progress/standing/", "rollout/tally/remainder"),
    *("buffer/left_out", "buffer/before/"),
)
# Format 1 dropped a secret from the config with no mark, but the stored command shows where.
_DROPPED = re.compile(r"\benv\.params\.(\w+)=\*\*\*")


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the text that a user's object held, and errors as they were raised."""
    if manifest["format_version"] > 1:
        return manifest
    changes: dict[str, Any] = {}
    if isinstance(code := manifest.get("code"), dict):
        changes["code"] = {key: x for key, x in code.items() if "." not in key or _is_numeric(x)}
    if isinstance(error := manifest.get("error"), str):
        changes["error"] = scrub(error)
    if isinstance(command := manifest.get("command"), str):
        changes["command"] = " ".join(map(_without_sinks_text, scrub(command).split(" ")))
    if isinstance(logging := manifest.get("logging"), dict):  # A Logger's.
        changes["logging"] = without_secrets(logging, ("logging",))
    if isinstance(history := manifest.get("changes"), list):
        changes["changes"] = list(map(_change_without_secrets, history))
    return manifest | changes


def upgraded_config(config: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """`config` is plain data, from a run or a study with this manifest."""
    if manifest.get("kind") == "logger":
        return config
    if isinstance(logging := config.get("logging"), dict):  # Null would add reward terms.
        config = config | {"logging": {"info_sum": []} | logging}
    if manifest["format_version"] > 1:
        return _with_stated_encoding(config)
    shown = {key: config[key] for key in config.keys() & {"label"}}  # Always just as it is written.
    config = {"encoding": {"version": 1}} | _escaped(_with_numbers(config, ())) | shown
    env = config.get("env")
    if isinstance(env, dict) and isinstance(env.get("params"), dict):
        dropped = _DROPPED.findall(str(manifest.get("command")))
        env["params"] = dict.fromkeys(dropped, LEFT_OUT) | env["params"]
    return _with_stated_encoding(config)


def upgraded_plain_config(config: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """For showing and sending. Format 1 knew fewer secrets."""
    if manifest["format_version"] > 1:
        return upgraded_config(config, manifest)
    path = USERS_DATA if manifest.get("kind") == "logger" else ()
    return without_secrets(upgraded_config(config, manifest), path)


def upgraded_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's notes. Those of format 1 do not say their format, and may have no config."""
    if notes.get("config") is None:
        return notes
    return notes | {"config": upgraded_config(notes["config"], {"format_version": 1} | notes)}


def upgraded_study(study: dict[str, Any], winner: Path) -> dict[str, Any]:
    """Format 1 kept no digest of the file `winner`, which held the config of one of its points."""
    if study["format_version"] > 1:
        return study
    winners = []
    with suppress(InputError, OSError):
        if study["search"] and winner.is_file():
            config, content = read_stored(winner), winner.read_bytes()
            has_comment = content.count(b"#") > json.dumps(config).count("#")  # It is the user's.
            if config in (point["config"] for point in study["points"]) and not has_comment:
                winners = [digest(content)]
    points = [x | {"config": upgraded_config(x["config"], study)} for x in study["points"]]
    return study | {"points": points, "winners": winners}


def upgraded_arrays(arrays: Mapping[str, Any], wanted: Mapping[str, Any]) -> Mapping[str, Any]:
    """`wanted` has what a checkpoint of this run holds today, as zeros.

    Format 1 had no peak, so that starts from the checkpoint's own policy, with no score yet.
    """
    if "peak/score" in arrays:
        return arrays
    found, standing = dict(arrays), "progress/standing"
    if f"{standing}/weight" in wanted and f"{standing}/sums" in found:
        found[f"{standing}/weight"] = found.pop(f"{standing}/sums").reshape(())
        del found[f"{standing}/counts"]
    for name, zeros in wanted.items():
        if name.startswith(("peak/policy/", "peak/awaiting/")):
            own = name.split("/", 2)[2]
            found[name] = arrays.get(own, arrays.get(f"progress/{own}", zeros))
        elif name.startswith(_ADDED_ARRAYS):
            found.setdefault(name, zeros.copy())
    found["peak/score"][...] = -math.inf
    return found


def _with_stated_encoding(config: dict[str, Any]) -> dict[str, Any]:
    """An `encoding.version` stood for all the conventions of its release."""
    encoding = config.get("encoding")
    if not isinstance(encoding, dict) or "version" not in encoding:
        return config
    keys, version = flatten(config), encoding["version"]
    stated = {key: value for key, value in encoding.items() if key != "version"}
    if version not in (1, 2):
        return config | {"encoding": stated}
    network, algorithm = (str(keys.get(key)) for key in ("network.kind", "algorithm.name"))
    may_have_twins = algorithm in ("sac", "td3") or is_users(algorithm)
    applies = {
        Convention.BYTE_IMAGES: version == 1,
        Convention.INT32_OBSERVATIONS: version == 1,
        Convention.ONE_MASK_NAME: version == 1,
        Convention.DECLARED_LIMIT: version == 1,
        Convention.INNER_LIMIT: "env.params.max_episode_steps" in keys,
        Convention.TRAIN_SWITCH: is_users(network),
        Convention.SHARED_CRITICS: may_have_twins and keys.get("network.shared"),
        Convention.GREEDY_POLICY: keys.get("evaluation.greedy") is False,
    }
    stated = {"scaled_means": False} if version == 1 else stated
    conventions = [str(convention) for convention, holds in applies.items() if holds]
    return config | {
        "encoding": stated | {"privileged": [], "carried": [], "conventions": conventions}
    }


def _without_sinks_text(word: str) -> str:
    return re.sub(r"(logging\.options[\w.]*=).*", rf"\1{HIDDEN}", word)


def _change_without_secrets(change: Any) -> Any:
    if not isinstance(change, dict):
        return change
    path = tuple(str(change.get("key")).split("."))
    return change | {end: without_secrets(change.get(end), path) for end in ("from", "to")}


def _with_numbers(value: Any, path: KeyPath) -> Any:
    """Format 1 read a quoted number as a number, unless it had a tag, and wrote infinity so."""
    if isinstance(value, dict) and not is_tagged(value):
        return {key: _with_numbers(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, (*path, str(i))) for i, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    if is_argument(path) or path[:2] == ("logging", "options"):
        was_read = not is_secret(next(key for key in reversed(path) if not key.isdigit()))
    else:
        was_read = path[0] == "algorithm" and value in ("inf", "-inf")
    return with_tags(unquoted(value)) if was_read else value


def _escaped(value: Any) -> Any:
    """In format 1, `${...}` was plain text."""
    if is_tagged(value) and value.keys() & {"py:path", "py:numpy"}:
        return value  # No variable is read in these.
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value


def _is_numeric(value: Any) -> bool:
    return not any(isinstance(x, str) for x in (value if isinstance(value, list) else [value]))

"""What the schema says about its keys, and which of them a mistyped key may have meant."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from jaxrl.config.algorithms import BUILT_IN, AlgorithmConfig
from jaxrl.config.fields import Section, alternatives
from jaxrl.config.other_names import rows_for
from jaxrl.config.parsing import KeyPath
from jaxrl.config.schema import Config
from jaxrl.config.user_algorithms import AlgorithmName
from jaxrl.support.errors import did_you_mean
from jaxrl.support.redaction import is_secret

# Common words for our keys, where spelling alone would not find them.
_SYNONYMS = {
    "lr": "learning_rate",
    "discount": "gamma",
    "steps": "total_steps",
    "algo": "algorithm",
}
_ARGUMENTS = ("run_dir", "resume", "seeds")


def sections_in(annotation: Any) -> list[Any]:
    if (kinds := alternatives(annotation)) == [AlgorithmConfig]:
        return list(BUILT_IN.values())
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]


def _paths(section: type[Section], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, field in section.model_fields.items():
        yield (*prefix, key)
        for inner in sections_in(field.annotation):
            yield from _paths(inner, (*prefix, key))


def _translate(key: str, algorithm: AlgorithmName) -> str:
    """Our name for one of Stable-Baselines3's or CleanRL's."""
    fields = algorithm.section.model_fields
    if key in fields or not (rows := rows_for(key)):
        return ""
    keys = {f"algorithm.{name}" for name in fields}
    fitting = [row for row in rows if row.ours in keys or not row.ours.startswith("algorithm.")]
    if not fitting and any(key in other.model_fields for other in BUILT_IN.values()):
        return ""
    row = (fitting or rows)[0]
    question = row.ours and f"Did you mean {row.ours!r}?"
    other = "" if fitting else f"It does not apply to {algorithm}: see algorithm.name."
    return " ".join(filter(None, [question, row.note, other]))


def explain_unknown(path: KeyPath, section: type[Section], algorithm: AlgorithmName) -> str:
    """Say what may have been meant by the last key of `path`, which `section` lacks."""
    *block, key = path
    if is_secret(key):
        return "Credentials do not belong in a config: use the service's environment variable."
    key = _SYNONYMS.get(key.lower(), key.lower().replace("-", "_"))
    if translated := _translate(key, algorithm):
        return translated
    if key in _ARGUMENTS:
        return f"It is no key of the config: pass --{key.replace('_', '-')}, or {key}= in Python."
    if re.search(r"second|minute|hour|timeout|wall|duration|max_time", key) and not block:
        return "No key limits a run's time. total_steps limits its steps."
    if key == "time_limit":
        return (
            "env.time_limit limits an episode's steps, and total_steps a run's. None counts time."
        )
    siblings = list(section.model_fields)
    owners = [name for name, other in BUILT_IN.items() if key in other.model_fields]
    if block == ["algorithm"] and owners and key not in siblings:
        return f"It belongs to {' and '.join(owners)}, and algorithm.name is {algorithm}."
    everywhere = list(dict.fromkeys(_paths(Config)))
    names = {other[-1] for other in everywhere}
    if key not in siblings:
        near_here = get_close_matches(key, siblings, n=1, cutoff=0.75)
        elsewhere = get_close_matches(key, names - set(siblings), n=1, cutoff=0.8)
        if key in names or (elsewhere and not near_here):
            places = [repr(".".join(other)) for other in everywhere if other[-1] == elsewhere[0]]
            return f"Did you mean {' or '.join(places)}?"
    return did_you_mean(key, siblings)

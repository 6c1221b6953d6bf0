"""What the schema says about its keys, and which of them a mistyped key may have meant."""

from collections.abc import Iterator
from difflib import get_close_matches
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from jaxrl.config.fields import Section
from jaxrl.config.parsing import KeyPath
from jaxrl.config.schema import Config
from jaxrl.config.secrets import is_secret
from jaxrl.errors import did_you_mean

# Other libraries' words for our keys, where spelling alone would not find them.
_SYNONYMS = {
    "lr": "learning_rate",
    "discount": "gamma",
    "n_envs": "num_observers",
    "num_envs": "num_observers",
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "steps": "total_steps",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "algo": "algorithm",
}


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or the type alone, without `Annotated`."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def sections_in(annotation: Any) -> list[type[Section]]:
    return [k for k in alternatives(annotation) if isinstance(k, type) and issubclass(k, Section)]


def algorithms() -> dict[str, type[Section]]:
    sections = sections_in(Config.model_fields["algorithm"].annotation)
    return {section.model_fields["name"].default: section for section in sections}


def _paths(section: type[Section], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, field in section.model_fields.items():
        yield (*prefix, key)
        for inner in sections_in(field.annotation):
            yield from _paths(inner, (*prefix, key))


def explain_unknown(path: KeyPath, section: type[Section]) -> str:
    """Say what may have been meant by the last key of `path`, which `section` lacks."""
    *block, key = path
    if is_secret(key):
        return "Credentials do not belong in a config: use the service's environment variable."
    key = _SYNONYMS.get(key.lower(), key.lower().replace("-", "_"))
    siblings = list(section.model_fields)
    owners = [name for name, other in algorithms().items() if key in other.model_fields]
    if block == ["algorithm"] and owners and key not in siblings:
        chosen = section.model_fields["name"].default
        return f"It belongs to {' and '.join(owners)}, and algorithm.name is {chosen}."
    everywhere = list(dict.fromkeys(_paths(Config)))
    names = {other[-1] for other in everywhere}
    if key not in siblings:
        near_here = get_close_matches(key, siblings, n=1, cutoff=0.75)
        elsewhere = get_close_matches(key, names - set(siblings), n=1, cutoff=0.8)
        if key in names or (elsewhere and not near_here):
            places = [repr(".".join(other)) for other in everywhere if other[-1] == elsewhere[0]]
            return f"Did you mean {' or '.join(places)}?"
    return did_you_mean(key, siblings)

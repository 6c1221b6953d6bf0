"""From `algorithm.name`, or a user's class, to the keys of that algorithm."""

from typing import Any, Self

from jaxrl.config.algorithms import BUILT_IN, AlgorithmConfig, UnimportedConfig, built_in_base
from jaxrl.config.fields import kinds_of
from jaxrl.config.raw import gather
from jaxrl.config.schema import Config
from jaxrl.support.components import (
    Component,
    is_users,
)
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.redaction import redact


class AlgorithmName(str):
    """A name that carries its algorithm's keys, and so can travel among plain overrides."""

    section: type[AlgorithmConfig]

    def __new__(cls, name: str, section: type[AlgorithmConfig]) -> Self:
        self = super().__new__(cls, name)
        self.section = section
        return self


def look_up(name: Any, imports: bool) -> AlgorithmName:
    if isinstance(name, AlgorithmName):
        return name
    name = str(name).strip()
    if name.lower() in BUILT_IN:
        return AlgorithmName(name.lower(), BUILT_IN[name.lower()])
    if not is_users(name):
        raise InputError(
            f"algorithm.name: {redact(name)[:60]!r} is not one of {', '.join(BUILT_IN)} or "
            f"my_module:MyAlgorithm. {did_you_mean(name, BUILT_IN)}"
        )
    if not imports:
        return AlgorithmName(name, UnimportedConfig)
    return name_class(Component("algorithm", name).object, name)


def name_class(algorithm: Any, name: str) -> AlgorithmName:
    """Check a class and its keys. One of ours keeps its own name."""
    from jaxrl import Algorithm

    if not isinstance(algorithm, type) or not issubclass(algorithm, Algorithm):
        raise InputError(
            f"algorithm: expected a subclass of jaxrl.Algorithm, such as of jaxrl.PPO, and got "
            f"{algorithm!r:.80}. Name a built-in one with algorithm.name."
        )
    section, own = algorithm.Config, algorithm.__name__
    if algorithm.update is Algorithm.update:
        raise InputError(f"{own} has no `update` method, so it cannot learn.")
    for parent in algorithm.__mro__[1:]:
        if issubclass(parent, Algorithm) and not issubclass(section, parent.Config):
            raise InputError(f"{own}.Config must be a subclass of {parent.__name__}.Config.")
    if algorithm.__module__.startswith("jaxrl."):
        return AlgorithmName(section.model_fields["name"].default, section)
    _check_keys(section, own)
    return AlgorithmName(name, section)


def _check_keys(section: type[AlgorithmConfig], owner: str) -> None:
    ours = built_in_base(section).model_fields
    for key, field in section.model_fields.items():
        if key in ours:
            widened = not kinds_of(field.annotation) <= kinds_of(ours[key].annotation)
            clash = widened or (key == "name" and field.default != ours[key].default)
        else:
            clash = key in Config.model_fields or key == "traced"
        if clash:
            theirs = f"algorithm.{key}" if key in ours else key
            raise InputError(
                f"{owner}.Config.{key} clashes with jaxrl's own {theirs}. Give it another name. "
                "To change the default of one of our keys, keep its type."
            )
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
            gather({f"{owner}.Config.{key}": default}, {})  # Refuses what a config cannot store.

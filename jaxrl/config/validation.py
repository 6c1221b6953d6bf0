"""Check settings against the schema, and word what is wrong with them."""

import re
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxrl.config.fields import Section, alternatives
from jaxrl.config.keys import explain_unknown, sections_in
from jaxrl.config.parsing import KeyPath
from jaxrl.config.raw import RawConfig
from jaxrl.config.schema import Config
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.redaction import HIDDEN, is_secret, redact

_MAX_PROBLEMS = 10
_EXPECTED = {
    "missing": "its class gives it no default, so it must be set",
    "int_type": "expected a whole number",
    "int_from_float": "expected a whole number",
    "int_parsing_size": "expected a smaller number",
    "float_type": "expected a number",
    "bool_type": "expected true or false",
    "bool_parsing": "expected true or false",
    "string_type": "expected text",
    "tuple_type": "expected a list",
    "dict_type": "expected a block of keys",
}


def validate(raw_config: RawConfig) -> Config:
    values = _tidy_section(raw_config, (), raw_config.values, Config)
    try:
        return Config.model_validate(values, context=raw_config.algorithm.section)
    except ValidationError as error:
        by_key: dict[KeyPath, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key_path(detail["loc"], values), []).append(detail)
        problems = [raw_config.describe(path, _word(path, found)) for path, found in by_key.items()]
        raise InputError("\n".join(problems[:_MAX_PROBLEMS])) from None


def _tidy_section(
    raw_config: RawConfig, path: KeyPath, block: dict[str, Any], section: type[Section]
) -> dict[str, Any]:
    """Refuse unknown keys, and rewrite the shorthands that people use as the schema has them."""
    tidy = {}
    for key, value in block.items():
        key_path = (*path, key)
        if key in section.model_fields:
            tidy[key] = _tidy(raw_config, key_path, value, section.model_fields[key].annotation)
        elif section.model_config.get("extra") == "allow":
            tidy[key] = value
        else:
            hint = explain_unknown(key_path, section, raw_config.algorithm)
            raise raw_config.error(key_path, f"unknown key {redact('.'.join(key_path))!r}. {hint}")
    return tidy


def _tidy(raw_config: RawConfig, path: KeyPath, value: Any, annotation: Any) -> Any:
    kinds = alternatives(annotation)
    origins = [get_origin(kind) for kind in kinds]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if NoneType in kinds and (value is None or (value in ("none", "null") and str not in kinds)):
        return value if value in choices else None
    if sections := sections_in(annotation):
        block = {} if value is None else value
        if not isinstance(block, dict):
            key, example = ".".join(path), next(iter(sections[0].model_fields), "key")
            problem = f"{key} is a block of keys, not a value. Set one, such as {key}.{example}."
            raise raw_config.error(path, problem)
        if path == ("algorithm",):
            block = {**block, "name": str(raw_config.algorithm)}
            sections = [raw_config.algorithm.section]
        return _tidy_section(raw_config, path, block, sections[0])
    if dict in origins:
        return {} if value is None else value
    if path == ("env", "wrappers") and isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    if tuple in origins and not isinstance(value, list | dict):
        if isinstance(value, str) and "," in value:
            problem = f"{'.'.join(path)}: put a list in brackets, as in [{redact(value)}]."
            raise raw_config.error(path, problem)
        return [] if value is None else [value]
    spelling = "none" if value is None else str(value).strip().casefold()
    return next((choice for choice in choices if str(choice).casefold() == spelling), value)


def _key_path(location: tuple[int | str, ...], values: Any) -> KeyPath:
    """Keep the keys of pydantic's location, which also has indices and unions' labels."""
    path: list[str] = []
    for part in location:
        if isinstance(values, dict) and (part in values or path == ["algorithm"]):
            path.append(str(part))
            values = values.get(part)
    return tuple(path)


def _word(path: KeyPath, details: list[ErrorDetails]) -> str:
    key, given = ".".join(path), details[0]["input"]
    rules = dict.fromkeys(
        _EXPECTED.get(detail["type"])
        or detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        for detail in details
    )
    rule = redact(" or ".join(rules).replace(" or expected", " or").rstrip("."))
    if isinstance(given, dict) and details[0]["type"] in (
        "value_error",
        "missing",
    ):  # About a whole block.
        return f"{key}: {rule}." if key else f"{rule}."
    hint = ""
    if details[0]["type"] == "literal_error" and isinstance(given, str):
        hint = did_you_mean(given, re.findall(r"'([^']*)'", details[0]["msg"]))
    elif isinstance(given, str) and re.fullmatch(r"-?[\d.]+(,\d+)+", given):
        hint = "Write numbers without commas, as in 0.5 or 500_000."
    return f"{key}: {rule}, but got {HIDDEN if is_secret(key) else _show(given)}. {hint}".strip()


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a block of keys"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and abs(value) > 10**60:
        return "a huge number"
    text = repr(redact(value) if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."

"""Checking settings against the schema, and wording what is wrong with them.

The algorithm is looked up first, as it decides which keys the `algorithm` block has. A key that
is unknown is compared with ours, and with those of Stable-Baselines3 and CleanRL.
"""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from types import NoneType
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxrl.config.algorithms import BUILT_IN, AlgorithmConfig, UnimportedConfig, built_in_base
from jaxrl.config.fields import Section, alternatives, kinds_of
from jaxrl.config.parsing import KeyPath
from jaxrl.config.raw import RawConfig, to_raw_config
from jaxrl.config.schema import Config
from jaxrl.support.components import (
    Component,
    is_users,
)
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
# Common words for our keys, where spelling alone would not find them.
_SYNONYMS = {
    "lr": "learning_rate",
    "discount": "gamma",
    "steps": "total_steps",
    "algo": "algorithm",
}
_ARGUMENTS = ("run_dir", "resume", "seeds")


class AlgorithmName(str):
    """A name that carries its algorithm's keys, and so can travel among plain overrides."""

    section: type[AlgorithmConfig]

    def __new__(cls, name: str, section: type[AlgorithmConfig]) -> Self:
        self = super().__new__(cls, name)
        self.section = section
        return self


def find_algorithm(name: Any, imports: bool) -> AlgorithmName:
    """What `algorithm.name` stands for. Without `imports`, a user's keys are taken unchecked."""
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
    lineage: tuple[Any, ...] = algorithm.__mro__ if isinstance(algorithm, type) else ()
    # `jaxrl.Algorithm` is in a layer above this one. Of our classes, it alone has just these keys.
    roots = [x for x in lineage if _is_ours(x) and vars(x).get("Config") is AlgorithmConfig]
    if not roots:
        raise InputError(
            f"algorithm: expected a subclass of jaxrl.Algorithm, such as of jaxrl.PPO, and got "
            f"{algorithm!r:.80}. Name a built-in one with algorithm.name."
        )
    root, section, own = roots[-1], algorithm.Config, algorithm.__name__
    if algorithm.update is root.update:
        raise InputError(f"{own} has no `update` method, so it cannot learn.")
    for parent in lineage[1:]:
        if issubclass(parent, root) and not issubclass(section, parent.Config):
            raise InputError(f"{own}.Config must be a subclass of {parent.__name__}.Config.")
    if _is_ours(algorithm):
        return AlgorithmName(section.model_fields["name"].default, section)
    _check_keys(section, own)
    return AlgorithmName(name, section)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("jaxrl.")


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
            to_raw_config({f"{owner}.Config.{key}": default})  # Refuses what cannot be stored.


def validate(raw_config: RawConfig, algorithm: AlgorithmName) -> Config:
    """Each problem is a line of the error, which begins with where its key was set."""
    values = _tidy_section(raw_config, algorithm, (), raw_config.values, Config)
    try:
        return Config.model_validate(values, context=algorithm.section)
    except ValidationError as error:
        by_key: dict[KeyPath, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key_path(detail["loc"], values), []).append(detail)
        problems = [
            raw_config.describe(path, _describe_problem(path, found))
            for path, found in by_key.items()
        ]
        raise InputError("\n".join(problems[:_MAX_PROBLEMS])) from None


def _tidy_section(
    raw_config: RawConfig,
    algorithm: AlgorithmName,
    path: KeyPath,
    block: dict[str, Any],
    section: type[Section],
) -> dict[str, Any]:
    """Refuse unknown keys, and rewrite the shorthands that people use as the schema has them."""
    tidy = {}
    for key, value in block.items():
        key_path = (*path, key)
        if key in section.model_fields:
            tidy[key] = _tidy(
                raw_config, algorithm, key_path, value, section.model_fields[key].annotation
            )
        elif section.model_config.get("extra") == "allow":
            tidy[key] = value
        else:
            hint = _explain_unknown(key_path, section, algorithm)
            raise raw_config.error(key_path, f"unknown key {redact('.'.join(key_path))!r}. {hint}")
    return tidy


def _tidy(
    raw_config: RawConfig, algorithm: AlgorithmName, path: KeyPath, value: Any, annotation: Any
) -> Any:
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
            block = {**block, "name": str(algorithm)}
            sections = [algorithm.section]
        return _tidy_section(raw_config, algorithm, path, block, sections[0])
    if dict in origins:
        return {} if value is None else value
    if path == ("env", "wrappers") and isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    if tuple in origins and not choices and not isinstance(value, list | dict):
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


def _describe_problem(path: KeyPath, details: list[ErrorDetails]) -> str:
    key, value, kind = ".".join(path), details[0]["input"], details[0]["type"]
    rules = dict.fromkeys(
        _EXPECTED.get(detail["type"])
        or detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        for detail in details
    )
    rule = redact(" or ".join(rules).replace(" or expected", " or").rstrip("."))
    if isinstance(value, dict) and kind in ("value_error", "missing"):  # About a whole block.
        return f"{key}: {rule}." if key else f"{rule}."
    hint = ""
    if kind == "literal_error" and isinstance(value, str):
        hint = did_you_mean(value, re.findall(r"'([^']*)'", details[0]["msg"]))
    elif isinstance(value, str) and re.fullmatch(r"-?[\d.]+(,\d+)+", value):
        hint = "Write numbers without commas, as in 0.5 or 500_000."
    return f"{key}: {rule}, but got {HIDDEN if is_secret(key) else _show(value)}. {hint}".strip()


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a block of keys"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and abs(value) > 10**60:
        return "a huge number"
    text = repr(redact(value) if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def sections_in(annotation: Any) -> list[Any]:
    """The blocks that a key of this type may hold. For `algorithm`, those of all of ours."""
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
    rows = [row for row in OTHER_NAMES if key in f"{row.stable_baselines} {row.cleanrl}".split()]
    if key in fields or not rows:
        return ""
    keys = {f"algorithm.{name}" for name in fields}
    fitting = [row for row in rows if row.ours in keys or not row.ours.startswith("algorithm.")]
    if not fitting and any(key in other.model_fields for other in BUILT_IN.values()):
        return ""
    row = (fitting or rows)[0]
    question = row.ours and f"Did you mean {row.ours!r}?"
    other = "" if fitting else f"It does not apply to {algorithm}: see algorithm.name."
    return " ".join(filter(None, [question, row.note, other]))


def _explain_unknown(path: KeyPath, section: type[Section], algorithm: AlgorithmName) -> str:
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
        return "Did you mean 'max_seconds'?"
    if key == "time_limit":
        return "env.time_limit limits an episode's steps, and max_seconds a run's time."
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


class OtherName(NamedTuple):
    """What Stable-Baselines3 and CleanRL call a key, for messages and the config reference."""

    ours: str
    """Empty where jaxrl has no such key."""
    stable_baselines: str
    cleanrl: str
    note: str = ""


# Where a name is in several rows, the first whose key the config's algorithm has is meant.
OTHER_NAMES = (
    OtherName("total_steps", "total_timesteps n_timesteps", "total_timesteps"),
    OtherName("num_observers", "n_envs", "num_envs"),
    OtherName("label", "tb_log_name", "exp_name"),
    OtherName("stop_at_return", "reward_threshold", ""),
    OtherName("env.id", "env_id", "env_id", "A Gymnasium id needs the prefix `gymnasium:`."),
    OtherName("env.params", "env_kwargs", ""),
    OtherName("env.wrappers", "wrapper_class env_wrapper", ""),
    OtherName(
        "algorithm.learning_rate",
        "learning_rate",
        "learning_rate policy_lr q_lr",
        "The policy and the critics share one rate.",
    ),
    OtherName("algorithm.schedule", "", "anneal_lr", "Set it to `linear`."),
    OtherName(
        "algorithm.n_step", "n_steps", "", "That is what `n_steps` means with a replay buffer."
    ),
    OtherName("algorithm.rollout_steps", "n_steps train_freq", "num_steps train_frequency"),
    OtherName("algorithm.epochs", "n_epochs", "update_epochs"),
    OtherName(
        "algorithm.minibatches",
        "batch_size",
        "num_minibatches",
        "It is a count, not a size: `n_envs` * `n_steps` / `batch_size`.",
    ),
    OtherName("algorithm.clip", "clip_range", "clip_coef"),
    OtherName("algorithm.entropy_weight", "ent_coef", "ent_coef"),
    OtherName(
        "algorithm.value_weight",
        "vf_coef",
        "vf_coef",
        "CleanRL halves the value loss, so use half of its number.",
    ),
    OtherName("algorithm.standardize_advantages", "normalize_advantage", "norm_adv"),
    OtherName(
        "algorithm.target_kl",
        "target_kl",
        "target_kl",
        "Multiply Stable-Baselines3's number by 1.5.",
    ),
    OtherName(
        "algorithm.gradient_steps",
        "gradient_steps",
        "",
        "Null is their -1: one for each step played.",
    ),
    OtherName(
        "algorithm.target_period",
        "target_update_interval",
        "target_network_frequency",
        "Only DQN has it. It counts gradient steps, where theirs count steps played.",
    ),
    OtherName("algorithm.epsilon_start", "exploration_initial_eps", "start_e"),
    OtherName("algorithm.epsilon_end", "exploration_final_eps", "end_e"),
    OtherName("algorithm.epsilon_fraction", "exploration_fraction", "exploration_fraction"),
    OtherName("algorithm.temperature", "ent_coef", "alpha", "This is SAC's weight of the entropy."),
    OtherName("algorithm.learn_temperature", "", "autotune", "It is their `ent_coef='auto'` too."),
    OtherName("algorithm.exploration_noise", "action_noise", "exploration_noise"),
    OtherName("algorithm.target_noise", "target_policy_noise", "policy_noise"),
    OtherName("algorithm.target_noise_clip", "target_noise_clip", "noise_clip"),
    OtherName("algorithm.policy_delay", "policy_delay", "policy_frequency", "Only TD3 has it."),
    OtherName("network", "policy policy_kwargs", ""),
    OtherName("network.hidden", "net_arch", ""),
    OtherName("network.activation", "activation_fn", ""),
    OtherName("network.shared", "share_features_extractor", "", "It shares the dense layers too."),
    OtherName("network.initial_std", "log_std_init", "", "Give the deviation itself, not its log."),
    OtherName("normalize.observations", "norm_obs", ""),
    OtherName("normalize.rewards", "norm_reward", ""),
    OtherName("evaluation.every_steps", "eval_freq", "", "Multiply their number by `n_envs`."),
    OtherName("evaluation.episodes", "n_eval_episodes", ""),
    OtherName("evaluation.gif", "", "capture_video"),
    OtherName("logging.sinks", "tensorboard_log", "track"),
    OtherName("logging.wandb.project", "", "wandb_project_name"),
    OtherName("", "clip_range_vf", "clip_vloss", "jaxrl never clips the value loss."),
    OtherName(
        "", "use_sde", "", "For smooth exploration, SAC and TD3 have `algorithm.noise_color`."
    ),
)

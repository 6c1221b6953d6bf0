"""A key that the user sets has an effect, or is refused by name.

One that came from a preset or an earlier release, or that an override has left with nothing to
do, is no mistake of theirs. It is set aside, and the run says so.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from jaxrl.config.algorithms import SACConfig, TD3Config
from jaxrl.config.schema import Config, Layer
from jaxrl.core.agent import Agent, Stage
from jaxrl.envs.protocol import LIMIT_KEYS, HostEnvironment, overruled_limit
from jaxrl.support.errors import InputError

_READ_BY_THE_CORE = ("name", "rollout_steps", "anneal")
_REASONS = {
    "adam_epsilon": ("algorithm.optimizer", "only adam, adamw and rmsprop have it"),
    "value_weight": ("algorithm.baseline", "it needs baseline: value"),
    "desired_kl": ("algorithm.schedule", "it needs schedule: adaptive"),
    "target_entropy": ("algorithm.learn_temperature", "it needs learn_temperature: true"),
}


class Idle(NamedTuple):
    """A key that would have no effect."""

    key: str
    cause: str
    """The key that makes it so."""
    reason: str
    remedy: str = "Leave it out."
    is_dormant: bool = False
    """It only tunes what the user has plainly switched off, and may switch on again."""

    def is_a_mistake(self, config: Config) -> bool:
        if self.is_dormant or config.is_trained(self.key) or self.key in config.left_out:
            return False
        cause = config.layer(self.cause)
        # In a grid, a key may well serve only some of the points.
        return cause < Layer.GRID and config.layer(self.key) >= max(cause, Layer.CONFIG)


def without_idle_keys(config: Config, agent: Agent) -> tuple[Config, list[str]]:
    """The config as it trains, with those keys at the schema's defaults, and a notice for each."""
    config = agent.task.with_defaults(config)
    _check_limits(config, agent)
    for part in agent.env.variation:
        if config.layer(f"env.params.{part.name}") > max(config.layer(part.key), Layer.CONFIG):
            raise InputError(f"env.params.{part.name} has no effect, as {part.key} sets it.")
    found = {idle.key: idle for idle in idle_keys(config, agent) if _is_set(config, idle.key)}
    notices = _refuse_or_word(config, list(found.values()))
    for key, idle in found.items():
        if not (config.is_trained(key) or idle.is_dormant):
            config = config.with_values({key: _default(config, key)})
    return config, notices


def check_reads(config: Config, agent: Agent, first: Stage) -> list[str]:
    """The same for the `algorithm` block, once it has been traced. The run begins at `first`."""
    (*_, algorithm, optimizer), found = agent.components, []
    for key in (key for key, _ in config.algorithm if key not in _READ_BY_THE_CORE):
        read = agent.reads.stages_of(key)
        cause, reason = "algorithm.name", f"{algorithm.short_name} never reads it"
        if read:
            reason = "it is read only as a run starts from nothing"
            if key == "temperature":
                reason = "it only starts a learned temperature. See algorithm.learn_temperature"
        elif key in ("learning_rate", "schedule") and optimizer.is_users:
            cause, reason = "algorithm.optimizer", "the optimiser does not use the rate it is given"
        elif key in _REASONS and (not algorithm.is_users or key == "adam_epsilon"):
            cause, reason = _REASONS[key]
        keys = [f"algorithm.{key}"] * bool(read or _is_set(config, f"algorithm.{key}"))
        keys += [f"algorithm.anneal.{key}"] * (key in config.algorithm.anneal)
        found += [Idle(each, cause, reason) for each in keys if not is_read(agent, each, first)]
    return _refuse_or_word(config, found)


def is_read(agent: Agent, key: str, first: Stage) -> bool:
    stages = get_args(Stage)
    to_come = ["update"] if ".anneal." in key else stages[stages.index(first) :]
    return not agent.reads.stages_of(key.rpartition(".")[2]).isdisjoint(to_come)


def idle_keys(config: Config, agent: Agent) -> Iterator[Idle]:
    """Outside the `algorithm` block, whatever their values."""
    yield from _idle_network_keys(config, agent)
    yield from _idle_agents_keys(config, agent)
    env, limit = config.env, agent.env.limit
    if limit is not None and env.time_limit not in (None, limit):
        ours = "max_episode_steps" if isinstance(agent.env, HostEnvironment) else LIMIT_KEYS[0]
        own = {"brax": "episode_length", "playground": "episode_length", "navix": "max_steps"}
        key = (own | {"jumanji": "time_limit"}).get(env.id.partition(":")[0], ours)
        reason = f"the environment's own limit is {limit:,} steps"
        yield Idle("env.time_limit", "env.id", reason, f"To lengthen it, set env.params.{key}.")
    if agent.env.spaces.mask is None:
        yield Idle("env.mask_layout", "env.id", "the environment gives no action mask")
    if config.network.kind != "cnn":
        yield Idle("env.image_layout", "network.kind", "only network.kind cnn convolves")
    if not config.evaluation.episodes:
        cause = "evaluation.episodes", "evaluation.episodes is 0"
        yield Idle("evaluation.every_steps", *cause, is_dormant=True)
        yield from (
            Idle(f"evaluation.{key}", *cause) for key in ("scenarios", "best_by", "baseline")
        )
    if config.imitate.policy is None:
        for key in ("steps", "warm_up_updates"):
            yield Idle(f"imitate.{key}", "imitate.policy", "imitate.policy names nothing to copy")
    if not config.monitor.enabled:
        for key in ("interval", "flush_interval"):
            yield Idle(f"monitor.{key}", "monitor.enabled", "the monitor is off", is_dormant=True)


def _check_limits(config: Config, agent: Agent) -> None:
    """A long limit beside a short one is a way to set it. One that overrules it is not."""
    limit = agent.env.limit
    name = overruled_limit(config.env.params, limit)
    if name is None or config.is_trained(f"env.params.{name}"):
        return
    layer, key = config.layer(f"env.params.{name}"), f"env.params.{name}"
    if limit == config.env.time_limit:
        if layer > config.layer("env.time_limit"):
            raise InputError(
                f"{key} has no effect, as env.time_limit is {limit:,}. Raise that too."
            )
    elif name == "max_episode_steps" and layer > Layer.INHERITED:
        raise InputError(f"{key} has no effect: another limit ends episodes after {limit:,} steps.")


def _idle_agents_keys(config: Config, agent: Agent) -> Iterator[Idle]:
    if agent.env.roster is None:
        for key in ("policies", "shaping", "shaping_steps"):
            yield Idle(f"agents.{key}", "env.id", "the environment has one agent")
    elif config.agents.shaping is None:
        yield Idle("agents.shaping_steps", "agents.shaping", "agents.shaping names no entry")
    if agent.opponent_name is None:
        for key in ("agents.earlier_share", "evaluation.opponent"):
            yield Idle(key, "env.id", "the environment is no turn-based game")
    elif agent.is_contest:
        yield Idle("stop_rule", "env.id", "a game is stopped by its evaluations")


def _idle_network_keys(config: Config, agent: Agent) -> Iterator[Idle]:
    def idle(keys: str, cause: str, reason: str, more: str = "") -> Iterator[Idle]:
        return (Idle(f"network.{x}", cause, reason, f"Leave it out.{more}") for x in keys.split())

    network, name = config.network, agent.components.algorithm.short_name
    if network.kind != "cnn":
        yield from idle("channels kernels strides", "network.kind", "network.kind is not cnn")
    if network.kind != "gru":
        yield from idle("memory", "network.kind", "network.kind is not gru")
    if agent.components.network.is_users and "network.hidden" not in agent.used:
        keys = "hidden critic_hidden activation layer_norm dropout"
        keys += " dtype" * (network.dtype == "bfloat16")
        yield from idle(keys, "network.kind", "your own torso has its own layers")
    elif agent.components.network.is_users and network.critic_hidden is not None:
        yield from idle("hidden", "network.critic_hidden", "your own torso has its own layers")
    elif not (network.hidden or network.critic_hidden):
        keys = "dropout" if network.kind == "cnn" else "dropout activation layer_norm"
        yield from idle(keys, "network.hidden", "network.hidden is empty")
    if "network.shared" not in agent.used:
        yield from idle("shared", "algorithm.name", f"in {name}, no critic can share the policy's")
    if "network.critic_inputs" not in agent.used:
        if network.shared and "network.shared" in agent.used:
            yield from idle("critic_inputs", "network.shared", "a shared torso has one input")
            yield from idle("critic_hidden", "network.shared", "a shared torso has one size")
        else:
            yield from idle(
                "critic_inputs critic_hidden", "algorithm.name", f"{name} has no critic"
            )
    if not agent.actions.deviations:
        yield from idle("initial_std unscaled_means", "env.id", "no action is continuous")
    elif "network.initial_std" not in agent.used:
        knobs = [key for key, _ in config.algorithm if key in ("exploration_noise", "temperature")]
        remedy = "".join(f" To change how much it explores, set algorithm.{key}." for key in knobs)
        reason = f"{name} has no such deviation"
        yield from idle("initial_std", "algorithm.name", reason, remedy)
        if isinstance(config.algorithm, SACConfig | TD3Config):
            yield from idle("unscaled_means", "algorithm.name", f"{name} squashes its actions")


def _refuse_or_word(config: Config, found: list[Idle]) -> list[str]:
    for idle in found:
        if idle.is_a_mistake(config):
            raise _refusal(idle)
    fresh = (x for x in found if not (config.is_trained(x.key) or x.key in config.left_out))
    return [f"{idle.key} does not apply: {idle.reason}." for idle in fresh]


def _refusal(idle: Idle) -> InputError:
    return InputError(f"{idle.key} has no effect: {idle.reason}. {idle.remedy}")


def _is_set(config: Config, key: str) -> bool:
    """Whether it differs from its default. A stored config lists every key."""
    return bool(config.value_of(key) != _default(config, key))


def _default(config: Config, key: str) -> Any:
    block, _, name = key.rpartition(".")
    section = config.value_of(block) if block else config
    return type(section).model_fields[name].get_default(call_default_factory=True)

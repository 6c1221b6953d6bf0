"""A task: an environment, how it is encoded and which networks read what. It knows no algorithm."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from jaxrl.config.defaults import Traits, with_defaults
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config, EncodingConfig, Layer, LoggingConfig, NetworkConfig
from jaxrl.config.secrets import reveal
from jaxrl.envs.actions import action_parts
from jaxrl.envs.groups import ObservationGroups, choose_groups
from jaxrl.envs.info import LoggedInfo, reward_entry
from jaxrl.envs.protocol import Environment, HostEnvironment, overruled_limit
from jaxrl.envs.registry import make_env
from jaxrl.envs.roster import TURNS
from jaxrl.envs.spaces import Spaces
from jaxrl.support.errors import InputError

_SMALLEST_IMAGE = 5
_MOST_RECORDED = 1000
"""A config may hold only so many values."""


@dataclass(frozen=True, eq=False)
class Task:
    env: Environment
    groups: ObservationGroups
    time_limit_is_terminal: bool
    spaces: Spaces
    """The environment's or, in the task of one of several policies, each of its agents' own."""
    agents: tuple[str, ...] = ()
    """Those that share that policy."""

    @classmethod
    def of(cls, config: Config, passed: Any = None) -> "Task":
        """`passed` is what `fit` got as `env`."""
        if config.encoding.is_new and config.network.unscaled_means:
            config = config.changed("encoding", scaled_means=False)
        env = make_env(config.env, passed, config.encoding)
        if env.roster:  # Each policy chooses from what its own agents see.
            groups = choose_groups(env.spaces, NetworkConfig(), ())
        else:
            groups = choose_groups(env.spaces, config.network, env.encoding.privileged)
        is_terminal = config.env.time_limit_is_terminal
        is_terminal = env.horizon_is_task if is_terminal is None else is_terminal
        return cls(env, groups, is_terminal, env.spaces)

    def with_defaults(self, config: Config) -> Config:
        """Choose the keys that were left out. A vector environment sets `num_observers`."""
        if self.env.observers and config.layer("num_observers") < Layer.CONFIG:
            config = config.model_copy(update={"num_observers": self.env.observers})
            config = config.leaving_out(config.left_out - {"num_observers"})
        return with_defaults(config, self._traits)

    @cached_property
    def _traits(self) -> Traits:
        spaces, roster = self.spaces, self.env.roster
        fields = [
            field
            for name, field in spaces.fields.items()
            if name not in (f"observation.{spaces.mask_key}", f"observation.{TURNS}")
        ]
        images = [
            field
            for field in fields
            if field.height_axis is not None
            and (field.bound or len(field.shape) > 2)
            and min(field.shape[field.height_axis :][:2]) >= _SMALLEST_IMAGE
        ]
        return Traits(
            has_images=bool(images),
            is_in_scale=all(
                x.categories or x.dtype == bool or (x.bound and x in images) for x in fields
            ),
            has_choices=spaces.actions.deviations < spaces.actions.size,
            critic_sees_more=roster is not None or self.groups.critic != self.groups.policy,
            is_game=roster is not None and roster.takes_turns,
        )

    def logged_info(self, config: LoggingConfig) -> LoggedInfo:
        summed = self.env.reward_terms
        if config.info_sum is not None:
            summed = self.env.info_matching(config.info_sum, "logging.info_sum")
        agents = self.env.roster.names if self.env.roster else ()

        def by_agent(names: Iterable[str]) -> tuple[str, ...]:
            own = (self.env.info_of(name, agent) for name in names for agent in agents)
            return tuple(dict.fromkeys(own if agents else names))

        return LoggedInfo(by_agent(config.info), (*map(reward_entry, agents), *by_agent(summed)))

    def check_info(self, info: LoggedInfo) -> None:
        self.env.check_info(info.last)
        self.env.check_info(info.summed, "logging.info_sum")

    def scenarios(
        self, config: Config, passed: Any, info: LoggedInfo
    ) -> Iterator[tuple[str, "Task"]]:
        """This task under each of `evaluation.scenarios`, encoded as it is itself."""
        for name, changes in config.evaluation.scenarios.items():
            key = f"evaluation.scenarios.{name}"
            reveal(changes, key)  # So that an error names this key.
            try:
                env = load_config({"env": config.env}, {"env.params": changes}).env
                changed = config.model_copy(update={"env": env, "encoding": self.env.encoding})
                task = Task.of(changed, passed)
                if isinstance(self.env, HostEnvironment) and isinstance(task.env, HostEnvironment):
                    task.env.probe = self.env.probe  # Its code is the same.
                task.check_info(info)
                if task._shapes() != self._shapes():
                    raise InputError("it changes the shapes of the observations or the actions.")
                limit = overruled_limit(changes, env.time_limit)
                if limit and config.encoding.is_new:
                    raise InputError(f"its {limit} has no effect, as env.time_limit is shorter.")
            except InputError as error:
                raise InputError(f"{key}: {error}") from error.__cause__
            yield name, task

    def meanings(self, has_critic: bool, any_shape: bool) -> dict[str, Iterable[str]]:
        """What the networks' inputs and outputs stand for. A user's torso may take `any_shape`."""
        fields = self.spaces.fields

        def describe(name: str) -> str:
            if known := fields[name].categories:
                return f"{name} {known[0]}..{known[-1]}"
            return name if any_shape else f"{name} {list(fields[name].encoded_shape)}"

        return {
            "inputs": map(describe, self.groups.policy),
            "critic_inputs": map(describe, self.groups.critic if has_critic else ()),
            "actions": action_parts(self.spaces.actions),
        }

    def encoding(
        self, stored: EncodingConfig, meanings: Mapping[str, Iterable[str]]
    ) -> EncodingConfig:
        """As a run stores it. Parameters fit only the same `meanings`, so others are refused."""
        found = {key: tuple(islice(lines, _MOST_RECORDED)) for key, lines in meanings.items()}
        whose = "init_from: its" if stored.is_new else "The trained"
        for key, who in zip(found, ("policy read", "critics read", "policy chose"), strict=True):
            if stored[key] and found[key] and stored[key] != found[key]:
                raise InputError(
                    f"{whose} {who} {_differing(stored[key], found[key])}, and here that would be "
                    f"{_differing(found[key], stored[key])}. Its parameters would mean something "
                    "else. Keep the names, the order and the spaces as they were."
                )
        return (self.env.encoding if stored.is_new else stored).model_copy(update=found)

    def _shapes(self) -> Any:
        fields = self.spaces.fields.items()
        return [(name, x.shape, x.categories) for name, x in fields], self.spaces.actions.size


def _differing(lines: Sequence[str], others: Sequence[str]) -> str:
    """Those that set it apart, or all where only the order does."""
    return ", ".join(([line for line in lines if line not in others] or lines)[:8])

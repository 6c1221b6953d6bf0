"""PettingZoo's environments, parallel and turn-based, each as one of Gymnasium's for all agents.

Nothing here imports JAX.
"""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from jaxrl.envs.host.copying import Instance, pickled_instance
from jaxrl.envs.host.making import Maker
from jaxrl.envs.host.objects import package
from jaxrl.envs.host.stepping import as_number
from jaxrl.envs.info import MASK_NAMES, reward_entry
from jaxrl.envs.roster import AGENTS, TURNS, WORLD, Roster, Turn, agent_names
from jaxrl.support.components import import_extra, import_object
from jaxrl.support.errors import InputError

_LIBRARIES = ("pettingzoo", "mpe2", "magent2")


class Source(NamedTuple):
    """Marks a maker's source as one of PettingZoo's."""

    make: Instance | Callable[..., Any]


def is_pettingzoos(kind: type) -> bool:
    return any(base.__module__ == "pettingzoo.utils.env" for base in kind.__mro__)


def find(name: str) -> Callable[..., Any]:
    """`name` is that of a module. Its parallel interface is the quicker, where it has both."""
    import_extra("pettingzoo", "pettingzoo")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import_object(f"{name}:__name__", "env.id")
    module = vars(import_module(name))
    if not (found := [key for key in ("parallel_env", "env", "raw_env") if key in module]):
        raise InputError(
            f"env.id: the module {name} has no parallel_env or env. To name a class or a function "
            f"in it, use env.id={name}:its_name"
        )
    return partial(_from_module, name, found[0])


def _from_module(module: str, function: str, /, **params: Any) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return getattr(import_module(module), function)(**params)


def from_instance(env: Any, params: Mapping[str, Any]) -> Instance:
    return pickled_instance(_Holder(env), params)


@dataclass(frozen=True)
class PettingZooMaker(Maker):
    """`env.wrappers` are PettingZoo's own, such as SuperSuit's."""

    def __call__(self) -> gymnasium.Env:
        if "max_episode_steps" in self.params:
            raise InputError("env.params.max_episode_steps is Gymnasium's. Set env.time_limit.")
        from pettingzoo import AECEnv, ParallelEnv
        from pettingzoo.utils import aec_to_parallel

        inner: Any = self._unwrapped(copy.deepcopy(dict(self.params)))
        inner = inner.held if isinstance(inner, _Holder) else inner
        if self.renders:
            inner.unwrapped.render_mode = "rgb_array"
        inner = self._wrapped(inner, AECEnv | ParallelEnv)
        is_librarys = package(type(inner.unwrapped)) in _LIBRARIES
        # A user's may have copied this flag along with the rest of a tutorial's metadata.
        if isinstance(inner, AECEnv) and is_librarys and inner.metadata.get("is_parallelizable"):
            inner = aec_to_parallel(inner)
        env: gymnasium.Env = _TurnBased(inner) if isinstance(inner, AECEnv) else _Parallel(inner)
        if is_librarys and isinstance(env, _Parallel):
            limit = getattr(inner.unwrapped, "max_cycles", None)
            env = TimeLimit(env, limit) if isinstance(limit, int) else env
        env = env if self.time_limit is None else TimeLimit(env, self.time_limit)
        return self.randomness.applied(env)


class _Holder(gymnasium.Env):
    """Lets the code that copies and inspects Gymnasium's environments reach this one."""

    def __init__(self, held: Any) -> None:
        self.held = held

    @property
    def held_packages(self) -> set[str]:
        return {"pettingzoo", package(type(self.held)), package(type(self.held.unwrapped))}

    def close(self) -> None:
        self.held.close()


class _Joint(_Holder, ABC):
    takes_turns: bool

    def __init__(self, held: Any) -> None:
        super().__init__(held)
        self.metadata = dict(getattr(held, "metadata", None) or {})
        # Only playing shows whether there are masks and a global state.
        seen, infos = self._begin(0)
        ids = list(held.possible_agents)
        self._names = dict(zip(ids, agent_names(ids), strict=True))
        self.roster = Roster(tuple(ids), self.takes_turns)
        own = {name: held.observation_space(agent) for agent, name in self._names.items()}
        self._blanks = {name: _blank(space) for name, space in own.items()}
        turns = spaces.Box(min(Turn), max(Turn), (len(ids),), np.int8)
        joint = {AGENTS: spaces.Dict(list(own.items())), TURNS: turns}
        if (state := _global_state(held)) is not None:
            joint[WORLD] = getattr(held, "state_space", None) or _space_of(state)
            self._blanks[WORLD] = _blank(joint[WORLD])
        self._has_state, self.observation_space = state is not None, spaces.Dict(joint)
        actions = [(name, held.action_space(agent)) for agent, name in self._names.items()]
        self.action_space = spaces.Dict(actions)
        self._open_masks = self._find_masks(seen, infos)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        seen, infos = self._begin(seed)
        return self._shown(seen, dict.fromkeys(seen, Turn.ACTS), infos)

    def step(self, action: Any) -> Any:
        seen, left, rewards, infos = self._advance(action)
        turns = dict.fromkeys(seen, Turn.ACTS) | left
        observation, info = self._shown(seen, turns, infos)
        total = 0.0
        for agent, name in self._names.items():
            if (reward := as_number(rewards.get(agent, 0.0))) is None:
                raise InputError(
                    f"The reward of {name} must be one number, not {rewards[agent]!r:.70}."
                )
            info[reward_entry(name)], total = reward, total + reward
        is_over = Turn.ACTS not in turns.values()
        truncated = is_over and Turn.TRUNCATED in turns.values()
        return observation, total / len(self._names), is_over and not truncated, truncated, info

    def render(self) -> Any:
        return self.held.render()

    @abstractmethod
    def _begin(self, seed: int | None) -> tuple[dict[Any, Any], Mapping[Any, Any]]:
        """The observations of those who act first, and the infos."""

    @abstractmethod
    def _advance(self, actions: Mapping[str, Any]) -> tuple[Any, dict[Any, Turn], Any, Any]:
        """Observations, who has left, rewards and infos. Whoever else has an observation acts."""

    def _shown(self, seen: Any, turns: Mapping[Any, Turn], infos: Any) -> tuple[Any, Any]:
        info: dict[str, Any] = {}
        own, masks = {}, {}
        for agent, name in self._names.items():
            own[name], its_info = seen.get(agent, self._blanks[name]), infos.get(agent) or {}
            for key, value in its_info.items():
                if key not in MASK_NAMES:
                    info.setdefault(key, {})[name] = value
            acts = turns.get(agent) is Turn.ACTS
            mask = _mask_in(own[name], its_info) if agent in seen else None
            if acts and (mask is None) == (name in self._open_masks):
                raise InputError(
                    f"{name} has an action mask at some times and not at others. Return one "
                    "whenever it acts, from the reset too."
                )
            if name in self._open_masks:
                masks[name] = self._open_masks[name] if mask is None else mask
        row = np.array([turns.get(agent, Turn.WAITS) for agent in self._names], np.int8)
        joint = {AGENTS: own, TURNS: row}
        if self._has_state:  # It may well fail once nobody is left.
            is_used = Turn.ACTS in turns.values() or Turn.TRUNCATED in turns.values()
            joint[WORLD] = self.held.state() if is_used else self._blanks[WORLD]
        return joint, info | ({MASK_NAMES[0]: masks} if masks else {})

    def _find_masks(self, seen: Any, infos: Any) -> dict[str, Any]:
        """For each agent that has masks, one that allows everything."""
        given = {agent: _mask_in(seen[agent], infos.get(agent) or {}) for agent in seen}
        given = {agent: mask for agent, mask in given.items() if mask is not None}
        found, space = {}, self.held.action_space
        for agent, name in self._names.items():
            alike = [mask for other, mask in given.items() if space(other) == space(agent)]
            if agent in given or (alike and agent not in seen):
                found[name] = _all_allowed(given.get(agent, alike[0]))
            elif agent not in seen and isinstance(space(agent), spaces.Discrete) and given:
                found[name] = np.ones(space(agent).n, bool)
        return found


class _Parallel(_Joint):
    takes_turns = False

    def _begin(self, seed: int | None) -> tuple[dict[Any, Any], Mapping[Any, Any]]:
        start = self.held.reset(seed=seed)
        if not (isinstance(start, tuple) and len(start) == 2):
            raise InputError("The reset must return two dicts by agent: (observations, infos).")
        return self._of(list(self.held.agents), start[0]), start[1] or {}

    def _advance(self, actions: Mapping[str, Any]) -> tuple[Any, dict[Any, Turn], Any, Any]:
        before = self._playing
        seen, rewards, terminations, truncations, infos = self.held.step(
            {agent: actions[self._names[agent]] for agent in before}
        )
        left, there = {}, self.held.agents
        for agent in before:
            if truncations.get(agent) and not terminations.get(agent) and agent in seen:
                left[agent] = Turn.TRUNCATED
            elif terminations.get(agent) or truncations.get(agent) or agent not in there:
                left[agent] = Turn.TERMINATED
        # Many environments keep listing an agent that they have flagged.
        playing = [
            x for x in there if x not in left and not (terminations.get(x) or truncations.get(x))
        ]
        last = {agent: seen[agent] for agent, turn in left.items() if turn is Turn.TRUNCATED}
        playing = [agent for agent in playing if agent in before or agent in seen]
        return self._of(playing, seen) | last, left, rewards, infos

    def _of(self, agents: list[Any], seen: Mapping[Any, Any]) -> dict[Any, Any]:
        self._playing = agents
        for agent in agents:
            if agent not in self.held.possible_agents:
                raise InputError(f"The agent {agent!r} is not among the possible_agents.")
            if agent not in seen:
                raise InputError(
                    f"The agent {agent!r} is among the agents, and got no observation."
                )
        return {agent: seen[agent] for agent in agents}


class _TurnBased(_Joint):
    takes_turns = True

    def _begin(self, seed: int | None) -> tuple[dict[Any, Any], Mapping[Any, Any]]:
        self.held.reset(seed=seed)
        self._owed: dict[Any, Any] = {}
        """What each player has been paid since its last move."""
        mover = self.held.agent_selection
        return {mover: self.held.observe(mover)}, self.held.infos

    def _advance(self, actions: Mapping[str, Any]) -> tuple[Any, dict[Any, Turn], Any, Any]:
        env, left = self.held, {}
        self._owed[mover := env.agent_selection] = 0
        env.step(actions[self._names[mover]])
        rewards, infos = dict(env.rewards), dict(env.infos)
        self._owed |= {agent: self._owed.get(agent, 0) + x for agent, x in rewards.items()}
        for agent in env.agents:
            if env.terminations[agent] or env.truncations[agent]:
                left[agent] = Turn.TERMINATED if env.terminations[agent] else Turn.TRUNCATED
                self._check_paid(agent)
        if len(left) == len(env.agents):
            return {}, left, rewards, infos
        for _ in self._names:  # A player who is out must pass once.
            if env.agent_selection in left:
                env.step(None)
        mover = env.agent_selection
        if mover in left:
            raise InputError(f"{mover} is out, and has the turn again after passing with None.")
        self._check_paid(mover)
        return {mover: env.observe(mover)}, left, rewards, infos | env.infos

    def _check_paid(self, agent: Any) -> None:
        """The interface has rewards in two places. If they differ, either may be the true one."""
        owed, told = (
            as_number(x.get(agent, 0)) for x in (self._owed, self.held._cumulative_rewards)
        )
        if owed is not None and told is not None and abs(owed - told) > 1e-4 * (1 + abs(owed)):
            raise InputError(
                f"Since its last move, {agent} has been paid {owed:g} in `rewards`, but last() "
                f"gives it {told:g}. In each step, set the mover's _cumulative_rewards to 0, set "
                "every entry of `rewards`, and then call self._accumulate_rewards()."
            )


def _mask_in(observation: Any, info: Mapping[str, Any]) -> Any:
    for holder in (observation, info):
        for name in MASK_NAMES if isinstance(holder, Mapping) else ():
            if holder.get(name) is not None:
                return holder[name]
    return None


def _all_allowed(mask: Any) -> Any:
    if isinstance(mask, Mapping):
        return {key: _all_allowed(part) for key, part in mask.items()}
    if isinstance(mask, tuple) and np.ndim(mask[0]):
        return tuple(map(_all_allowed, mask))
    return np.ones(np.shape(mask), bool)


def _global_state(env: Any) -> Any:
    """Some environments use the name for an attribute."""
    try:
        return env.state() if callable(env.state) else None
    except (NotImplementedError, TypeError):
        return None


def _space_of(state: Any) -> gymnasium.Space:
    if isinstance(state, Mapping):
        return spaces.Dict({key: _space_of(part) for key, part in state.items()})
    return spaces.Box(-np.inf, np.inf, np.shape(state), np.float32)


def _blank(space: Any) -> Any:
    """What an agent that has no observation is recorded with."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space))
    if isinstance(space, spaces.Discrete):
        return space.start
    return np.zeros(space.shape or (), space.dtype)

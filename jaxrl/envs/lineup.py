"""Which of several agents share a policy, and each policy's part of what they all see and do.

To a policy, each of its agents is an observer: it has a *column* for each observer and agent.
"""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree, Shaped

from jaxrl.config.schema import Config, NetworkConfig
from jaxrl.envs.actions import actions_by_key
from jaxrl.envs.encoding import describe_encoding, listed
from jaxrl.envs.groups import ObservationGroups, choose_groups, entry_name, privileged_entries
from jaxrl.envs.info import MASK_NAMES
from jaxrl.envs.roster import AGENTS, TURNS, WORLD
from jaxrl.envs.spaces import Spaces, entry
from jaxrl.envs.task import Task
from jaxrl.numerics.trees import Tree
from jaxrl.support.errors import InputError, did_you_mean

_OWN = "observation"
"""Stands for an agent's whole observation among a network's inputs."""


class Lineup:
    def __init__(self, task: Task, config: Config) -> None:
        assert task.env.roster is not None
        self.roster, self._joint = task.env.roster, task.spaces
        self.agents = self.roster.names
        self._actions = actions_by_key(
            task.spaces.actions, task.spaces.mask, config.env.mask_layout
        )
        stored = config.encoding.policies
        is_kept = len(stored) == len(self.agents) and not config.encoding.is_new
        names = stored if is_kept else self._policy_names(config.agents.policies)
        self.policy_of = dict(zip(self.agents, names, strict=True))
        self.tasks = {name: self._task(task, name, config.network) for name in dict.fromkeys(names)}

        # A row of the joint action, and of its noise, has all the choices and then all the reals.
        own = self._actions.values()
        choices = [each.noise_size - each.deviations for each in own]
        self._choices = self._spans(choices)
        self._reals = self._spans([each.deviations for each in own], start=sum(choices))
        self._logits = self._spans([each.size - each.deviations for each in own])
        order = np.tile(np.arange(len(own), dtype=np.int32), 2)
        self.owners = order.repeat([*choices, *(each.deviations for each in own)])
        """For each number in that row, the index of its agent."""

    def describe(self, convolves: bool, normalizes: bool, has_critic: bool) -> str:
        """Who shares what, and what each policy reads."""
        lines = []
        for name, task in self.tasks.items():
            who = (
                f"{listed(task.agents)} share" if len(task.agents) > 1 else f"{task.agents[0]} has"
            )
            own = describe_encoding(self.own_spaces(task.agents[0]), convolves, normalizes)
            lines.append(f"{who} the policy {name!r}. {own}")
        every = [x for task in self.tasks.values() for x in task.groups.critic]
        if has_critic and any(entry_name(x).startswith(WORLD) for x in every):
            has_state = WORLD in self._joint.observation
            lines.append(
                f"Critics also read {'the global state' if has_state else 'all observations'}."
            )
        return " ".join(lines)

    # From the observers, on `axis`, to a policy's columns.

    def observation(self, policy: str, joint: Any, axis: int = 0) -> PyTree[Array]:
        return self.columns(policy, lambda agent: self._seen_by(agent, joint), axis)

    def mask(self, policy: str, flat: Any, axis: int = 0) -> Any:
        if self.tasks[policy].spaces.mask is None:
            return None
        return self.columns(policy, lambda agent: flat[..., self._logits[agent]], axis)

    def turns(self, policy: str, joint: Any, axis: int = 0) -> Int[Array, "*time column"]:
        return self.by_index(policy, joint[TURNS], axis)

    def by_index(self, policy: str, rows: Shaped[Array, "*leading agent"], axis: int = 0) -> Array:
        return self.columns(policy, lambda agent: rows[..., self.agents.index(agent)], axis)

    def noise(self, policy: str, row: Array, axis: int = 0) -> Array:
        def own(agent: str) -> Array:
            parts = [row[..., spans[agent]] for spans in (self._choices, self._reals)]
            return jnp.concatenate([part for part in parts if part.shape[-1]], axis=-1)

        return self.columns(policy, own, axis)

    def action(self, policy: str, joint: Array, axis: int = 0) -> Array:
        """As the policy drew it."""
        like = self.tasks[policy].spaces.actions.drawn_shapes()
        rows = self.noise(policy, joint.reshape(*joint.shape[: axis + 1], -1), axis)
        return rows.reshape(rows.shape[:-1] + like.shape).astype(like.dtype)

    def columns(self, policy: str, of_agent: Any, axis: int = 0) -> Any:
        def join(*arrays: Array) -> Array:
            return jnp.concatenate([jnp.expand_dims(x, axis + 1) for x in arrays], axis + 1)

        own = [of_agent(agent) for agent in self.tasks[policy].agents]
        return self.merged(jax.tree.map(join, *own), axis) if len(own) > 1 else own[0]

    def merged(self, by_observer: Tree, axis: int = 0) -> Tree:
        """Undoes `by_observer`."""
        return jax.tree.map(
            lambda x: x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]), by_observer
        )

    # And back.

    def by_observer(self, policy: str, columns: Tree, axis: int = 0) -> Tree:
        """With an axis for the observers, and then one for the policy's agents."""
        count = len(self.tasks[policy].agents)
        return jax.tree.map(
            lambda x: x.reshape(*x.shape[:axis], -1, count, *x.shape[axis + 1 :]), columns
        )

    def joint_action(self, drawn: Mapping[str, Shaped[Array, "column *part"]]) -> Array:
        """From each policy's draws."""
        like, choices, reals = self._joint.actions.drawn_shapes(), [], []
        for agent, policy in self.policy_of.items():
            rows = self.by_observer(policy, drawn[policy].reshape(len(drawn[policy]), -1))
            row = rows[:, self.tasks[policy].agents.index(agent)].astype(like.dtype)
            count = row.shape[1] - self._actions[agent].deviations
            choices.append(row[:, :count])
            reals.append(row[:, count:])
        joint = jnp.concatenate([part for part in choices + reals if part.shape[1]], axis=1)
        return joint.reshape(-1, *like.shape)

    def own_spaces(self, agent: str) -> Spaces:
        """Without what only a critic reads."""
        observation = self._joint.observation[AGENTS][agent]
        mask = (self._joint.mask or {}).get(agent)
        inside = next((name for name in MASK_NAMES if entry(observation, name) is not None), None)
        return Spaces(observation, self._actions[agent], mask, inside if mask is not None else None)

    def _seen_by(self, agent: str, joint: Any) -> Any:
        """The critic also gets the global state or, in a team, all the observations."""
        own = joint[AGENTS][agent]
        if WORLD not in joint and (self.roster.takes_turns or len(self.agents) == 1):
            return own
        world = {WORLD: joint.get(WORLD, joint[AGENTS])}
        return world | own if isinstance(own, dict) else world | {_OWN: own}

    def _task(self, joint: Task, policy: str, network: NetworkConfig) -> Task:
        agents = tuple(agent for agent, own in self.policy_of.items() if own == policy)
        own = self.own_spaces(agents[0])
        spaces = replace(own, observation=self._seen_by(agents[0], self._joint.observation))
        is_wrapped = spaces.observation is not own.observation and not isinstance(
            own.observation, dict
        )
        groups = _groups(spaces, network)._replace(own=_OWN if is_wrapped else None)
        return replace(joint, groups=groups, spaces=spaces, agents=agents)

    def _spans(self, sizes: Sequence[int], start: int = 0) -> dict[str, slice]:
        edges = pairwise(accumulate(sizes, initial=start))
        return {agent: slice(*ends) for agent, ends in zip(self.agents, edges, strict=True)}

    def _policy_names(self, asked: Any) -> tuple[str, ...]:
        """For each agent. A policy is named after its agents' role, or else after the first."""
        classes, sharing = self.roster.classes, defaultdict(list)
        lists = {} if isinstance(asked, str) else self._listed(asked)
        for agent in self.agents:
            keys: dict[Any, Hashable] = {"shared": 0, "separate": agent}
            by_role = _role(agent), classes.get(agent), self._kind(agent)
            sharing[lists[agent] if lists else keys.get(asked, by_role)].append(agent)
        for first, *others in sharing.values():
            for other in (x for x in others if self._kind(x) != self._kind(first)):
                raise InputError(
                    f"agents.policies: {first} and {other} cannot share a policy, as their "
                    "observations or actions differ. Use by_role, or list them apart."
                )
        roles = Counter(role for agents in sharing.values() for role in set(map(_role, agents)))
        names: dict[str, str] = {}
        for agents in sharing.values():
            role, *more = set(map(_role, agents))
            is_role = not more and roles[role] == 1 and role not in set(self.agents) - set(agents)
            names |= dict.fromkeys(agents, role if is_role else agents[0])
        return tuple(names[agent] for agent in self.agents)

    def _listed(self, policies: Sequence[Sequence[str]]) -> dict[str, int]:
        found: dict[str, int] = {}
        for index, patterns in enumerate(policies):
            for pattern in patterns:
                matches = [
                    x for x in self.agents if x == pattern or fnmatch.fnmatchcase(x, pattern)
                ]
                if not matches:
                    hint = did_you_mean(pattern, self.agents)
                    raise InputError(f"agents.policies: there is no agent {pattern!r}. {hint}")
                for agent in matches:
                    if found.setdefault(agent, index) != index:
                        raise InputError(f"agents.policies: {agent} is in two of the lists.")
        for agent in (x for x in self.agents if x not in found):
            raise InputError(f"agents.policies: {agent} is in none of the lists.")
        return found

    def _kind(self, agent: str) -> str:
        spaces = self.own_spaces(agent)
        fields = [(name, x.shape, x.dtype, x.categories) for name, x in spaces.fields.items()]
        return repr((fields, spaces.actions, spaces.mask))


def _role(agent: str) -> str:
    """Its name without its number."""
    return re.sub(r"[-_ ]?\d+$", "", agent) or "agent"


def _groups(spaces: Spaces, network: NetworkConfig) -> ObservationGroups:
    entries = tuple(dict.fromkeys(entry_name(x).partition(".")[0] for x in spaces.fields))
    changes = {}
    for key in ("policy_inputs", "critic_inputs"):
        if _OWN in (network[key] or ()) and _OWN not in entries:
            named = [x for x in entries if x != WORLD] + [x for x in network[key] if x != _OWN]
            changes[key] = tuple(filter(None, named)) or None
    return choose_groups(spaces, network.model_copy(update=changes), privileged_entries(spaces))

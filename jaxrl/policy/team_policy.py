"""The trained policies of several agents, as one function from observations to actions by name."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxrl.config.schema import Config
from jaxrl.core.team import Team, make_agent
from jaxrl.envs.roster import WORLD
from jaxrl.policy.policy import Policy, Trained, acting_for
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError


class TeamPolicy:
    """Takes any of the agents' observations by name, and returns their actions by name.

    `policy["agent_0"]` is one agent's alone. Where all share one, it takes a bare observation too.
    """

    def __init__(self, trained: Trained, random: np.random.Generator) -> None:
        assert isinstance(trained.agent, Team)
        self._trained, self._policy_of = trained, trained.agent.lineup.policy_of
        self.agents = tuple(self._policy_of)
        self.samples = trained.selection == "sampled"
        """Whether it draws its actions. Otherwise it takes the likeliest."""
        self._policies = [
            Policy(trained.of_agent(member.task.agents[0]), random)
            for member in trained.agent.members.values()
        ]

    def __getitem__(self, agent: Any) -> Policy:
        return self._policies[acting_for(self._trained.agent, agent).index]

    def __reduce__(self) -> tuple[Any, ...]:
        """What it is made from, as for one agent's."""
        agent, state, steps, selection, _ = vars(self._trained).values()
        objects = UserObjects(*(component.passed for component in agent.components))
        return _rebuilt, (agent.config, objects, jax.device_get(state), steps, selection)

    def __call__(
        self, observations: Any, *, mask: Any = None, key: Any = None, agent: Any = None
    ) -> Any:
        if agent is not None or not self._is_by_agent(observations):
            return self[agent](observations, mask=mask, key=key)
        calls = self._calls(observations, mask, key)
        return {name: self[name](seen, **more) for name, (seen, more) in calls.items()}

    def initial_state(self, n: int = 1) -> dict[str, PyTree[Array]]:
        """Each agent's memory, for `n` observers at the start of an episode."""
        return {agent: self[agent].initial_state(n) for agent in self.agents}

    def step(
        self, state: Mapping[str, Any], observations: Any, *, mask: Any = None, key: Any = None
    ) -> tuple[dict[str, Any], dict[Any, Any]]:
        """Return `(state, actions)`. The memory of an agent that has no observation stays."""
        if not self._is_by_agent(observations):
            raise InputError(
                "Each agent has a memory of its own, so give the observations by name, as in "
                f"{{{self.agents[0]!r}: observation}}."
            )
        state, actions = dict(state), {}
        for name, (seen, more) in self._calls(observations, mask, key).items():
            state[str(name)], actions[name] = self[name].step(state[str(name)], seen, **more)
        return state, actions

    def _is_by_agent(self, observations: Any) -> bool:
        if not isinstance(observations, Mapping):
            return False
        own = self._trained.agent.lineup.own_spaces(self.agents[0]).observation  # type: ignore[attr-defined]
        is_bare = isinstance(own, dict) and own.keys() & observations.keys()
        return not is_bare or any(str(name) in self.agents for name in observations)

    def _calls(self, observations: Any, masks: Any, key: Any) -> dict[Any, tuple[Any, Any]]:
        if masks is not None and not isinstance(masks, Mapping):
            raise InputError("mask: give the masks by agent, as the observations are.")
        calls = {}
        for name in (name for name in observations if name != WORLD):
            self[name]  # It refuses a name that is no agent's.
            own = None if key is None else jax.random.fold_in(key, self.agents.index(str(name)))
            calls[name] = observations[name], {"mask": (masks or {}).get(name), "key": own}
        return calls


def _rebuilt(config: Config, objects: UserObjects, *trained: Any) -> TeamPolicy:
    return TeamPolicy(Trained(make_agent(config, objects), *trained), np.random.default_rng())

"""Who takes the other seats of a game: chance, a user's rule, or an earlier policy."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from jaxrl.core.agent import Actor
from jaxrl.core.state import PolicyState
from jaxrl.envs.actions import as_drawn, checked_action
from jaxrl.envs.lineup import Lineup
from jaxrl.envs.roster import AGENTS, Turn
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.packing import pack, unpacked
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.support.errors import InputError, describe_error

KEPT_POLICIES = 16


class Opponent(NamedTuple):
    actor: Callable[[PolicyState], Actor]
    """From the policy that it plays against. It acts for the agents whose turn it is shown."""
    initial_memory: Callable[[int], PyTree[Array]] = lambda observers: {}


def random_actor(actions: Any) -> Actor:
    return lambda inputs, noise: Batch(action=actions.random(noise, inputs.mask), memory={})


class Rule:
    """A Python function from one agent's observation to its action, inside a compiled program.

    It also gets `mask` and `agent`, if it has arguments of those names.
    """

    def __init__(self, function: Callable[..., Any], lineup: Lineup, key: str) -> None:
        if not callable(function):
            raise InputError(f"{key}: expected a function, and got a {type(function).__name__}.")
        self._function, self._lineup, self._key = function, lineup, key
        self._wanted = inspect.signature(function).parameters.keys() & {"mask", "agent"}
        self._spaces = {agent: lineup.own_spaces(agent) for agent in lineup.agents}
        self._ids = dict(zip(lineup.agents, lineup.roster.ids, strict=True))
        self.error: InputError | None = None
        """Raising inside a program would garble it, so it waits here until the games are over."""

    def raise_any_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error

    def __call__(self, inputs: Batch, noise: Any) -> Batch:
        lineup, drawn = self._lineup, {}
        for policy, task in lineup.tasks.items():
            own = lineup.columns(policy, inputs.observation[AGENTS].get)
            turns = lineup.turns(policy, inputs.observation)
            drawn[policy] = jax.pure_callback(
                partial(self._choose_all, task.agents, task.spaces.actions.drawn_shapes()),
                task.spaces.actions.drawn_shapes(len(turns)),
                own,
                lineup.mask(policy, inputs.mask),
                turns,
                vmap_method="sequential",
            )
        return Batch(action=lineup.joint_action(drawn), memory=inputs.memory)

    def _choose_all(self, agents: tuple[str, ...], like: Any, *columns: Any) -> np.ndarray:
        observations, masks, turns = jax.tree.map(np.asarray, columns)
        drawn = np.zeros((len(turns), *like.shape), like.dtype)
        for row in np.flatnonzero(turns == Turn.ACTS):
            seen = jax.tree.map(np.array, trees.take((observations, masks), row))
            actions = self._spaces[agent := agents[row % len(agents)]].actions
            try:
                if not self.error:
                    drawn[row] = self._choose(agent, *seen)
            except InputError as error:
                self.error = error
            if self.error:
                drawn[row] = actions.random_on_host(np.random.default_rng(), seen[1])
        return drawn

    def _choose(self, agent: str, observation: Any, mask: Any) -> np.ndarray:
        actions, given = self._spaces[agent].actions, {"mask": mask, "agent": self._ids[agent]}
        try:
            action = self._function(observation, **{name: given[name] for name in self._wanted})
        except Exception as error:
            raise InputError(f"{self._key}: the rule raised {describe_error(error)}.") from error
        try:
            return as_drawn(actions, checked_action(actions, action), mask)
        except (TypeError, ValueError) as error:
            problem = f"for {agent} the rule returned {action!r:.80}, and the {error}"
            raise InputError(f"{self._key}: {problem}.") from None


def first_earlier(policy: PolicyState) -> dict[str, Any]:
    """What a learner keeps of its earlier policies: a pool, and the one that plays next."""
    own = _acting_parts(policy)
    pool = jax.tree.map(lambda x: jnp.broadcast_to(x, (KEPT_POLICIES, *x.shape)), own)
    return {"pool": pool, "playing": own}


def next_earlier(earlier: Any, played: PolicyState, update: Int[Array, ""]) -> dict[str, Any]:
    """The pool stays a uniform sample of all the policies so far (reservoir sampling)."""
    key = Stream(played.hyperparameters.seed, Purpose.OPPONENTS, update).key()
    counts = jnp.array([update + 1, jnp.minimum(update + 1, KEPT_POLICIES)])
    slot, chosen = jax.random.randint(key, (2,), 0, counts)
    slot = jnp.where(update < KEPT_POLICIES, update, slot)
    pool = jax.tree.map(
        lambda kept, new: kept.at[slot].set(new, mode="drop"),
        earlier["pool"],
        _acting_parts(played),
    )
    return {"pool": pool, "playing": trees.gather(pool, chosen)}


def earlier_policy(policy: PolicyState) -> PolicyState:
    own = policy.earlier
    params = {name: pack(tree) for name, tree in own["params"].items()}
    return policy._replace(**own | {"params": params})


def _acting_parts(policy: PolicyState) -> dict[str, Any]:
    parts = {"normalizers": policy.normalizers, "act_state": policy.act_state}
    return parts | {"params": unpacked(policy.params)}

"""Several agents as one `Agent`, which has an ordinary agent for each policy.

Its parameters, normalisers, learner and memory hold each policy's own under that policy's name.
"""

import copy
import difflib
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer, PyTree

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.parts.learner import Learner
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config
from jaxrl.config.secrets import reveal
from jaxrl.core import opponents
from jaxrl.core.agent import Actor, Agent, Selection
from jaxrl.core.evaluate import Scores
from jaxrl.core.opponents import Opponent, Rule
from jaxrl.core.state import Hyperparameters, PolicyState
from jaxrl.core.stored_state import stored_policy
from jaxrl.envs.info import by_agent, own_entries
from jaxrl.envs.lineup import Lineup
from jaxrl.envs.roster import TURNS, Turn
from jaxrl.envs.task import Task
from jaxrl.networks.normalizers import Normalizers
from jaxrl.networks.products import full_precision
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.runs import checkpoints
from jaxrl.runs.provenance import acting_code_of, code_changes
from jaxrl.runs.reader import StoredRun, holds_run
from jaxrl.support.components import KEYS, UserObjects, import_object, is_function_name, is_users
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.messages import warn

_FOR_A_TORSO = (
    "As a critic it also gets world_state. To give it only the agent's own observation, set "
    "network.critic_inputs to [observation]."
)
_GOLDEN_RATIO = 0x9E3779B9
_EVERY_OBSERVER = 2**31 - 1


def make_agent(config: Config, objects: UserObjects) -> Agent:
    with full_precision():
        task = Task.of(config, objects.env)
    return (Team if task.env.roster else Agent)(config, objects, task)


def agent_of_run(path: Path, ours: Agent, key: str) -> Agent:
    """A stored run's agent in our environment. `key` is the one that names the run."""
    run, objects = StoredRun(path), {"env": ours.components.env.passed}
    theirs = run.config
    if ours.components.env.is_users:  # Its name says little.
        code = run.manifest.get("code")
        if "code.env" in code_changes(code, acting_code_of(ours)) or "env" not in (code or ()):
            warn(f"{key}: {path} has other code, so perhaps another environment.")
    elif theirs.env.id != ours.config.env.id:
        raise InputError(f"{path} was trained on {theirs.env.id}, and not on {ours.config.env.id}.")
    for part in ("network", "algorithm"):
        if (name := theirs.value_of(KEYS[part])) == ours.config.value_of(KEYS[part]):
            objects[part] = getattr(ours.components, part).passed
        elif is_users(name):  # A folder must not be able to have code imported.
            raise InputError(
                f"{path} has a {part} of its own. Load it with jaxrl.load_run, and call its "
                "policy from a rule."
            )
    config = theirs.model_copy(update={"env": ours.config.env})
    config = load_config(config, {}, UserObjects(**objects))
    config = config.changed("agents", earlier_share=0.0, shaping=None)
    return make_agent(config, UserObjects(**objects))


class Team(Agent):
    rule: Rule | None = None
    """The opponent, if it is a user's function."""

    def _fit(self) -> None:
        config = self.config
        self.lineup = lineup = Lineup(self.task, config)
        self.members = {
            name: self._member(task, index)
            for index, (name, task) in enumerate(lineup.tasks.items())
        }
        members = list(self.members.values())
        if any(member.has_storage for member in members):
            raise InputError(
                f"algorithm.name: {self.components.algorithm.short_name} learns from a replay "
                "buffer, which cannot hold several agents' steps. Use ppo, reinforce or pqn."
            )
        self.has_storage, self.reads_next = False, any(each.reads_next for each in members)
        self.has_dropout = any(each.has_dropout for each in members)
        self.noise_color = members[0].noise_color
        self.parameter_count = sum(each.parameter_count for each in members)
        self.param_shapes = {name: each.param_shapes for name, each in self.members.items()}
        self.requested_info = self._requested_info()

        self.opponent_name = None
        if lineup.roster.takes_turns:
            named = config.evaluation.opponent
            self.opponent_name = named or ("self" if self.env.pays_all_alike() else "random")
        self._seat(None, 0)
        if observers := self._observers_against_earlier():
            self._seat(self._earlier(), observers)

    def _seat(self, opponent: Opponent | None, observers: int) -> None:
        """In that many observers, from the first, the policy takes only one seat."""
        self._opponent, self._seated = opponent, observers
        self.recurrent = bool(jax.tree.leaves(jax.eval_shape(lambda: self.initial_memory(1))))

    @property
    def noise_size(self) -> int:
        return self.actions.noise_size + (self._opponent is not None)

    @property
    def evaluated(self) -> "Team":
        """In a game, episode i has the policy in seat i modulo the number of players."""
        return self if self._seated == _EVERY_OBSERVER else self._against_fixed_opponent

    @cached_property
    def _against_fixed_opponent(self) -> "Team":
        other = copy.copy(self)
        other._seat(other._fixed_opponent(), _EVERY_OBSERVER)
        return other

    def judged(self, scores: Scores) -> Scores:
        if not self.is_contest:
            return scores
        if rule := self.evaluated.rule:
            rule.raise_any_error()
        returns = agent_returns(scores, self.lineup.agents)
        episodes = np.arange(len(returns))
        others = {name: self.judged(own) for name, own in scores.scenarios.items()}
        own: Any = returns[episodes, episodes % returns.shape[1]]
        return scores._replace(returns=own, scenarios=others)

    # The parts of its state.

    def initial_params(self, hyperparameters: Hyperparameters) -> Any:  # type: ignore[override]
        return {name: each.initial_params(hyperparameters) for name, each in self.members.items()}

    def initial_normalizers(self) -> Normalizers:
        return joined({name: each.initial_normalizers() for name, each in self.members.items()})

    def initial_memory(self, observers: int) -> PyTree[Array]:  # type: ignore[override]
        own = {
            name: self.lineup.by_observer(
                name, each.initial_memory(observers * len(each.task.agents))
            )
            for name, each in self.members.items()
        }
        theirs = self._opponent.initial_memory(observers) if self._opponent else {}
        return {"own": own, "opponent": theirs}

    def new_learner(self, policy: PolicyState, **context: Any) -> Learner:
        members = self.members.items()
        return self.with_earlier(
            joined({x: each.new_learner(part_of(policy, x), **context) for x, each in members}),
            policy,
        )

    def with_earlier(self, learner: Learner, policy: PolicyState) -> Learner:
        """A new learner, which has no earlier policy but its first."""
        if not self.config.agents.earlier_share:
            return learner
        first = opponents.first_earlier(policy._replace(act_state=learner.act_state))
        return learner.replace(_earlier=first)

    @cached_property
    def act_state_shapes(self) -> Any:
        return _by_name({name: each.act_state_shapes for name, each in self.members.items()})

    def untraced_algorithm(self, **context: Any) -> Algorithm:
        """The first policy's, once the checks of all have run."""
        return [each.untraced_algorithm(**context) for each in self.members.values()][0]  # noqa: RUF015

    # Acting.

    def seats(self, observers: Integer[Array, " observer"]) -> Int[Array, " observer"]:
        """The agent that the policy plays in each of these, or -1 for all."""
        indices = observers.astype(jnp.int32)
        return jnp.where(indices < self._seated, indices % len(self.lineup.agents), -1)

    def holds(self, seats: Integer[Array, " observer"]) -> Bool[Array, "observer agent"]:
        every = np.arange(len(self.lineup.agents), dtype=np.int32)
        return (seats[:, None] == every[None]) | (seats[:, None] < 0)

    def completed_noise(
        self, noise: Float[Array, "time observer noise"], observers: Integer[Array, " observer"]
    ) -> Float[Array, "time observer more"]:
        """Its last number is the policy's seat, so that a worker needs to know nothing else."""
        if self._opponent is None:
            return noise
        seats = jnp.broadcast_to(self.seats(observers)[None, :, None], (*noise.shape[:2], 1))
        return jnp.concatenate([noise, seats.astype(noise.dtype)], axis=-1)

    def actor(self, policy: PolicyState, selection: Selection | Bool[Array, ""] | Rule) -> Actor:
        """Without noise, it only repeats the policy's own decisions."""
        ours = selection if isinstance(selection, Rule) else self._own_actor(policy, selection)

        def act(inputs: Batch, noise: Any) -> Batch:
            memory = inputs.memory or {"own": {}, "opponent": {}}
            if self._opponent is None or noise is None:
                decision = ours(inputs.replace(memory=memory["own"]), noise)
                return decision.replace(memory=memory | {"own": decision.memory})
            noise, seats = noise[:, :-1], noise[:, -1].astype(jnp.int32)
            holds, owners = self.holds(seats), self.lineup.owners
            decision = ours(_for_seats(inputs, holds, memory["own"]), noise)
            theirs = self._opponent.actor(policy)(
                _for_seats(inputs, ~holds, memory["opponent"]), noise
            )
            is_ours = (seats[:, None] == owners[None]) | (seats[:, None] < 0)
            return decision.replace(
                action=jnp.where(
                    is_ours.reshape(theirs.action.shape), decision.action, theirs.action
                ),
                memory={"own": decision.memory, "opponent": theirs.memory},
            )

        return act

    def own_inputs(self, name: str, inputs: Batch, memory: Any, axis: int = 0) -> Batch:
        """One policy's columns of the observers' inputs. `memory` is that policy's."""
        lineup, dropout = self.lineup, inputs.dropout
        if dropout is not None:  # Each agent drops other units.
            salts = {x: np.uint32(i * _GOLDEN_RATIO % 2**32) for i, x in enumerate(lineup.agents)}
            dropout = lineup.columns(name, lambda agent: inputs.dropout + salts[agent], axis)
        return Batch(
            observation=lineup.observation(name, inputs.observation, axis),
            mask=lineup.mask(name, inputs.mask, axis),
            memory=lineup.merged(memory, axis),
            dropout=dropout,
        )

    def _own_actor(self, policy: PolicyState, selection: Any) -> Actor:
        lineup, members = self.lineup, self.members.items()
        actors = {name: each.actor(part_of(policy, name), selection) for name, each in members}

        def act(inputs: Batch, noise: Any) -> Batch:
            drawn, memory, decisions = {}, {}, {}
            for name, actor in actors.items():
                own = self.own_inputs(name, inputs, inputs.memory.get(name, {}))
                decision = dict(
                    vars(actor(own, None if noise is None else lineup.noise(name, noise)))
                )
                drawn[name], after = decision.pop("action"), decision.pop("memory")
                if jax.tree.leaves(after):  # Of others' turns, an agent remembers nothing.
                    acts = lineup.turns(name, inputs.observation) == Turn.ACTS
                    after = trees.select(acts, after, own.memory)
                memory[name], decisions[name] = lineup.by_observer(name, (after, decision))
            return Batch(action=lineup.joint_action(drawn), memory=memory, decisions=decisions)

        return act

    # Making it.

    def _member(self, task: Task, index: int) -> Agent:
        """They note the keys that they read and use in the same places."""
        member = object.__new__(Agent)
        vars(member).update(vars(self), task=task, index=index)
        try:
            member._fit()
        except InputError as error:
            reads_more = task.groups.critic != task.groups.policy
            if self.components.network.is_users and reads_more and "network.kind" in str(error):
                error.args = (f"{error} {_FOR_A_TORSO}",)
            raise
        return member

    def _meanings(self) -> dict[str, Any]:
        each = {name: member._meanings() for name, member in self.members.items()}
        return {
            key: [f"{name}: {line}" for name, own in each.items() for line in own[key]]
            for key in next(iter(each.values()))
        }

    def _encoding(self) -> Any:
        stored, names = self.config.encoding.policies, tuple(self.lineup.policy_of.values())
        if stored and stored != names:
            raise InputError(
                f"agents.policies: the trained agents had the policies {', '.join(stored)}, and "
                f"here they would have {', '.join(names)}. Keep the agents and who shares."
            )
        return super()._encoding().model_copy(update={"policies": names})

    def _requested_info(self) -> dict[str, float | None]:
        found = {
            self.env.info_of(name, agent): default
            for member in self.members.values()
            for name, default in member.requested_info.items()
            for agent in member.task.agents
        }
        if (shaping := self.config.agents.shaping) is not None:
            names = [self.env.info_of(shaping, agent) for agent in self.lineup.agents]
            known = {str(name).partition("/")[0] for name in own_entries(self.env.info_shapes)}
            if shaping not in known and difflib.get_close_matches(shaping, known, cutoff=0.75):
                hint = did_you_mean(shaping, known)
                raise InputError(
                    f"agents.shaping: the environment's info has no {shaping!r}. {hint}"
                )
            self.env.check_info(names, "agents.shaping")
            found = dict.fromkeys(names, 0.0) | found
        return found

    def _observers_against_earlier(self) -> int:
        share, players = self.config.agents.earlier_share, len(self.lineup.agents)
        if not (share and self.lineup.roster.takes_turns):
            return 0
        if (count := round(share * self.config.num_observers)) < players:
            raise InputError(
                f"agents.earlier_share: {share:g} of {self.config.num_observers} observers is too "
                f"few for each of the {players} seats to have one. Raise it, or num_observers."
            )
        return count

    def _earlier(self) -> Opponent:
        alone = copy.copy(self)
        return Opponent(
            lambda policy: alone.actor(opponents.earlier_policy(policy), "sampled"),
            alone.initial_memory,
        )

    def _fixed_opponent(self) -> Opponent | None:
        name, key = self.opponent_name, "evaluation.opponent"
        if name is None or name == "self":
            return None
        if name == "random":
            return Opponent(lambda _: opponents.random_actor(self.actions))
        if is_function_name(name):
            self.rule = rule = Rule(import_object(name, key), self.lineup, key)
            return Opponent(lambda _: rule)
        if not holds_run(path := Path(reveal(name, key)).expanduser()):
            raise InputError(
                f"{key} must be random, self, my_module:function or a run's folder, "
                f"and {name!r} is none of those."
            )
        try:
            return self._run_as_opponent(path)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def _run_as_opponent(self, path: Path) -> Opponent:
        """It samples its actions, or two greedy policies would play one game again and again."""
        other = agent_of_run(path, self, "evaluation.opponent")
        state = stored_policy(other, checkpoints.load(path, "last"))
        return Opponent(lambda _: other.actor(state, "sampled"), other.initial_memory)


def agent_returns(scores: Scores, agents: tuple[str, ...]) -> Float[np.ndarray, "episode agent"]:
    sums = by_agent(scores.info_sums)
    return np.stack([np.asarray(sums[agent][0]) for agent in agents], axis=1)


def results(scores: Scores, agents: tuple[str, ...]) -> Int[np.ndarray, " episode"]:
    """1 where the policy's seat got more than every other, -1 where another got more, or else 0."""
    returns = agent_returns(scores, agents)
    is_ours = np.arange(len(returns))[:, None] % len(agents) == np.arange(len(agents))
    return np.sign(returns[is_ours] - np.where(is_ours, -np.inf, returns).max(axis=1)).astype(int)


def joined(parts: Mapping[str, Any]) -> Any:
    """A learner or normalisers with a dict by policy in each field that is not None."""
    first = next(iter(parts.values()))
    names = getattr(first, "_fields", None) or [field.name for field in fields(first)]
    return type(first)(
        *(_by_name({x: getattr(own, name) for x, own in parts.items()}) for name in names)
    )


def part_of(whole: Any, name: str) -> Any:
    """One policy's part of a team's policy state, learner or normalisers."""
    if isinstance(whole, PolicyState):
        return whole._replace(
            params=whole.params[name],
            normalizers=part_of(whole.normalizers, name),
            act_state=whole.act_state and whole.act_state[name],
            earlier=None,
        )
    if isinstance(whole, Normalizers):
        return Normalizers._make(each and each[name] for each in cast(Any, whole))
    return Learner(
        **{x: own and own[name] for x, own in vars(whole.replace(_earlier=None)).items()}
    )


def _by_name(parts: dict[str, Any]) -> dict[str, Any] | None:
    return None if all(part is None for part in parts.values()) else parts


def _for_seats(inputs: Batch, holds: Bool[Array, "observer agent"], memory: Any) -> Batch:
    """To whoever holds these seats, the other agents are always waiting."""
    turns = jnp.where(holds, inputs.observation[TURNS], np.int8(Turn.WAITS))
    return inputs.replace(observation=inputs.observation | {TURNS: turns}, memory=memory)

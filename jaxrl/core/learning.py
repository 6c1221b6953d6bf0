"""Learning from a rollout: a policy's normalisers and algorithm, and the same for a team."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.core import opponents
from jaxrl.core.agent import Agent
from jaxrl.core.state import EpisodeSums, PolicyState, to_float
from jaxrl.core.team import Team, joined, part_of
from jaxrl.core.tuning import Tuning
from jaxrl.core.turns import Outcomes, Waiting, own_steps
from jaxrl.envs.info import by_agent
from jaxrl.envs.roster import AGENTS, TURNS, Turn
from jaxrl.networks.normalizers import Normalizers, discounted_so_far
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch, DeviceAxis
from jaxrl.numerics.histograms import Distribution, binned
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.support.errors import InputError


class Learned(NamedTuple):
    learner: Learner
    normalizers: Normalizers
    sums: EpisodeSums
    metrics: Metrics
    histograms: dict[str, Float[Array, " entry"]]
    is_measured: Bool[Array, ""]
    """Learning has started. Until then the metrics are NaN."""
    info: Any
    """The entries that the algorithm was given."""


@dataclass(frozen=True)
class Learning:
    """One update's, as one device sees it."""

    tuning: Tuning
    device_axis: DeviceAxis
    update: Int[Array, ""]

    def of_policy(
        self,
        agent: Agent,
        learner: Learner,
        policy: PolicyState,
        sums: EpisodeSums,
        steps: Batch,
        usual: Bool[Array, "time observer"],
    ) -> Learned:
        """`steps` have raw rewards. Only the `usual` ones count for the normalisers."""
        normalizers, device_axis = policy.normalizers, self.device_axis
        if normalizers.returns is not None:
            agent.reads.noted.add(("update", "gamma"))
            done, gamma = steps.terminated | steps.truncated, agent.traced_keys(policy)["gamma"]
            carried, discounted = discounted_so_far(sums.discounted, steps.reward, done, gamma)
            sums = sums._replace(discounted=carried)
            returns = normalizers.returns.including(discounted, usual, device_axis)
            normalizers = normalizers._replace(returns=returns)

        steps = steps.replace(reward=normalizers.scale(steps.reward), raw_reward=steps.reward)
        algorithm = agent.algorithm(
            policy._replace(normalizers=normalizers),
            policy_pace=(pace := self._policy_pace(agent)),
            rollout=steps,
            device_axis=device_axis,
            block=self.tuning.block_for(agent),
            branches=self.tuning.branches,
        )
        stream = Stream(policy.hyperparameters.seed, Purpose.LEARNING, self.update)
        key = stream.ordinary_key(agent.index * device_axis.size + device_axis.index())
        # A copy, as an algorithm may assign to its columns.
        found = algorithm.update(learner, steps.replace(), key)
        is_ready = jnp.array([each._is_ready for each in algorithm._context.buffers], bool).all()
        learner, metrics, spread = _checked(found, learner, algorithm)
        histograms = {x: binned(values, steps.valid, device_axis) for x, values in spread.items()}
        # Only now, so that learning saw the observations exactly as acting did.
        usual = usual if pace is None else usual & (pace > 0)
        normalizers = self._with_observations(agent, normalizers, steps.observation, usual)
        return Learned(learner, normalizers, sums, metrics, histograms, is_ready, steps.info)

    def of_team(
        self,
        team: Team,
        learner: Learner,
        policy: PolicyState,
        sums: EpisodeSums,
        ticks: Batch,
        observers: Int[Array, " observer"],
    ) -> Learned:
        """`ticks` also have the column `usual`. Metrics are given by policy, and as their mean."""
        lineup, each, carried = team.lineup, {}, {}
        holds = jnp.broadcast_to(
            team.holds(team.seats(observers))[None], ticks.observation[TURNS].shape
        )
        acts = (ticks.observation[TURNS] == Turn.ACTS) & holds & ticks.valid[..., None]
        discount: Any = 1.0
        if not lineup.roster.takes_turns:
            discount = team.traced_keys(policy)["gamma"]
        for name, member in team.members.items():
            acted = _acted(team, name, ticks)
            waiting = (
                lineup.merged(sums.waiting[name])
                if sums.waiting
                else Waiting.none(trees.take(acted, 0))
            )
            steps, waiting = own_steps(
                acted,
                lineup.by_index(name, acts, axis=1),
                _outcomes(team, name, ticks, policy),
                waiting,
                discount,
                team.task.time_limit_is_terminal,
            )
            usual = vars(steps).pop("usual")
            own = sums._replace(discounted=lineup.merged(sums.discounted[name]))
            parts = part_of(learner, name), part_of(policy, name)
            each[name] = learned = self.of_policy(member, *parts, own, steps, usual)
            carried[name] = lineup.by_observer(name, (learned.sums.discounted, waiting))

        sums = sums._replace(
            discounted={name: own[0] for name, own in carried.items()},
            waiting=sums.waiting and {name: own[1] for name, own in carried.items()},
        )
        earlier = learner._earlier and opponents.next_earlier(learner._earlier, policy, self.update)
        metrics = {name: own.metrics for name, own in each.items()}
        return Learned(
            joined({name: own.learner for name, own in each.items()}).replace(_earlier=earlier),
            joined({name: own.normalizers for name, own in each.items()}),
            sums,
            _means(list(metrics.values())) | _by_policy(metrics),
            _by_policy({name: own.histograms for name, own in each.items()}),
            jnp.asarray(True),
            {name: own.info for name, own in each.items()},
        )

    def _policy_pace(self, agent: Agent) -> Float[Array, ""] | None:
        """A copied policy waits while its critic warms up, and then gathers speed."""
        imitate = agent.config.imitate
        if imitate.policy is None or not imitate.warm_up_updates:
            return None
        return jnp.clip((self.update + 1) / jnp.float32(imitate.warm_up_updates) - 1, 0, 1)

    def _with_observations(
        self, agent: Agent, normalizers: Normalizers, observations: Any, valid: Array
    ) -> Normalizers:
        if normalizers.observations is None:
            return normalizers
        spaces = agent.task.spaces

        def include(so_far: Any, steps: tuple[Any, Array]) -> Any:
            return agent.features.including(so_far, *steps, self.device_axis)

        def include_tick(so_far: Any, tick: tuple[Any, Array]) -> tuple[Any, None]:
            is_padding = self.device_axis.sum(tick[1].sum()) == 0
            return trees.select(is_padding, so_far, include(so_far, tick)), None

        if valid.size * spaces.feature_count <= 4 * self.tuning.block_features:
            moments = include(normalizers.observations, (observations, valid))
        else:  # A tick at a time, so that a rollout of images is never held as floats.
            ticks = trees.take((observations, valid), (slice(None), None))
            moments, _ = jax.lax.scan(include_tick, normalizers.observations, ticks)
        return normalizers._replace(observations=moments)


def first_team_sums(team: Team, sums: EpisodeSums, policy: PolicyState) -> EpisodeSums:
    observers = len(sums.length)

    def acted(name: str) -> dict[str, Any]:
        view = jax.tree.map(jnp.zeros_like, team.task.spaces.view_shapes(observers))
        bits = jnp.zeros((observers, 1), jnp.uint32) if team.has_dropout else None
        inputs = team.inputs(view, team.initial_memory(observers), bits)
        tick = Batch(**vars(team.actor(policy, "greedy")(inputs, None)) | vars(inputs)).replace(
            info=dict.fromkeys(team.requested_info, sums.remainder), usual=sums.length > 0
        )
        return trees.take(_acted(team, name, trees.take(tick, None)), 0)

    sizes = {name: (observers, len(each.task.agents)) for name, each in team.members.items()}
    sums = sums._replace(discounted={name: jnp.zeros(size, "f4") for name, size in sizes.items()})
    if team.plays_whole_episodes:
        return sums
    waiting = {name: Waiting.none(jax.eval_shape(lambda name=name: acted(name))) for name in sizes}
    return sums._replace(waiting={x: team.lineup.by_observer(x, own) for x, own in waiting.items()})


def agents_transitions(team: Team, ticks: Batch) -> dict[str, Any]:
    """The columns that callbacks get by agent."""
    log_probs: dict[str, Array] = {}
    for name, member in team.members.items():
        own = team.lineup.by_observer(name, _acted(team, name, ticks)["log_prob"], axis=1)
        log_probs |= {agent: own[..., at] for at, agent in enumerate(member.task.agents)}
    turns = enumerate(team.lineup.agents)
    return {
        "observation": ticks.observation[AGENTS],
        "next_observation": ticks.next.observation[AGENTS],
        "log_prob": log_probs,
        "acts": {agent: ticks.observation[TURNS][..., at] == Turn.ACTS for at, agent in turns},
    }


def _acted(team: Team, name: str, ticks: Batch) -> dict[str, Any]:
    """One policy's columns of all that is known of a step once its action is chosen."""
    lineup = team.lineup
    inputs = team.own_inputs(name, ticks, ticks.memory["own"][name], axis=1)
    decision = lineup.merged(ticks.decisions[name], axis=1)
    action = lineup.action(name, ticks.action, axis=1)
    info = {
        key: lineup.columns(
            name, lambda agent, key=key: ticks.info[team.env.info_of(key, agent)], 1
        )
        for key in team.members[name].requested_info
    }
    return (
        decision
        | vars(inputs)
        | {
            "action": action,
            "log_prob": decision["policy"].log_prob(action),
            "info": info,
            "usual": lineup.columns(name, lambda _: ticks.usual, axis=1),
        }
    )


def _outcomes(team: Team, name: str, ticks: Batch, policy: PolicyState) -> Outcomes:
    lineup, keys, rewards = team.lineup, team.config.agents, by_agent(ticks.info)
    weight: Any = 1.0
    if keys.shaping_steps is not None:
        weight = jnp.maximum(1 - to_float(policy.steps) / float(keys.shaping_steps), 0)

    def paid(agent: str) -> Float[Array, "time observer"]:
        shaping = weight * ticks.info[team.env.info_of(keys.shaping, agent)] if keys.shaping else 0
        return jnp.where(ticks.valid, rewards[agent] + shaping, 0)

    terminated, truncated = lineup.columns(name, lambda _: (ticks.terminated, ticks.truncated), 1)
    before, after = (lineup.turns(name, x.observation, axis=1) for x in (ticks, ticks.next))
    # An agent that was out already does not come back for the time limit.
    after = jnp.where(truncated & (before == Turn.WAITS), before, after)
    return Outcomes(
        lineup.columns(name, paid, axis=1),
        terminated,
        truncated,
        after,
        team.own_inputs(name, ticks.next, ticks.next.memory["own"][name], axis=1),
    )


def _by_policy(parts: dict[str, dict[str, Array]]) -> dict[str, Array]:
    """A lone policy's names need no prefix."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    return {f"{policy}/{name}": x for policy, own in parts.items() for name, x in own.items()}


def _means(parts: list[Metrics]) -> Metrics:
    names = dict.fromkeys(name for own in parts for name in own)
    return {name: jnp.array([own[name] for own in parts if name in own]).mean() for name in names}


def _checked(found: Any, before: Learner, algorithm: Any) -> tuple[Learner, Metrics, Any]:
    """What `update` returned: the learner, its metrics as float32, and its histograms' values."""
    name = f"{type(algorithm).__name__}.update"
    learner, metrics = found if isinstance(found, tuple) and len(found) == 2 else (None, None)
    if not isinstance(learner, Learner) or not isinstance(metrics, dict):
        raise InputError(f"{name} must return the learner and a dict of metrics.")
    spread = {str(key): x.values for key, x in metrics.items() if isinstance(x, Distribution)}
    metrics = {str(key): x for key, x in metrics.items() if not isinstance(x, Distribution)}
    for key, value in metrics.items():
        if jnp.ndim(value):
            raise InputError(
                f"{name} must give one number for each metric, and {key!r} has shape "
                f"{list(jnp.shape(value))}. Take its mean, or wrap it in jaxrl.histogram."
            )
    old, new = (jax.eval_shape(lambda x: x, each) for each in (before, learner))
    if trees.shapes_of(old) != trees.shapes_of(new):
        raise InputError(
            f"{name} must return a learner with the shapes and dtypes of the one that it got. "
            "Give `extra` and `act_state` their first values in `start`."
        )
    return learner, {key: jnp.asarray(x, jnp.float32) for key, x in metrics.items()}, spread

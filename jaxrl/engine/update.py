"""One update: learn from a rollout, count it, and decide whether to go on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl import trees
from jaxrl.algorithms.base import Context
from jaxrl.algorithms.optimizer import Metrics
from jaxrl.engine import counter, stopping
from jaxrl.engine.agent import Agent
from jaxrl.engine.batching import to_batch, without_padding
from jaxrl.engine.rollout import Tick, Wanted
from jaxrl.engine.state import Normalizers, Progress, Settings, State, Status, Tally
from jaxrl.engine.tuning import Tuning
from jaxrl.networks.network import Params
from jaxrl.networks.normalizers import discounted_so_far
from jaxrl.reductions import WholeBatch
from jaxrl.streams import Purpose, Stream


class Endings(NamedTuple):
    """Finished episodes, a column for each observer."""

    tick: Int[Array, "row observer"]
    """Of the episode's last step, within its rollout."""
    total_reward: Float[Array, "row observer"]
    length: Int[Array, "row observer"]
    terminated: Bool[Array, "row observer"]
    info: dict[str, Any]


class Transitions(NamedTuple):
    """What step callbacks are shown, as [time, observer]."""

    valid: Bool[Array, "time observer"]
    observation: PyTree[Array]
    action: Array
    reward: Float[Array, "time observer"]
    next_observation: PyTree[Array]
    terminated: Bool[Array, "time observer"]
    truncated: Bool[Array, "time observer"]
    log_prob: Float[Array, "time observer"]
    info: dict[str, Any]


class Summary(NamedTuple):
    steps: Int[Array, ""]
    metrics: Metrics
    ended: Bool[Array, "row observer"]
    """Which entries of `endings` are episodes."""
    endings: Endings
    transitions: Transitions | None


def learn(
    agent: Agent,
    state: State,
    settings: Settings,
    rollout: Tick,
    *,
    whole: WholeBatch,
    tuning: Tuning,
    wanted: Wanted,
) -> tuple[State, Summary]:
    rollout, valid, ticks = without_padding(rollout, agent.plays_whole_episodes)
    algorithm = agent.algorithm(settings)
    tally, ended, endings = _count_episodes(agent, state.unfinished.tally, rollout, valid)

    normalizers = state.normalizers
    if normalizers.returns is not None:
        carried, discounted = discounted_so_far(
            tally.discounted, rollout.reward, rollout.done, algorithm.config.gamma
        )
        tally = tally._replace(discounted=carried)
        returns = normalizers.returns.including(discounted, valid, whole)
        normalizers = normalizers._replace(returns=returns)

    stream = Stream(settings.seed, Purpose.SHUFFLING, state.progress.updates)
    key = stream.key(whole.shard_index())
    block = tuning.block_for(agent.network.parameter_count, agent.plays_whole_episodes)
    context = Context(key, settings.share_done(state.progress), whole, ticks, block)
    batch = to_batch(agent, state.learner.params, normalizers, rollout, valid, context)
    learner, metrics = algorithm.update(state.learner, batch, context)
    # Only now, so that learning saw the observations exactly as acting did.
    normalizers = _with_observations(agent, normalizers, rollout, valid, whole)

    steps = whole.add(valid.sum(dtype=jnp.int32))
    rule = agent.config.stop_rule
    standing = stopping.after_update(
        state.progress.standing, rule, endings.total_reward, ended, whole
    )
    solved = stopping.is_solved(standing, rule, settings.stop_at_return)
    status = _status(solved, rollout, metrics, learner.params, normalizers, whole)
    progress = Progress(
        counter.add(state.progress.steps, steps), state.progress.updates + 1, status, standing
    )

    transitions = None
    if wanted.transitions:
        assert rollout.next_percept is not None
        transitions = Transitions(
            valid,
            rollout.percept.observation,
            agent.env.spaces.actions.for_env(rollout.action),
            rollout.reward,
            rollout.next_percept.observation,
            rollout.terminated,
            rollout.truncated,
            batch.log_prob,
            rollout.info,
        )
    state = State(learner, normalizers, progress, state.unfinished._replace(tally=tally))
    return state, Summary(steps, metrics, ended, endings, transitions)


def _status(
    solved: Bool[Array, ""],
    rollout: Tick,
    metrics: Metrics,
    params: Params,
    normalizers: Normalizers,
    whole: WholeBatch,
) -> Int[Array, ""]:
    def is_faulty(suspect: Any) -> Array:
        return whole.max(jnp.int32(~trees.all_finite(suspect))) > 0

    suspects = {
        Status.REWARD: rollout.reward.sum(),
        Status.LOSS: metrics["loss"],
        Status.GRADIENT: metrics["gradient_norm"],
        Status.PARAMETERS: (params, normalizers),
    }
    status = jnp.int32(solved)
    for fault, suspect in reversed(suspects.items()):
        status = jnp.where(is_faulty(suspect), int(fault), status)
    # A bad observation spoils the gradient or the normaliser, so only then are they searched.
    observations_are_finite = jax.lax.cond(
        status > Status.SOLVED,
        lambda: trees.all_finite(rollout.percept.observation),
        lambda: jnp.asarray(True),
    )
    spoilt = whole.max(jnp.int32(~observations_are_finite)) > 0
    return jnp.where(spoilt, int(Status.OBSERVATION), status)


def _count_episodes(
    agent: Agent, tally: Tally, rollout: Tick, valid: Bool[Array, "time observer"]
) -> tuple[Tally, Bool[Array, "row observer"], Endings]:
    ticks, observers = valid.shape
    if agent.plays_whole_episodes:
        length = valid.sum(axis=0, dtype=jnp.int32)
        info = trees.take(rollout.info, (length - 1, jnp.arange(observers)))
        row = Endings(length - 1, rollout.reward.sum(0), length, rollout.terminated.any(0), info)
        return tally, jnp.ones((1, observers), bool), trees.take(row, None)

    def add(sums: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[Any, Any]:
        reward, done = step
        total, length = sums[0] + reward, sums[1] + 1
        return (jnp.where(done, 0, total), jnp.where(done, 0, length)), (total, length)

    (total, length), (totals, lengths) = jax.lax.scan(
        add, (tally.total_reward, tally.length), (rollout.reward, rollout.done)
    )
    tick = jnp.broadcast_to(jnp.arange(ticks, dtype=jnp.int32)[:, None], valid.shape)
    endings = Endings(tick, totals, lengths, rollout.terminated, rollout.info)
    return tally._replace(total_reward=total, length=length), rollout.done, endings


def _with_observations(
    agent: Agent, normalizers: Normalizers, rollout: Tick, valid: Array, whole: WholeBatch
) -> Normalizers:
    if normalizers.observations is None:
        return normalizers
    observations = jax.tree.map(
        lambda features, moments: moments.including(features, valid, whole),
        agent.env.spaces.encode(rollout.percept.observation),
        normalizers.observations,
    )
    return normalizers._replace(observations=observations)

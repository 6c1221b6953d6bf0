"""Starting a run, and one update: play a rollout, learn from it and count it."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.core import peak, stopping
from jaxrl.core.agent import Agent
from jaxrl.core.rollout import VectorEnv
from jaxrl.core.state import (
    EpisodeSums,
    Hyperparameters,
    PolicyState,
    Progress,
    State,
    Status,
    Unfinished,
    add_steps,
)
from jaxrl.core.tuning import Tuning
from jaxrl.envs.protocol import JaxEnvironment
from jaxrl.networks.normalizers import Normalizers, discounted_so_far
from jaxrl.networks.products import full_precision
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch, WholeBatch
from jaxrl.numerics.streams import Purpose, Stream, call_with_key
from jaxrl.numerics.sums import add_exactly, count_true, scan_ticks, sum_over_time
from jaxrl.support.errors import InputError

NO_STRAY = -(2**31)


class Recording(NamedTuple):
    """What to keep for the host's logs and callbacks, beyond the finished episodes."""

    transitions: bool = False
    info: tuple[str, ...] = ()


class Endings(NamedTuple):
    """Finished episodes, a column for each observer."""

    tick: Int[Array, "row observer"]
    """Of the episode's last step, within its rollout."""
    total_reward: Float[Array, "row observer"]
    length: Int[Array, "row observer"]
    terminated: Bool[Array, "row observer"]
    info: dict[str, Any]


class UpdateResult(NamedTuple):
    steps: Int[Array, ""]
    metrics: Metrics
    ended: Bool[Array, "row observer"]
    """Which entries of `endings` are episodes."""
    endings: Endings
    transitions: dict[str, Any] | None
    """What step callbacks are shown, as [time, observer]."""
    strays: dict[str, Int[Array, ""]]
    """For each Discrete part of the observation, a value outside it, or `NO_STRAY`."""


@dataclass(frozen=True)
class Core:
    """Pure functions of one run, as one device sees it."""

    agent: Agent
    tuning: Tuning
    whole: WholeBatch = field(default_factory=WholeBatch)
    recording: Recording = field(default_factory=Recording)

    @full_precision()
    def init(self, numbers: Hyperparameters) -> State:
        agent, config = self.agent, self.agent.config
        envs, observers = self._envs(numbers), None
        if isinstance(agent.env, JaxEnvironment) and not agent.plays_whole_episodes:
            observers = envs.start(Stream(numbers.seed, Purpose.FIRST_EPISODES))
        score = stopping.initial_score(
            config.stop_rule, config.num_observers, agent.plays_whole_episodes
        )
        progress = Progress(jnp.zeros(2, "u4"), jnp.int32(0), jnp.int32(Status.RUNNING), score)
        params, normalizers = agent.initial_params(numbers), agent.initial_normalizers()
        now = PolicyState(params, normalizers, progress.steps, numbers)
        learner = agent.algorithm(now, "start", whole=self.whole)._new_learner(params)
        unfinished = Unfinished(observers, EpisodeSums.initial(len(envs.indices)))
        first = peak.Snapshot(params, normalizers, progress.steps, progress.updates)
        best = peak.initial_peak(first, agent.plays_whole_episodes)
        return State(learner, normalizers, progress, unfinished, best)

    @full_precision()
    def step(self, state: State, numbers: Hyperparameters) -> tuple[State, UpdateResult]:
        envs, actor = self._envs(numbers), self.agent.actor(state.for_acting(numbers), "sampled")
        stream = Stream(numbers.seed, Purpose.TRAINING, state.progress.updates)
        if state.unfinished.observers is None:
            return self.learn(state, numbers, envs.play_episodes(actor, stream))
        observers, rollout = envs.play_ticks(actor, state.unfinished.observers, stream)
        state = state._replace(unfinished=state.unfinished._replace(observers=observers))
        return self.learn(state, numbers, rollout)

    @full_precision()
    def learn(
        self, state: State, numbers: Hyperparameters, rollout: Batch
    ) -> tuple[State, UpdateResult]:
        agent, whole, progress = self.agent, self.whole, state.progress
        rollout = self._complete(rollout, state.unfinished.sums)
        sums, ended, endings = self._count_episodes(state.unfinished.sums, rollout)

        normalizers = state.normalizers
        if normalizers.returns is not None:
            gamma = agent.algorithm(state.for_acting(numbers)).config.gamma
            carried, discounted = discounted_so_far(
                sums.discounted, rollout.reward, rollout.terminated | rollout.truncated, gamma
            )
            sums = sums._replace(discounted=carried)
            returns = normalizers.returns.including(discounted, rollout.valid, whole)
            normalizers = normalizers._replace(returns=returns)

        algorithm = agent.algorithm(
            state.for_acting(numbers)._replace(normalizers=normalizers),
            whole=whole,
            block=self.tuning.block_for(agent),
            branches=self.tuning.branches,
        )
        key = Stream(numbers.seed, Purpose.LEARNING, progress.updates).key(whole.shard_index())
        given = self._for_algorithm(rollout, normalizers)
        found = call_with_key(partial(algorithm.update, state.learner, given), key)
        learner, metrics = _checked(found, state, algorithm)
        annealed = agent.annealed(state.for_acting(numbers))
        # A metric of an algorithm's own may describe only this device's steps.
        metrics = jax.tree.map(lambda x: x / whole.shards, whole.add(annealed | metrics))
        # Only now, so that learning saw the observations exactly as acting did.
        normalizers = self._with_observations(normalizers, rollout)

        here = endings.length.sum() if agent.plays_whole_episodes else rollout.valid.size
        steps = whole.add(jnp.int32(here))
        score, cohort = stopping.after_update(
            progress.stop_score, endings.total_reward, endings.length, ended, sums.length, whole
        )
        solved = stopping.is_solved(score, numbers.stop_at_return)
        measured = metrics
        if agent.has_buffer:  # Before learning starts they are NaN, which is no fault.
            idle = learner.gradient_steps == state.learner.gradient_steps
            measured = {name: jnp.where(idle, 0, value) for name, value in metrics.items()}
        status = self._status(solved, rollout, measured, (learner._params, normalizers))
        strays = self._strays(given)
        for stray in strays.values():
            status = jnp.where(stray != NO_STRAY, int(Status.CATEGORY), status)
        progress = Progress(add_steps(progress.steps, steps), progress.updates + 1, status, score)
        is_sound = status <= Status.SOLVED
        best = peak.after_update(
            state.peak, state.snapshot(), score, cohort, is_sound, self.tuning.branches
        )
        state = State(learner, normalizers, progress, state.unfinished._replace(sums=sums), best)
        transitions = self._for_callbacks(rollout) if self.recording.transitions else None
        return state, UpdateResult(steps, metrics, ended, endings, transitions, strays)

    def _envs(self, numbers: Hyperparameters) -> VectorEnv:
        here = self.agent.config.num_observers // self.whole.shards
        indices = self.whole.shard_index() * here + jnp.arange(here, dtype=jnp.int32)
        return VectorEnv(self.agent, numbers.env, indices, self.tuning, self.recording.info)

    def _complete(self, rollout: Batch, sums: EpisodeSums) -> Batch:
        """Add the columns that follow from the others."""
        done = rollout.terminated | rollout.truncated
        if not self.agent.plays_whole_episodes:
            rollout = rollout.replace(valid=jnp.ones(done.shape, bool))
        first = jnp.concatenate([sums.length[None] == 0, done[:-1]]) & rollout.valid
        return rollout.replace(first=first, log_prob=rollout.policy.log_prob(rollout.action))

    def _for_algorithm(self, rollout: Batch, normalizers: Normalizers) -> Batch:
        terminated = rollout.terminated | (rollout.truncated & self.agent.time_limit_is_terminal)
        steps = rollout.replace(
            reward=normalizers.scale(rollout.reward),
            raw_reward=rollout.reward,
            terminated=terminated,
            truncated=rollout.truncated & ~terminated,
        )
        del steps.info  # Its entries depend on the callbacks, and results must not.
        return steps

    def _for_callbacks(self, rollout: Batch) -> dict[str, Any]:
        same = ("valid", "observation", "reward", "terminated", "truncated", "log_prob", "info")
        return {name: getattr(rollout, name) for name in same} | {
            "action": self.agent.actions.for_env(rollout.action),
            "next_observation": rollout.next.observation,
        }

    def _status(self, solved: Array, rollout: Batch, metrics: Metrics, kept: Any) -> Int[Array, ""]:
        def on_any_device(flag: Array) -> Array:
            return self.whole.max(jnp.int32(flag)) > 0

        def observations() -> Any:
            """Where an episode terminates, its last one is never used."""
            reached = rollout.next.observation
            unused = jax.tree.map(jnp.zeros_like, reached)
            return rollout.observation, trees.select(rollout.terminated, unused, reached)

        suspects = {
            # In a buffer, a bad observation would spoil the gradient only later.
            Status.OBSERVATION: observations() if self.agent.has_buffer else None,
            Status.REWARD: rollout.reward.sum(),
            Status.LOSS: metrics.get("loss"),
            Status.GRADIENT: metrics.get("gradient_norm"),
            Status.PARAMETERS: kept,
        }
        status = jnp.int32(solved)
        for fault, suspect in reversed(suspects.items()):
            status = jnp.where(on_any_device(~trees.all_finite(suspect)), int(fault), status)
        # A bad observation spoils the gradient or the normaliser, so only then are they searched.
        is_bad = self.tuning.only_if(
            status > Status.SOLVED,
            lambda _: (status > Status.SOLVED) & ~trees.all_finite(observations()),
            jnp.asarray(False),
        )
        return jnp.where(on_any_device(is_bad), int(Status.OBSERVATION), status)

    def _strays(self, steps: Batch) -> dict[str, Int[Array, ""]]:
        """One-hot encoding would turn them into zeros. Where an episode terminates, no matter."""
        seen, reached = (jax.tree.leaves(each.observation) for each in (steps, steps.next))
        strays = {}
        for index, (name, part) in enumerate(self.agent.env.spaces.fields.items()):
            if known := part.categories:
                values = jnp.stack([seen[index], reached[index]]).astype(jnp.int32)
                used = jnp.stack([steps.valid, steps.valid & ~steps.terminated])
                outside = used & ((values < known.start) | (values >= known.stop))
                strays[name] = self.whole.max(values.max(where=outside, initial=NO_STRAY))
        return strays

    def _count_episodes(
        self, sums: EpisodeSums, rollout: Batch
    ) -> tuple[EpisodeSums, Bool[Array, "row observer"], Endings]:
        (ticks, observers), done = rollout.valid.shape, rollout.terminated | rollout.truncated
        if self.agent.plays_whole_episodes:
            length = count_true(rollout.valid)
            last = trees.take(
                (rollout.terminated, rollout.info), (length - 1, jnp.arange(observers))
            )
            row = Endings(length - 1, sum_over_time(rollout.reward), length, *last)
            return sums, jnp.ones((1, observers), bool), trees.take(row, None)

        def add(so_far: tuple[Array, ...], step: tuple[Array, Array]) -> tuple[Any, Any]:
            reward, done = step
            now = (*add_exactly(so_far[0], so_far[1], reward), so_far[2] + 1)
            return tuple(jnp.where(done, 0, each) for each in now), now[::2]

        (total, remainder, length), (totals, lengths) = scan_ticks(
            add, (sums.total_reward, sums.remainder, sums.length), (rollout.reward, done)
        )
        tick = jnp.broadcast_to(jnp.arange(ticks, dtype=jnp.int32)[:, None], done.shape)
        endings = Endings(tick, totals, lengths, rollout.terminated, rollout.info)
        return sums._replace(total_reward=total, remainder=remainder, length=length), done, endings

    def _with_observations(self, normalizers: Normalizers, rollout: Batch) -> Normalizers:
        if normalizers.observations is None:
            return normalizers
        spaces = self.agent.env.spaces

        def include(so_far: Any, steps: tuple[Any, Array]) -> Any:
            return jax.tree.map(
                lambda features, moments: moments.including(features, steps[1], self.whole),
                spaces.encode(steps[0]),
                so_far,
            )

        def include_tick(so_far: Any, tick: tuple[Any, Array]) -> tuple[Any, None]:
            is_padding = self.whole.add(tick[1].sum()) == 0
            return trees.select(is_padding, so_far, include(so_far, tick)), None

        steps = rollout.observation, rollout.valid
        if rollout.valid.size * spaces.feature_count <= 4 * self.tuning.block_features:
            observations = include(normalizers.observations, steps)
        else:  # A tick at a time, so that a rollout of images is never held as floats.
            ticks = trees.take(steps, (slice(None), None))
            observations, _ = jax.lax.scan(include_tick, normalizers.observations, ticks)
        return normalizers._replace(observations=observations)


def _checked(found: Any, before: State, algorithm: Any) -> tuple[Learner, Metrics]:
    """What `update` returned, with its metrics as float32."""
    name = f"{type(algorithm).__name__}.update"
    learner, metrics = found if isinstance(found, tuple) and len(found) == 2 else (None, None)
    if not isinstance(learner, Learner) or not isinstance(metrics, dict):
        raise InputError(f"{name} must return the learner and a dict of metrics.")
    for key, value in metrics.items():
        if jnp.ndim(value):
            raise InputError(
                f"{name} must give one number for each metric, and {key!r} has shape "
                f"{list(jnp.shape(value))}."
            )
    old, new = (jax.eval_shape(lambda x: x, each) for each in (before.learner, learner))
    if trees.shapes_of(old) != trees.shapes_of(new):
        raise InputError(
            f"{name} must return a learner with the shapes and dtypes of the one that it got. "
            "Give `extra` its first value in `start`."
        )
    return learner, {str(key): jnp.asarray(value, jnp.float32) for key, value in metrics.items()}

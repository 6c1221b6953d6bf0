"""Starting a run, and one update: play a rollout, learn from it and count it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.optimizer import Metrics
from jaxrl.algorithms.parts.replay import marked
from jaxrl.core import blow_ups, curriculum, stopping
from jaxrl.core.agent import Agent
from jaxrl.core.collect import Collector
from jaxrl.core.evaluate import add_entry
from jaxrl.core.learning import Learning, agents_transitions, first_team_sums
from jaxrl.core.state import (
    EpisodeSums,
    Hyperparameters,
    Progress,
    State,
    Status,
    Unfinished,
    add_steps,
)
from jaxrl.core.team import Team
from jaxrl.core.tuning import Tuning
from jaxrl.envs.info import by_agent, own_entries, reward_entry
from jaxrl.envs.protocol import JaxEnvironment
from jaxrl.networks.products import full_precision
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch, DeviceAxis
from jaxrl.numerics.packing import unpacked
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.numerics.sums import add_exactly, count_true, scan_ticks, sum_over_time

ALL_VALID = -(2**31)


class Recording(NamedTuple):
    """What to keep for the host's logs and callbacks, beyond the finished episodes."""

    transitions: bool = False
    info: tuple[str, ...] = ()

    def for_agent(self, agent: Agent) -> "Recording":
        """With the entries of `info` that it logs, and that its algorithm asks for."""
        names = (*self.info, *agent.logged_info.names, *agent.requested_info)
        return self._replace(info=tuple(dict.fromkeys(names)))


class Endings(NamedTuple):
    """Finished episodes, a column for each observer."""

    tick: Int[Array, "row observer"]
    """Of the episode's last step, within its rollout."""
    total_reward: Float[Array, "row observer"]
    length: Int[Array, "row observer"]
    terminated: Bool[Array, "row observer"]
    info: dict[str, Any]
    info_sums: dict[str, Float[Array, "row observer"]]
    step: Int[Array, "row observer"] | None = None
    """In a rollout with gaps: how many real steps it had by the end of that tick."""


class Extras(NamedTuple):
    """What an update reports that is not averaged."""

    blow_ups: Int[Array, ""]
    stage: Int[Array, " param"] | None
    """Of the curriculum, while the update played."""
    histograms: dict[str, Float[Array, " entry"]]


class UpdateResult(NamedTuple):
    steps: Int[Array, ""]
    metrics: Metrics
    ended: Bool[Array, "row observer"]
    """Which entries of `endings` are episodes."""
    endings: Endings
    transitions: dict[str, Any] | None
    """What step callbacks are shown, as [time, observer]."""
    invalid_categories: Int[Array, " part"] | None
    """For each Discrete part of the observation, a value outside it, or `ALL_VALID`."""
    extras: Extras


@dataclass(frozen=True)
class Core:
    """Pure functions of one run, as one device sees it."""

    agent: Agent
    tuning: Tuning
    device_axis: DeviceAxis = field(default_factory=DeviceAxis)
    recording: Recording = field(default_factory=Recording)

    @full_precision()
    def init(self, hyperparameters: Hyperparameters) -> State:
        agent, variation = self.agent, self.agent.env.variation
        stage = jnp.zeros(len(variation), jnp.int32) if variation.has_stages else None
        collector, observers = self._collector(hyperparameters, stage), None
        if isinstance(agent.env, JaxEnvironment) and not agent.plays_whole_episodes:
            observers = collector.start(Stream(hyperparameters.seed, Purpose.FIRST_EPISODES))
        status = jnp.int32(Status.RUNNING)
        progress = Progress(jnp.zeros(2, "u4"), jnp.int32(0), status, self._no_score(), stage)
        policy = agent.untrained(agent.initial_params(hyperparameters), hyperparameters)
        learner = agent.new_learner(policy, device_axis=self.device_axis)
        here = len(collector.indices)
        sums = EpisodeSums.initial(here, agent.logged_info.summed)
        if isinstance(agent, Team):
            sums = first_team_sums(agent, sums, policy._replace(act_state=learner.act_state))
        if stage is not None and not agent.plays_whole_episodes:
            sums = sums._replace(stale=jnp.zeros(here, bool))
        no_peak: Any = None
        state = State(learner, policy.normalizers, progress, Unfinished(observers, sums), no_peak)
        peak = stopping.initial_peak(state.snapshot(), agent.plays_whole_episodes)
        return state.with_learner(learner)._replace(peak=peak)

    @full_precision()
    def update(self, state: State, hyperparameters: Hyperparameters) -> tuple[State, UpdateResult]:
        collector = self._collector(hyperparameters, state.progress.stage)
        actor = self.agent.actor(state.for_acting(hyperparameters), "sampled")
        stream = Stream(hyperparameters.seed, Purpose.TRAINING, state.progress.updates)
        if state.unfinished.observers is None:
            return self.learn(state, hyperparameters, collector.play_episodes(actor, stream))
        observers, rollout = collector.play_ticks(actor, state.unfinished.observers, stream)
        state = state._replace(unfinished=state.unfinished._replace(observers=observers))
        return self.learn(state, hyperparameters, rollout)

    @full_precision()
    def learn(
        self, state: State, hyperparameters: Hyperparameters, rollout: Batch
    ) -> tuple[State, UpdateResult]:
        """`rollout` is from either collector. Without a `valid` column, all its steps are real."""
        agent, device_axis, progress = self.agent, self.device_axis, state.progress
        policy = state.for_acting(hyperparameters)
        keys = agent.traced_keys(policy)
        rollout = self._complete(rollout, state.unfinished.sums)
        blown = blow_ups.find(rollout, agent.reads_next)
        played = blow_ups.without_reward(rollout, blown)
        sums, ended, endings = self._count_episodes(
            state.unfinished.sums, played.replace(blown=blown)
        )
        rollout = blow_ups.left_out(played, blown, self.tuning)

        # Numbers grow huge on the way to a NaN, and one such would flatten all later inputs.
        usual = self.tuning.only_if(
            blown.any(), lambda valid: valid & ~blow_ups.led_to_one(rollout, blown), rollout.valid
        )
        steps = self._for_algorithm(rollout, blown)
        learning = Learning(self.tuning, device_axis, progress.updates)
        before = state.learner.replace(_storage=state.storage and marked(state.storage))
        if isinstance(agent, Team):
            ticks, indices = steps.replace(usual=usual), self._indices()
            learned = learning.of_team(agent, before, policy, sums, ticks, indices)
        else:
            learned = learning.of_policy(agent, before, policy, sums, steps, usual)
        learner, normalizers, sums, metrics, histograms, is_measured, _ = learned
        annealed = {key: keys[key] for key in agent.config.algorithm.anneal}
        # A metric of an algorithm's own may describe only this device's steps.
        metrics = jax.tree.map(lambda x: x / device_axis.size, device_axis.sum(annealed | metrics))

        here: Any = played.valid.sum() if agent.env.has_gaps else ended.size
        here = endings.length.sum() if agent.plays_whole_episodes else here
        count, blow_up_count = device_axis.sum((jnp.int32(here), count_true(blown.ravel())))
        scored = ended & (not agent.is_contest)  # The return of self-play says nothing.
        if sums.stale is not None:
            scored, stale = curriculum.without_stale(ended, sums.stale)
            sums = sums._replace(stale=stale)
        score, cohort = stopping.score_after_update(
            progress.stop_score,
            endings.total_reward,
            endings.length,
            scored,
            sums.length,
            device_axis,
        )
        solved = stopping.is_solved(score, hyperparameters.stop_at_return)
        if (stage := progress.stage) is not None:
            solved &= (stage == agent.env.variation.moves).all()
        measured = {name: jnp.where(is_measured, value, 0) for name, value in metrics.items()}
        kept = learner._params, normalizers
        status = self._status(solved, rollout, measured, kept)
        if agent.components.algorithm.is_users:
            status = self._with_users_faults(status, learner, learned.info)
        invalid = self._invalid_categories(steps)
        if invalid is not None:
            status = jnp.where((invalid != ALL_VALID).any(), int(Status.CATEGORY), status)
        progress = Progress(
            add_steps(progress.steps, count), progress.updates + 1, status, score, stage
        )
        peak = stopping.peak_after_update(
            state.peak,
            state.snapshot(),
            score,
            cohort,
            status <= Status.SOLVED,
            self.tuning.branches,
        )
        state = State(learner, normalizers, progress, state.unfinished._replace(sums=sums), peak)
        state = state if stage is None else self._with_next_stage(state)
        transitions = self._for_callbacks(played) if self.recording.transitions else None
        extras = Extras(blow_up_count, stage, histograms)
        result = UpdateResult(count, metrics, ended, endings, transitions, invalid, extras)
        return state.with_learner(learner), result

    def _no_score(self) -> stopping.StopScore:
        config, whole_episodes = self.agent.config, self.agent.plays_whole_episodes
        return stopping.initial_score(config.stop_rule, config.num_observers, whole_episodes)

    def _with_next_stage(self, state: State) -> State:
        """Returns of different stages do not compare, so a new one starts with no score or peak."""
        progress, sums, agent = state.progress, state.unfinished.sums, self.agent
        before, score = progress.stage, progress.stop_score
        assert before is not None
        stage = curriculum.next_stage(
            agent.env.variation, before, score, agent.config.num_observers
        )
        moves = (stage != before).any() & (progress.status == Status.RUNNING)
        score = trees.select(moves, self._no_score(), score)
        sums = sums if sums.stale is None else sums._replace(stale=sums.stale | moves)
        return state._replace(
            progress=progress._replace(stop_score=score, stage=jnp.where(moves, stage, before)),
            unfinished=state.unfinished._replace(sums=sums),
            peak=state.peak._replace(score=jnp.where(moves, -jnp.inf, state.peak.score)),
        )

    def _collector(self, hyperparameters: Hyperparameters, stage: Any = None) -> Collector:
        indices, info = self._indices(), self.recording.info
        return Collector(self.agent, hyperparameters.env, indices, self.tuning, info, stage)

    def _indices(self) -> Int[Array, " observer"]:
        here = self.agent.config.num_observers // self.device_axis.size
        return self.device_axis.index() * here + jnp.arange(here, dtype=jnp.int32)

    def _complete(self, rollout: Batch, sums: EpisodeSums) -> Batch:
        """Add the columns that follow from the others."""
        if "valid" not in rollout:
            rollout = rollout.replace(valid=jnp.ones(rollout.reward.shape, bool))
        over = rollout.terminated | rollout.truncated
        if self.agent.env.has_gaps and not self.agent.plays_whole_episodes:
            # A gap lies between two episodes. It pays nothing, and ends none.
            valid, over = rollout.valid, over | ~rollout.valid
            rollout = rollout.replace(
                reward=jnp.where(valid, rollout.reward, 0),
                terminated=rollout.terminated & valid,
                truncated=rollout.truncated & valid,
                info=jax.tree.map(lambda entry: jnp.where(valid, entry, 0), rollout.info),
            )
        if isinstance(self.agent, Team):  # Each agent's are found with its own steps.
            return rollout
        first = jnp.concatenate([(sums.length == 0)[None], over[:-1]]) & rollout.valid
        return rollout.replace(first=first, log_prob=rollout.policy.log_prob(rollout.action))

    def _for_algorithm(self, rollout: Batch, blown: Array) -> Batch:
        is_terminal, shape = self.agent.task.time_limit_is_terminal, rollout.valid.shape
        terminated = rollout.terminated | (rollout.truncated & is_terminal)
        truncated = (rollout.truncated | blow_ups.come_next(rollout, blown)) & ~terminated
        # The other entries of `info` depend on the callbacks, and results must not.
        info = {reward_entry(agent): x for agent, x in by_agent(rollout.info).items()}
        for name, default in self.agent.requested_info.items():
            entry = jnp.where(blown, 0, rollout.info[name].reshape(shape).astype(jnp.float32))
            info[name] = entry if default is None else jnp.where(jnp.isnan(entry), default, entry)
        return rollout.replace(terminated=terminated, truncated=truncated, info=info)

    def _for_callbacks(self, rollout: Batch) -> dict[str, Any]:
        same = ("valid", "reward", "terminated", "truncated")
        columns = {name: getattr(rollout, name) for name in same} | {
            "action": self.agent.actions.for_env(rollout.action),
            "observation": unpacked(rollout.observation),
            "next_observation": unpacked(rollout.next.observation),
            "info": own_entries(rollout.info),
            "rewards": by_agent(rollout.info),
        }
        if isinstance(self.agent, Team):
            return columns | agents_transitions(self.agent, rollout.replace(usual=rollout.valid))
        return columns | {"log_prob": rollout.log_prob, "acts": {}}

    def _status(self, solved: Array, rollout: Batch, metrics: Metrics, kept: Any) -> Int[Array, ""]:
        def on_any_device(flag: Array) -> Array:
            return self.device_axis.max(jnp.int32(flag)) > 0

        def observations() -> Any:
            """Where an episode terminates, its last one is never used."""
            if not self.agent.reads_next:
                return rollout.observation
            reached = rollout.next.observation
            unused = jax.tree.map(jnp.zeros_like, reached)
            return rollout.observation, trees.select(rollout.terminated, unused, reached)

        suspects = {
            # In a buffer, a bad observation would spoil the gradient only later.
            Status.OBSERVATION: observations() if self.agent.has_storage else None,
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

    def _with_users_faults(self, status: Array, learner: Learner, info: Any) -> Int[Array, ""]:
        device_axis = self.device_axis
        if device_axis.size > 1:
            kept = jax.tree.leaves((learner._params, learner.extra, learner.act_state))
            arrays = [
                jnp.nan_to_num(x.astype("f4"), posinf=0, neginf=0)
                for x in kept
                if not trees.is_key(x)
            ]
            sums = jnp.array([array.sum() for array in arrays])
            differ = (
                jax.lax.pmax(sums, device_axis.name) != jax.lax.pmin(sums, device_axis.name)
            ).any()
            status = jnp.where(differ & (status <= Status.SOLVED), int(Status.DEVICES), status)
        is_missing = device_axis.max(jnp.int32(~trees.all_finite(info))) > 0
        return jnp.where(is_missing, int(Status.INFO), status)

    def _invalid_categories(self, steps: Batch) -> Int[Array, " part"] | None:
        """One-hot encoding would turn them into zeros. Where an episode terminates, no matter."""
        features = self.agent.features
        known = [field.categories for field in features.fields if field.categories]
        if not known:
            return None
        starts, stops = np.array([(x.start, x.stop) for x in known], "i4").T[:, None, None, None]
        values = jnp.stack([features.categories(x.observation) for x in (steps, steps.next)])
        used = jnp.stack([steps.valid, steps.valid & ~steps.terminated])[..., None]
        outside = used & ((values < starts) | (values >= stops))
        return self.device_axis.max(jnp.where(outside, values, ALL_VALID), axis=(0, 1, 2))

    def _count_episodes(
        self, sums: EpisodeSums, rollout: Batch
    ) -> tuple[EpisodeSums, Bool[Array, "row observer"], Endings]:
        (ticks, observers), done = rollout.valid.shape, rollout.terminated | rollout.truncated
        entries = {name: rollout.info[name] for name in self.agent.logged_info.summed}
        info, info_sums = _sum_info(sums.info, entries, rollout.valid & ~rollout.blown, done)
        if self.agent.plays_whole_episodes:
            length = count_true(rollout.valid)
            last = trees.take(
                (rollout.terminated, rollout.info, info_sums), (length - 1, jnp.arange(observers))
            )
            row = Endings(length - 1, sum_over_time(rollout.reward), length, *last)
            return sums, jnp.ones((1, observers), bool), trees.take(row, None)

        def add(so_far: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[Any, Any]:
            reward, done, is_real = step
            length = so_far[2] + (1 if is_real is None else is_real)
            after = (*add_exactly(so_far[0], so_far[1], reward), length)
            return tuple(jnp.where(done, 0, each) for each in after), after[::2]

        (total, remainder, length), (totals, lengths) = scan_ticks(
            add,
            (sums.total_reward, sums.remainder, sums.length),
            (rollout.reward, done, rollout.valid if self.agent.env.has_gaps else None),
        )
        tick = jnp.broadcast_to(jnp.arange(ticks, dtype=jnp.int32)[:, None], done.shape)
        endings = Endings(tick, totals, lengths, rollout.terminated, rollout.info, info_sums)
        if self.agent.env.has_gaps:
            steps = jnp.cumsum(rollout.valid.sum(axis=1, keepdims=True), axis=0, dtype=jnp.int32)
            endings = endings._replace(step=jnp.broadcast_to(steps, done.shape))
        sums = sums._replace(total_reward=total, remainder=remainder, length=length, info=info)
        return sums, done, endings


def _sum_info(
    so_far: Any, entries: dict[str, Array], counts: Array, done: Bool[Array, "time observer"]
) -> tuple[Any, dict[str, Float[Array, "time observer"]]]:
    """What the unfinished episodes carry on, and each entry's sum within its episode so far."""

    def add(so_far: Any, step: tuple[Any, Array, Array]) -> tuple[Any, Any]:
        after = {name: add_entry(sums, step[0][name], step[1]) for name, sums in so_far.items()}
        totals = {name: sums[0] for name, sums in after.items()}
        return jax.tree.map(lambda each: jnp.where(step[2], 0, each), after), totals

    return scan_ticks(add, so_far, (entries, counts, done)) if entries else (None, {})

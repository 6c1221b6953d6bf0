"""`imitate.policy`: copying a rule, or another run's policy, before training begins.

This is DAgger (Ross et al., 2011). The teacher plays first, and then the copy takes more and more
of the steps, while the teacher says what it would have done. So the copy also learns the way back
from its own mistakes.
"""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Key

from jaxrl.config.loading import to_plain
from jaxrl.config.schema import Config
from jaxrl.config.secrets import reveal
from jaxrl.core.agent import Agent
from jaxrl.core.collect import Collector
from jaxrl.core.state import Hyperparameters, Observers, PolicyState
from jaxrl.core.team import Team, agent_of_run
from jaxrl.core.tuning import tuning_for
from jaxrl.drivers.host.collect import begins_episode, episode_seeds, with_cleared_memory
from jaxrl.envs.actions import as_drawn
from jaxrl.envs.protocol import HostEnvironment
from jaxrl.envs.spaces import View
from jaxrl.networks.distributions import Categorical, Gaussian, Product
from jaxrl.networks.products import full_precision
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch, DeviceAxis
from jaxrl.numerics.compiling import default_device
from jaxrl.numerics.packing import pack, unpack, unpacked
from jaxrl.numerics.streams import Purpose, Stream, to_uniform
from jaxrl.policy.policy import Trained
from jaxrl.policy.rules import checked_rule
from jaxrl.policy.transfer import Source
from jaxrl.runs import checkpoints
from jaxrl.runs.reader import holds_run
from jaxrl.support.components import import_object, is_function_name
from jaxrl.support.errors import InputError, describe_error
from jaxrl.support.resources import free_host_bytes

_KEY = "imitate.policy"
_TEACHERS_SHARES = (1, 0.5, 0.25, 0, 0)
"""Of the steps in each round."""
_GRADIENT_STEPS, _BATCH, _RATE = 1500, 256, 3e-3
_WINDOW = 32
"""The steps in a sequence, for a network with memory."""
_OTHER_CHOICES = 0.03
"""The share of discrete choices that are taught at random. A sure policy would never explore."""
_DEVIATION = 0.1
"""Of continuous actions, as a share of half their range. More would undo what was copied."""


class Seen(NamedTuple):
    """What the observers are about to act on."""

    view: View
    first: Bool[np.ndarray, " observer"]
    raw: Callable[[int], Any]
    """An observer's observation, as a rule gets it."""
    was_real: Bool[np.ndarray, " observer"]
    """False where the last tick only reset."""


Play = Generator[Seen, Any, None]
"""Is sent each tick's actions, as a policy draws them."""
Teacher = Callable[[Seen, Float[np.ndarray, "observer noise"]], Any]


def imitated(config: Config, agent: Agent) -> Source:
    student, name = _student(agent), to_plain(config)["imitate"]["policy"]
    teacher, observers = _teacher(config, agent)
    hyperparameters = agent.hyperparameters(config)
    if isinstance(agent.env, HostEnvironment):
        play = _play_on_host(agent, config.seed)
    else:
        play = student.play(hyperparameters, observers)
    with closing(play):
        policy, steps, misses = _copy(student, teacher, play, config, hyperparameters)
    params, error = unpack(policy.params), f"chose otherwise {misses:.1%} of the time"
    if agent.actions.deviations:
        error = f"was off by {misses:.1%} of the actions' range"
    notice = f"Copied {name} in {steps:,} steps. In the last fifth of them, the copy {error}."
    record = {"imitate": {"policy": name, "steps": steps, "error": round(misses, 5)}}
    return Source(params, policy.normalizers._replace(returns=None), None, {}, record, notice)


def _copy(
    student: "_Student", teacher: Teacher, play: Play, config: Config, hyper: Hyperparameters
) -> tuple[PolicyState, int, float]:
    """The policy, how many steps were played, and its mean error before it saw the last round."""
    agent, seen = student.agent, next(play)
    observers, rounds = len(seen.first), len(_TEACHERS_SHARES)
    ticks = max(-(-config.imitate.steps // (observers * rounds)), _WINDOW)
    if (size := 3 * rounds * ticks * trees.byte_count(seen.view)) > free_host_bytes():
        raise InputError(f"imitate.steps: they would need {size / 2**30:,.1f} GiB. Use fewer.")
    random = np.random.default_rng([config.seed, Purpose.IMITATION])
    policy, memory, steps = student.start(hyper), agent.initial_memory(observers), None
    for number, share in enumerate(_TEACHERS_SHARES):
        shape, misses = (ticks, observers, agent.actions.noise_size), []
        noises = student.noise(random.integers(2**32, size=shape, dtype=np.uint32))
        for tick, noise in enumerate(np.asarray(noises), number * ticks):
            label = teacher(seen, noise)
            inputs, memory, own, miss = student.act(policy, memory, *seen[:2], noise, label)
            follows = (random.random(observers) < share).reshape(-1, *[1] * (own.ndim - 1))
            first, seen = seen.first, play.send(np.where(follows, label, own))
            row = inputs.replace(action=label, first=first, valid=seen.was_real)
            steps = steps or jax.tree.map(partial(_blank_rows, rounds * ticks), row)
            jax.tree.map(lambda rows, x, tick=tick: rows.__setitem__(tick, x), steps, row)
            misses.append(np.asarray(miss)[seen.was_real])
        policy = student.fit(policy, steps, number * ticks, (number + 1) * ticks)
    assert steps is not None
    return policy, int(steps.valid.sum()), float(np.concatenate(misses).mean())


def _blank_rows(count: int, like: Any) -> np.ndarray:
    return np.zeros((count, *like.shape), like.dtype)


@lru_cache(1)
def _student(agent: Agent) -> "_Student":
    """The runs of a study share its compiled functions."""
    if isinstance(agent, Team):
        raise InputError(f"{_KEY}: jaxrl copies a policy only where there is one agent.")
    if agent.config.network.shared:
        raise InputError(
            f"{_KEY}: warming up the critic would change a policy that shares its layers. Set "
            "network.shared to false."
        )
    return _Student(agent)


class _Student:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.start, self.act, self.fit = (
            jax.jit(self._start),
            jax.jit(self._act),
            jax.jit(self._fit),
        )
        self.noise = jax.jit(lambda bits: agent.actions.noise(to_uniform(bits)))
        self._reset, self._step = jax.jit(self._first, static_argnums=1), jax.jit(self._next)

        def distribution(hyperparameters: Hyperparameters, view: View) -> Any:
            inputs = agent.inputs(view, agent.initial_memory(1))
            return agent.actor(self.start(hyperparameters), "greedy")(inputs, None).policy

        view = agent.task.spaces.view_shapes(1)
        found = jax.eval_shape(distribution, agent.own_hyperparameters, view)
        if agent.has_storage or not isinstance(found, Categorical | Gaussian | Product):
            raise InputError(
                f"{_KEY}: {agent.components.algorithm.short_name} acts by its Q-values, and would "
                "lose what was copied as soon as those change. Use ppo or reinforce."
            )

    def play(self, hyperparameters: Hyperparameters, count: int) -> Play:
        """In a JAX environment."""
        hyperparameters = jax.device_put(hyperparameters)
        observers, first = self._reset(hyperparameters, count), np.ones(count, bool)
        for tick in itertools.count(1):
            view = unpacked(jax.tree.map(np.array, observers.view))
            raw = partial(trees.take, view.observation)
            action = yield Seen(view, np.asarray(first), raw, np.ones(count, bool))
            observers, first = self._step(hyperparameters, np.uint32(tick), observers, action)

    def _collector(self, hyperparameters: Hyperparameters, count: int) -> Collector:
        variation, tuning = self.agent.env.variation, tuning_for(default_device().platform)
        stage = jnp.zeros(len(variation), jnp.int32) if variation.has_stages else None
        return Collector(self.agent, hyperparameters.env, jnp.arange(count), tuning, stage=stage)

    def _first(self, hyperparameters: Hyperparameters, count: int) -> Observers:
        stream = Stream(hyperparameters.seed, Purpose.IMITATION)
        return self._collector(hyperparameters, count).start(stream)

    def _next(self, hyper: Hyperparameters, tick: Array, observers: Observers, action: Any) -> Any:
        observers, steps = self._collector(hyper, len(action)).play_ticks(
            lambda inputs, _: Batch(action=action, memory=inputs.memory),
            observers,
            Stream(hyper.seed, Purpose.IMITATION, tick),
            ticks=1,
        )
        return observers, steps.terminated[0] | steps.truncated[0]

    @full_precision()
    def _start(self, hyperparameters: Hyperparameters) -> PolicyState:
        agent, params = self.agent, unpack(self.agent.initial_params(hyperparameters))
        if "log_std" in params and agent.config.network.initial_std is None:
            params["log_std"] += np.log(_DEVIATION, dtype="f4")
        policy = agent.untrained(pack(params), hyperparameters)
        return policy._replace(act_state=agent.new_learner(policy).act_state)

    def _act(
        self, policy: PolicyState, memory: Any, view: View, first: Any, noise: Any, label: Any
    ) -> tuple[Batch, Any, Any, Float[Array, " observer"]]:
        """Its inputs, its new memory, a sampled action, and how far its mode is from `label`."""
        agent = self.agent
        inputs = with_cleared_memory(agent, agent.inputs(view, memory), first)
        decision = agent.actor(policy, "sampled")(inputs, noise)
        gaps = jnp.abs(decision.policy.mode() - label).reshape(len(first), -1)
        if box := agent.actions.reals:
            miss = (gaps[:, -box.size :] / (2 * box.unit[None])).mean(axis=1)
        else:
            miss = gaps.any(axis=1).astype(jnp.float32)
        return inputs, decision.memory, decision.action, miss

    @full_precision()
    def _fit(self, policy: PolicyState, steps: Batch, new: Any, end: Any) -> PolicyState:
        """`steps` are [time, observer]. Rows up to `end` are filled, the latest from `new` on."""
        policy = policy._replace(normalizers=self._normalizers(policy, steps, new, end))
        window = _WINDOW if self.agent.recurrent else 1
        count, observers = max(_BATCH // window, 16), steps.valid.shape[1]
        optimizer = optax.adam(optax.cosine_decay_schedule(_RATE, _GRADIENT_STEPS))

        def descend(carried: Any, key: Key[Array, ""]) -> tuple[Any, None]:
            (params, state), keys = carried, jax.random.split(key, 3)
            starts = jax.random.randint(keys[0], (1, count), 0, end - window + 1)
            owners = jax.random.randint(keys[1], (1, count), 0, observers)
            batch = trees.take(steps, (starts + jnp.arange(window)[:, None], owners))
            batch = batch.replace(action=self._blurred(batch, keys[2]))
            gradient = jax.grad(self._loss)(params, policy, batch)
            change, state = optimizer.update(gradient, state)
            return (optax.apply_updates(params, change), state), None

        key = Stream(policy.hyperparameters.seed, Purpose.IMITATION, end).ordinary_key(0)
        first, keys = unpack(policy.params), jax.random.split(key, _GRADIENT_STEPS)
        (params, _), _ = jax.lax.scan(descend, (first, optimizer.init(first)), keys)
        return policy._replace(params=pack(params))

    def _normalizers(self, policy: PolicyState, steps: Batch, new: Any, end: Any) -> Any:
        if (so_far := policy.normalizers.observations) is None:
            return policy.normalizers
        rows = jnp.arange(len(steps.valid))[:, None]
        valid = steps.valid & (new <= rows) & (rows < end)
        moments = self.agent.features.including(so_far, steps.observation, valid, DeviceAxis())
        return policy.normalizers._replace(observations=moments)

    def _blurred(self, steps: Batch, key: Key[Array, ""]) -> Any:
        actions, (noise_key, swap_key) = self.agent.actions, jax.random.split(key)
        uniform = jax.random.uniform(noise_key, (*steps.valid.shape, actions.noise_size), "f4")
        swaps = jax.random.uniform(swap_key, uniform.shape, "f4") < _OTHER_CHOICES
        swaps &= (np.arange(actions.noise_size) < actions.noise_size - actions.deviations)[
            None, None
        ]
        others = actions.random(actions.noise(uniform), steps.mask)
        return jnp.where(swaps.reshape(others.shape), others, steps.action)

    def _loss(self, params: Any, policy: PolicyState, steps: Batch) -> Float[Array, ""]:
        if "log_std" in params:
            params = params | {"log_std": jax.lax.stop_gradient(params["log_std"])}
        act = self.agent.actor(policy._replace(params=pack(params)), "greedy")

        def surprise(memory: Any, tick: Batch) -> tuple[Any, Array]:
            inputs = Batch(**{x: getattr(tick, x) for x in ("observation", "mask", "dropout")})
            inputs = with_cleared_memory(self.agent, inputs.replace(memory=memory), tick.first)
            decision = act(inputs, None)
            return decision.memory, -jnp.where(tick.valid, decision.policy.log_prob(tick.action), 0)

        return jax.lax.scan(surprise, trees.take(steps.memory, 0), steps)[1].mean()


def _play_on_host(agent: Agent, seed: int) -> Play:
    env: Any = agent.env
    with closing(env.local_pool()) as pool:
        if env.variation.has_stages:
            pool.set_stage(0, [0] * len(env.variation))
        seeds = episode_seeds(seed, Purpose.IMITATION, 0, pool.observers)
        records = pool.start(0, seeds, restarts=True)
        first = real = np.ones(pool.observers, bool)
        while True:
            view = jax.tree.map(np.array, env.view(records["now"]))
            action = yield Seen(view, first, partial(pool.observation, 0), real)
            records = pool.step(0, jax.tree.leaves(agent.actions.for_env(action)))
            first, real = begins_episode(records), ~records["is_gap"]


def _teacher(config: Config, agent: Agent) -> tuple[Teacher, int]:
    """With how many observers play. A rule gets one, as it may remember its episode."""
    name = config.imitate.policy
    assert name is not None
    if is_function_name(name):
        return _rule_as_teacher(agent, name), 1
    if not holds_run(path := Path(reveal(name, _KEY)).expanduser()):
        raise InputError(
            f"{_KEY}: there is no run in {name!r}. Give a run's folder, or my_module:function."
        )
    try:
        other = agent_of_run(path, agent, _KEY)
        trained = Trained.from_checkpoint(other, checkpoints.load(path, "last"))
    except InputError as error:
        raise InputError(f"{_KEY}: {error}") from None
    memory = None

    @jax.jit
    def act(state: PolicyState, memory: Any, view: View, first: Any, noise: Any) -> Any:
        inputs = with_cleared_memory(other, other.inputs(view, memory), first)
        decision = other.actor(state, trained.selection)(inputs, noise)
        return decision.memory, decision.action

    def teach(seen: Seen, noise: Any) -> Any:
        nonlocal memory
        memory = other.initial_memory(len(noise)) if memory is None else memory
        memory, action = act(state, memory, seen.view, seen.first, noise)
        return np.asarray(action)

    state = jax.device_put(trained.state)
    return teach, config.num_observers


def _rule_as_teacher(agent: Agent, name: str) -> Teacher:
    actions, rule = agent.actions, checked_rule(agent, import_object(name, _KEY), _KEY)
    dtype = actions.drawn_shapes().dtype

    def label(seen: Seen, observer: int) -> Any:
        mask = trees.take(seen.view.mask, observer)
        try:
            action = rule(seen.raw(observer), mask)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{_KEY}: {name} failed with {describe_error(error)}.") from error
        return as_drawn(actions, action, None)

    return lambda seen, _: np.array([label(seen, x) for x in range(len(seen.first))], dtype)

"""Training as pure functions, for the user's own `jit`, `scan`, `vmap` and `shard_map`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, PyTree

from jaxrl.config.loading import ConfigSource, load_config
from jaxrl.config.raw import flatten
from jaxrl.core.agent import Agent, Stage
from jaxrl.core.idle_keys import check_reads, is_read, without_idle_keys
from jaxrl.core.state import Hyperparameters, State, to_float
from jaxrl.core.team import make_agent
from jaxrl.core.tracing_errors import explaining_user_errors
from jaxrl.core.update import Core, Recording, UpdateResult
from jaxrl.drivers.checks import check_trainable
from jaxrl.drivers.layout import Layout
from jaxrl.envs.info import sum_columns
from jaxrl.envs.protocol import JaxEnvironment
from jaxrl.numerics import trees
from jaxrl.numerics.compiling import default_device
from jaxrl.policy.policy import Trained, act, acting_for, checked_view
from jaxrl.policy.transfer import inherit_encoding
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, did_you_mean
from jaxrl.support.messages import say, warn
from jaxrl.training.resuming import find_source
from jaxrl.training.session import reading_warnings


class TrainerState(NamedTuple):
    state: State
    hyperparameters: Hyperparameters


def make(
    config: ConfigSource | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    env: Any = None,
    network: Any = None,
    algorithm: Any = None,
    optimizer: Any = None,
) -> "Trainer":
    """Return the functions that `fit` runs. They write nothing. The arguments are as for `fit`."""
    objects = UserObjects(env, network, algorithm, optimizer)
    loaded = inherit_encoding(load_config(config, overrides, objects), objects, None)
    agent = make_agent(loaded, objects)
    for line in reading_warnings(agent):
        warn(line)
    return Trainer(agent)


class Trainer:
    """Get one from `make`."""

    def __init__(self, agent: Agent) -> None:
        config = agent.config
        if not isinstance(agent.env, JaxEnvironment):
            raise InputError(
                f"env.id: {config.env.id} runs in Python, so training on it is not a pure "
                "function. Use jaxrl.fit, or a JAX environment."
            )
        layout = Layout([default_device()], 1, config.num_observers)
        notices = without_idle_keys(config, agent)[1]
        check_trainable(agent, layout)
        self._agent, self._source = agent, find_source(config, agent)
        tuning, recording = layout.tuning, Recording().for_agent(agent)
        self._core = Core(agent, tuning, recording=recording)
        self._compiled_init, self._compiled_step = jax.jit(self._init), jax.jit(self._step)
        self._compiled_act = jax.jit(self._act, static_argnums=0)
        with explaining_user_errors(agent.components, config):
            jax.eval_shape(
                self._compiled_step, jax.eval_shape(self._compiled_init, agent.own_hyperparameters)
            )
        self._first: Stage = "init" if self._source is None else "start"
        for line in notices + check_reads(config, agent, self._first):
            say(line)

    def init(self, seed: ArrayLike, overrides: Mapping[str, Any] | None = None) -> TrainerState:
        """The state of a new run. The seed, and overrides of real-valued keys, may be traced."""
        hyperparameters, changes = self._agent.own_hyperparameters, flatten(overrides or {})
        traced = {
            f"algorithm.{key}": (hyperparameters.algorithm, key)
            for key in hyperparameters.algorithm
        }
        traced |= {f"env.params.{key}": (hyperparameters.env, key) for key in hyperparameters.env}
        for key, value in (changes | {"seed": seed}).items():
            if key != "seed" and key not in traced:
                raise InputError(
                    f"{key} cannot be set here, as it is not a real-valued key of the config. "
                    f"Give it to jaxrl.make. {did_you_mean(key, traced)}"
                )
            if jnp.ndim(value) or jnp.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key):
                raise InputError(f"{key}: expected one number. For several, use jax.vmap.")
        known = {
            k: v
            for k, v in (changes | {"seed": seed}).items()
            if not isinstance(v, jax.core.Tracer)
        }
        load_config(self._agent.config, known)  # Checks their ranges.
        for key in changes.keys() & traced.keys():
            if key.startswith("algorithm.") and not is_read(self._agent, key, self._first):
                raise InputError(f"{key} has no effect, as the algorithm does not read it.")
        if "seed" in changes or jnp.issubdtype(getattr(seed, "dtype", int), jnp.floating):
            raise InputError("seed: give it as the first argument, as a whole number.")
        for key, value in changes.items():
            block, name = traced[key]
            block[name] = jnp.asarray(value, jnp.float32)
        return _unchecked(
            self._compiled_init, hyperparameters._replace(seed=jnp.asarray(seed, jnp.uint32))
        )

    def step(self, state: TrainerState) -> tuple[TrainerState, dict[str, Array]]:
        """One update, whatever the budget and the stop rule say."""
        return _unchecked(self._compiled_step, state)

    def act(
        self,
        state: TrainerState,
        observations: Any,
        *,
        mask: Any = None,
        memory: Any = None,
        agent: Any = None,
    ) -> Any:
        """Greedy actions for raw observations. With `memory`, it returns `(memory, actions)`.

        Of several agents, it acts for the one that `agent` names.
        """
        policy = state.state.for_acting(state.hyperparameters)
        own = Trained(self._agent, policy, 0, "greedy").of_agent(agent)
        if own.agent.recurrent and memory is None:
            raise InputError(
                "This policy has memory. Start from memory = trainer.initial_memory(n), and call "
                "memory, actions = trainer.act(state, observations, memory=memory)."
            )
        view, is_batch = checked_view(own.agent, observations, mask)
        after, actions = _unchecked(
            partial(self._compiled_act, own.agent),
            (own.state, {} if memory is None else memory, view),
        )
        actions = actions if is_batch else trees.take(actions, 0)
        return actions if memory is None else (after, actions)

    def initial_memory(self, n: int = 1, *, agent: Any = None) -> PyTree[Array]:
        """The memory of `n` observers at the start of an episode."""
        return acting_for(self._agent, agent).initial_memory(n)

    def params(self, state: TrainerState) -> dict[str, Any]:
        """The networks' parameters, as the optimiser sees them."""
        return state.state.learner.params

    def _init(self, hyperparameters: Hyperparameters) -> TrainerState:
        state = self._core.init(hyperparameters)
        if self._source is not None:
            state = self._source.applied(self._agent, state, hyperparameters)
        return TrainerState(state, hyperparameters)

    def _step(self, before: TrainerState) -> tuple[TrainerState, dict[str, Array]]:
        state, result = self._core.update(*before)
        axes = {"step": to_float(state.progress.steps), "update": state.progress.updates}
        metrics = {f"train/{name}": value for name, value in result.metrics.items()}
        if (stage := result.extras.stage) is not None:
            metrics |= self._agent.env.variation.metrics(stage)
        metrics |= _episode_metrics(result, self._agent.logged_info.last)
        return before._replace(state=state), axes | metrics

    def _act(self, agent: Agent, arguments: Any) -> Any:
        policy, memory, view = arguments
        return act(agent, policy, memory, view, None)


def _episode_metrics(result: UpdateResult, info: tuple[str, ...]) -> dict[str, Array]:
    ended, endings = result.ended, result.endings
    count, returns = ended.sum(dtype=jnp.int32), endings.total_reward
    means = {"return": returns, "length": endings.length}
    means |= {f"info/{name}": endings.info[name] for name in info}
    means |= sum_columns(endings.info_sums)
    metrics = {f"{name}_mean": jnp.mean(x, where=ended, dtype="f4") for name, x in means.items()}
    metrics |= {
        "return_std": returns.std(where=ended),
        "return_min": returns.min(where=ended, initial=jnp.inf),
        "return_max": returns.max(where=ended, initial=-jnp.inf),
    }
    found = {f"episode/{name}": jnp.where(count > 0, x, jnp.nan) for name, x in metrics.items()}
    return found | {"episode/count": count, "episode/blow_ups": result.extras.blow_ups}


def _unchecked(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call `function`. Inside a `shard_map`, all its results vary as any of its arguments does.

    `shard_map` refuses a loop that starts from a constant and then varies between devices, as
    ours and most environments' do. An inner one over no axis turns that check off.
    """
    axes = {axis for leaf in jax.tree.leaves(argument) for axis in jax.typeof(leaf).mat.varying}
    if not axes:
        return function(argument)

    @partial(jax.shard_map, in_specs=P(), out_specs=P(), axis_names=frozenset(), check_vma=False)
    def inner(argument: Any) -> Any:
        # The arguments are still marked as varying, and results of arithmetic on them are not.
        return function(jax.tree.map(lambda leaf: jnp.where(True, leaf, leaf), argument))

    def varying(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, tuple(axes - jax.typeof(leaf).mat.varying), to="varying")

    return jax.tree.map(varying, inner(argument))

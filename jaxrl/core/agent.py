"""A task and an algorithm, fitted together from a config."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, PyTree, UInt32

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.features import Features, features_for
from jaxrl.algorithms.parts.learner import Learner
from jaxrl.config.algorithms import AlgorithmConfig
from jaxrl.config.schema import Config, Convention, EncodingConfig
from jaxrl.config.secrets import reveal_section
from jaxrl.core.state import Hyperparameters, PolicyState, to_float, to_words
from jaxrl.core.tracing_errors import explaining_user_errors
from jaxrl.envs.actions import Actions
from jaxrl.envs.groups import entry_name
from jaxrl.envs.protocol import Environment
from jaxrl.envs.spaces import View
from jaxrl.envs.task import Task
from jaxrl.networks.contract import check_contract
from jaxrl.networks.normalizers import Moments, Normalizers
from jaxrl.networks.products import full_precision
from jaxrl.networks.torsos import SWITCHES, Torso
from jaxrl.numerics import jaxprs
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.packing import Packed, pack, unpack
from jaxrl.numerics.streams import Purpose, Stream, call_with_key
from jaxrl.support.components import Component, Components, UserObjects
from jaxrl.support.errors import InputError

Selection = Literal["sampled", "greedy", "random"]
"""How an action is chosen."""
Actor = Callable[[Batch, Float[Array, "observer noise"] | None], Batch]
"""From inputs and noise to what `Algorithm.act` returns, with the `action` that was chosen."""
Stage = Literal["init", "start", "update"]
"""While the parameters are drawn, while a learner is made, or at any point of training."""

_CLASSES = {name.lower(): name for name in ("Reinforce", "PPO", "PQN", "DQN", "SAC", "TD3")}


class Agent:
    """Its config is read only for what shapes the programs. The rest is in `Hyperparameters`."""

    index = 0
    """Among a team's policies, each of which draws random numbers of its own."""
    opponent_name: str | None = None
    """In a turn-based game, what `evaluation.opponent` has come to."""

    @full_precision()
    def __init__(self, config: Config, objects: UserObjects, task: Task) -> None:
        if jax.config.values["jax_disable_jit"]:
            raise InputError(
                "JAX_DISABLE_JIT is set, and jaxrl trains only in compiled programs. Unset it, and "
                "use jax.debug.print to look inside them."
            )
        self.components, self.task = Components.of(config, objects), task
        self.config = config = self.task.with_defaults(config)
        self.logged_info = self.task.logged_info(config.logging)
        self._class = _find_algorithm(self.components.algorithm)
        self._keys = reveal_section(config.algorithm, "algorithm")
        self.reads = KeyReads(type(self._keys))
        self.used: set[str] = set()
        """The `network` keys that shape the algorithm's networks, of those that need not."""
        self._fit()
        self.encoding = self._encoding()

    def _fit(self) -> None:
        """Trace the algorithm's networks on the task."""
        config = self.config
        self._torsos: dict[Hashable, Torso] = {}
        self.initial_params = jax.jit(self._initial_params)  # Traced once, for shapes and to start.
        with explaining_user_errors(self.components, config):
            algorithm = self.untraced_algorithm()
            self.initial_memory, self.noise_color = algorithm.initial_memory, algorithm.noise_color
            self.recurrent = bool(jax.tree.leaves(jax.eval_shape(lambda: self.initial_memory(1))))
            self.param_shapes = jax.eval_shape(self.initial_params, self.own_hyperparameters)
        self.requested_info = algorithm._context.requested_info
        self.has_storage = bool(algorithm._context.buffers)
        if self.has_storage and self.recurrent:
            raise InputError(
                f"network.kind: {config.network.kind} has memory, and a replay buffer gives single "
                "steps. Use ppo or pqn, or a network without memory on stacked observations."
            )
        is_valued = any("value" in head for head in algorithm._context.heads)
        is_users = self.components.algorithm.is_users or self.components.env.is_users
        self.reads_next = is_valued or is_users or not self.plays_whole_episodes
        """If not, where each step led is never stored, which saves a few percent of each tick."""
        self.has_dropout = any(torso.has_dropout for torso in self._torsos.values())
        self.parameter_count = sum(array.size for array in jax.tree.leaves(self.param_shapes))
        if self.task.groups.unread and self.components.algorithm.is_users:
            with explaining_user_errors(self.components, config):
                self._refuse_peeking()

    @property
    def env(self) -> Environment:
        return self.task.env

    @property
    def actions(self) -> Actions:
        return self.task.spaces.actions

    @cached_property
    def features(self) -> Features:
        return features_for(self.task, self.config)

    @property
    def is_contest(self) -> bool:
        """It is scored against a fixed opponent, as the return of self-play says nothing."""
        return self.opponent_name not in (None, "self")

    @property
    def noise_size(self) -> int:
        return self.actions.noise_size

    def completed_noise(
        self, noise: Float[Array, "time observer noise"], observers: Integer[Array, " observer"]
    ) -> Float[Array, "time observer more"]:
        """All that its actor takes, from the actions' own noise."""
        return noise

    @property
    def evaluated(self) -> "Agent":
        """This agent as evaluation plays it."""
        return self

    def judged(self, scores: Any) -> Any:
        """An evaluation's scores, on the host, with the returns that count as its own."""
        return scores

    @cached_property
    def scenarios(self) -> dict[str, "Agent"]:
        """This agent in each of `evaluation.scenarios`."""
        agents = {}
        if self.config.evaluation.episodes:
            for name, task in self.task.scenarios(
                self.config, self.components.env.passed, self.logged_info
            ):
                agents[name] = agent = copy.copy(self.evaluated)
                agent.task, agent.scenarios = task, {}
        return agents

    def in_scenario(self, name: str, policy: PolicyState) -> PolicyState:
        """A member keeps its own values of the params that the scenario does not change."""
        own, changed = policy.hyperparameters, self.config.evaluation.scenarios[name]
        env = {
            key: np.float32(value) if key in changed else own.env.get(key, np.float32(value))
            for key, value in self.scenarios[name].env.traced_params.items()
        }
        return policy._replace(hyperparameters=own._replace(env=env))

    @property
    def plays_whole_episodes(self) -> bool:
        return self.config.algorithm.rollout_steps is None

    @property
    def ticks(self) -> int:
        """The rows of a rollout."""
        ticks = self.config.algorithm.rollout_steps or self.env.limit
        assert ticks is not None
        return ticks

    @property
    def own_hyperparameters(self) -> Hyperparameters:
        return self.hyperparameters(self.config)

    def hyperparameters(self, config: Config) -> Hyperparameters:
        """The traced values of a config that shares this agent's structure."""
        target = np.inf if config.stop_at_return is None else config.stop_at_return
        params = {**self.env.traced_params, **config.env.params, **self.env.variation.nominal}
        values: Any = (
            np.array(config.seed, np.uint32),
            to_words([config.total_steps])[0],
            np.array(target, np.float32),
            {key: np.array(value, np.float32) for key, value in config.algorithm.traced().items()},
            {key: np.array(params[key], np.float32) for key in self.env.traced_params},
        )
        return Hyperparameters(*values)

    def initial_normalizers(self) -> Normalizers:
        wanted = self.config.normalize
        return Normalizers(
            self.features.initial_moments() if wanted.observations else None,
            Moments.initial(()) if wanted.rewards else None,
        )

    def untrained(self, params: Any, hyperparameters: Hyperparameters) -> PolicyState:
        return PolicyState(params, self.initial_normalizers(), to_words([0])[0], hyperparameters)

    def new_learner(self, policy: PolicyState, **context: Any) -> Learner:
        """With the policy's parameters, and empty storage."""
        key = Stream(policy.hyperparameters.seed, Purpose.START).ordinary_key(self.index)
        return self.algorithm(policy, "start", **context)._new_learner(policy.params, key)

    def first_act_state(self, policy: PolicyState, keys: Mapping[str, Any]) -> Any:
        """What `start` would give, if the `algorithm` block had these keys."""
        other, traced = copy.copy(self), policy.hyperparameters.algorithm
        other._keys = self._keys.model_copy(update=keys)
        traced = traced | {key: np.float32(keys[key]) for key in traced.keys() & keys.keys()}
        hyperparameters = policy.hyperparameters._replace(algorithm=traced)
        return other.new_learner(policy._replace(hyperparameters=hyperparameters)).act_state

    @cached_property
    def act_state_shapes(self) -> Any:
        def first(params: Packed, hyperparameters: Hyperparameters) -> Any:
            # Acting needs no optimiser, so the user's own is not imported.
            policy, adam = self.untrained(params, hyperparameters), Component("optimizer", "adam")
            return self.new_learner(policy, optimizer=adam).act_state

        if not self.components.algorithm.is_users:
            return None
        return jax.eval_shape(first, self.param_shapes, self.own_hyperparameters)

    def untraced_algorithm(self, **context: Any) -> Algorithm:
        """Making one runs its checks."""
        return self._class(self._keys, self._context(**context))

    def algorithm(self, policy: PolicyState, stage: Stage = "update", **context: Any) -> Algorithm:
        """The algorithm at this point of training. Its real-valued keys are traced."""
        config = self.reads.watched(self._keys.model_copy(update=self.traced_keys(policy)), stage)
        context |= {"steps": to_float(policy.steps), "progress": _progress(policy)}
        context |= {"normalizers": policy.normalizers, "act_state": policy.act_state}
        return self._class(config, self._context(**context))

    def traced_keys(self, policy: PolicyState) -> dict[str, Float[Array, ""]]:
        """The real-valued keys of the `algorithm` block, as far as they have been annealed."""
        keys = policy.hyperparameters.algorithm
        return {key: value for key, value in keys.items() if "." not in key} | {
            key: keys[key] + _progress(policy) * (keys[f"anneal.{key}"] - keys[key])
            for key in self.config.algorithm.anneal
        }

    def carried(self, view: View, barrier: bool = False) -> View:
        return view._replace(observation=self.features.carried(view.observation, barrier))

    def inputs(
        self, view: View, memory: PyTree[Array], dropout: UInt32[Array, "*batch 1"] | None = None
    ) -> Batch:
        seen, mask = self.features.carried(view.observation), self.actions.flat_mask(view.mask)
        return Batch(observation=seen, mask=mask, memory=memory, dropout=dropout)

    def actor(self, policy: PolicyState, selection: Selection | Bool[Array, ""]) -> Actor:
        """Training, evaluation, workers, `run.policy` and ONNX all act through this.

        A traced `selection` is true for sampled actions, and false for greedy ones.
        """
        algorithm, params = self.algorithm(policy), unpack(policy.params)

        @full_precision()
        def act(inputs: Batch, noise: Any) -> Batch:
            decision = algorithm.act(params, inputs)
            if not (
                isinstance(decision, Batch) and hasattr(getattr(decision, "policy", 0), "mode")
            ):
                raise InputError(
                    f"{self._class.__name__}.act must return a jaxrl.Batch whose `policy` is a "
                    "distribution, such as one from self.actions.distribution."
                )
            if not isinstance(selection, str):
                action = jnp.where(selection, decision.policy.sample(noise), decision.policy.mode())
            elif selection == "greedy":
                action = decision.policy.mode()
            elif selection == "random":
                action = self.actions.random(noise, inputs.mask)
            else:
                action = decision.policy.sample(noise)
            return decision.replace(action=action, memory=getattr(decision, "memory", {}))

        return act

    def _meanings(self) -> dict[str, Any]:
        has_critic = "network.critic_inputs" in self.used
        return self.task.meanings(has_critic, self.components.network.is_users)

    def _encoding(self) -> EncodingConfig:
        return self.task.encoding(self.config.encoding, self._meanings())

    def _context(self, **changes: Any) -> Context:
        optimizer = self.components.optimizer
        return replace(
            Context(self.config, self.task, self._torso, self.used, optimizer), **changes
        )

    def _initial_params(self, hyperparameters: Hyperparameters) -> Packed:
        key = Stream(hyperparameters.seed, Purpose.PARAMETERS).key(self.index)
        algorithm = self.algorithm(self.untrained(None, hyperparameters), "init")
        return pack(call_with_key(algorithm.init, key))

    def _refuse_peeking(self) -> None:
        """A user's `act` gets raw observations, so only its program shows what it reads."""
        view, groups = self.task.spaces.view_shapes(1), self.task.groups
        leaves, structure = jax.tree.flatten(view.observation)
        shapes = dict(zip(groups.every, leaves, strict=True))

        def actions(unread: Any, read: Any, mask: Any, params: Any, act_state: Any) -> Any:
            seen = jax.tree.unflatten(structure, map((read | unread).get, shapes))
            policy = self.untrained(params, self.own_hyperparameters)._replace(act_state=act_state)
            act, memory = self.actor(policy, "sampled"), self.initial_memory(1)
            for _ in range(3):  # An entry may reach the action by way of memory.
                noise = jnp.zeros((1, self.actions.noise_size))
                decision = act(self.inputs(View(seen, mask), memory), noise)
                memory = decision.memory
            return decision.action

        parts = [{x: shapes[x] for x in names} for names in (groups.unread, groups.policy)]
        if jaxprs.depends(actions, *parts, view.mask, self.param_shapes, self.act_state_shapes):
            raise InputError(
                f"network.policy_inputs: {self._class.__name__}.act reads "
                f"{' or '.join(map(entry_name, groups.unread))}, which the policy is not given. "
                "If it should be, name every entry that the policy reads."
            )

    def _torso(
        self, layer_norm: bool, takes_action: bool, names: tuple[str, ...], hidden: tuple[int, ...]
    ) -> Torso:
        """Each is made once, as that traces it. `names` are those of the arrays that it reads."""
        if (key := (layer_norm, takes_action, names, hidden)) not in self._torsos:
            config, encoding, spaces = self.config.network, self.config.encoding, self.task.spaces
            layer_norm = layer_norm if config.layer_norm is None else config.layer_norm
            config = config.model_copy(update={"layer_norm": layer_norm, "hidden": hidden})
            row = self.features.row(names)
            row = jax.eval_shape(self.task.groups.for_torso, row) if self.task.groups.own else row
            if takes_action:
                row = row, jax.ShapeDtypeStruct((1, self.actions.size), np.float32)
                self.used.add("network.hidden")
            switches = (
                {"train": True} if Convention.TRAIN_SWITCH in encoding.conventions else SWITCHES
            )
            component = self.components.network
            torso = Torso(config, component, row, takes_action, spaces.height_axes, switches)
            if encoding.is_new and component.is_users:
                check_contract(torso)
            self._torsos[key] = torso
        return self._torsos[key]


class KeyReads:
    """Notes which of its keys an algorithm reads, and when."""

    def __init__(self, section: type[AlgorithmConfig]) -> None:
        self.noted: set[tuple[Stage, str]] = set()
        """It is complete once an update has been traced."""
        self._section = section
        self._watching: dict[Stage, type] = {}

    def watched(self, config: AlgorithmConfig, stage: Stage) -> AlgorithmConfig:
        """`config` itself, which from now on notes each read."""
        if stage not in self._watching:
            self._watching[stage] = self._subclass(stage)
        object.__setattr__(config, "__class__", self._watching[stage])
        return config

    def stages_of(self, key: str) -> set[Stage]:
        return {stage for stage, name in self.noted if name == key}

    def _subclass(self, stage: Stage) -> type:
        keys, noted = frozenset(self._section.model_fields), self.noted

        def note(config: Any, name: str) -> Any:
            if name in keys:
                noted.add((stage, name))
            elif name == "__dict__":  # As by `dict(config)`, a copy or a dump.
                noted.update((stage, key) for key in keys)
            return object.__getattribute__(config, name)

        members = {"__getattribute__": note, "__module__": self._section.__module__}
        return type(self._section.__name__, (self._section,), members)


def _find_algorithm(component: Component) -> type[Algorithm]:
    if component.is_users:
        return component.object
    return getattr(import_module(f"jaxrl.algorithms.{component.name}"), _CLASSES[component.name])


def _progress(policy: PolicyState) -> Float[Array, ""]:
    return jnp.minimum(to_float(policy.steps) / to_float(policy.hyperparameters.total_steps), 1)

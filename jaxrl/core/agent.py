"""An environment and an algorithm, fitted together from a config."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, UInt32

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.learner import Packed, pack, unpack
from jaxrl.algorithms.registry import find_algorithm
from jaxrl.batch import Batch
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config, EncodingConfig
from jaxrl.config.secrets import reveal, reveal_section
from jaxrl.core.blame import blaming_the_user
from jaxrl.core.state import Hyperparameters, PolicyState, to_float, to_words
from jaxrl.envs.registry import make_env
from jaxrl.envs.spaces import Percept
from jaxrl.errors import InputError
from jaxrl.imports import Given
from jaxrl.networks.normalizers import Moments, Normalizers
from jaxrl.networks.torsos import Torso
from jaxrl.precision import full_precision
from jaxrl.streams import Purpose, Stream

Selection = Literal["sampled", "greedy", "random"]
"""How an action is chosen."""

Actor = Callable[[Batch, Float[Array, "observer noise"] | None], Batch]
"""From inputs and noise to what `Algorithm.act` returns, with the `action` that was chosen."""


class Agent:
    """Its config is read only for what shapes the programs. The rest is in `Hyperparameters`."""

    @full_precision()
    def __init__(self, config: Config, given: Given) -> None:
        if jax.config.values["jax_disable_jit"]:
            raise InputError(
                "JAX_DISABLE_JIT is set, and jaxrl trains only in compiled programs. Unset it, and "
                "use jax.debug.print to look inside them."
            )
        self.config, self._given = config, given
        self.env = make_env(config.env, given.env, config.encoding, config.network.initial_std)
        self.actions = self.env.spaces.actions
        self._class = find_algorithm(config.algorithm.name, given.algorithm)
        self._keys = reveal_section(config.algorithm, "algorithm")
        self._torsos: dict[tuple[bool, bool], Torso] = {}
        self._context = Context(config, self.env.spaces, self._torso, given.optimizer)
        self.initial_params = jax.jit(self._initial_params)  # Traced once, for shapes and to start.
        with blaming_the_user(config):
            algorithm = self.untraced_algorithm()
            self.initial_memory, self.noise_color = algorithm.initial_memory, algorithm.noise_color
            self.recurrent = bool(jax.tree.leaves(jax.eval_shape(lambda: self.initial_memory(1))))
            self.param_shapes = jax.eval_shape(self.initial_params, self.own_hyperparameters)
        self.has_buffer = algorithm._buffer is not None
        if self.has_buffer and self.recurrent:
            raise InputError(
                f"network.kind: {config.network.kind} has memory, and a replay buffer gives single "
                "steps. Use ppo or pqn, or a network without memory on stacked observations."
            )
        self.has_dropout = any(torso.has_dropout for torso in self._torsos.values())
        self.parameter_count = sum(array.size for array in jax.tree.leaves(self.param_shapes))

    @property
    def encoding(self) -> EncodingConfig:
        """As a run stores it."""
        return self.config.encoding if self.config.encoding.version == 1 else self.env.encoding

    @cached_property
    def scenarios(self) -> dict[str, "Agent"]:
        """For each of `evaluation.scenarios`, an agent that takes this one's parameters."""
        evaluation, agents = self.config.evaluation, {}
        alone = evaluation.model_copy(update={"scenarios": {}, "best_by": None})
        for name, changes in evaluation.scenarios.items() if evaluation.episodes else ():
            reveal(changes, f"evaluation.scenarios.{name}")  # So that an error names this key.
            try:
                env = load_config({"env": self.config.env}, {"env.params": changes}).env
                update = {"env": env, "encoding": self.encoding, "evaluation": alone}
                agents[name] = agent = Agent(self.config.model_copy(update=update), self._given)
                agent.env.check_info(self.config.logging.info)
                if agent._interface() != self._interface():
                    raise InputError("it changes the shapes of the observations or the actions.")
            except InputError as error:
                raise InputError(f"evaluation.scenarios.{name}: {error}") from error.__cause__
        return agents

    def in_scenario(self, name: str, now: PolicyState) -> PolicyState:
        """A member keeps its own values of the params that the scenario does not change."""
        numbers, changed = now.hyperparameters, self.config.evaluation.scenarios[name]
        env = {
            key: value if key in changed else numbers.env.get(key, value)
            for key, value in self.scenarios[name].own_hyperparameters.env.items()
        }
        return now._replace(hyperparameters=numbers._replace(env=env))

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
    def time_limit_is_terminal(self) -> bool:
        chosen = self.config.env.time_limit_is_terminal
        return self.env.horizon_is_task if chosen is None else chosen

    @property
    def evaluation_selection(self) -> Selection:
        return "greedy" if self.config.evaluation.greedy else "sampled"

    @property
    def own_hyperparameters(self) -> Hyperparameters:
        return self.hyperparameters(self.config)

    def hyperparameters(self, config: Config) -> Hyperparameters:
        """The traced values of a config that shares this agent's structure."""
        target = np.inf if config.stop_at_return is None else config.stop_at_return
        numbers: Any = (
            np.array(config.seed, np.uint32),
            to_words([config.total_steps])[0],
            np.array(target, np.float32),
            {key: np.array(value, np.float32) for key, value in config.algorithm.traced().items()},
            {key: np.array(config.env.params[key], np.float32) for key in self.env.numbers},
        )
        return Hyperparameters(*numbers)

    def initial_normalizers(self) -> Normalizers:
        wanted, fields = self.config.normalize, self.env.spaces.observation
        return Normalizers(
            jax.tree.map(lambda field: Moments.initial(field.encoded_shape), fields)
            if wanted.observations
            else None,
            Moments.initial(()) if wanted.rewards else None,
        )

    def untraced_algorithm(self, **context: Any) -> Algorithm:
        """Making one runs its checks."""
        return self._class(self._keys, replace(self._context, **context))

    def algorithm(self, now: PolicyState, **context: Any) -> Algorithm:
        """The algorithm at this point of training. Its real-valued keys are traced."""
        numbers = now.hyperparameters
        steps = to_float(now.steps)
        progress = jnp.minimum(steps / to_float(numbers.total_steps), 1)
        keys = {key: value for key, value in numbers.algorithm.items() if "." not in key}
        for key in self.config.algorithm.anneal:
            keys[key] += progress * (numbers.algorithm[f"anneal.{key}"] - keys[key])
        config = self._keys.model_copy(update=keys)
        context |= {"normalizers": now.normalizers, "steps": steps, "progress": progress}
        return self._class(config, replace(self._context, **context))

    def inputs(
        self,
        percept: Percept,
        memory: PyTree[Array],
        dropout: UInt32[Array, "*batch 1"] | None = None,
    ) -> Batch:
        mask = self.actions.flat_mask(percept.mask)
        return Batch(observation=percept.observation, mask=mask, memory=memory, dropout=dropout)

    def actor(self, now: PolicyState, selection: Selection) -> Actor:
        """Training, evaluation, workers, `run.policy` and ONNX all act through this."""
        algorithm, params = self.algorithm(now), unpack(now.params)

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
            if selection == "greedy":
                action = decision.policy.mode()
            elif selection == "random":
                action = self.actions.random(noise, inputs.mask)
            else:
                action = decision.policy.sample(noise)
            return decision.replace(action=action, memory=getattr(decision, "memory", {}))

        return act

    def _interface(self) -> Any:
        fields = self.env.spaces.fields.items()
        return [(name, f.shape, f.categories) for name, f in fields], self.actions.size

    def _initial_params(self, numbers: Hyperparameters) -> Packed:
        now = PolicyState(None, self.initial_normalizers(), to_words([0])[0], numbers)
        return pack(self.algorithm(now).init(Stream(numbers.seed, Purpose.PARAMETERS).key()))

    def _torso(self, layer_norm: bool, takes_action: bool) -> Torso:
        """Each is made once, as that traces it."""
        if (layer_norm, takes_action) not in self._torsos:
            config = self.config.network
            if config.layer_norm is None:
                config = config.model_copy(update={"layer_norm": layer_norm})
            row = jax.tree.map(
                lambda field: jax.ShapeDtypeStruct((1, *field.encoded_shape), np.float32),
                self.env.spaces.observation,
            )
            if takes_action:
                row = row, jax.ShapeDtypeStruct((1, self.actions.size), np.float32)
            axes = self.env.spaces.height_axes
            torso = Torso(config, self._given.network, row, takes_action, axes)
            self._torsos[layer_norm, takes_action] = torso
        return self._torsos[layer_norm, takes_action]

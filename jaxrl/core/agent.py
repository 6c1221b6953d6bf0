"""An environment and an algorithm, fitted together from a config."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from jaxrl.algorithms.base import Algorithm
from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.learner import Packed, pack, unpack
from jaxrl.algorithms.registry import find_algorithm
from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config, Convention
from jaxrl.config.secrets import reveal, reveal_section
from jaxrl.core.blame import blaming_the_user
from jaxrl.core.meaning import with_meaning
from jaxrl.core.reads import Reads, Stage
from jaxrl.core.state import Hyperparameters, PolicyState, to_float, to_words
from jaxrl.envs.inputs import choose_inputs, entry_name
from jaxrl.envs.protocol import HostEnvironment, overruled_limit
from jaxrl.envs.registry import make_env
from jaxrl.envs.spaces import View
from jaxrl.networks.contract import check_contract
from jaxrl.networks.normalizers import Moments, Normalizers
from jaxrl.networks.products import full_precision
from jaxrl.networks.torsos import SWITCHES, Torso
from jaxrl.numerics import jaxprs
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.streams import Purpose, Stream, call_with_key
from jaxrl.support.components import Components, UserObjects
from jaxrl.support.errors import InputError

Selection = Literal["sampled", "greedy", "random"]
"""How an action is chosen."""

Actor = Callable[[Batch, Float[Array, "observer noise"] | None], Batch]
"""From inputs and noise to what `Algorithm.act` returns, with the `action` that was chosen."""


class Agent:
    """Its config is read only for what shapes the programs. The rest is in `Hyperparameters`."""

    @full_precision()
    def __init__(self, config: Config, given: UserObjects) -> None:
        if jax.config.values["jax_disable_jit"]:
            raise InputError(
                "JAX_DISABLE_JIT is set, and jaxrl trains only in compiled programs. Unset it, and "
                "use jax.debug.print to look inside them."
            )
        self.config, self._given = config, given
        self.components = Components.of(config, given)
        self.env = make_env(config.env, given.env, config.encoding)
        self.actions = self.env.spaces.actions
        self._class = find_algorithm(self.components.algorithm)
        self._keys = reveal_section(config.algorithm, "algorithm")
        self.reads = Reads(type(self._keys))
        self.sees = choose_inputs(self.env.spaces, config.network, self.env.encoding.privileged)
        self.used: set[str] = set()
        """The `network` keys that shape the algorithm's networks, of those that need not."""
        self._torsos: dict[Hashable, Torso] = {}
        self._context = Context(
            config, self.env.spaces, self.sees, self._torso, self.used, self.components.optimizer
        )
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
        self.encoding = with_meaning(
            self.env.encoding,
            config.encoding,
            self.env.spaces,
            self.sees,
            has_critic="network.critic_inputs" in self.used,
            any_shape=self.components.network.is_users,
        )
        """As a run stores it."""
        if self.sees.unread and self.components.algorithm.is_users:
            with blaming_the_user(config):
                self._refuse_peeking()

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
                if isinstance(self.env, HostEnvironment) and isinstance(agent.env, HostEnvironment):
                    agent.env.probe = self.env.probe  # Its code is the same.
                agent.env.check_info(self.config.logging.info)
                if agent._interface() != self._interface():
                    raise InputError("it changes the shapes of the observations or the actions.")
                if not self.config.is_trained(f"evaluation.scenarios.{name}") and (
                    key := overruled_limit(changes, env.time_limit)
                ):
                    raise InputError(f"its {key} has no effect, as env.time_limit is shorter.")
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

    def algorithm(self, now: PolicyState, stage: Stage = "update", **context: Any) -> Algorithm:
        """The algorithm at this point of training. Its real-valued keys are traced."""
        keys = {key: x for key, x in now.hyperparameters.algorithm.items() if "." not in key}
        config = self.reads.watched(self._keys.model_copy(update=keys | self.annealed(now)), stage)
        context |= {"steps": to_float(now.steps), "progress": _progress(now)}
        return self._class(config, replace(self._context, normalizers=now.normalizers, **context))

    def annealed(self, now: PolicyState) -> dict[str, Float[Array, ""]]:
        numbers = now.hyperparameters.algorithm
        return {
            key: numbers[key] + _progress(now) * (numbers[f"anneal.{key}"] - numbers[key])
            for key in self.config.algorithm.anneal
        }

    def inputs(
        self,
        view: View,
        memory: PyTree[Array],
        dropout: UInt32[Array, "*batch 1"] | None = None,
    ) -> Batch:
        mask = self.actions.flat_mask(view.mask)
        return Batch(observation=view.observation, mask=mask, memory=memory, dropout=dropout)

    def actor(self, now: PolicyState, selection: Selection | Bool[Array, ""]) -> Actor:
        """Training, evaluation, workers, `run.policy` and ONNX all act through this.

        A traced `selection` is true for sampled actions, and false for greedy ones.
        """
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

    def _interface(self) -> Any:
        fields = self.env.spaces.fields.items()
        return [(name, f.shape, f.categories) for name, f in fields], self.actions.size

    def _initial_params(self, numbers: Hyperparameters) -> Packed:
        now = PolicyState(None, self.initial_normalizers(), to_words([0])[0], numbers)
        key = Stream(numbers.seed, Purpose.PARAMETERS).key()
        return pack(call_with_key(self.algorithm(now, "init").init, key))

    def _refuse_peeking(self) -> None:
        """A user's `act` gets raw observations, so only its program shows what it reads."""
        observation, mask = self.env.spaces.view_shapes(1)
        leaves, structure = jax.tree.flatten(observation)
        shapes = dict(zip(self.sees.every, leaves, strict=True))

        def actions(unread: Any, read: Any, mask: Any, params: Any, normalizers: Any) -> Any:
            seen = jax.tree.unflatten(structure, map((read | unread).get, shapes))
            now = PolicyState(params, normalizers, to_words([0])[0], self.own_hyperparameters)
            act, memory = self.actor(now, "sampled"), self.initial_memory(1)
            for _ in range(3):  # An entry may reach the action by way of memory.
                noise = jnp.zeros((1, self.actions.noise_size))
                decision = act(self.inputs(View(seen, mask), memory), noise)
                memory = decision.memory
            return decision.action

        given = [{x: shapes[x] for x in names} for names in (self.sees.unread, self.sees.policy)]
        normalizers = jax.eval_shape(self.initial_normalizers)
        if jaxprs.depends(actions, *given, mask, self.param_shapes, normalizers):
            raise InputError(
                f"network.policy_inputs: {self._class.__name__}.act reads "
                f"{' or '.join(map(entry_name, self.sees.unread))}, which the policy is not given. "
                "If it should be, name every entry that the policy reads."
            )

    def _torso(self, layer_norm: bool, takes_action: bool, names: tuple[str, ...]) -> Torso:
        """Each is made once, as that traces it. `names` are those of the arrays that it reads."""
        if (key := (layer_norm, takes_action, names)) not in self._torsos:
            config = self.config.network
            if config.layer_norm is None:
                config = config.model_copy(update={"layer_norm": layer_norm})
            row = jax.tree.map(
                lambda field: jax.ShapeDtypeStruct((1, *field.encoded_shape), np.float32),
                self.sees.only(self.env.spaces.observation, names),
            )
            if takes_action:
                row = row, jax.ShapeDtypeStruct((1, self.actions.size), np.float32)
                self.used.add("network.hidden")
            axes, encoding = self.env.spaces.height_axes, self.config.encoding
            switches = (
                {"train": True} if Convention.TRAIN_SWITCH in encoding.conventions else SWITCHES
            )
            torso = Torso(config, self.components.network, row, takes_action, axes, switches)
            if encoding.is_new and self.components.network.is_users:
                check_contract(torso)
            self._torsos[key] = torso
        return self._torsos[key]


def _progress(now: PolicyState) -> Float[Array, ""]:
    return jnp.minimum(to_float(now.steps) / to_float(now.hyperparameters.total_steps), 1)

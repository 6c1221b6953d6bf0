"""The interface that every algorithm is written against: ours, and a user's own."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Key, PyTree

from jaxrl.algorithms.parts import advantages, gradients, optimizer
from jaxrl.algorithms.parts.context import Context
from jaxrl.algorithms.parts.gradients import StepLoss
from jaxrl.algorithms.parts.learner import Learner
from jaxrl.algorithms.parts.minibatches import Minibatches
from jaxrl.algorithms.parts.optimizer import Metrics, OwnOptimizer
from jaxrl.algorithms.parts.replay import ReplayBuffer
from jaxrl.config.algorithms import AlgorithmConfig
from jaxrl.config.schema import Convention
from jaxrl.networks.network import Network, Params, Reader
from jaxrl.numerics import trees
from jaxrl.numerics.batch import Batch
from jaxrl.numerics.packing import Packed
from jaxrl.support.errors import InputError


class Algorithm:
    """A subclass makes its networks in `setup`, and learns from a rollout in `update`.

    Every method is traced and compiled. The real numbers in `config` are then traced too:
    compute with them, and never branch on them in Python.
    """

    Config: ClassVar[Any] = AlgorithmConfig
    network: Network
    noise_color = "white"
    """How the noise of continuous actions is correlated in time: `white`, `pink` or `red`."""

    def __init__(self, config: Any, context: Context) -> None:
        self._context = context
        self.config = config
        self.actions: Any = context.task.spaces.actions
        fields = context.task.groups.only(
            context.task.spaces.observation, context.task.groups.policy
        )
        self.observation_shape = jax.tree.map(lambda field: field.encoded_shape, fields)
        """Of one observation as `encode` gives it: a tuple, or a dict of them."""
        self.act_state = context.act_state
        """The learner's, as it was when the rollout began."""
        self.num_observers = context.observers
        self.progress = context.progress
        """Steps done before this update, as a share of `total_steps`."""
        self._buffers: list[weakref.ref[ReplayBuffer]] = []
        self.setup()
        # A subclass may have replaced its parent's buffer, which then needs no storage.
        context.buffers.extend(filter(None, (made() for made in self._buffers)))

    # What a subclass may override.

    def setup(self) -> None:
        """Make the networks and other parts. Raise `InputError` for a task that does not suit."""
        self.network = self.make_network(policy=self.actions)

    def init(self, key: Key[Array, ""]) -> Params:
        """The parameters of all the networks."""
        return self.network.init(key)

    def start(self, learner: Learner, key: Key[Array, ""] | None = None) -> Learner:
        """Add to a new learner whatever else the algorithm keeps between updates."""
        return learner

    def initial_memory(self, observers: int) -> PyTree[Array]:
        """What `act` is given as memory at an episode's start."""
        return self.network.initial_memory(observers) if hasattr(self, "network") else {}

    def act(self, params: Params, inputs: Batch) -> Batch:
        """Return the distribution of each observer's action as `policy`, and any `memory`.

        Training samples from it, and a greedy policy takes its mode. It and any other column
        come back to `update` in the rollout.
        """
        return self.network.act(params, inputs)

    def update(
        self, learner: Learner, rollout: Batch, key: Key[Array, ""]
    ) -> tuple[Learner, Metrics]:
        """Learn from steps of shape [time, observer]. Each metric is logged as `train/<name>`."""
        raise NotImplementedError

    # The parts.

    def make_network(
        self, *, layer_norm: bool = False, takes_action: bool = False, **heads: Any
    ) -> Network:
        """The config's torso under linear heads, each given as a shape or as `self.actions`.

        `layer_norm` applies where the config's `network.layer_norm` is null. With `takes_action`,
        the network is also given the column `action`. That makes it a critic, and so is a head
        with `value` in its name. Only a critic reads privileged entries.
        """
        context, config, groups = self._context, self._context.config, self._context.task.groups
        can_share = len(heads) > 1 and (
            not takes_action or Convention.SHARED_CRITICS in config.encoding.conventions
        )
        shared = config.network.shared and can_share
        critics = [name for name in heads if takes_action or "value" in name]
        critics = [] if shared and len(critics) < len(heads) else critics
        effects = {
            "shared": can_share,
            "critic_inputs": critics,
            "initial_std": any(getattr(head, "deviations", 0) for head in heads.values()),
        }
        context.used.update(f"network.{key}" for key, applies in effects.items() if applies)

        def features(names: tuple[str, ...], inputs: Batch) -> Any:
            encoded = groups.for_torso(self._encode(inputs.observation, names))
            return (encoded, inputs.action) if takes_action else encoded

        @cache
        def reader(names: tuple[str, ...], hidden: tuple[int, ...]) -> Reader:
            torso = context.torso(layer_norm, takes_action, names, hidden)
            return Reader(torso, partial(features, names))

        hidden, own = config.network.hidden, config.network.critic_hidden
        of_critics = groups.critic, hidden if own is None else own
        readers = {
            name: reader(*of_critics) if name in critics else reader(groups.policy, hidden)
            for name in heads
        }
        for name, head in heads.items():
            deviations = ("log_std",) if getattr(head, "deviations", 0) else ()
            context.heads[name] = (f"{name}_torso", f"{name}_head", *deviations)
        return Network(readers, heads, shared, config.network.initial_std, context.features.rank)

    def make_buffer(
        self,
        size: int,
        batch_size: int,
        n_step: int = 1,
        learning_starts: int = 0,
        gradient_steps: int | None = None,
        *,
        columns: Mapping[str, Any] = {},
        prioritized: bool = False,
    ) -> ReplayBuffer:
        """A replay buffer of `size` steps. By default, each step taken earns one gradient step.

        `columns` names more columns of the rollout to store, each with its shape for one step,
        or with an example of its arrays.
        """
        sizes = (size, batch_size, n_step, learning_starts, gradient_steps)
        buffer = ReplayBuffer(self._context, self.config.gamma, *sizes, columns, prioritized)
        self._buffers.append(weakref.ref(buffer))
        return buffer

    def set_optimizer(
        self,
        name: str,
        optimizer: Callable[[Any], Any] | None = None,
        *,
        learning_rate: ArrayLike | None = None,
        max_grad_norm: ArrayLike | None = None,
    ) -> None:
        """Give a head with its torso, or a key of the parameters, an optimiser of its own."""
        if callable(learning_rate):
            raise InputError(
                "set_optimizer: learning_rate must be a number. It follows algorithm.schedule, or "
                "compute it from self.progress."
            )
        self._context.optimizers[name] = OwnOptimizer(optimizer, learning_rate, max_grad_norm)

    def request_info(self, *names: str, default: float | None = None) -> None:
        """Have these numbers of each step's `info` in the rollout, as `rollout.info[name]`.

        A step that lacks one gets the `default`. With none, it stops the run.
        """
        self._context.requested_info.update(dict.fromkeys(names, default))

    def make_minibatches(self, epochs: int, count: int) -> Minibatches:
        """Several passes over a rollout, each shuffled into `count` parts. Make networks first."""
        memory = jax.eval_shape(lambda: self.initial_memory(1))
        return Minibatches(epochs, count, self._context, bool(jax.tree.leaves(memory)))

    def encode(self, observation: PyTree[Array]) -> PyTree[Float[Array, "..."]]:
        """Raw observations as the policy takes them: float32, and normalised if the config asks."""
        return self._encode(observation, self._context.task.groups.policy)

    def advantages(self, rollout: Batch, critic: Callable[[Batch], Array], lam: ArrayLike) -> Batch:
        """Add the columns `value`, `advantage` (by GAE) and `target`, which is their sum.

        `critic` gives the value of each row of inputs. Values that `act` returned are reused.
        """
        return advantages.with_advantages(rollout, critic, self.config.gamma, lam, self._context)

    def explained_variance(self, steps: Batch) -> Float[Array, ""]:
        """How well `value` predicts `target`: 1 is perfect, and 0 no better than a constant."""
        return advantages.explained_variance(steps, self._context.device_axis)

    def gradient(
        self, step_loss: StepLoss, params: Params, steps: Batch, divisor: ArrayLike | None = None
    ) -> tuple[Params, Metrics]:
        """The gradient of the mean loss over the real steps on all devices, and each term's mean.

        With a `divisor`, the summed loss is divided by that instead of by the number of steps.
        """
        return gradients.mean_gradient(step_loss, params, steps, self._context, divisor)

    def descend(
        self,
        learner: Learner,
        gradient: Params,
        skip: Mapping[str, Any] | None = None,
        *,
        kl: ArrayLike | None = None,
    ) -> tuple[Learner, Metrics]:
        """Clip the gradient and take one step of the optimiser, at the scheduled rate.

        `skip` has a flag for some heads, or keys of the parameters. Those that are true stay.
        `kl` is how far the policy has moved in this update, which an adaptive rate follows.
        """
        context, before = self._context, learner
        if learner._rate_factor is not None:
            learner = optimizer.with_adapted_rate(self.config, learner, kl)
        learner, metrics = optimizer.descend(self.config, context, learner, gradient, skip or {})
        return optimizer.with_policy_held_back(context, before, learner), metrics

    def standardize(
        self, values: Float[Array, "*step"], valid: Bool[Array, "*step"]
    ) -> Float[Array, "*step"]:
        """Give the real steps on all devices mean 0 and deviation 1. Equal values become zeros."""
        return self._context.device_axis.standardize(values, valid)

    def mean_of_others(
        self, values: Float[Array, "time observer"]
    ) -> Float[Array, "time observer"]:
        """For each step, the mean in its row over the other observers, on all devices.

        Of several agents it takes the same one's, since a teammate's values depend on this step.
        """
        context = self._context
        own = values.reshape(len(values), -1, context.agents) if context.agents > 1 else values
        others = self.sum_over_devices(own.sum(axis=1, keepdims=True)) - own
        return others.reshape(values.shape) / max(context.config.num_observers - 1, 1)

    def sum_over_devices(self, values: PyTree[Array]) -> PyTree[Array]:
        """Each device has only its own observers' steps, so a total over all needs this."""
        return self._context.device_axis.sum(values)

    def _encode(self, observation: PyTree[Array], names: tuple[str, ...]) -> PyTree[Array]:
        return self._context.features.encode(observation, self._context.normalizers, names)

    def _new_learner(self, params: Packed, key: Key[Array, ""]) -> Learner:
        learner = optimizer.new_learner(self.config, self._context, params)
        if self._context.config.algorithm.schedule == "adaptive":
            learner = learner.replace(_rate_factor=jnp.float32(1))
        if buffers := self._context.buffers:
            storage = tuple(buffer._empty() for buffer in buffers)
            learner = learner.replace(_storage=storage, gradient_steps=jnp.uint32(0))
        takes_key = len(inspect.signature(self.start).parameters) > 1
        started = self.start(learner, key) if takes_key else self.start(learner)
        started = jax.tree.map(jnp.asarray, started)
        if any(map(trees.is_key, jax.tree.leaves(started.act_state))):
            raise InputError(
                "act_state holds a random key, which would be the same on every tick of a rollout. "
                "Let the distribution that `act` returns do the drawing."
            )
        return started

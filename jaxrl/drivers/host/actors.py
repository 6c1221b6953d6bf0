"""What acts in an environment on the host: a policy, or a user's rule.

A small policy is translated to NumPy and sent to the workers, which then play many ticks for each
message. Any other is called on the device once a tick.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, PyTree, UInt8, UInt32

from jaxrl.core.agent import Agent, Selection
from jaxrl.core.collect import draw_ticks
from jaxrl.core.evaluate import Scores
from jaxrl.core.state import PolicyState
from jaxrl.drivers.host.collect import (
    Address,
    HostActor,
    HostCollector,
    ObserverGroup,
    Tick,
    begins_episode,
    with_cleared_memory,
)
from jaxrl.envs.host.numpy_function import RULES, Instruction, NumpyFunction
from jaxrl.envs.host.pool import Pool
from jaxrl.envs.spaces import View
from jaxrl.numerics import jaxprs, trees
from jaxrl.numerics.compiling import cached_jit
from jaxrl.numerics.streams import Purpose, Stream
from jaxrl.support.errors import InputError, TrainingError

_TICKS_DRAWN = 128
_MOST_WORK_FOR_NUMPY = 2**19
"""Parameters times observers. Beyond it, a compiled call and a message on each tick cost less."""
_PLAIN_PRODUCT = (((1,), (0,)), ((), ()))


def score_policy(
    agent: Agent, policy: PolicyState, selection: Selection, update: int, episodes: int
) -> Scores:
    """In workers that last for just this evaluation."""
    return _score_in(evaluation_pool(agent, episodes), agent, policy, selection, update, episodes)


def score_rule(
    agent: Agent, rule: Callable[[Any, Any], Any], seed: int, update: int, episodes: int
) -> Scores:
    """`rule` gives an action's arrays for a raw observation and its mask."""
    env: Any = agent.env

    def act(group: ObserverGroup, ticks: int, _: Address) -> Iterator[Tick]:
        observer = int(group.playing.argmax())
        for _tick in range(ticks):
            mask = trees.take(env.view(group.records["now"]).mask, observer)
            action = jax.tree.leaves(rule(pool.observation(group.name, observer), mask))
            yield Tick(action, None, pool.step(group.name, [leaf[None] for leaf in action]))

    with closing(env.local_pool(agent.logged_info.names)) as pool:
        collector = HostCollector(agent, pool)
        return collector.scores(act, seed, update, episodes, in_turn=True)


def film(
    agent: Agent, policy: PolicyState, selection: Selection, update: int, most: int
) -> list[UInt8[np.ndarray, "height width 3"]]:
    """Up to `most` frames of the first episode that `score_policy` plays."""
    env: Any = agent.env
    frames: list[np.ndarray] = []
    pool = env.filming(frames, most, agent.logged_info.names)
    _score_in(pool, agent, policy, selection, update, 1)
    return frames


def check_filmable(agent: Agent) -> None:
    env: Any = agent.env
    with closing(env.filming([], 2)) as pool:
        try:
            pool.start(0, np.zeros(pool.observers, int), restarts=False)
        except TrainingError as error:
            raise InputError(f"{agent.config.env.id} cannot be drawn. {error}") from error


def evaluation_pool(agent: Agent, episodes: int, lanes: int = 1) -> Pool:
    """Workers of its own, so that it shares no process with training. The caller closes it."""
    env: Any = agent.env
    observers = env.evaluators(min(episodes, agent.config.num_observers))
    return env.pool(observers, agent.logged_info.names, ticks_for_each_message(agent), lanes=lanes)


def ticks_for_each_message(agent: Agent) -> int:
    """1 for a network that the workers cannot run, or would run too slowly."""
    small = agent.parameter_count * agent.config.num_observers <= _MOST_WORK_FOR_NUMPY
    suits = small and not (agent.recurrent or agent.has_dropout)
    return min(agent.ticks, _TICKS_DRAWN) if suits else 1


def _score_in(
    pool: Pool, agent: Agent, policy: PolicyState, selection: Selection, update: int, episodes: int
) -> Scores:
    with closing(pool):
        actor = HostPolicy(agent, pool, selection, Purpose.EVALUATION).actor(jax.device_put(policy))
        seed = int(policy.hyperparameters.seed)
        return HostCollector(agent, pool).scores(actor, seed, update, episodes)


class HostPolicy:
    """Its functions compile when first called, so `act` never does if the workers act."""

    def __init__(self, agent: Agent, pool: Pool, selection: Selection, purpose: Purpose) -> None:
        self._agent, self._pool, self._selection, self._purpose = agent, pool, selection, purpose
        self._compiled_act, self._compiled_draw = cached_jit(self._act), cached_jit(self._draw)
        self._in_numpy: dict[int, Any] = {}
        """For each number of observers that a worker has. None where NumPy cannot act."""
        self._translating = threading.Lock()
        # A call costs more than the drawing, so short rollouts are drawn several at a time.
        self._ticks = (
            min(agent.ticks, _TICKS_DRAWN) if purpose == Purpose.TRAINING else _TICKS_DRAWN
        )
        self._updates = _TICKS_DRAWN // self._ticks

    def actor(self, policy: PolicyState, pool: Pool | None = None) -> HostActor:
        """`pool` must have the same shares as its own."""
        with self._translating:
            for size in self._pool.share_sizes - self._in_numpy.keys():
                self._in_numpy[size] = self._translate(policy, size)
        play = self._in_workers if all(self._in_numpy.values()) else self._tick_by_tick
        return partial(play, pool or self._pool, policy)

    def _in_workers(
        self, pool: Pool, policy: PolicyState, group: ObserverGroup, ticks: int, address: Address
    ) -> Iterator[Tick]:
        # Copies, since on a CPU a view would keep the arrays from being donated.
        fixed = [np.array(leaf) for leaf in jax.device_get(jax.tree.leaves(policy))]
        for noises, _ in self._draws(group, ticks, address):
            for action, records in pool.play(group.name, self._in_numpy, fixed, noises):
                yield Tick(action, None, records)

    def _tick_by_tick(
        self, pool: Pool, policy: PolicyState, group: ObserverGroup, ticks: int, address: Address
    ) -> Iterator[Tick]:
        env: Any = self._agent.env
        for noises, dropouts in self._draws(group, ticks, address):
            for index, noise in enumerate(noises):
                # Every array adds to a call's cost, so those that are not needed are None.
                first = begins_episode(group.records) if self._agent.recurrent else None
                dropout = None if dropouts is None else dropouts[index]
                seen = (self._agent.carried(env.view(group.records["now"])), first, noise, dropout)
                actions, group.memory = self._compiled_act(policy, group.memory, *seen)
                drawn, for_env = jax.tree.map(np.asarray, actions)
                yield Tick(drawn, dropout, pool.step(group.name, jax.tree.leaves(for_env)))

    def _draws(self, group: ObserverGroup, ticks: int, address: Address) -> Iterator[Any]:
        """Noise and dropout bits, for some of the ticks at a time."""
        ahead = address.update % self._updates
        for start in range(0, ticks, self._ticks):
            wanted = (address.seed, address.update - ahead, start, address.observer)
            if wanted != group.drawn[0]:
                draws = self._compiled_draw(np.array(wanted, np.uint32))
                group.drawn = wanted, jax.device_get(draws)
            yield trees.take(group.drawn[1], (ahead, slice(ticks - start)))

    def _act(
        self, policy: PolicyState, memory: Any, view: View, first: Any, noise: Any, dropout: Any
    ) -> tuple[Any, PyTree[Array]]:
        agent = self._agent
        inputs = with_cleared_memory(agent, agent.inputs(view, memory, dropout), first)
        decision = agent.actor(policy, self._selection)(inputs, noise)
        return (decision.action, agent.actions.for_env(decision.action)), decision.memory

    def _draw(self, address: UInt32[Array, "4"]) -> Any:
        """Noise and dropout bits, as [update, time], from (seed, update, tick, observer) on."""
        seed, update, tick, observer = address
        ticks = tick + jnp.arange(self._ticks, dtype=jnp.uint32)
        indices = observer + jnp.arange(self._pool.observers, dtype=jnp.uint32)

        def draw(update: UInt32[Array, ""]) -> Any:
            draws = draw_ticks(self._agent, Stream(seed, self._purpose, update), ticks, indices)
            return draws.noise, draws.dropout

        return jax.vmap(draw)(update + jnp.arange(self._updates, dtype=jnp.uint32))

    def _translate(self, policy: PolicyState, observers: int) -> NumpyFunction | None:
        if ticks_for_each_message(self._agent) == 1:
            return None
        noise = jax.ShapeDtypeStruct((observers, self._agent.noise_size), np.float32)
        seen = (self._agent.env.spaces.view_shapes(observers), noise)
        return to_numpy(
            lambda policy, seen: self._act(policy, {}, seen[0], None, seen[1], None)[0],
            policy,
            seen,
        )


class _Unsupported(Exception):
    """NumPy has no rule for an operation or a dtype."""


def to_numpy(function: Callable[[Any, Any], Any], fixed: Any, varying: Any) -> NumpyFunction | None:
    """It takes and returns the leaves of these trees. None if NumPy cannot do every operation."""
    traced = jax.make_jaxpr(function)(fixed, varying)
    writer = _Writer(len(jax.tree.leaves(fixed)), len(traced.jaxpr.invars))
    try:
        results = writer.write(traced, range(len(traced.jaxpr.invars)))
    except _Unsupported:
        return None
    return NumpyFunction(tuple(writer.slots), tuple(writer.once), tuple(writer.each_call), results)


class _Writer:
    def __init__(self, fixed: int, arguments: int) -> None:
        self.slots: list[Any] = [None] * arguments
        self.once: list[Instruction] = []
        self.each_call: list[Instruction] = []
        self._varying = set(range(fixed, arguments))

    def write(self, program: Any, arguments: Sequence[int]) -> tuple[int, ...]:
        jaxpr, constants = jaxprs.opened(program)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        slots |= zip(jaxpr.constvars, map(self._constant, jaxpr.constvars, constants), strict=True)

        def read(variable: Any) -> int:
            is_literal = isinstance(variable, Literal)
            return self._constant(variable, variable.val) if is_literal else slots[variable]

        for equation in jaxprs.needed(jaxpr):
            operands = tuple(map(read, jaxprs.operands(equation)))
            inner = jaxprs.called(equation)
            results = (
                self._steps(equation, operands) if inner is None else self.write(inner, operands)
            )
            slots |= zip(equation.outvars, results, strict=True)
        return tuple(map(read, jaxpr.outvars))

    def _steps(self, equation: JaxprEqn, operands: tuple[int, ...]) -> tuple[int, ...]:
        if not _is_supported(equation):
            raise _Unsupported
        # The others, such as shardings, would import JAX when unpickled.
        options = {name: value for name, value in equation.params.items() if _is_plain(value)}
        varies, first = not self._varying.isdisjoint(operands), len(self.slots)
        for part, variable in enumerate(equation.outvars):
            like: Any = variable.aval
            own = options | {"shape": like.shape, "dtype": _dtype(variable), "part": part}
            step = Instruction(equation.primitive.name, own, operands, first + part)
            (self.each_call if varies else self.once).append(step)
            self.slots.append(None)
        results = tuple(range(first, len(self.slots)))
        self._varying.update(results if varies else ())
        return results

    def _constant(self, variable: Any, value: Any) -> int:
        self.slots.append(np.array(value, _dtype(variable)))
        return len(self.slots) - 1


def _is_supported(equation: JaxprEqn) -> bool:
    name, options, operands = equation.primitive.name, equation.params, equation.invars
    for operand in operands:
        _dtype(operand)
    if name == "select_n":
        return len(operands) == 3
    if name == "reshape":
        return options["dimensions"] is None
    if name == "gather":  # Only of some columns.
        array, places = (getattr(operand.aval, "shape", ()) for operand in operands)
        *leading, last = range(len(array))
        return (
            (len(places), options["mode"].name) == (2, "CLIP")
            and options["dimension_numbers"] == (tuple(leading), (last,), (last,), (), ())
            and options["slice_sizes"] == (*array[:-1], 1)
        )
    if name == "dot_general":
        matrices = all(getattr(operand.aval, "ndim", 0) == 2 for operand in operands)
        return matrices and options["dimension_numbers"] == _PLAIN_PRODUCT
    return name in RULES


def _dtype(variable: Any) -> np.dtype:
    dtype = variable.aval.dtype
    if jnp.issubdtype(dtype, jax.dtypes.extended) or dtype.kind not in "biuf":
        raise _Unsupported
    if dtype.kind == "f" and dtype.itemsize < 4:
        raise _Unsupported
    return dtype


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | np.integer)

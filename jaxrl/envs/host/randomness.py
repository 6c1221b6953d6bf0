"""Giving each copy of an environment its own random numbers, wherever it keeps its generators.

Nothing here imports JAX.
"""

import contextlib
import copy
import random
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.envs.host.objects import Path, Scope, follow, root, walk
from jaxrl.envs.host.stepping import checked_reset

_NP_RANDOM: Path = (("item", 0), ("attribute", "np_random"))
_OF_THE_PROCESS: dict[str, Any] = {
    "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
    "random": random.random.__self__,  # type: ignore[attr-defined]
}


class Randomness(NamedTuple):
    """The generators that an environment's reset cannot be relied on to seed."""

    own: tuple[Path, ...] = ()
    shared: tuple[Path | str, ...] = ()
    """One for all the copies in a process, such as a class's or a module's."""
    warm_up: tuple[Any, ...] = ()
    """If some are made only when first needed: an action that is safe after `reset(seed=0)`."""
    seeds_every_reset: bool = False
    """A reset without a seed would start a generator again, from entropy or from a constant."""
    keys: tuple[Path, ...] = ()
    """The attributes that hold a key of JAX's."""

    def applied(self, env: gymnasium.Env) -> gymnasium.Env:
        return env if self == Randomness() else Reseeded(env, self)


class Reseeded(gymnasium.Wrapper):
    """A reset's seed seeds every generator. What the constructor drew is left as it is."""

    def __init__(self, env: gymnasium.Env, randomness: Randomness) -> None:
        super().__init__(env)
        self._randomness, self._seed, self._resets = randomness, 0, 0
        for action in randomness.warm_up:
            env.reset(seed=0)
            if not all(map(is_generator, self._find(randomness.own))):
                env.step(copy.deepcopy(action))
        shared = filter(is_generator, self._find(randomness.shared))
        self._turns = [_NumpyTurn() if x is _OF_THE_PROCESS["numpy"] else _Turn(x) for x in shared]
        self._keys = dict(zip(randomness.keys, self._find(randomness.keys), strict=True))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._seed, self._resets = seed, 0
        elif self._randomness.seeds_every_reset:
            self._resets += 1
            seed = int(np.random.SeedSequence([self._seed, self._resets]).generate_state(1)[0] >> 1)
        with self._its_turn():
            for index, generator in enumerate(self._generators()) if seed is not None else ():
                _reseed(generator, np.random.SeedSequence(seed, spawn_key=(0x6A78, index)))
            for path, key in self._keys.items() if seed is not None else ():
                if _is_key(key):  # Otherwise its reset makes it.
                    own = sys.modules["jax"].random.fold_in(key, seed)
                    setattr(follow(root(self.env), path[:-1]), path[-1][1], own)
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        if not self._turns:
            return self.env.step(action)
        with self._its_turn():
            return self.env.step(action)

    def _its_turn(self) -> "_Turns":
        return _Turns(self._turns)

    def _find(self, paths: tuple[Path | str, ...]) -> list[Any]:
        layers = root(self.env)
        return [_OF_THE_PROCESS[x] if isinstance(x, str) else follow(layers, x) for x in paths]

    def _generators(self) -> list[Any]:
        return [*self._find(self._randomness.own), *(turn.generator for turn in self._turns)]


class _Turn:
    """One copy's state of a shared generator. Swapping puts it in, and swapping again back."""

    def __init__(self, generator: Any) -> None:
        self.generator, self._held = generator, _state(generator)

    def swap(self) -> None:
        held, self._held = self._held, _state(self.generator)
        _set_state(self.generator, held)


class _NumpyTurn(_Turn):
    """NumPy's global generator can swap its engine, far faster than it can copy its state."""

    def __init__(self) -> None:
        self.generator, self._held = _OF_THE_PROCESS["numpy"], np.random.MT19937(0)

    def swap(self) -> None:
        held, self._held = self._held, np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(held)  # type: ignore[attr-defined]


class _Turns(NamedTuple):
    turns: list[_Turn]

    def __enter__(self) -> None:
        for turn in self.turns:
            turn.swap()

    def __exit__(self, *_: object) -> None:
        self.__enter__()


class ProcessGenerators:
    """While entered, NumPy's and Python's global generators go on from a seed of its own."""

    def __init__(self, seed: int) -> None:
        self._turns = _Turns([_NumpyTurn(), _Turn(_OF_THE_PROCESS["random"])])
        with self:
            for index, turn in enumerate(self._turns.turns):
                _reseed(turn.generator, np.random.SeedSequence(seed, spawn_key=(0x6A78, index)))

    def __enter__(self) -> None:
        self._turns.__enter__()

    def __exit__(self, *_: object) -> None:
        self._turns.__exit__()


def is_generator(thing: Any) -> bool:
    kinds = np.random.Generator | np.random.RandomState | random.Random
    return isinstance(thing, kinds) and not isinstance(thing, random.SystemRandom)


def _is_key(thing: Any) -> bool:
    if "jax" not in sys.modules or not isinstance(thing, sys.modules["jax"].Array):
        return False
    return str(thing.dtype).startswith("key") or (thing.dtype, thing.shape) == (np.uint32, (2,))


def generator_states(env: gymnasium.Env) -> list[Any]:
    """Of every generator that this copy draws from, as plain data."""
    turn, generators = _all_generators(env)
    with turn:
        return [_state(generator) for generator in generators]


def set_generator_states(env: gymnasium.Env, states: list[Any]) -> None:
    turn, generators = _all_generators(env)
    with turn:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def survey(used: gymnasium.Env, make: Callable[[], gymnasium.Env], action: Any) -> Randomness:
    """`used` has been reset and stepped, first with `action`. The survey closes it."""
    with contextlib.closing(used):  # Some simulators allow only one at a time.
        found, held = _generators_in(used), walk(used, Scope(used).data)
        keys = tuple(path for path, thing in held if _is_key(thing) and path[-1][0] == "attribute")
        before = {name: _as_text(_state(each)) for name, each in _OF_THE_PROCESS.items()}
        np_random = used.unwrapped.np_random
        first = _after_resets(used, 1)
        is_seeded = used.unwrapped.np_random is not np_random
        # A library may draw from these where no code of the environment's own names them.
        drawn = [
            name
            for name, generator in _OF_THE_PROCESS.items()
            if _as_text(_state(generator)) != before[name] or id(generator) in found
        ]
        for generator in (np_random, *_OF_THE_PROCESS.values()):
            found.pop(id(generator), None)
        paths = dict(found.values()) | ({} if is_seeded else {_NP_RANDOM: np_random})
        kept = [path for path, generator in paths.items() if follow(root(used), path) is generator]
        if not (paths or drawn) and first == _after_resets(used, 1):
            return Randomness(keys=keys)

    with contextlib.closing(make()) as fresh:
        theirs = {path: follow(root(fresh), path) for path in paths}
    randomness = Randomness(
        tuple(path for path in paths if theirs[path] is not paths[path]),
        (*(path for path in paths if theirs[path] is paths[path]), *drawn),
        (action,) if any(not is_generator(theirs[path]) for path in kept) else (),
        keys=keys,
    )
    trials = []
    for seed in (1, 1, 2):
        with contextlib.closing(randomness.applied(make())) as env:
            trials.append(_after_resets(env, seed))
    # Whether a generator heeds a seed, and then loses it in the next reset.
    forgets = any(a[0] != b[0] and a[1] == b[1] for a, b in zip(*trials[1:], strict=True))
    return randomness._replace(seeds_every_reset=forgets or trials[0] != trials[1])


def _generators_in(env: gymnasium.Env) -> dict[int, tuple[Path, Any]]:
    things = list(walk(env, Scope(env).data_and_code))
    found = {id(thing): (path, thing) for path, thing in things if is_generator(thing)}
    # Every space can make a generator, and few environments ever ask one to.
    samples = any(
        isinstance(x, FunctionType) and "sample" in x.__code__.co_names for _, x in things
    )
    for path, space in things:
        if isinstance(space, gymnasium.Space):
            is_held = found.pop(id(space._np_random), None) is not None
            if samples or (is_held and ("attribute", "__class__") not in path):
                found[id(space.np_random)] = (*path, ("attribute", "np_random")), space.np_random
    return found


def _after_resets(env: gymnasium.Env, seed: int) -> list[tuple[str, ...]]:
    """Each generator's state after a reset with the seed, and after one more without."""
    states = []
    for each in (seed, None):
        checked_reset(env, each)
        states.append(list(map(_as_text, generator_states(env))))
    return list(zip(*states, strict=True))


def _all_generators(env: gymnasium.Env) -> tuple[_Turns, list[Any]]:
    if isinstance(env, Reseeded):
        return env._its_turn(), [env.unwrapped.np_random, *env._generators()]
    return _Turns([]), [env.unwrapped.np_random]


def _as_text(state: Any) -> str:
    with np.printoptions(threshold=1000):
        return repr(state)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if is_generator(generator) else None


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif is_generator(generator):
        generator.setstate(state)


def _reseed(generator: Any, seed: np.random.SeedSequence) -> None:
    """In place, since a helper or a bound method may hold it too."""
    if isinstance(generator, np.random.Generator):
        # Setting its state would leave `spawn` to give every copy the same children.
        type(generator.bit_generator).__init__(generator.bit_generator, seed)
    elif isinstance(generator, np.random.RandomState):
        engine = type(generator._bit_generator)(seed)
        generator.set_state(np.random.RandomState(engine).get_state(legacy=False))
    elif is_generator(generator):
        generator.seed(int.from_bytes(seed.generate_state(4).tobytes(), "little"))

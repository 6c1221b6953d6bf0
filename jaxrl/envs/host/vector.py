"""Making and stepping a Gymnasium `VectorEnv`, whose sub-environments are the observers.

It runs in the training process. Its ticks give the same records as copies of a plain one, and
`is_gap` marks those that were only a reset.
"""

import contextlib
import copy
import io
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from jaxtyping import Bool

from jaxrl.envs.host.copying import for_workers, is_rebuilt, pickled_instance
from jaxrl.envs.host.making import Maker
from jaxrl.envs.host.objects import Scope, layers, package, walk
from jaxrl.envs.host.randomness import ProcessGenerators
from jaxrl.envs.host.stepping import (
    Part,
    Recipe,
    Recorder,
    as_info,
    in_dtype,
    missing_mask,
    outlasted,
)
from jaxrl.envs.info import info_entry
from jaxrl.support.errors import InputError

Flags = Bool[np.ndarray, " observer"]
DECLARE_MODE = 'Set metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it obeys.'
FINAL_NAMES = ("final_obs", "final_observation")
_MOST_FLUSHING_STEPS = 1000

_latest_user: "WeakValueDictionary[int, VectorStepper]" = WeakValueDictionary()
"""By the id of a vector environment: who last reset it."""


class VectorSource(NamedTuple):
    create: Callable[..., VectorEnv]
    release: Callable[[VectorEnv], None]
    """Called on what `create` gave, once that is no longer needed."""
    only: VectorEnv | None = None
    """The user's own object, if no true copy can be made. `create` then always gives it."""
    is_copied: bool = False


@dataclass(frozen=True)
class VectorMaker(Maker):
    source: Any
    """A `VectorSource`."""

    def __call__(self) -> Any:
        env: Any = self._construct(self.source.create, copy.deepcopy(dict(self.params)))
        if self.renders and self.source.is_copied:
            for each in (env, *sub_environments(env)):
                each.unwrapped.render_mode = "rgb_array"
        try:
            return self._wrapped(env, VectorEnv)
        except InputError as error:
            self.source.release(env)
            advice = "A vector environment takes the wrappers in gymnasium.wrappers.vector."
            raise InputError(f"{error} {advice}") from error.__cause__


def from_function(
    function: Callable[..., Any], made: VectorEnv, params: Mapping[str, Any]
) -> VectorSource:
    """It has returned `made` for those params. That is closed only if it was made for us."""
    again = function(**copy.deepcopy(params))
    if again.unwrapped is made.unwrapped:
        return from_instance(made, params)
    _close(made)
    _close(again)
    return VectorSource(function, _close)


def from_instance(env: VectorEnv, params: Mapping[str, Any]) -> VectorSource:
    """The user's object is stepped only if it cannot be copied, and it is never closed."""
    for name in params:
        raise InputError(
            f"env.params.{name}: an instance has had its arguments. Pass a function that makes it."
        )
    if getattr(env, "closed", False):
        raise InputError("env: the vector environment has been closed.")
    with contextlib.suppress(Exception):
        create = _copier(env)
        _close_sub_environments(create())
        return VectorSource(create, _close_sub_environments, is_copied=True)
    return VectorSource(lambda: env, lambda _: None, only=env)


def _copier(env: Any) -> Callable[[], VectorEnv]:
    """Raises if pickling would not give a true copy."""
    inner, scope = sub_environments(env), Scope(env)
    left_out: dict[int, Any] = {id(each): index for index, each in enumerate(inner)}
    if inner:  # From `make_vec` these are a generator, and they have done their work.
        left_out[id(env.unwrapped.env_fns)] = None
    for _, thing in walk(env, lambda x: iter(()) if id(x) in left_out else scope.data(x)):
        is_elsewhere = package(type(thing)) == "multiprocessing"
        if id(thing) not in left_out and (is_elsewhere or is_rebuilt(thing, scope)):
            raise pickle.PicklingError(f"a copy would lack the state of {type(thing).__name__}")
    pickled, instances = for_workers(env, left_out), [pickled_instance(x, {}) for x in inner]

    def create() -> VectorEnv:
        copies = [instance.copy() for instance in instances]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                return None if (index := pickle.loads(reference)) is None else copies[index]

        return Unpickler(io.BytesIO(pickled)).load()

    return create


def _close(env: Any) -> None:
    with contextlib.suppress(Exception):  # It may be what broke.
        inner = env.unwrapped
        if isinstance(inner, AsyncVectorEnv) and inner._state.value != "default":
            for process in inner.processes:  # Closing would wait for a step that has hung.
                process.kill()
            inner.close(terminate=True)
        env.close()


def _close_sub_environments(env: VectorEnv) -> None:
    """The rest of a copy may name a simulator or a file that the user's object still needs."""
    for each in sub_environments(env):
        with contextlib.suppress(Exception):
            each.close()


def sub_environments(env: Any) -> list[gymnasium.Env]:
    """Those that are plain objects in this process."""
    return env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []


def is_gymnasiums(env: Any) -> bool:
    """Whether it is a set of plain environments, each of which can be seeded and reset alone."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def attribute_of_each(env: Any, name: str) -> Sequence[Any] | None:
    """Of Gymnasium's sub-environments, if all have it. A method is called."""
    # Asking for one that is missing would end the workers of an AsyncVectorEnv.
    if is_gymnasiums(env) and all(env.unwrapped.call("has_wrapper_attr", name)):
        return env.unwrapped.call(name)
    return None


def declared_mode(env: Any) -> AutoresetMode | None:
    """Gymnasium and ALE write the mode to a class's metadata, where the latest instance wins."""
    *wrappers, inner = layers(env)
    found = getattr(inner, "autoreset_mode", None) or inner.metadata.get("autoreset_mode")
    for layer in reversed(wrappers):
        own = layer.metadata.get("autoreset_mode")
        if own and own != layer.env.metadata.get("autoreset_mode"):
            found = own
    try:
        return None if found is None else AutoresetMode(found)
    except ValueError:
        raise InputError(f"env: {found!r} is no autoreset_mode. {DECLARE_MODE}") from None


def reset_all(env: Any, seeds: Sequence[int], options: Any = None) -> tuple[Any, Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "EnvPool seeds are fixed")  # The probe says it once.
        seed = list(seeds) if is_gymnasiums(env) else seeds[0]
        return _pair(env.reset(seed=seed, options=options) if options else env.reset(seed=seed))


def row_of(batch: Any, index: int, size: int) -> Any:
    """One observer's part of a batch of observations, masks or `info`."""
    if isinstance(batch, Mapping):  # `_name` says which observers have an entry `name`.
        return {
            key: row_of(entry, index, size)
            for key, entry in batch.items()
            if not (str(key).startswith("_") and str(key)[1:] in batch)
            and (f"_{key}" not in batch or batch[f"_{key}"][index])
        }
    if isinstance(batch, tuple) and not all(isinstance(part, str) for part in batch):
        return tuple(row_of(part, index, size) for part in batch)
    has_rows = isinstance(batch, list | tuple) or bool(getattr(batch, "shape", ()))
    return batch[index] if has_rows and len(batch) == size else batch


def offered_masks(env: Any, name: str, rows: Sequence[int]) -> list[Any] | None:
    """For those observers, from an attribute or a method. None if there is none of that name."""
    for layer in layers(env):
        if (found := getattr(layer, name, None)) is not None:
            batch = found() if callable(found) else found
            return [row_of(batch, index, env.num_envs) for index in rows]
    if inner := sub_environments(env):
        if not inner[0].has_wrapper_attr(name):
            return None
        masks = (inner[index].get_wrapper_attr(name) for index in rows)
        return [mask() if callable(mask) else mask for mask in masks]
    every = attribute_of_each(env, name)
    return None if every is None else [every[index] for index in rows]


class ResetsInSameStep(InputError):
    """An environment that was taken for another kind gave a final observation in its `info`."""


class VectorStepper(Recorder):
    """An observer whose only episode has ended must still be stepped, but nothing is recorded."""

    def __init__(
        self,
        recipe: Recipe,
        mode: AutoresetMode,
        time_limit: int | None,
        random_actions: Callable[[np.random.Generator, np.ndarray], list[np.ndarray]],
        on_frame: Callable[[Any], None] | None = None,
    ) -> None:
        """`time_limit` is one that we impose."""
        maker: Any = recipe.make
        self.env, self._release = maker(), maker.source.release
        self._size: int = self.env.num_envs
        super().__init__(recipe, self._size)
        self._mode, self._time_limit, self._on_frame = mode, time_limit, on_frame
        self._random_actions, self._generator = random_actions, np.random.default_rng(0)
        self._is_wrapped = self.env is not self.env.unwrapped
        self._all, self._none = np.ones(self._size, bool), np.zeros(self._size, bool)

    def start(self, seeds: Sequence[int], restarts: bool, playing: Sequence[bool] = ()) -> bytes:
        _latest_user[id(self.env.unwrapped)] = self
        self._restarts, self._counted = restarts, np.array(playing or self._all)
        self._lengths, self._awaits_reset = np.zeros(self._size, int), self._none
        self._generators = ProcessGenerators(seeds[0])
        self.records.view(np.uint8)[:] = 0
        with self._generators:
            self._begin(seeds)
            if self._keeps_pending_resets():
                self._flush_pending_resets()
                self._begin(seeds)
            self._reset_keys = set(self.info(0))
            self._film()
        self._columns["done"][:] = True
        return self.records.tobytes()

    def step(self, actions: Sequence[np.ndarray]) -> bytes:
        if _latest_user.get(id(self.env.unwrapped)) is not self:
            raise InputError(
                "Something else has reset the vector environment, which cannot be copied, in the "
                "middle of these episodes. Pass a function that makes it."
            )
        columns, is_gap, counted = self._columns, self._awaits_reset, self._counted
        with self._generators:
            reward, terminated, truncated = self._step_all(self._for_all(actions))
            ended = terminated | truncated
            self._check_gaps(is_gap, ended, reward)
            self._lengths += ~is_gap
            cut = ~ended & (self._lengths == self._time_limit)
            if (~ended & ~cut & counted & (self._lengths == self._recipe.limit)).any():
                raise outlasted(self._recipe.limit)
            self._record_next(ended, terminated, cut)
            self._record_now(ended, cut)
        done = (ended | cut) & counted
        columns["reward"][:] = np.where(counted & ~is_gap, reward, 0)
        columns["terminated"][:], columns["done"][:] = terminated & counted, done
        columns["is_gap"][:] = is_gap
        for name in self._recipe.info:  # A reset's would be NaN, and a gap must be finite.
            columns["info"][name][is_gap] = 0
        if not self._restarts:
            self._counted = counted & ~done
        return self.records.tobytes()

    def observation(self, index: int) -> Any:
        return copy.deepcopy(row_of(self._seen, index, self._size))

    def info(self, index: int) -> Mapping[str, Any]:
        if index in self._last_infos:
            return self._last_infos[index]
        return row_of(self._infos, index, self._size)

    def close(self) -> None:
        self._release(self.env)

    def _is_over(self) -> bool:
        return not self._counted.any()

    def _begin(self, seeds: Sequence[int]) -> None:
        self._seen, self._infos = reset_all(self.env, seeds)
        self._last_infos: dict[int, Mapping[str, Any]] = {}
        """Of the episodes that have just ended, where a reset has followed."""
        self._record(self._now, self._all, self._none, self._none)

    def _keeps_pending_resets(self) -> bool:
        """Without shared memory, Gymnasium 1.3's workers still reset on the step after a reset."""
        inner = self.env.unwrapped
        is_unshared = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        return is_unshared and self._mode is AutoresetMode.NEXT_STEP

    def _flush_pending_resets(self) -> None:
        for _ in range(_MOST_FLUSHING_STEPS):
            actions = self._random_actions(self._generator, self.records)
            _, terminated, truncated = self._step_all(actions)
            if not (ended := terminated | truncated).any():
                return
            self._record(self._now, ~ended, self._none, self._none)
        raise InputError("env: this AsyncVectorEnv needs shared_memory=True, to be reset truly.")

    def _for_all(self, actions: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """A rule gives only the action of the one observer that is playing."""
        if len(actions[0]) == self._size:
            return actions
        if self._recipe.mask is None:
            return [part.repeat(self._size, axis=0) for part in actions]
        allowed = self._random_actions(self._generator, self.records)
        for column, part in zip(allowed, actions, strict=True):
            column[self._counted] = part
        return allowed

    def _step_all(self, actions: Sequence[np.ndarray]) -> tuple[np.ndarray, Flags, Flags]:
        try:
            outcome = self.env.step(_batch_in_space(self.env.single_action_space, iter(actions)))
        except KeyboardInterrupt:
            # A terminal's Ctrl-C also ends the workers of an AsyncVectorEnv, which raises theirs.
            if None in getattr(self.env.unwrapped, "parent_pipes", ()):
                raise InputError("The vector environment's workers were interrupted.") from None
            raise
        if len(outcome) != 5:
            raise InputError(
                "The step must return (observations, rewards, terminations, truncations, infos)."
            )
        self._seen, *numbers, self._infos = outcome
        self._last_infos = {}
        reward, terminated, truncated = map(np.array, numbers)
        if {reward.size, terminated.size, truncated.size} != {self._size}:
            raise InputError(
                f"The step must return a reward and two flags for each of its {self._size} "
                f"environments, and their shapes are {reward.shape}, {terminated.shape} and "
                f"{truncated.shape}."
            )
        return reward.ravel(), terminated.ravel() != 0, truncated.ravel() != 0

    def _check_gaps(self, is_gap: Flags, ended: Flags, reward: np.ndarray) -> None:
        """A wrapper may change a reset's reward, as it does any other."""
        if (is_gap & (ended if self._is_wrapped else ended | (reward != 0))).any():
            raise InputError(
                "The vector environment's autoreset_mode is NEXT_STEP, so the step after an "
                "episode's end must be only a reset, but it gave a reward or ended an episode. "
                + DECLARE_MODE
            )

    def _record_next(self, ended: Flags, terminated: Flags, cut: Flags) -> None:
        """Where the step led, and its `info`."""
        has_reset = ended if self._mode is AutoresetMode.SAME_STEP else self._none
        self._record(self._next, ~has_reset, terminated, ended | cut)
        for index in np.flatnonzero(ended).tolist():
            info = row_of(self._infos, index, self._size)
            final = next((info[name] for name in FINAL_NAMES if name in info), None)
            if has_reset[index]:
                self._record_final(index, final, info, terminated[index])
            elif final is not None:
                raise ResetsInSameStep(
                    f"The vector environment's autoreset_mode is {self._mode.name}, but its info "
                    f"has a final observation, as in SAME_STEP. {DECLARE_MODE}"
                )
        for index in range(self._size) if self._recipe.info else ():
            info = self.info(index)
            for name in self._recipe.info:
                self._columns["info"][name][index] = as_info(info_entry(info, name))
        if not has_reset[0]:
            self._film()

    def _record_final(self, index: int, final: Any, info: Any, terminal: bool) -> None:
        """In SAME_STEP, the observation and most of `info` are already the next episode's."""
        if final is None:
            raise InputError(
                "The vector environment's autoreset_mode is SAME_STEP, but an episode ended with "
                f'no info["final_obs"]. Return its last observation there. Or: {DECLARE_MODE}'
            )
        # What a reset does not give came from a wrapper, such as an episode's statistics.
        left_out = {*self._reset_keys, *FINAL_NAMES, "final_info"}
        own = {key: entry for key, entry in info.items() if key not in left_out}
        self._last_infos[index] = own = own | dict(info.get("final_info") or {})
        source, mask = self._recipe.mask, None
        if source is not None and source.holder != "environment":
            mask = source.read(self.env, final, own)
        self._write(self._next, index, final, mask, terminal)

    def _record_now(self, ended: Flags, cut: Flags) -> None:
        """What to act on. Before a reset that is still to come, the old view stays."""
        going = ~ended
        for now, after in zip(self._now, self._next, strict=True):
            now[going] = after[going]
        by_us = cut if self._restarts else self._none
        self._lengths[ended | by_us] = 0
        if self._mode is AutoresetMode.NEXT_STEP:
            self._awaits_reset = ended
        elif self._mode is AutoresetMode.DISABLED:
            by_us = by_us | ended
        elif ended.any():
            self._record(self._now, ended, self._none, self._none)
        if by_us.any():
            self._restart(by_us)

    def _restart(self, rows: Flags) -> None:
        """What the reset returns may reuse the step's arrays, and is true only of those rows."""
        stepped = copy.deepcopy(self._seen), self._infos
        self._seen, self._infos = _pair(self.env.reset(options={"reset_mask": rows.copy()}))
        self._record(self._now, rows, self._none, self._none)
        self._seen, self._infos = stepped

    def _record(self, columns: list[Any], rows: Flags, terminal: Flags, is_last: Flags) -> None:
        """Copy those observers' latest observations and masks."""
        masks = self._masks(rows, terminal, is_last)
        for column, part in zip(columns, self._recipe.parts, strict=True):
            if part.is_mask:
                for index, mask in masks.items():
                    column[index] = True if mask is None else part.read(mask)
            elif _fits(part, batch := np.asarray(part.find(self._seen)), self._size):
                column[rows] = batch[rows]
            elif batch.shape[:1] != (self._size,):
                raise InputError(
                    f"The {part.name} has shape {batch.shape}, and must have a row for each of "
                    f"the {self._size} environments."
                )
            else:
                for index in np.flatnonzero(rows).tolist():
                    column[index] = part.read(self.observation(index), terminal[index])

    def _masks(self, rows: Flags, terminal: Flags, is_last: Flags) -> dict[int, Any]:
        if (source := self._recipe.mask) is None:
            return {}
        masks: dict[int, Any] = dict.fromkeys(np.flatnonzero(rows).tolist())
        if source.holder == "environment":  # Once the task has ended, its method may well fail.
            asked = np.flatnonzero(rows & ~terminal).tolist()
            masks |= zip(asked, offered_masks(self.env, source.name, asked) or (), strict=False)
        else:
            holder = self._seen if source.holder == "observation" else self._infos
            masks = {index: row_of(holder, index, self._size).get(source.name) for index in masks}
        if any(mask is None and not is_last[index] for index, mask in masks.items()):
            raise missing_mask(source)
        return masks

    def _film(self) -> None:
        if self._on_frame and self._counted[0]:
            frames = self.env.render()
            self._on_frame(None if frames is None else frames[0])


def _pair(start: Any) -> tuple[Any, Any]:
    if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping | list)):
        raise InputError("The reset must return two values: (observations, infos).")
    return start


def _fits(part: Part, batch: np.ndarray, size: int) -> bool:
    """Whether it can be stored whole. Otherwise each row is converted, or refused."""
    if batch.shape != (size, *part.shape) or batch.dtype.kind not in "biuf":
        return False
    if known := part.categories:
        return batch.dtype.kind in "iu" and known.start <= batch.min() and batch.max() < known.stop
    if part.dtype.kind == "f" or batch.dtype == part.dtype:
        return True
    return batch.dtype.kind != "f" and bool((batch.astype(part.dtype) == batch).all())


def _batch_in_space(space: Any, arrays: Iterator[np.ndarray]) -> Any:
    """`space` is one observer's. The arrays are in JAX's order."""
    if isinstance(space, gymnasium.spaces.Dict):
        parts = {key: _batch_in_space(space[key], arrays) for key in sorted(space.keys())}
        return {key: parts[key] for key in space.spaces}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_batch_in_space(part, arrays) for part in space)
    return in_dtype(space, next(arrays))

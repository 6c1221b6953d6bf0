"""Action spaces. Each owns its distribution, its noise and the way from a draw to the environment.

An action has two forms: as the policy draws it, which is what algorithms learn from, and as the
environment gets it.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrl.networks.distributions import (
    FORBIDDEN,
    BoundedBox,
    Categorical,
    Distribution,
    EpsilonGreedy,
    Gaussian,
    Product,
)
from jaxrl.support.errors import InputError

Mask = Bool[Array, "*batch choice"] | None
"""As algorithms get it: true for each of the network's logits that is allowed."""
Noise = Float[Array, "*batch noise"]

_UNBOUNDED = 1e12
"""A bound this far out, such as the largest float, is a way to say that there is none."""


class Actions(ABC):
    size: int
    """How many numbers a network gives for one action: logits, or means."""
    noise_size: int
    deviations = 0
    """How many standard deviations the policy has."""
    discrete = False
    """An action is one of `size` choices."""

    @abstractmethod
    def distribution(
        self, outputs: Float[Array, "*batch size"], mask: Mask = None, log_std: Any = None
    ) -> Distribution: ...

    @abstractmethod
    def noise(self, uniform: Noise) -> Noise:
        """Turn uniform numbers into those that the distribution's `sample` takes."""

    @abstractmethod
    def random(self, noise: Noise, mask: Mask) -> Any:
        """A draw in which every allowed action is equally likely."""

    @abstractmethod
    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        """One such draw in NumPy, which compiles nothing."""

    @abstractmethod
    def for_env(self, action: Any) -> Any:
        """It takes JAX's arrays or NumPy's, with any leading axes."""

    @property
    def reals(self) -> "Box | None":
        """All its continuous parts as one."""
        return None

    def flat_mask(self, mask: Any) -> Mask:
        """From the mask as the environment gives it."""
        return mask

    def epsilon_greedy(self, q_values: Array, mask: Mask, epsilon: Any) -> EpsilonGreedy:
        allowed = Categorical.masked(q_values, mask).logits
        if mask is not None:  # At a dead end, as of a trapped snake, some action must be played.
            allowed = jnp.where(allowed.max(-1, keepdims=True) > FORBIDDEN, allowed, q_values)
        return EpsilonGreedy(allowed, jnp.full(q_values.shape[:-1], epsilon, jnp.float32))

    def bounded_box(self, algorithm: str) -> BoundedBox:
        """For an algorithm that needs continuous actions between finite bounds."""
        box = self.reals
        if box is None or box.size != self.size:
            raise InputError(
                f"algorithm.name: {algorithm} needs continuous actions. Use dqn for discrete ones, "
                "or ppo, which takes any action space."
            )
        if np.maximum(-box.low, box.high).max() >= _UNBOUNDED:
            raise InputError(
                f"algorithm.name: {algorithm} needs finite bounds on every action. Give the action "
                "space some, or use ppo."
            )
        return BoundedBox(tuple(box.centre.tolist()), tuple(box.unit.tolist()))

    def drawn_shapes(self, *leading: int) -> Any:
        noise = jax.ShapeDtypeStruct((*leading, self.noise_size), np.float32)
        return jax.eval_shape(lambda noise: self.random(noise, None), noise)

    def env_shapes(self) -> Any:
        return jax.eval_shape(self.for_env, self.drawn_shapes())


@dataclass(frozen=True)
class Discrete(Actions):
    size: int
    start: int = 0
    noise_size = 1
    discrete = True

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Categorical:
        return Categorical.masked(outputs, mask)

    def noise(self, uniform: Noise) -> Noise:
        return uniform

    def random(self, noise: Noise, mask: Mask) -> Array:
        equal = jnp.zeros((*noise.shape[:-1], self.size), jnp.float32)
        return Categorical.masked(equal, mask).sample(noise)

    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        return (random.random(self.size) + (0 if mask is None else mask)).argmax()

    def for_env(self, action: Any) -> Any:
        return action + self.start if self.start else action


class Box(Actions):
    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.inner_bounds = _inside(low, np.inf), _inside(high, -np.inf)
        """Rounding to float32 may put a bound just outside the space. These are within it."""
        self.low, self.high = low, high = low.astype(np.float32), high.astype(np.float32)
        self.size = self.noise_size = self.deviations = low.size
        # A trained policy keeps these, whatever the bounds that it later plays within.
        self.centre, self.unit = _middle(low.ravel(), high.ravel())
        self.scaled_means = True

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"

    @property
    def reals(self) -> "Box":
        return self

    def initial_log_std(self, std: float | None) -> Float[Array, " size"]:
        logs = np.log(self.unit) if std is None else np.full(self.size, math.log(std))
        return jnp.asarray(logs, jnp.float32)

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Gaussian:
        """In the action's own units, as `log_std` is. Outputs of -1 and 1 mean the bounds."""
        if self.scaled_means and (self.centre.any() or (self.unit != 1).any()):
            leading = (None,) * (outputs.ndim - 1)
            outputs = self.centre[leading] + self.unit[leading] * outputs
        return Gaussian(outputs, jnp.broadcast_to(log_std, outputs.shape))

    def noise(self, uniform: Noise) -> Noise:
        return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)

    def random(self, noise: Noise, mask: Mask) -> Array:
        """Where there is no bound, the noise itself."""
        low, high = (np.broadcast_to(end.ravel(), noise.shape) for end in (self.low, self.high))
        uniform = low + (high - low) * (1 + jax.lax.erf(noise / 2**0.5)) / 2
        return jnp.where(jnp.isfinite(uniform), uniform, noise)

    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        low = np.where(np.isfinite(self.low), self.low, np.minimum(self.high, 1) - 2)
        high = np.where(np.isfinite(self.high), self.high, low + 2)
        # A clipped policy often takes the bounds themselves, so draw a little beyond them.
        return np.ravel(low + random.uniform(-0.1, 1.1, low.shape) * (high - low)).astype("f4")

    def for_env(self, action: Any) -> Any:
        """Shape and clip a flat draw of the policy. Learning uses the draw itself."""
        shaped = action.reshape(action.shape[:-1] + self.low.shape)
        return shaped.clip(*(np.broadcast_to(end, shaped.shape) for end in (self.low, self.high)))


def _inside(bound: np.ndarray, inwards: float) -> np.ndarray:
    rounded = bound.astype(np.float16 if bound.dtype == np.float16 else np.float32)
    is_outside = rounded < bound if inwards > 0 else rounded > bound
    return np.where(is_outside, np.nextafter(rounded, rounded.dtype.type(inwards)), rounded)


def _middle(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half the range. With an end open, 1 and the nearest to 0 that is 1 inside."""
    bounded = np.maximum(-low, high) < _UNBOUNDED
    start, end = (np.where(bounded, bound, 0).astype(float) for bound in (low, high))
    centre = np.where(bounded, (start + end) / 2, np.clip(0, low + 1, high - 1))
    return centre.astype("f4"), np.where(end > start, (end - start) / 2, 1).astype("f4")


_MOST_LOGITS = 2**20


def refuse_doubtful_order(space: Any, actions: Actions, layout: str | None) -> None:
    """Gymnasium sorts the keys of a dict literal, so its author's order may have been another."""

    def sorted_keys(part: Any) -> list[Any]:
        if not isinstance(part, dict | tuple):
            return []
        keys = [k for k, x in _items(part) if any(isinstance(y, _Integers) for y in _parts(x))]
        if isinstance(part, dict) and len(keys) > 1 and list(part) == sorted(part, key=str):
            return keys
        return next(filter(None, (sorted_keys(inner) for _, inner in _items(part))), [])

    is_gymnasiums = type(space).__module__.startswith("gymnasium.")
    if layout is not None or not (is_gymnasiums and isinstance(actions, Composite)):
        return
    for section in (each for each in actions._sections if each.path is not None):
        sizes, part = [size for choice in section.choices for size in choice], actions._tree
        for key in section.path:  # A mask may be nested more deeply than its space.
            part = part[key] if isinstance(part, dict | tuple) else part
        is_told_by_shape = section.rank > 1 and len(set(sizes)) == len(sizes)
        if not is_told_by_shape and (keys := sorted_keys(part)):
            own = "combinations" if len(section.choices) == 1 else "parts"
            raise InputError(
                f"One action mask covers {', '.join(map(str, keys))}, and Gymnasium may have "
                "sorted those keys out of the order in which they were written. Give the mask as "
                f"a dict, or set env.mask_layout to {own} if its entries are in this order."
            )


def describe_actions(space: Any, mask: Any = None, mask_layout: str | None = None) -> Actions:
    """Translate a space of gymnax or Gymnasium. `mask` has the shapes of the environment's own."""
    return _described(
        space if isinstance(space, Actions) else _read_space(space), mask, mask_layout
    )


def actions_by_key(joint: Actions, masks: Any, mask_layout: str | None) -> dict[Any, Actions]:
    """The entries of a dict of actions, each as a space of its own, centred as in `joint`."""
    found, start = {}, 0
    for key, tree in _tree_of(joint).items():
        found[key] = own = _described(copy.copy(tree), (masks or {}).get(key), mask_layout)
        if (box := own.reals) and (whole := joint.reals):
            part, start = slice(start, start + box.size), start + box.size
            box.centre, box.unit = whole.centre[part], whole.unit[part]
            box.scaled_means = whole.scaled_means
    return found


def _described(tree: Any, mask: Any, mask_layout: str | None) -> Actions:
    if isinstance(tree, Box) and mask is None:
        return tree
    if isinstance(tree, _Integers) and tree.shape == ():
        if mask is not None and getattr(mask, "shape", None) != tuple(tree.sizes):
            raise _misfit(mask, tree.sizes, ())
        return Discrete(tree.sizes[0], int(tree.start))
    return Composite(tree, list(_read_mask(tree, mask, mask_layout, ())))


def action_parts(actions: Actions) -> Iterator[str]:
    """A line for each part, in the order of the network's outputs."""

    def lines(part: Any, name: str) -> Iterator[str]:
        if isinstance(part, dict | tuple):
            for key, inner in _items(part):
                yield from lines(inner, f"{name}.{key}")
        elif isinstance(part, Box):
            yield f"{name} {list(part.low.shape)}"
        else:
            ranges = zip(part.start.ravel().tolist(), part.sizes, strict=True)
            runs = groupby(f"{start}..{start + size - 1}" for start, size in ranges)
            counted = ((len(list(run)), text) for text, run in runs)
            yield f"{name} " + " ".join(f"{n}x{text}" if n > 1 else text for n, text in counted)

    return lines(_tree_of(actions), "action")


def as_member(actions: Actions, action: Any) -> Any:
    """An action for the environment, in dtypes and bounds that its space counts as its own."""

    def fit(part: Any, value: Any) -> Any:
        if isinstance(part, Box):
            ends = (np.broadcast_to(end, value.shape[1:])[None] for end in part.inner_bounds)
            return value.astype(part.inner_bounds[0].dtype).clip(*ends)
        return value.astype(np.uint32) if part.is_unsigned and value.itemsize > 2 else value

    return jax.tree.map(fit, _tree_of(actions), action)


def _tree_of(actions: Actions) -> Any:
    if isinstance(actions, Discrete):
        return _Integers((), [actions.size], np.array(actions.start, "i4"))
    return actions._tree if isinstance(actions, Composite) else actions


def checked_action(actions: Actions, action: Any) -> Any:
    """One action that a user's rule chose, as arrays. Reals are clipped, as a policy's are."""

    def fit(part: Any, value: Any, name: str) -> Any:
        if isinstance(part, dict | tuple):
            given = dict(_items(value)) if isinstance(value, dict | tuple | list) else {}
            if given.keys() != dict(_items(part)).keys():
                raise InputError(f"{name} needs the parts {[key for key, _ in _items(part)]}")
            fitted = {
                key: fit(inner, given[key], f"{name}[{key!r}]") for key, inner in _items(part)
            }
            return fitted if isinstance(part, dict) else tuple(fitted.values())
        shape, array = part.low.shape if isinstance(part, Box) else part.shape, np.asarray(value)
        if array.dtype.kind not in "biuf" or array.size != math.prod(shape):
            raise InputError(f"{name} must be numbers of shape {list(shape)}")
        array = array.reshape(shape).astype(float)
        if isinstance(part, Box):
            if np.isnan(array).any():
                raise InputError(f"{name} holds a NaN")
            return np.asarray(array.clip(part.low, part.high))
        last = part.start + np.reshape(part.sizes, shape) - 1
        if not ((part.start <= array) & (array <= last) & (array == array.round())).all():
            raise InputError(f"{name} must be whole numbers from {part.start} to {last}")
        return array.astype(part.start.dtype)

    return fit(_tree_of(actions), action, "action")


def as_drawn(actions: Actions, action: Any, mask: Any) -> np.ndarray:
    """Undo `for_env`, for one action that `checked_action` gave. `mask` is a flat one."""
    tree = _tree_of(actions)
    values = dict(zip(jax.tree.leaves(tree), jax.tree.leaves(action), strict=True))
    parts = _parts(tree)
    whole = [n for x in parts if isinstance(x, _Integers) for n in (values[x] - x.start).ravel()]
    reals = [n for x in parts if isinstance(x, Box) for n in values[x].ravel()]
    choices, start = [], 0
    for sizes in getattr(actions, "_choices", [(actions.size,)] * len(whole)):
        own, whole = whole[: len(sizes)], whole[len(sizes) :]
        choices.append(np.ravel_multi_index(own, sizes))
        allowed = np.ones(1, bool) if mask is None else mask[start : start + math.prod(sizes)]
        if mask is not None and allowed.any() and not allowed[choices[-1]]:
            raise InputError("action is one that the mask forbids")
        start += math.prod(sizes)
    return np.array(choices[0] if actions.discrete else choices + reals)


@dataclass(frozen=True, eq=False)
class _Integers:
    """An array of whole numbers, each from its `start` up to `start + size - 1`."""

    shape: tuple[int, ...]
    sizes: list[int]
    start: np.ndarray
    is_unsigned: bool = False


class _Section(NamedTuple):
    """Consecutive choices that one array of the mask covers."""

    choices: list[Any]
    """For each, the sizes of the whole numbers that it settles."""
    path: Any = None
    """Where that array is in the mask. None: all is allowed."""
    rank: int = 0

    @property
    def logits(self) -> int:
        return sum(map(math.prod, self.choices))


class Composite(Actions):
    def __init__(self, tree: Any, sections: list[_Section]) -> None:
        self._tree, self._sections = tree, sections
        self._choices = [choice for section in sections for choice in section.choices]
        # Choices of equal size that stand together are computed as one array.
        self._runs = [(len(list(run)), n) for n, run in groupby(map(math.prod, self._choices))]
        boxes = [part for part in _parts(tree) if isinstance(part, Box)]
        ends = ([getattr(box, end).ravel() for box in boxes] for end in ("low", "high"))
        self._box = Box(*map(np.concatenate, ends)) if boxes else None
        self.deviations = self._box.size if self._box else 0
        self.size = sum(section.logits for section in sections) + self.deviations
        self.noise_size = len(self._choices) + self.deviations
        self.discrete = len(self._choices) == 1 and not boxes
        if not 0 < self.size <= _MOST_LOGITS:
            raise InputError(
                f"The action space needs {self.size:,} outputs of the network, and jaxrl allows "
                f"from 1 to {_MOST_LOGITS:,}. For a wide range of numbers, use a Box of floats."
            )

    def __repr__(self) -> str:
        return f"Composite({self._tree}, {self._sections})"

    @property
    def reals(self) -> Box | None:
        return self._box

    def distribution(self, outputs: Array, mask: Mask = None, log_std: Any = None) -> Any:
        logits = Categorical.masked(outputs[..., : self.size - self.deviations], mask).logits
        if self.discrete:
            return Categorical(logits)
        edges = pairwise(accumulate((count * size for count, size in self._runs), initial=0))
        choices = tuple(
            Categorical(logits[..., start:end].reshape(*logits.shape[:-1], *run))
            for (start, end), run in zip(edges, self._runs, strict=True)
        )
        if self._box is None:
            return Product(choices, None)
        reals = self._box.distribution(outputs[..., -self.deviations :], None, log_std)
        return Product(choices, reals)

    def noise(self, uniform: Noise) -> Noise:
        if self._box is None:
            return uniform
        count = len(self._choices)
        return jnp.concatenate([uniform[..., :count], self._box.noise(uniform[..., count:])], -1)

    def random(self, noise: Noise, mask: Mask) -> Array:
        equal = jnp.zeros((*noise.shape[:-1], self.size), jnp.float32)
        drawn = self.distribution(equal, mask, 0.0).sample(noise)
        if self._box is None:
            return drawn
        count = len(self._choices)
        return drawn.at[..., count:].set(self._box.random(noise[..., count:], None))

    def random_on_host(self, random: np.random.Generator, mask: Any) -> Any:
        edges = list(accumulate(map(math.prod, self._choices), initial=0))
        chances = random.random(edges[-1]) + (0 if mask is None else mask)
        drawn = [chances[start:end].argmax() for start, end in pairwise(edges)]
        drawn += list(self._box.random_on_host(random, None)) if self._box else []
        return np.array(drawn[0] if self.discrete else drawn)

    def flat_mask(self, mask: Any) -> Mask:
        if mask is None:
            return None
        given = {s.path: _at(mask, s.path) for s in self._sections if s.path is not None}
        first = next(section for section in self._sections if section.path is not None)
        leading = given[first.path].shape[: -first.rank]
        xp = given[first.path].__array_namespace__()
        rows = [
            xp.ones((*leading, section.logits), dtype=bool)
            if section.path is None
            else given[section.path].reshape(*leading, section.logits)
            for section in self._sections
        ]
        return xp.concatenate(rows, axis=-1)

    def for_env(self, action: Any) -> Any:
        action, count = action[..., None] if self.discrete else action, len(self._choices)
        whole, real = self._whole_numbers(action[..., :count].astype(np.int32)), action[..., count:]
        found = {}
        for part in _parts(self._tree):
            if isinstance(part, Box):
                found[part], real = part.for_env(real[..., : part.size]), real[..., part.size :]
            else:
                own, whole = whole[..., : len(part.sizes)], whole[..., len(part.sizes) :]
                own = own.reshape(own.shape[:-1] + part.shape)
                start = part.start.reshape((1,) * (own.ndim - len(part.shape)) + part.shape)
                found[part] = (own + start.astype(np.int32)).astype(start.dtype)
        return jax.tree.map(found.get, self._tree)

    def _whole_numbers(self, choices: Any) -> Any:
        """Take each choice among combinations apart, with the last number changing fastest."""
        if all(len(sizes) == 1 for sizes in self._choices):
            return choices
        columns = [
            choices[..., index : index + 1] // math.prod(sizes[place + 1 :]) % size
            for index, sizes in enumerate(self._choices)
            for place, size in enumerate(sizes)
        ]
        return choices.__array_namespace__().concatenate(columns, axis=-1)


def _read_space(space: Any) -> Any:
    """Dicts and tuples of `Box` and `_Integers`."""
    inner = getattr(space, "spaces", None) if type(space).__name__ != "OneOf" else None
    if isinstance(inner, Mapping):
        return {key: _read_space(part) for key, part in inner.items()}
    if inner is not None:
        return tuple(map(_read_space, inner))
    shape, start = tuple(getattr(space, "shape", None) or ()), getattr(space, "start", 0)
    if (sizes := getattr(space, "nvec", getattr(space, "num_categories", None))) is not None:
        shape = np.shape(sizes)
    elif hasattr(space, "n"):
        sizes = 2 if shape else space.n  # MultiBinary has a shape, and Discrete none.
    elif not hasattr(space, "low"):
        raise InputError(
            f"The action space holds a {type(space).__name__}. jaxrl takes Discrete, Box, "
            "MultiDiscrete and MultiBinary, and dicts and tuples of those."
        )
    elif jnp.issubdtype(space.dtype, jnp.floating):
        ends = (np.asarray(end, space.dtype) for end in (space.low, space.high))
        return Box(*(np.broadcast_to(end, shape) for end in ends))
    else:
        start = np.asarray(space.low, np.int64)
        sizes = np.asarray(space.high, object) - start + 1
    sizes, start = np.broadcast_to(sizes, shape), np.broadcast_to(start, shape)
    if abs(start.astype(float)).max(initial=0) >= 2**31 - _MOST_LOGITS:
        raise InputError("The action space has integers beyond 32 bits. Use a Box of floats.")
    # A space with a narrow dtype does not count a wider integer as a member.
    declared = np.dtype(getattr(space, "dtype", None) or np.int32)
    dtype = declared if declared.itemsize < 4 else np.int32
    return _Integers(
        shape, [int(size) for size in sizes.ravel()], start.astype(dtype), declared.kind == "u"
    )


def _parts(tree: Any) -> list[Any]:
    """In the order in which the space declares them, where JAX would sort a dict's keys."""
    if isinstance(tree, dict | tuple):
        return [part for _, inner in _items(tree) for part in _parts(inner)]
    return [tree]


def _items(tree: Any) -> Any:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def _at(tree: Any, path: tuple[Any, ...]) -> Any:
    return _at(tree[path[0]], path[1:]) if path else tree


def _read_mask(tree: Any, mask: Any, layout: str | None, path: tuple) -> Iterator[_Section]:
    sizes = [n for part in _parts(tree) if isinstance(part, _Integers) for n in part.sizes]
    each = [(size,) for size in sizes]
    if mask is None:
        yield _Section(each)
    elif hasattr(mask, "shape"):
        rows = [(len(sizes),), getattr(tree, "shape", None)] if len(set(sizes)) == 1 else []
        by_part = mask.shape == (sum(sizes),) or mask.shape in [(*r, sizes[0]) for r in rows if r]
        by_combination = len(sizes) > 1 and mask.shape in (tuple(sizes), (math.prod(sizes),))
        if by_part and by_combination:
            if layout is None:
                raise InputError(
                    f"env.mask_layout: an action mask of shape {list(mask.shape)} for parts with "
                    f"{sizes} choices can be read in two ways. Set it to `parts` if the mask has "
                    "entries for each part, or to `combinations` if it has one for each of those."
                )
            by_part = layout == "parts"
        elif len(sizes) > 1 and {"parts": by_combination, "combinations": by_part}.get(
            layout or ""
        ):
            raise InputError(
                f"env.mask_layout: a mask of shape {list(mask.shape)} is not one of {layout}, "
                f"for parts with {sizes} choices."
            )
        if not sizes or not (by_part or by_combination):
            raise _misfit(mask, sizes, path)
        yield _Section(each if by_part else [tuple(sizes)], path, len(mask.shape))
    else:
        if isinstance(tree, _Integers) and tree.shape:  # Gymnasium's way: a tuple of masks.
            count = len(tree.sizes) // tree.shape[0]
            rest = (tree.sizes[i : i + count] for i in range(0, len(tree.sizes), count))
            tree = tuple(_Integers(tree.shape[1:], own, tree.start) for own in rest)
        entries = dict(_items(mask))
        keys = dict(_items(tree)).keys() if isinstance(tree, dict | tuple) else set()
        if not entries.keys() <= keys or (isinstance(mask, tuple) and entries.keys() != keys):
            raise _misfit(mask, sizes, path)
        for key, part in _items(tree):
            yield from _read_mask(part, entries.get(key), layout, (*path, key))


def _misfit(mask: Any, sizes: list[int], path: tuple) -> InputError:
    shapes = jax.tree.map(lambda leaf: str(list(leaf.shape)), mask)
    name = "The action mask" + "".join(f"[{key!r}]" for key in path)
    if not sizes:
        return InputError(f"{name} is for a Box, and only discrete actions can be masked.")
    wanted = "one entry for each"
    if len(sizes) > 1:
        wanted = "a mask for each part, or one array with an entry for each combination"
    return InputError(
        f"{name} has shape {str(shapes).replace(chr(39), '')}, and the action has {sizes} "
        f"choices. It needs {wanted}."
    )

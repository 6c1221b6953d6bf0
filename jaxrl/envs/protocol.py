"""The one protocol that every suite of environments implements."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree, UInt32

from jaxrl.config.schema import Config, EncodingConfig
from jaxrl.envs.info import info_entries, info_entry, own_entries
from jaxrl.envs.roster import Roster
from jaxrl.envs.spaces import Spaces, View
from jaxrl.envs.variation import Variation
from jaxrl.support.errors import InputError, did_you_mean

TracedParams = Mapping[str, Any]
"""Real-valued `env.params`, so that changing them compiles nothing. Each is one number, or one for
each observer."""
MODEL = "__model__"
"""Among those: the arrays in which the observers' models differ."""
LIMIT_KEYS = (
    *("max_steps_in_episode", "max_timesteps", "max_episode_steps"),
    *("episode_length", "max_steps", "time_limit"),
)
"""What the suites call an environment's own time limit."""


class TimeStep(NamedTuple):
    """What came of one step of every observer."""

    state: PyTree[Array]
    view: View
    """Where the step led: at an episode's end, its final observation."""
    reward: Float[Array, " observer"]
    terminated: Bool[Array, " observer"]
    truncated: Bool[Array, " observer"]
    """Never set together with `terminated`."""
    info: dict[str, Any]
    restart: tuple[Bool[Array, " observer"], View] | None = None
    """If the state is carried across episodes: whether it has begun another, and what it shows."""


class Moment(NamedTuple):
    """One observer, on the host, for drawing."""

    state: PyTree[np.ndarray]
    observation: PyTree[np.ndarray]
    traced: TracedParams


class Environment(ABC):
    """What is known about an environment, wherever it runs."""

    spaces: Spaces
    encoding: EncodingConfig
    limit: int | None
    """No episode is longer than this."""
    info_shapes: dict[str, Any]
    traced_params: TracedParams
    roster: Roster | None = None
    """If it has several agents."""
    variation: Variation = Variation()
    reward_terms: tuple[str, ...] = ()
    """The entries of `info` that its suite splits the reward into."""
    has_model = False
    """`env.randomize_model` applies to it."""
    observers: int | None = None
    """How many there must be, as in a vector environment."""
    has_independent_copies = True
    """Otherwise only one run can play it at a time."""
    has_gaps = False
    """A reset takes a tick of its own, which is no step. A rollout marks it as not `valid`."""
    horizon_is_task: bool = False
    """Nothing follows the time limit, so bootstrapping past it would invent value."""
    carried: tuple[str, ...] = ()
    """The parts of a JAX environment's state that outlast an episode."""
    needs_carrying = False
    """The probe of a new run has found that play depends on those."""
    image_layout: str | None = None
    """As its suite has it, where a small grid's shape would suggest the other."""
    frame_rate: float = 25
    warnings: list[str]
    """What may not have been read as its author meant."""

    @abstractmethod
    def random_observations(self) -> Iterator[PyTree[np.ndarray]]:
        """Batches of what a few hundred random steps show. They are the same each time."""

    def pays_all_alike(self) -> bool:
        """Whether its players are partners, who all get the same in every game."""
        return False

    def _refuse_normalizer(self, wrapper: str, of_rewards: bool, is_new: bool) -> None:
        """A run that has already trained with one must still open."""
        problem = (
            f"{wrapper} keeps statistics for each observer, which start afresh in evaluation and "
            "are not saved, so the scores would be wrong. Remove it, and set "
            f"normalize.{'rewards' if of_rewards else 'observations'} to true."
        )
        if is_new:
            raise InputError(problem)
        self.warnings.append(problem)

    def fingerprinted(self, passed: Any) -> Any:
        """What stands for the user's object in a run's fingerprint."""
        return passed

    def check_run(self, config: Config) -> None:  # noqa: B027 (Most have nothing to refuse.)
        """Refuse the keys that this environment cannot train under."""

    @property
    def state_bytes(self) -> int:
        """What one observer's state takes on the device."""
        return 0

    def info_of(self, name: str, agent: str) -> str:
        """The entry of `info` that one of several agents gets for a name: its own, if any."""
        own = f"{name}/{agent}"
        return name if info_entry(self.info_shapes, own) is None else own

    def info_matching(self, patterns: Sequence[str], key: str) -> tuple[str, ...]:
        """The names of the numbers in `info` that these match. A plain name stands for itself."""
        found: list[str] = []
        for pattern in patterns:
            if not re.search(r"[*?]", pattern):
                found.append(pattern)
                continue
            entries = info_entries(own_entries(self.info_shapes))
            numbers = sorted(name for name, x in entries if getattr(x, "size", None) == 1)
            spellings = pattern, pattern.replace(".", "/")
            own = [x for x in numbers if any(fnmatch.fnmatchcase(x, each) for each in spellings)]
            if not own:
                hint = did_you_mean(pattern, numbers)
                raise InputError(f"{key}: no number in the info matches {pattern!r}. {hint}")
            found += own
        return tuple(dict.fromkeys(found))

    def check_info(self, names: Sequence[str], key: str = "logging.info") -> None:
        """Refuse names that are not those of single numbers in `info`."""
        for name in names:
            found = info_entry(self.info_shapes, name)
            if found is None:
                hint = did_you_mean(name, dict(info_entries(own_entries(self.info_shapes))))
                raise InputError(f"{key}: the environment's info has no {name!r}. {hint}")
            if getattr(found, "size", None) != 1:
                raise InputError(f"{key}: {name!r} is not a single number.")


class JaxEnvironment(Environment):
    """All the observers as pure functions. The core starts their new episodes."""

    @abstractmethod
    def reset(
        self, keys: Key[Array, " observer"], traced: TracedParams
    ) -> tuple[PyTree[Array], View]:
        """The states and the views that episodes start from."""

    @abstractmethod
    def step(
        self,
        keys: Key[Array, " observer"],
        state: PyTree[Array],
        action: PyTree[Array],
        length: Int[Array, " observer"],
        traced: TracedParams,
    ) -> TimeStep:
        """Take each episode's step number `length`, counted from 1. Never reset."""

    def draw_models(self, keys: UInt32[Array, "observer 2"]) -> TracedParams:
        """What `env.randomize_model` adds to the observers' params."""
        return {}

    def check_drawable(self) -> None:
        raise InputError("The environment cannot be drawn.")

    def draw(self, moments: Sequence[Moment]) -> Iterator[np.ndarray]:
        """The frames of an episode."""
        raise NotImplementedError


class HostEnvironment(Environment):
    """An environment that cannot be compiled. A tick gives a NumPy record for each observer.

    Its fields `reward`, `terminated`, `done` and `info` describe the step, and `next` is where
    that led. `now` is what to act on: `next`, or after `done` the start of another episode.
    """

    probe: Any
    """What trying its copies has shown."""

    @property
    @abstractmethod
    def copy_bytes(self) -> int:
        """The least memory that one observer's copy takes on the host."""

    @abstractmethod
    def processes(self, observers: int, groups: int = 1) -> int:
        """The fewest that such a pool starts. Refuses one whose observers would play otherwise."""

    @abstractmethod
    def pool(
        self,
        observers: int,
        info: Sequence[str] = (),
        ticks_at_once: int = 1,
        groups: int = 1,
        lanes: int = 1,
    ) -> Any:
        """Start the environments, recording these entries of `info`. The caller closes the pool.

        `ticks_at_once` is how many ticks the workers are expected to play for each message,
        `groups` how many sets of `observers` there will be, and `lanes` how many such pools share
        the cores.
        """

    @abstractmethod
    def filming(self, frames: list[np.ndarray], most: int, info: Sequence[str] = ()) -> Any:
        """A pool of one observer in this process, which adds up to `most` pictures to `frames`."""

    @abstractmethod
    def view(self, column: np.ndarray) -> View:
        """Read the `now` or `next` field of records."""


def any_key() -> Key[Array, ""]:
    """A key of the kind that environments get, for tracing them."""
    return jax.random.key(0, impl="threefry2x32")


def unread_masks(returned: Iterable[Any], kept: Iterable[Any], remedy: str) -> list[str]:
    """A warning if a name looks like an action mask's. `returned` is from observations and info."""
    pattern = r"(?i)(?!_).*(action.*mask|mask.*action|(legal|valid|avail(able)?)_actions).*"
    found = [name for name in returned if name == "mask" or re.fullmatch(pattern, str(name))]
    found += [name for name in kept if re.fullmatch(pattern, str(name))]
    return [
        f"The environment has `{name}`, which is not read as an action mask, so every action may "
        f"be played. To have it obeyed, {remedy}."
        for name in found[:1]
    ]


def shorter_limit(own: int | None, imposed: int | None) -> int | None:
    return min((limit for limit in (own, imposed) if limit is not None), default=None)


def overruled_limit(params: Mapping[str, Any], time_limit: int | None) -> str | None:
    """The key that asks for episodes longer than `time_limit` allows, if there is one."""
    counts = {key: x for key, x in params.items() if key in LIMIT_KEYS and type(x) in (int, float)}
    return next((key for key, x in counts.items() if time_limit and x > time_limit), None)


def size_key(params: Mapping[str, Any], limit: int | None = None) -> str | None:
    """The key most likely to have made an environment large: its largest count but the limit."""
    counts = {key: n for key, n in params.items() if type(n) in (int, float) and n % 1 == 0}
    counts = {key: count for key, count in counts.items() if count != limit}
    return f"env.params.{max(counts, key=counts.__getitem__)}" if counts else None

"""A trained policy: as a checkpoint holds it, and as a function from observations to actions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from jaxrl.config.schema import Config, is_within
from jaxrl.core.agent import Agent, Selection
from jaxrl.core.state import PolicyState
from jaxrl.core.stored_state import stored_policy
from jaxrl.core.team import Team, make_agent, part_of
from jaxrl.envs.actions import Discrete, Noise, as_member
from jaxrl.envs.encoding import listed
from jaxrl.envs.spaces import Field, Spaces, View, entry
from jaxrl.numerics import trees
from jaxrl.numerics.streams import to_uniform
from jaxrl.runs.checkpoints import Checkpoint
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Trained:
    agent: Agent
    state: PolicyState
    steps: int
    selection: Selection
    """How it is scored, and how it acts once it is handed over."""
    score: float | None = None
    """Its mean return, if the run evaluated it."""

    @classmethod
    def from_checkpoint(cls, agent: Agent, checkpoint: Checkpoint) -> "Trained":
        state, notes = stored_policy(agent, checkpoint), checkpoint.notes
        steps, greedy = notes.steps, agent.config.evaluation.greedy
        scored = notes.selection
        samples = scored == "sampled" if greedy is None else not greedy
        selection: Selection = "sampled" if samples else "greedy"
        is_scored = notes.evaluated_at == steps and scored in (None, selection)
        score = notes.evaluation.get("final") if is_scored else None
        return cls(agent, state, steps, selection, score)

    def of_agent(self, name: Any) -> "Trained":
        """The policy that one of several agents has. Where all share one, None will do."""
        own = acting_for(self.agent, name)
        if not isinstance(self.agent, Team):
            return self
        return replace(
            self, agent=own, state=part_of(self.state, list(self.agent.members)[own.index])
        )


def acting_for(team: Agent, name: Any) -> Agent:
    if not isinstance(team, Team):
        if name is not None:
            raise InputError("agent: this run has only one agent. Leave it out.")
        return team
    policy_of = team.lineup.policy_of
    if name is None and len(team.members) > 1:
        raise InputError(
            f"This run has the policies {', '.join(team.members)}, so name one of its agents: "
            f"{', '.join(policy_of)}."
        )
    if name is not None and str(name) not in policy_of:
        raise InputError(f"There is no agent {name!r}. {did_you_mean(str(name), policy_of)}")
    return team.members[next(iter(team.members)) if name is None else policy_of[str(name)]]


class Policy:
    """Takes one observation or a batch, and returns NumPy actions ready for the environment.

    It also works under `jit` and `vmap`, where one that samples needs a `key`.
    """

    def __init__(self, trained: Trained, random: np.random.Generator) -> None:
        self._trained, self._agent = trained, trained.agent
        self._act = jax.jit(partial(_act_on_bits, trained))
        self.samples = trained.selection == "sampled"
        """Whether it draws its actions. Otherwise it takes the likeliest."""
        self._random = random

    def __call__(self, observations: Any, *, mask: Any = None, key: Any = None) -> Any:
        if self._agent.recurrent:
            raise InputError(
                "This policy has memory. Start from state = policy.initial_state(n), "
                "and call state, actions = policy.step(state, observations)."
            )
        return self.step({}, observations, mask=mask, key=key)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """What it is made from, for an environment that holds it: to be copied or fingerprinted."""
        agent, state, steps, selection, _ = vars(self._trained).values()
        objects = UserObjects(*(component.passed for component in agent.components))
        index = (agent.index,) if agent.index else ()
        return _rebuilt, (agent.config, objects, jax.device_get(state), steps, selection, *index)

    def initial_state(self, n: int = 1) -> PyTree[Array]:
        """The memory of `n` observers at the start of an episode."""
        return self._agent.initial_memory(n)

    def step(
        self, state: PyTree[Array], observations: Any, *, mask: Any = None, key: Any = None
    ) -> tuple[Any, Any]:
        """Return `(state, actions)`."""
        view, is_batch = checked_view(self._agent, observations, mask)
        size = trees.row_count(view)
        if self._agent.recurrent and trees.row_count(state) != size:
            raise InputError(f"The state is for {trees.row_count(state)} observers, not {size}.")
        shape = size, self._agent.actions.noise_size
        bits: Any = None
        if self.samples and key is not None:
            bits = jax.random.bits(key, shape, jnp.uint32)
        elif self.samples:
            bits = self._random.integers(2**32, size=shape, dtype=np.uint32)
        state, actions = self._act(state, view, bits)
        if not trees.is_traced(actions):
            actions = jax.tree.map(np.asarray, actions)
        elif self.samples and key is None:
            raise InputError(
                "This policy samples its actions, and under jit or vmap it would draw only once. "
                "Pass a JAX random key as key=."
            )
        actions = as_member(self._agent.actions, actions)
        return state, actions if is_batch else trees.take(actions, 0)


def _rebuilt(
    config: Config,
    objects: UserObjects,
    state: Any,
    steps: int,
    selection: Selection,
    index: int = 0,
) -> Policy:
    # Unseeded, or the copies of an environment would all draw the same actions.
    agent = make_agent(config, objects)
    agent = list(agent.members.values())[index] if isinstance(agent, Team) else agent
    return Policy(Trained(agent, state, steps, selection), np.random.default_rng())


def act(
    agent: Agent, state: PolicyState, memory: PyTree[Array], view: View, noise: Noise | None
) -> tuple[PyTree[Array], Any]:
    """Greedily, unless there is noise to sample with."""
    actor = agent.actor(state, "greedy" if noise is None else "sampled")
    decision = actor(agent.inputs(view, memory), noise)
    return decision.memory, agent.actions.for_env(decision.action)


def _act_on_bits(trained: Trained, memory: Any, view: View, bits: Any) -> tuple[Any, Any]:
    noise = None if bits is None else trained.agent.actions.noise(to_uniform(bits))
    return act(trained.agent, trained.state, memory, view, noise)


def with_blanks(agent: Agent, read: PyTree[Array]) -> PyTree[Array]:
    """A whole observation, from a batch of the arrays that the policy reads. The rest is zeros."""
    spaces = agent.task.spaces
    arrays = dict(zip(agent.task.groups.policy, jax.tree.leaves(read), strict=True))
    rows, xp = trees.row_count(read), jnp if trees.is_traced(read) else np
    leaves = [
        arrays[name] if name in arrays else xp.zeros((rows, *field.shape), field.dtype)
        for name, field in spaces.fields.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(spaces.observation), leaves)


def checked_view(agent: Agent, observations: Any, mask: Any) -> tuple[View, bool]:
    """A batch, from one observation or several, and whether there were several."""
    spaces = agent.task.spaces
    read = agent.task.groups.only(spaces.observation, agent.task.groups.policy)
    leading = set()

    def named_batch(path: Any, field: Field, part: Any) -> Any:
        try:
            return as_batch(field, part)
        except InputError as error:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise InputError(f"{name}: {error}" if path else str(error)) from None

    def as_batch(field: Field, part: Any) -> Any:
        is_traced = trees.is_traced(part)
        array: Any = jnp.asarray(part) if is_traced else np.asarray(part)
        if array.dtype.kind in "OSU":
            raise InputError(f"Expected an array of numbers, and got {part!r:.80}.")
        extra = array.ndim - len(field.shape)
        if extra not in (0, 1) or array.shape[extra:] != field.shape:
            raise InputError(
                f"Expected an observation of shape {list(field.shape)}, or a batch of them, "
                f"and got shape {list(array.shape)}."
            )
        if field.categories and not is_traced and not np.isin(array, field.categories).all():
            # One-hot encoding would turn it into zeros, and the action would mean nothing.
            raise InputError(
                f"Expected an observation from {field.categories[0]} to "
                f"{field.categories[-1]}, and got {np.setdiff1d(array, field.categories)[0]}."
            )
        if not is_traced:
            _check_finite(array)
        if field.categories:
            array = array.astype(field.dtype)
        elif array.dtype.itemsize == 8:  # JAX would wrap an integer that has over 32 bits.
            array = array.astype(np.float32)
        leading.add(array.shape[:extra])
        return array if extra else array[None]

    if mask is None and spaces.mask_key:
        mask = entry(observations, spaces.mask_key)
    if isinstance(observations, Mapping):
        observations = {k: part for k, part in observations.items() if k not in spaces.left_out}
    own = agent.task.groups.own
    is_bare = own and all(is_within(x, f"observation.{own}") for x in agent.task.groups.policy)
    full = spaces.observation[own] if is_bare else spaces.observation
    batch = jax.tree.map_with_path(named_batch, read, _laid_out(read, full, observations))
    if len(leading) > 1:
        raise InputError("The parts of the observation have different batch sizes.")
    if mask is not None:
        mask = _checked_mask(spaces, mask, trees.row_count(batch))
    elif spaces.mask is not None:
        inside = f", or as the observation's {spaces.mask_key!r}" if spaces.mask_key else ""
        raise InputError(
            "This policy was trained with an action mask, so it never learned to avoid forbidden "
            f"actions. Pass the environment's mask as mask=, true for each allowed action{inside}."
        )
    return View(with_blanks(agent, batch), mask), leading != {()}


def _check_finite(array: Shaped[np.ndarray, "..."]) -> None:
    """As the network will see it. From NaN scores, a greedy choice is just the first action."""
    with np.errstate(over="ignore"):
        wrong = ~np.isfinite(array.astype(np.float32, copy=False))
    if wrong.any():
        raise InputError(
            f"Expected an observation of finite float32 numbers, with no NaN, and got "
            f"{array[wrong][0]} at index {np.argwhere(wrong)[0].tolist()}."
        )


def _laid_out(like: Any, full: Any, value: Any) -> Any:
    """Named parts in the containers of `like`, whether they came in those or in mappings.

    Any other part of the `full` observation may be given too, and is left out.
    """
    names = list(like) if isinstance(like, dict) else getattr(like, "_fields", None)
    if not jax.tree.leaves(like):
        return like
    if names is None:
        return jax.tree.map(
            lambda own, part: own and part, like, value, is_leaf=lambda x: x is None
        )
    keys = set(value.keys() if isinstance(value, Mapping) else getattr(value, "_fields", ()))
    needed = [name for name in names if jax.tree.leaves(entry(like, name))]
    if missing := [repr(name) for name in needed if name not in keys]:
        raise InputError(f"Expected a dict with the keys {listed(missing)}, which are missing.")
    if unknown := sorted(map(repr, keys - set(full if isinstance(full, dict) else names))):
        raise InputError(f"Expected a dict without the keys {listed(unknown)}.")
    parts = {x: _laid_out(entry(like, x), entry(full, x), entry(value, x)) for x in names}
    return parts if isinstance(like, dict) else type(like)(**parts)


def _checked_mask(spaces: Spaces, mask: Any, size: int) -> Any:
    xp: Any = jnp if trees.is_traced(mask) else np
    shapes = spaces.mask
    if shapes is None:
        if not isinstance(spaces.actions, Discrete):
            raise InputError("A mask needs discrete actions, or an environment that has masks.")
        shapes = jax.ShapeDtypeStruct((spaces.actions.size,), bool)

    def as_batch(like: Any, part: Any) -> Any:
        part = xp.asarray(part, bool)
        if part.shape not in [(*rows, *like.shape) for rows in ((), (1,), (size,))]:
            raise InputError(
                f"Expected one mask or {size}, each of shape {list(like.shape)} with one entry "
                f"for each action, and got shape {list(part.shape)}."
            )
        return xp.broadcast_to(part, (size, *like.shape))

    try:
        return jax.tree.map(as_batch, shapes, _nested(shapes, mask))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError):
        layout = jax.tree.map(lambda like: list(like.shape), shapes)
        raise InputError(f"Expected a mask laid out as the environment's: {layout}.") from None


def _nested(like: Any, value: Any) -> Any:
    """Lists and other mappings, as the tuples and dicts of `like`."""
    if isinstance(like, dict):
        return {key: _nested(part, value[key]) for key, part in like.items()}
    if isinstance(like, tuple):
        return tuple(_nested(*pair) for pair in zip(like, value, strict=True))
    return value

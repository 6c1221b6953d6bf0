"""JaxMARL's environments, and a user's own with that interface."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.host.making import named_arguments
from jaxrl.envs.info import MASK_NAMES, reward_entry
from jaxrl.envs.jax.observer import RANDOM_EPISODES, ObserverEnvironment, one_number
from jaxrl.envs.jax.params import Found, Limit, checked_count, refusing_params
from jaxrl.envs.protocol import Moment, TimeStep, TracedParams
from jaxrl.envs.roster import AGENTS, TURNS, WORLD, Roster, Turn, agent_names
from jaxrl.envs.spaces import Field, View, as_mask, entry
from jaxrl.support.components import import_extra
from jaxrl.support.errors import InputError, did_you_mean

_LONGEST_TRIAL = 10_000
# Their observations show the time, or nothing follows their last step.
_HORIZON_IS_TASK = ("overcooked", "switch_riddle")


class JaxmarlEnvironment(ObserverEnvironment):
    def __init__(self, found: Found, config: EnvConfig, encoding: EncodingConfig) -> None:
        env = found.env
        self._ids = list(env.agents)
        self._names = agent_names(self._ids)
        self.roster = Roster(tuple(self._ids), classes=_classes(env))
        self._family = _family(env)
        self.image_layout = "channels_last" if self._family else None
        self._resets_itself = _has_own_step(env)
        self.horizon_is_task = self._resets_itself or self._family.startswith(_HORIZON_IS_TASK)
        super().__init__(found, config, encoding)

    @property
    def frame_rate(self) -> float:  # type: ignore[override]
        return 10

    def check_drawable(self) -> None:
        if self._family not in ("mpe", "overcooked"):
            super().check_drawable()

    def draw(self, moments: Sequence[Moment]) -> Iterator[np.ndarray]:
        from jaxrl.envs import drawing

        if self._family == "mpe":
            places = np.array([moment.state.p_pos for moment in moments])
            return drawing.particles(places, np.asarray(self._env.rad), self._env.colour)
        if self._family == "overcooked":
            return (drawing.kitchen(x.observation[AGENTS][self._names[0]]) for x in moments)
        return super().draw(moments)

    def _action_space(self) -> Any:
        return SimpleNamespace(spaces=self._by_name(self._env.action_space))

    def _observation_space(self) -> Any:
        seen = self._layout[1].observation[AGENTS]
        if self._family == "overcooked":  # It declares pixels, and gives flags and small counts.
            own = {name: Field(x.shape, x.dtype) for name, x in seen.items()}
        else:
            try:
                own = self._by_name(self._env.observation_space)
            except (AttributeError, KeyError, NotImplementedError):
                return None
        return SimpleNamespace(spaces={AGENTS: SimpleNamespace(spaces=own)})

    def _find_limit(self) -> int | None:
        """Some episodes last a step more than `max_steps`. A user's may mean something else."""
        if (most := self._params.max_steps_in_episode) is None:
            return None
        if self._family:
            return most + (self._family in ("mpe", "smax"))
        if most > _LONGEST_TRIAL:
            return most + 1
        longest = int(self.play_at_random(RANDOM_EPISODES, most + 2)[0].max())
        return {most: most, most + 2: None}.get(longest, most + 1)

    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Any, View]:
        observations, state = self._env.reset(key)
        return state, self._joint_view(observations, state, jnp.ones(len(self._ids), bool))

    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        step = self._env.step if self._resets_itself else self._env.step_env
        actions = dict(zip(self._ids, map(action.get, self._names), strict=True))
        observations, state, rewards, dones, info = step(key, state, actions)
        rewards = self._of_each("reward", rewards)
        rewards = {name: one_number("reward", x, jnp.float32) for name, x in rewards.items()}
        done = one_number("done flag", dones["__all__"], bool)
        gone = jnp.array([one_number("done flag", dones.get(x, done), bool) for x in self._ids])
        most = None if self._resets_itself else self._params.max_steps_in_episode
        truncated = done & (most is not None and length >= most)
        # At the time limit, flags that are all set do not say who could have gone on.
        view = self._joint_view(observations, state, ~gone | (truncated & gone.all()))
        info = {name: self._split(x) for name, x in info.items()}
        info |= {reward_entry(name): x for name, x in rewards.items()}
        mean = jnp.array(list(rewards.values())).mean()
        return TimeStep(state, view, mean, done & ~truncated, truncated, info)

    def _joint_view(self, observations: Any, state: Any, acts: Array) -> View:
        own = self._of_each("observation", observations)
        own = {name: dict(x) if isinstance(x, Mapping) else x for name, x in own.items()}
        turns: Int[Array, " agent"] = jnp.where(acts, int(Turn.ACTS), int(Turn.WAITS))
        joint = {AGENTS: own, TURNS: turns.astype(jnp.int8)}
        world = observations.get(WORLD)
        if (world := self._ask("get_world_state", state) if world is None else world) is not None:
            joint[WORLD] = world
        given = self._ask("get_avail_actions", state) or self._ask("get_legal_moves", state) or {}
        masks = {}
        for index, (agent, name) in enumerate(zip(self._ids, self._names, strict=True)):
            found = [given.get(agent), *(entry(own[name], each) for each in MASK_NAMES)]
            mask = next((each for each in found if each is not None), None)
            if mask is not None and not hasattr(self._env.action_space(agent), "low"):
                # One that is done may have no action left, and must be given some all the same.
                masks[name] = jax.tree.map(
                    lambda x, waits=~acts[index]: x | (waits & ~x.any()), as_mask(mask, jnp)
                )
        return View(joint, masks or None)

    def _ask(self, method: str, state: Any) -> Any:
        """None if the environment has no such method. A wrapper may have wrapped the state too."""
        env = self._env
        while _is_wrapper(env) and not hasattr(type(env), method):
            env, state = env._env, getattr(state, "env_state", state)
        with contextlib.suppress(NotImplementedError):
            return getattr(env, method, lambda _: None)(state)
        return None

    def _of_each(self, what: str, given: Any) -> dict[str, Any]:
        if not (isinstance(given, Mapping) and given.keys() >= set(self._ids)):
            raise InputError(
                f"The {what}s must be a dict with an entry for each of the agents, which are "
                f"{', '.join(map(repr, self._ids))}."
            )
        return self._by_name(given.get)

    def _split(self, found: Any) -> Any:
        """An entry of `info` that has a number for each agent is named by them."""
        if getattr(found, "shape", None) == (len(self._ids),):
            return dict(zip(self._names, found, strict=True))
        return found

    def _by_name(self, of_agent: Any) -> dict[str, Any]:
        return dict(zip(self._names, map(of_agent, self._ids), strict=True))


def _is_wrapper(env: Any) -> bool:
    return any(base.__name__ == "JaxMARLWrapper" for base in type(env).__mro__)


def _family(env: Any) -> str:
    """Such as `mpe`, for one of JaxMARL's own environments."""
    package, *rest = type(env).__module__.split(".")
    return rest[1] if package == "jaxmarl" and rest[:1] == ["environments"] else ""


def _has_own_step(env: Any) -> bool:
    """Then `step_env` would skip the user's code. But `step` hides the final observation."""
    for base in type(env).__mro__:
        if not base.__module__.startswith("jaxmarl.environments") and "step" in vars(base):
            return True
    return _is_wrapper(env) and not hasattr(type(env), "step_env") and _has_own_step(env._env)


def _classes(env: Any) -> dict[str, str]:
    try:
        classes = env.agent_classes() if callable(env.agent_classes) else env.agent_classes
    except (AttributeError, NotImplementedError):
        return {}
    listed = ((name, [x] if isinstance(x, str) else x) for name, x in classes.items())
    return {str(agent): str(name) for name, agents in listed for agent in agents}


def _imported() -> Any:
    """Its import prints, and points both streams at the terminal, which silences a notebook."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__")}
    try:
        sys.stdout = sys.__stdout__ = io.StringIO()  # type: ignore[misc, assignment]
        return import_extra("jaxmarl", "jaxmarl")
    finally:
        for name, stream in streams.items():
            setattr(sys, name, stream)


def find(name: str, params: dict[str, Any]) -> Found:
    jaxmarl = _imported()
    if name not in jaxmarl.registered_envs:
        hint = did_you_mean(name, jaxmarl.registered_envs)
        raise InputError(f"env.id: JaxMARL has no environment {name!r}. {hint}")
    if "max_steps" in params:
        params["max_steps"] = checked_count(params["max_steps"], "max_steps")
    # A config cannot hold these objects, so it names them.
    if name == "overcooked" and "layout" in params:
        layouts = import_module("jaxmarl.environments.overcooked").overcooked_layouts
        params["layout"] = _named("layout", params["layout"], layouts)
    if "SMAX" in name and "scenario" in params:
        maps = import_module("jaxmarl.environments.smax.smax_env").MAP_NAME_TO_SCENARIO
        params["scenario"] = _named("scenario", params["scenario"], maps)
    with refusing_params(name, params), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        env = jaxmarl.make(name, **params)
    if _family(env) == "mpe":  # These take any keyword, and ignore those that they do not know.
        named = [key for key in named_arguments(type(env)) if key != "**"]
        for key in params.keys() - set(named):
            kept = getattr(env, key, None)
            if not (isinstance(kept, jax.core.Tracer) or np.array_equal(kept, params[key])):  # type: ignore[arg-type]
                hint = did_you_mean(key, [*named, "max_steps"])
                raise InputError(f"env.params.{key}: {name} has no such parameter. {hint}")
    return adapt(env)


def _named(key: str, name: Any, known: Mapping[str, Any]) -> Any:
    if str(name) not in known:
        raise InputError(
            f"env.params.{key}: there is no {name!r}. {did_you_mean(str(name), known)}"
        )
    return known[str(name)]


def adapt(env: Any) -> Found:
    while type(env).__module__.startswith("jaxmarl.") and type(env).__name__.endswith("LogWrapper"):
        env = env._env  # It only counts returns, as jaxrl does.
    most = getattr(env, "max_steps", None)
    return Found(env, Limit(None if most is None else int(most)), adapter=JaxmarlEnvironment)

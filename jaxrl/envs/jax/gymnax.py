"""Any environment with gymnax's interface, in any of its versions: gymnax's own, or a user's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Key, PyTree

from jaxrl.config.schema import Convention, EncodingConfig, EnvConfig
from jaxrl.envs.jax import probe
from jaxrl.envs.jax.observer import RANDOM_EPISODES, ObserverEnvironment, one_number
from jaxrl.envs.jax.params import Found, inherits_limit, limit_fields, traceable
from jaxrl.envs.protocol import JaxEnvironment, Moment, TimeStep, TracedParams
from jaxrl.envs.spaces import View, as_mask
from jaxrl.numerics.trees import select
from jaxrl.support.errors import InputError

_BOOKKEEPING = {"terminated", "truncated", "final_observation"}
_HORIZON_IS_TASK = {"DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"}
_TRIAL_LIMITS = np.array([1, 2, 4], np.int32)
_MOST_TO_TRACE_AGAIN = 2000
"""Operations in a step."""
_MOST_TO_WAIT = 10_000
"""Steps, to see whether a limit has been lifted."""


class GymnaxEnvironment(ObserverEnvironment):
    """The interface leaves much open, so what a user's environment does is found by trying it."""

    own_limit = None

    def __init__(self, found: Found, config: EnvConfig, encoding: EncodingConfig) -> None:
        env = found.env
        self.bare, self._builtin = has_plain_auto_reset(type(env)), builtin_name(env)
        self.horizon_is_task = self._builtin in _HORIZON_IS_TASK
        self._has_two_flags, self._shows_its_resets = True, False
        """Found out when a step is first traced."""
        super().__init__(found, config, encoding)
        for name in (type(layer).__name__ for layer in layers(env)):
            if "normali" in name.lower() and "count" in self._state_names:  # As in PureJaxRL.
                self._refuse_normalizer(name, "rew" in name.lower(), encoding.is_new)
        if self.own_limit is not None and not self._has_two_flags:
            self._trace()  # Its one flag is read by the limit.
        # gymnax's own tasks and wrappers are known to be sound.
        is_users = any(not type(x).__module__.startswith("gymnax.") for x in layers(env))
        if encoding.is_new and is_users:
            self._probe(found.defaults)
        if self.carried and self.variation:
            raise InputError(
                f"{self.variation[0].key}: the environment resets itself, to pass on "
                f"{', '.join(self.carried)}, so jaxrl cannot give each episode its own values."
            )

    def params(self, traced: TracedParams) -> Any:
        params = super().params(traced)
        if self._builtin == "CartPole-v1":
            return _with_cartpole_sums(params, self._overrides)
        return params

    @property
    def frame_rate(self) -> float:  # type: ignore[override]
        return self._painter[1] if self._painter else JaxEnvironment.frame_rate

    def check_drawable(self) -> None:
        if self._builtin and not self._painter and not hasattr(self._env, "render"):
            from jaxrl.envs.drawing import PAINTERS

            raise InputError(f"{self._builtin} cannot be drawn. These can: {', '.join(PAINTERS)}.")
        if not self._painter:
            super().check_drawable()

    def draw(self, moments: Sequence[Moment]) -> Iterator[np.ndarray]:
        if not (painter := self._painter):
            return super().draw(moments)
        return (painter[0](x.state, self.params(x.traced), x.observation) for x in moments)

    @property
    def _painter(self) -> Any:
        """With its frame rate, for one of gymnax's own tasks in no wrapper."""
        from jaxrl.envs.drawing import PAINTERS

        return PAINTERS.get(self._builtin or "") if len(layers(self._env)) == 1 else None

    def _action_space(self) -> Any:
        return self._env.action_space(self._params)

    def _observation_space(self) -> Any:
        return declared_observation_space(self._env, self._params)

    def _traceable(self) -> TracedParams:
        whole = [part.name for part in self.variation]
        return traceable(self._env, self._params, self._overrides, self._play_once, whole)

    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[PyTree[Array], View]:
        params = self.params(traced)
        observation, state = (self._env.reset_env if self.bare else self._env.reset)(key, params)
        return state, self._masked_view(observation, state, params)

    def _step(
        self, key: Key[Array, ""], state: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        params, step = self.params(traced), self._env.step_env if self.bare else self._env.step
        observation, state, reward, *flags, info = step(key, state, action, params)
        terminated, truncated = self._ending(flags, state, params, info, length)
        view = shown = self._masked_view(observation, state, params)
        self._shows_its_resets = not self.bare and "final_observation" in info
        if self._shows_its_resets:
            observation = select(terminated | truncated, info["final_observation"], observation)
            view = self._masked_view(observation, state, params)
        first, last = (one_number("done flag", flags[at], bool) for at in (0, -1))
        own = {name: entry for name, entry in info.items() if name not in _BOOKKEEPING}
        restart = None if self.bare else (first | last, shown)
        return TimeStep(state, view, reward, terminated, truncated, own, restart)

    def _ending(
        self, flags: list[Any], state: Any, params: Any, info: Mapping[str, Any], length: Array
    ) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
        """Tell `terminated` from `truncated`, however the environment reports them."""
        if len(flags) == 1 and {"terminated", "truncated"} <= info.keys():
            flags = [info["terminated"], info["truncated"]]
        elif len(flags) == 1 and self.bare and hasattr(self._env, "is_truncated"):
            timed = hasattr(state, "time") and hasattr(params, "max_steps_in_episode")
            can_tell = timed or not self._uses_gymnaxs_limit
            flags = [*flags, self._env.is_truncated(state, params) if can_tell else 0]
        first, last = (one_number("done flag", flags[at], bool) for at in (0, -1))
        self._has_two_flags = len(flags) == 2
        if self._has_two_flags:
            return first, last
        # The older interface folds the time limit into `done`. It can be told apart, but
        # bootstrapping also needs the final observation, which an auto-reset hides.
        limit = self.own_limit if self.bare or "final_observation" in info else None
        truncated = jnp.asarray(False) if limit is None else length >= limit
        return first & ~truncated, truncated

    def _masked_view(self, observation: Any, state: Any, params: Any) -> View:
        """The mask may also come from a method."""
        view = self._view(observation)
        for name in self._mask_names if view.mask is None else ():
            if (method := getattr(self._env, name, None)) is not None:
                if name not in dir(self._env):  # A wrapper forwards it, but nests the state.
                    while hasattr(state, "env_state"):
                        state = state.env_state
                return view._replace(mask=as_mask(method(state, params), jnp))
        return view

    @property
    def _uses_gymnaxs_limit(self) -> bool:
        rule = getattr(self._env, "is_truncated", None)
        return self.bare and getattr(rule, "__module__", "").startswith("gymnax.")

    def _find_limit(self) -> int | None:
        """The length of the longest episode, from a field that really sets it."""
        limits, inherited = limit_fields(self._params), inherits_limit(self._params)
        if self._uses_gymnaxs_limit and inherited and hasattr(self._state_types, "time"):
            self.warnings.append(
                "Every episode lasts one step, as the parameters inherit max_steps_in_episode = 1 "
                "from gymnax. If that is not meant, set env.params.max_steps_in_episode."
            )
            return 1
        is_known = self._builtin is not None or (self._uses_gymnaxs_limit and not inherited)
        if is_known or Convention.DECLARED_LIMIT in self._conventions:
            return next(iter(limits.values()), None)
        for name, limit in limits.items():
            overrun = self._overrun(name, doubtful=inherited)
            if overrun is not None or name in self._overrides:
                return limit + (overrun or 0)
        if limits and not inherited:
            self.warnings.append(
                f"The environment's episodes do not end after {' or '.join(limits)} steps, so "
                "that is not taken for a time limit. env.time_limit sets one."
            )
        return None

    def _overrun(self, name: str, doubtful: bool) -> int | None:
        """Set a field to a few steps, and see by how many episodes outlast it: 0, 1 or None."""
        limits = _TRIAL_LIMITS.repeat(RANDOM_EPISODES)
        try:
            lengths = self.play_at_random(len(limits), limits + 2, **{name: limits})[0]
        except (TypeError, ValueError, IndexError):
            return 0  # It is read in Python, for instance to size an array.
        overrun = max(int((lengths - limits).max()), 0)
        lengths = lengths.reshape(-1, RANDOM_EPISODES)
        has_effect = (lengths != lengths[:1]).any()  # Very short episodes never reach it.
        return overrun if overrun < 2 and (has_effect or not doubtful) else None

    def _probe(self, defaults: Any) -> None:
        stepping = self._step_arguments(self._layout[0])
        if len(self._traced_step.trace(*stepping).jaxpr.eqns) <= _MOST_TO_TRACE_AGAIN:
            resetting = self._plain_reset, (stepping[0], stepping[-1])
            calls: Any = {"step": (self._plain_step, stepping), "reset": resetting}
            self.warnings += probe.tracing_warnings(calls)
        for name, default in limit_fields(defaults).items():
            wanted = min(self._overrides.get(name, 0), self.limit or 0)
            if 1 < default < min(wanted - 1, _MOST_TO_WAIT):
                lengths = set(self.play_at_random(probe.EPISODES, default + 2)[0].tolist())
                if lengths in ({default}, {default + 1}):
                    raise InputError(
                        f"env.params.{name} has no effect: the environment's own code still ends "
                        f"its episodes after {default:,} steps."
                    )
        if not self.bare:
            self.carried = ("anything",)  # So that steps say where it resets itself.
            carried = probe.carried_state(self, self._state_types, self._shows_its_resets)
            self.carried, self.needs_carrying = tuple(carried), any(carried.values())
        if self.needs_carrying and self.limit != self.own_limit:
            raise InputError(
                f"env.time_limit: the environment carries {', '.join(self.carried)} from one "
                "episode to the next, and cutting one off would reset that. Let it end its own."
            )


def declared_observation_space(env: Any, params: Any) -> Any:
    """None for an environment that declares none, which it need not."""
    try:
        space = env.observation_space
        return space(params) if callable(space) else space
    except (NotImplementedError, AttributeError, TypeError):
        return None


def layers(env: Any) -> list[Any]:
    """Each wrapper from the outermost in, and then the environment itself."""
    inner = getattr(env, "__dict__", {}).get("_env")
    return [env] if inner is None else [env, *layers(inner)]


def builtin_name(env: Any) -> str | None:
    """The id of the gymnax environment that this is, or wraps."""
    env = layers(env)[-1]
    return env.name if type(env).__module__.startswith("gymnax.env") else None


def has_plain_auto_reset(env_type: type) -> bool:
    """Whether `step` and `reset` only add an auto-reset, so that we may go beneath them.

    That saves a reset on every step. A wrapper, or a subclass with a `step` of its own, is
    called through the front door instead.
    """

    def owner(method: str) -> int | None:
        return next((i for i, base in enumerate(env_type.__mro__) if method in vars(base)), None)

    for outer, inner in (("step", "step_env"), ("reset", "reset_env")):
        outer_depth, inner_depth = owner(outer), owner(inner)
        if inner_depth is None or (outer_depth is not None and outer_depth <= inner_depth):
            return False
    return True


def _with_cartpole_sums(params: Any, overridden: Mapping[str, Any]) -> Any:
    """gymnax stores two of CartPole's derived quantities and never derives them again."""
    derived = {}
    if {"masscart", "masspole"} & overridden.keys() and "total_mass" not in overridden:
        derived["total_mass"] = params.masscart + params.masspole
    if {"masspole", "length"} & overridden.keys() and "polemass_length" not in overridden:
        derived["polemass_length"] = params.masspole * params.length
    return params.replace(**derived)

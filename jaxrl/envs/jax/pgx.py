"""Pgx's games. The players are named by their seats, so `player_0` always moves first."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, Key

from jaxrl.config.schema import EncodingConfig, EnvConfig
from jaxrl.envs.info import reward_entry
from jaxrl.envs.jax.observer import ObserverEnvironment
from jaxrl.envs.jax.params import Found, Limit, refusing_params
from jaxrl.envs.protocol import Moment, TimeStep, TracedParams, any_key
from jaxrl.envs.roster import AGENTS, TURNS, Roster, Turn
from jaxrl.envs.spaces import View
from jaxrl.support.components import import_extra
from jaxrl.support.errors import InputError, did_you_mean

_LONGEST_GAMES = {"tic_tac_toe": 9, "connect_four": 42, "kuhn_poker": 3}
# The first two planes of their observations are the mover's stones and the other player's.
_BOARDS = ("tic_tac_toe", "connect_four", "othello", "hex", "go")


class Game(NamedTuple):
    state: Any
    first: Int[Array, ""]
    """Pgx's id for the player who moved first, which it draws at random."""


class PgxEnvironment(ObserverEnvironment):
    frame_rate = 2

    def __init__(self, found: Found, config: EnvConfig, encoding: EncodingConfig) -> None:
        count = found.env.num_players
        self._players = tuple(f"player_{seat}" for seat in range(count)) if count > 1 else ()
        if self._players:
            self.roster, self.horizon_is_task = Roster(self._players, takes_turns=True), True
        self._choices = jax.eval_shape(found.env.init, any_key()).legal_action_mask.size
        super().__init__(found, config, encoding)

    def check_drawable(self) -> None:
        if _family(self._env) not in _BOARDS and not hasattr(self._env, "render"):
            raise InputError(f"This game cannot be drawn. These can: {', '.join(_BOARDS)}.")

    def draw(self, moments: Sequence[Moment]) -> Iterator[np.ndarray]:
        from jaxrl.envs.drawing import stones

        if hasattr(self._env, "render"):
            return super().draw(moments)
        games = (moment.state for moment in moments)
        return (stones(x.state.observation, x.state.current_player == x.first) for x in games)

    def _rendered_state(self, state: Game) -> Any:
        return state.state

    def _action_space(self) -> Any:
        choice: Any = spaces.Discrete(self._choices)
        if not self._players:
            return choice
        return SimpleNamespace(spaces=dict.fromkeys(self._players, choice))

    def _reset(self, key: Key[Array, ""], traced: TracedParams) -> tuple[Game, View]:
        state = self._env.init(key)
        game = Game(state, state.current_player)
        return game, self._game_view(game)

    def _step(
        self, key: Key[Array, ""], game: Any, action: Any, length: Array, traced: TracedParams
    ) -> TimeStep:
        if self._players:
            action = jnp.array([action[name] for name in self._players])[self._mover(game)]
        state = self._env.step(game.state, action, key)
        game, rewards = game._replace(state=state), jnp.roll(state.rewards, -game.first)
        info = {reward_entry(name): rewards[seat] for seat, name in enumerate(self._players)}
        view = self._game_view(game)
        return TimeStep(game, view, rewards.mean(), state.terminated, state.truncated, info)

    def _mover(self, game: Game) -> Int[Array, ""]:
        return (game.state.current_player - game.first) % len(self._players)

    def _game_view(self, game: Game) -> View:
        """The observation is the mover's, and the others get zeros."""
        seen, legal = game.state.observation, game.state.legal_action_mask
        if not self._players:
            return View(seen, legal)
        acts = (jnp.arange(len(self._players)) == self._mover(game)) & ~game.state.terminated
        seats = list(zip(self._players, acts, strict=True))
        own = {name: jnp.where(moves, seen, jnp.zeros_like(seen)) for name, moves in seats}
        turns = jnp.where(acts, int(Turn.ACTS), int(Turn.WAITS)).astype(jnp.int8)
        return View({AGENTS: own, TURNS: turns}, {name: legal | ~moves for name, moves in seats})


def _family(env: Any) -> str:
    package, _, name = type(env).__module__.partition(".")
    return name if package == "pgx" else ""


def find(name: str, params: dict[str, Any]) -> Found:
    pgx = import_extra("pgx", "pgx")
    if name not in pgx.available_envs():
        hint = did_you_mean(name, pgx.available_envs())
        raise InputError(f"env.id: Pgx has no game {name!r}. {hint}")
    env = pgx.make(name)
    if not params:
        return adapt(env)
    with refusing_params(name, params):  # The id of a game of Go has set its size.
        own = {"size": env.observation_shape[0]} if _family(env) == "go" else {}
        return adapt(type(env)(**own | params))


def adapt(env: Any) -> Found:
    return Found(env, Limit(_LONGEST_GAMES.get(_family(env))), adapter=PgxEnvironment)

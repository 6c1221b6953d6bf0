"""Small environments with several agents, each in JAX and as PettingZoo's twin."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

pettingzoo = pytest.importorskip("pettingzoo")
pgx = pytest.importorskip("pgx")

# [tick, agent]. The third agent is out after one action, and is paid at the end all the same.
PAY = np.array([[1, 0, 0], [1, 10, 0], [0, 0, 10]], "f4")


class Relay:
    """JaxMARL's interface. An agent sees which one it is, and earns `bonus` for naming itself."""

    agents, max_steps = ("runner_0", "runner_1", "runner_2"), 3

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def action_space(self, agent):
        return spaces.Discrete(3)

    def see(self, time):
        return {x: jnp.append(jnp.eye(3)[i], time) for i, x in enumerate(self.agents)}

    def reset(self, key):
        return self.see(0.0), jnp.int32(0)

    def step_env(self, key, time, actions):
        pay, done = jnp.asarray(PAY)[time], time == 2
        right = [(actions[x] == i) & ((i < 2) | (time == 0)) for i, x in enumerate(self.agents)]
        rewards = {x: pay[i] + self.bonus * right[i] for i, x in enumerate(self.agents)}
        dones = dict(zip([*self.agents, "__all__"], [done, done, True, done], strict=True))
        info = {"tip": {x: jnp.float32(i) for i, x in enumerate(self.agents)}}
        return self.see(time + 1.0), time + 1, rewards, dones, info

    def render(self, time):
        return np.full((8, 8, 3), 80 * int(time), np.uint8)


class Unlike:
    """A caller says its card, under a mask. Each mover steers to the place of its side."""

    agents, max_steps = ("caller", "mover_0", "mover_1"), 4

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "caller" else spaces.Box(0, 4, (1,))

    def see(self, card, heard):
        movers = {f"mover_{i}": {"heard": heard, "side": jnp.float32([i])} for i in range(2)}
        return movers | {"caller": jax.nn.one_hot(card, 2)}

    def get_avail_actions(self, state):
        return {"caller": jnp.array([1, 1, 0])}

    def reset(self, key):
        card = jax.random.randint(key, (), 0, 2)
        return self.see(card, jnp.zeros(3)), (card, jnp.int32(0))

    def step_env(self, key, state, actions):
        card, time = state[0], state[1] + 1
        heard = jax.nn.one_hot(actions["caller"], 3) * (time == 1)
        rewards = {f"mover_{i}": -abs(actions[f"mover_{i}"][0] - 1 - 2 * i) for i in range(2)}
        rewards["caller"] = jnp.where(actions["caller"] == 2, jnp.nan, actions["caller"] == card)
        return self.see(card, heard), (card, time), rewards, {"__all__": time == 4}, {}


class ParallelRelay(pettingzoo.ParallelEnv):
    """The third agent is cut off after one step, and a fourth joins for the last."""

    possible_agents = [f"runner_{i}" for i in range(4)]  # noqa: RUF012
    metadata, render_mode = {}, None

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def see(self, agents):
        seen = {x: np.float32([self.time, self.luck]) for x in agents}
        return seen, {x: {"action_mask": np.int8([1, 1, 0]), "tip": int(x[-1])} for x in agents}

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        self.agents, self.time, self.luck = self.possible_agents[:3], 0, self.random.random()
        return self.see(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents and 2 not in actions.values()
        rewards = {x: [*PAY[self.time], 7][int(x[-1])] for x in actions}
        self.time += 1
        terminated = dict.fromkeys(actions, self.time == 3)
        truncated = {x: x == "runner_2" for x in actions}
        self.agents = [x for x in self.agents if not (terminated[x] or truncated[x])]
        self.agents += ["runner_3"] * (self.time == 2)
        seen, infos = self.see([*actions, *self.agents])
        return seen, rewards, terminated, truncated, infos

    def render(self):
        return np.full((8, 8, 3), 80 * self.time, np.uint8)


class RaceState(NamedTuple):
    current_player: jax.Array
    observation: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    legal_action_mask: jax.Array
    time: jax.Array


class Race(pgx.Env):
    """The first seat moves, and then the second twice, and wins if its last move is 1."""

    id, version, num_players = "race", "v0", 2
    _init = _step = _observe = None

    def at(self, time, player, rewards):
        seen, mask = jax.nn.one_hot(time, 4), jnp.array([True, True, False])
        return RaceState(player, seen, rewards, time == 3, jnp.asarray(False), mask, time)

    def init(self, key):
        return self.at(jnp.int32(0), jax.random.randint(key, (), 0, 2), jnp.zeros(2))

    def step(self, state, action, key=None):
        won = (state.time == 2) & (action == 1)
        rewards = won * jnp.where(jnp.arange(2) == state.current_player, 1.0, -1.0)
        player = jnp.where(state.time == 1, state.current_player, 1 - state.current_player)
        return self.at(state.time + 1, player, rewards)


class TurnBasedRace(pettingzoo.AECEnv):
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012
    metadata, render_mode = {"is_parallelizable": True}, None

    def __init__(self, partners=False):
        self.partners = partners

    def observation_space(self, agent):
        return spaces.Box(0, 1, (4,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        assert agent == self.agent_selection
        return np.eye(4, dtype="f4")[self.time]

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = self.possible_agents[:], 0, "player_0"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {"player_0": {"action_mask": [1, 1, 0]}, "player_1": {}}

    def step(self, action):
        assert action != 2
        self.time, self.agent_selection = self.time + 1, "player_1"
        self.infos = {"player_0": {}, "player_1": {"action_mask": [1, 1, 0]}}
        if self.time == 3:
            self.rewards = {"player_0": action if self.partners else -action, "player_1": action}
            self.terminations = dict.fromkeys(self.agents, True)
        self._accumulate_rewards()


def always_one(observation):
    return 1


def never_one(observation, mask, agent):
    assert mask.tolist() == [True, True, False] and agent == f"player_{int(observation[0] == 0)}"
    return jnp.zeros((), int)


def cheat(observation):
    return 2

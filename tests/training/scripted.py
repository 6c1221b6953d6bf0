"""An environment whose episodes can be worked out by hand, and a way to train on it cheaply."""

import csv
import json
import os
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import spaces

import jaxrl
from jaxrl.core.team import make_agent
from jaxrl.drivers import programs
from jaxrl.runs import checkpoints
from jaxrl.training import session

LIMIT, OBSERVERS, TICKS = 5, 4, 3


@struct.dataclass
class Params:
    max_steps_in_episode: int = LIMIT
    # Episodes whose luck is below `risk` show these in place of the usual values.
    risk: float = 0.0
    bad_observation: float = 0.0
    bad_reward: float = 0.0


class Episode(NamedTuple):
    goal: jax.Array
    time: jax.Array
    luck: jax.Array


class Countdown:
    """Step t pays t. An episode ends at its goal of 1 to 7 steps, or is cut off at 5.

    It shows [goal, time, luck, the last action], and actions change nothing else.
    """

    default_params = Params()

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        length, luck = jax.random.uniform(key, (2,))
        state = Episode(jnp.floor(1 + 7 * length), jnp.float32(0), luck)
        return jnp.array([*state, -1.0]), state

    def step_env(self, key, state, action, params):
        state = state._replace(time=state.time + 1)
        unlucky = state.luck < params.risk
        noise = jnp.where(unlucky, jnp.sqrt(params.bad_observation), 0)  # NaN, if it is negative.
        observation = jnp.array([*state, action]) + noise
        reward = jnp.where(unlucky, params.bad_reward, state.time)
        ends = state.time >= state.goal, state.time >= params.max_steps_in_episode
        return observation, state, reward, *ends, {"left": state.goal - state.time}


_FAULTS = {"risk": 0.0, "bad_observation": 0.0, "bad_reward": 0.0}
_COMMON = {
    "total_steps": 600,
    "num_observers": OBSERVERS,
    "env": {"params": _FAULTS},
    "network": {"hidden": [4], "activation": "tanh", "layer_norm": None},
    "normalize": {"observations": False, "rewards": False},
    "algorithm": {"name": "reinforce", "learning_rate": 1e-3, "schedule": "constant"},
    "logging": {"sinks": [], "info": ["left"], "every_steps": 50},
    "monitor": {"enabled": False},
}
MODES = {
    "whole": _COMMON | {"evaluation": {"episodes": 0}},
    "fixed": _COMMON
    | {
        "algorithm": {"name": "reinforce", "learning_rate": 1e-3, "schedule": "linear"}
        | {"rollout_steps": TICKS, "baseline": "value"},
        "normalize": {"observations": True, "rewards": True},
        "evaluation": {"episodes": 8},
    },
}
_agents = {}


def _kept_agent(config, given):
    """`fit` compiles afresh for a user's environment, whose code may change. This one's cannot."""
    key = programs.structure(config, _FAULTS)
    if key not in _agents:
        _agents[key] = make_agent(config, given)
    return _agents[key]


def train(mode, folder, overrides=None, **options):
    # These runs are compared bit for bit, so they are compiled with the options that users get.
    as_users_do = mock.patch.dict(os.environ, XLA_FLAGS="")
    with as_users_do, mock.patch.object(session, "agent_for", _kept_agent):
        return jaxrl.fit(MODES[mode], overrides, run_dir=folder, env=Countdown(), **options)


def episodes(folder):
    with (folder / "episodes.csv").open(newline="") as file:
        return [{key: float(text) for key, text in row.items()} for row in csv.DictReader(file)]


def json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def manifest(folder):
    return json.loads((folder / "run.json").read_text())


def outcome(folder):
    """All that must be the same, bit for bit, in two runs of one config."""
    arrays = checkpoints.load_latest(folder).arrays
    state = {name: np.asarray(array).tobytes() for name, array in arrays.items()}
    return (folder / "episodes.csv").read_bytes(), state


def untimed_metrics(folder):
    rows = json_lines(folder / "metrics.jsonl")
    return [{k: v for k, v in row.items() if not k.startswith(("time", "speed/"))} for row in rows]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def after(count, action):
    """A callback that runs `action` on its call number `count`."""
    calls = iter(range(1, 10**9))

    def callback(_):
        if next(calls) == count:
            action()

    return callback


def raising(error):
    def action():
        raise error

    return action

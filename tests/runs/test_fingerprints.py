"""Code that trains differently never shares a fingerprint, and the same code always does."""

import json
import os
import runpy
import site
import subprocess
import sys

import pytest

import jaxrl
from jaxrl.runs.provenance import fingerprint

SOURCE = """
import functools, threading
import flax.linen as nn, gymnasium, jax, numpy as np, optax
import jaxrl

SCALE = {"reward": 1.0}
calls = []

@jax.jit
def squash(x):
    return jax.nn.tanh(x)

class Torso(nn.Module):
    width: int = 8
    init: object = nn.initializers.normal(0.1)

    @nn.compact
    def __call__(self, x, train):
        return squash(nn.Dense(self.width, kernel_init=self.init)(x))

class Base(jaxrl.PPO):
    @property
    def weight(self):
        return 0.25

class Mine(Base):
    def step_loss(self, params, steps):
        return {k: v * self.weight for k, v in super().step_loss(params, steps).items()}

class Shop(gymnasium.Env):
    kinds = {"tea", "jam", "figs", "rye"}

    def __init__(self, prices):
        self.prices, self.lock = prices, threading.Lock()
        self.action_space = gymnasium.spaces.Discrete(2)

    def step(self, action):
        calls.append(action)
        return SCALE["reward"]

def decaying(decay):
    return lambda rate: optax.adamw(rate, weight_decay=decay)

pole = gymnasium.make("CartPole-v1")
pole.unwrapped.gravity = 9.5
shop = Shop(np.arange(5000))
sgd = functools.partial(optax.sgd, momentum=0.9)
things = [nn.remat(Torso)(width=4), Mine, shop, decaying(0.01), sgd, pole]
"""
EDITS = [
    ("width=4", "width=5"),
    ("normal(0.1)", "normal(0.2)"),
    ("nn.tanh", "nn.relu"),
    ("0.25", "0.5"),
    ("v * self", "v + self"),
    ('"reward": 1.0', '"reward": 2.0'),
    ("np.arange(5000)", "np.where(np.arange(5000) == 2500, 0, np.arange(5000))"),
    ("Discrete(2)", "Discrete(3)"),
    ("decaying(0.01)", "decaying(0.02)"),
    ("optax.adamw", "optax.lion"),
    ("optax.sgd", "optax.rmsprop"),
    ("momentum=0.9", "momentum=0.8"),
    ("9.5", "9.6"),
]


def loaded(source, **cell):
    exec(source, cell)
    return cell


def prints(cell):
    return [fingerprint(thing) for thing in cell["things"]]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_changes_the_one_thing_that_uses_it(old, new):
    before, after = prints(loaded(SOURCE)), prints(loaded(SOURCE.replace(old, new)))
    assert sum(a != b for a, b in zip(before, after, strict=True)) == 1


def test_comments_docstrings_and_use_change_nothing():
    noted = SOURCE.replace("action):\n", 'action):\n        "Sell."\n        # More.\n')
    cell = loaded("\n\n" + noted)
    cell["shop"].step(cell["shop"].action_space.sample())
    cell["Mine"].Config()
    assert prints(cell) == prints(loaded(SOURCE))


@pytest.mark.parametrize(("origin", "count"), [("dir_info", 2), ("archive_info", 1)])
def test_a_package_is_the_users_if_installed_from_source(tmp_path, monkeypatch, origin, count):
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    (record := tmp_path / "mine-1.dist-info").mkdir()
    (record / "direct_url.json").write_text(json.dumps({origin: {}}))
    (record / "RECORD").write_text("mine.py,,\n")
    found = set()
    for number in (1, 2):
        (tmp_path / "mine.py").write_text(f"def make(): return {number}")
        found.add(fingerprint(runpy.run_path(str(tmp_path / "mine.py"))["make"]))
    assert len(found) == count


def test_a_script_in_another_process_agrees_with_a_cell(tmp_path):
    script = tmp_path / "script.py"
    ending = "from jaxrl.runs.provenance import fingerprint\nprint(*map(fingerprint, things))"
    script.write_text(SOURCE + ending)
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, script], text=True, env=environment)
    assert output.split() == prints(loaded(SOURCE, __name__=__name__))


RELEASED = {"Reinforce": "d01e66c7", "PPO": "04c6641e", "PQN": "f3aae931"}
RELEASED |= {"DQN": "87141217", "SAC": "6bee4fd1", "TD3": "8f504ef2"}


@pytest.mark.parametrize("name", RELEASED)
def test_a_new_key_of_ours_leaves_a_users_subclass_as_ff4f569_recorded_it(name):
    class Config(getattr(jaxrl, name).Config):
        weight: float = 1

    assert fingerprint(Config) == RELEASED[name]

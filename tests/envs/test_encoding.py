"""How images are read, and which runs keep an earlier reading."""

from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxrl.config.loading import load_config
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.encoding import describe_encoding, guesses
from jaxrl.envs.registry import make_env
from jaxrl.envs.task import Task
from jaxrl.policy.transfer import inherit_encoding
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError
from tests.envs.jax_envs import Corridor

STORED = Path(__file__).parents[1] / "stored"


def showing(shape, high=255, dtype="u1", peak=None, low=0):
    """Dark at first, and `peak` from the third step on."""

    class Showing(gymnasium.Env):
        observation_space = spaces.Box(low, high, shape, np.dtype(dtype))
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.zeros(shape, dtype), {}

        def step(self, action):
            self.time += 1
            seen = np.full(shape, (peak or high) * (self.time > 2), dtype)
            return seen, 0.0, self.time == 200, False, {}

    return Showing


def read(given, **keys):
    config = EnvConfig(**keys)
    env = make_env(config, given)
    found = env.spaces
    return found.observation, describe_encoding(found, True), list(guesses(env, config, True))


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((84, 84), "84x84 with 1 channel."),
        ((84, 84, 3), "84x84 with 3 "),
        ((4, 84, 84), "84x84 with 4 "),
        ((3, 60, 80), "60x80 with 3 "),
        ((12, 60, 80), "60x80 with 12 "),
        ((7, 7, 20), "7x7 with 20 "),
        ((10, 10, 7), "10x10 with 7 "),
        ((17, 9, 9), "9x9 with 17 "),
        ((6, 7, 2), "6x7 with 2 "),
        ((4, 84, 84, 1), "84x84 with 4 "),
        ((4, 60, 80, 3), "60x80 with 12 "),
        ((4, 4, 60, 80), "60x80 with 16 "),
        ((60, 80, 3, 4), "60x80 with 12 "),
    ],
)
def test_every_usual_layout_is_told_from_its_shape(shape, words):
    _, line, doubts = read(showing(shape))
    assert f"divided by 255, convolved as {words}" in line and not doubts


@pytest.mark.parametrize("shape", [(8, 8, 8), (4, 4, 12), (6, 7, 8)])
def test_a_shape_that_fits_both_layouts_is_pointed_out_until_the_key_settles_it(shape):
    assert "env.image_layout" in read(showing(shape))[2][0]
    for axis, layout in enumerate(["channels_last", "channels_first"]):
        field, _, doubts = read(showing(shape), image_layout=layout)
        assert (field.height_axis, doubts) == (axis, [])


@pytest.mark.parametrize(
    ("keys", "scale", "is_a_guess"),
    [
        ({"high": 1}, 1, False),
        ({"high": 9}, 9, False),
        ({"high": 255, "peak": 100}, 255, False),
        ({"high": 255, "peak": 10}, 10, True),
        ({"high": 1, "peak": 200}, 255, True),
        ({"high": 4000, "dtype": "u2"}, 4000, False),
        ({"low": -128, "high": 127, "dtype": "i1"}, 128, False),
        ({"high": 255, "dtype": "f4"}, 256, False),
        ({"high": 255, "dtype": "f4", "peak": 1}, 1, True),
        ({"low": -50, "high": 50, "dtype": "f4"}, 1, False),
        ({"high": 2**31 - 1, "dtype": "i4", "peak": 5}, 1, False),
    ],
)
def test_the_scale_follows_the_bounds_unless_the_values_stay_far_below(keys, scale, is_a_guess):
    field, _, doubts = read(showing((5, 5), **keys))
    assert (field.scale, any("env.image_scale" in x for x in doubts)) == (scale, is_a_guess)
    field, _, doubts = read(showing((5, 5), **keys), image_scale=50)
    assert (field.scale, doubts) == (50, [])


def test_a_jax_environment_is_read_alike():
    class Frames(Corridor):
        observation_space = None

        def see(self, state):
            return jnp.full((2, 6, 7), 2 * state.time, jnp.uint8)

    field, line, doubts = read(Frames)
    assert "uint8[2, 6, 7] divided by 8, convolved as 6x7 with 2 channels" in line and doubts
    assert jax.jit(field.encode)(np.full((2, 6, 7), 4, "u1")).max() == 0.5


def inherit(name, overrides=None, resumed=False, config=None):
    folder = STORED / "version_1" / name
    loaded = load_config(folder / "config.yaml" if config is None else config, overrides)
    config = inherit_encoding(loaded, UserObjects(), folder if resumed else None)
    return config, make_env(config.env, None, config.encoding).spaces


@pytest.fixture
def stored_envs(monkeypatch):
    monkeypatch.syspath_prepend(STORED)


def test_a_new_run_from_an_old_config_reads_its_environment_afresh(stored_envs):
    config, found = inherit("frames_first/run")
    assert (found.observation.scale, found.observation.height_axis) == (9, 1)
    assert config.encoding.conventions == ()
    assert inherit("off_centre/run")[1].actions.centre.tolist() == [4, 0.5]


def test_resuming_and_init_from_keep_the_old_reading_whatever_the_config(stored_envs):
    own = {"env.id": "gymnasium:stored_envs:StoredFrames-v0", "network.kind": "cnn"}
    source = {"init_from": str(STORED / "version_1" / "frames_first" / "run")}
    for keys in ({"resumed": True}, {"overrides": source}):
        config, found = inherit("frames_first/run", config=own, **keys)
        assert (found.observation.scale, found.observation.height_axis) == (255, 0)
        assert config.network.channels == (4,)
    with pytest.raises(InputError, match=r"^init_from: env\.image_scale would give"):
        inherit("frames_first/run", source | {"env.image_scale": 9}, config=own)
    source = {"init_from": str(STORED / "version_1" / "off_centre" / "run")}
    actions = inherit("off_centre/run", source, config={"env.id": "stored_envs:OffCentre"})[
        1
    ].actions
    assert actions.distribution(np.ones(2), None, 0.0).mean.tolist() == [1, 1]


@pytest.mark.parametrize("initial_std", [None, 0.5, 10])
def test_an_output_of_1_means_the_bound_whatever_the_first_deviation(initial_std):
    task = Task.of(load_config({"env.id": "Pendulum-v1", "network.initial_std": initial_std}))
    assert task.spaces.actions.distribution(np.ones(1), None, 0.0).mean == 2


def test_resuming_takes_arguments_as_the_run_had_them(tmp_path):
    stored = STORED / "version_1" / "frames_first" / "run"
    text = (stored / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text.replace("params: {}", 'params: {at: [3], n: "72"}'))
    (tmp_path / "run.json").write_bytes((stored / "run.json").read_bytes())
    for given, expected in (({"at": (3,), "n": "72"}, {"at": [3], "n": 72}), ({"n": "x"},) * 2):
        config = load_config({"env": {"id": "gymnasium:Any-v0", "params": given}})
        assert inherit_encoding(config, UserObjects(), tmp_path).env.params == expected

import math
from types import SimpleNamespace

import gymnax
import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.drawing import BLUE, CYAN, GREEN, ORANGE, PAINTERS, PAPER, encode_gif
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError


def blank(env_id):
    """A state, parameters and observation of the real types, with no compiling."""
    env, params = gymnax.make(env_id)
    shapes = jax.eval_shape(env.reset, jax.random.key(0), params)
    observation, state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return state, params, observation


def draw(env_id, **fields):
    state = SimpleNamespace(**fields)
    return PAINTERS[env_id][0](state, gymnax.make(env_id)[1], None)


def centre(frame, color):
    """Where a colour is, in pixels right of and above the middle."""
    rows, columns = np.nonzero((frame == color).all(-1))
    return np.array([columns.mean() - frame.shape[1] / 2, frame.shape[0] / 2 - rows.mean()])


def direction(frame, color):
    """Which way a rod lies, as its angle clockwise from upright."""
    rows, columns = np.nonzero((frame == color).all(-1))
    right, up = np.linalg.eigh(np.cov(columns, -rows))[1][:, -1]
    return math.atan(right / up)


@pytest.mark.parametrize("theta", [-0.2, 0.0, 0.15])
def test_the_pole_leans_by_theta(theta):
    frame = draw("CartPole-v1", x=1.0, theta=theta)
    assert direction(frame, ORANGE) == pytest.approx(theta, abs=0.02)


def test_the_cart_is_at_x():
    left, right = (centre(draw("CartPole-v1", x=x, theta=0), BLUE)[0] for x in (-1, 2))
    assert left < 0
    assert right == pytest.approx(-2 * left, abs=3)


@pytest.mark.parametrize("theta", [0, 1, 3, -2])
def test_the_pendulum_turns_anticlockwise_from_upright(theta):
    right, up = centre(draw("Pendulum-v1", theta=theta, last_u=0), ORANGE)
    assert math.atan2(-right, up) == pytest.approx(theta, abs=0.03)


def test_the_acrobots_second_angle_is_relative_to_its_first():
    frame = draw("Acrobot-v1", joint_angle1=math.pi / 2, joint_angle2=math.pi / 2)
    half_link = centre(frame, BLUE)[0]
    assert half_link > 20
    assert centre(frame, BLUE)[1] == pytest.approx(0, abs=2)
    assert centre(frame, ORANGE) == pytest.approx([2 * half_link, half_link], abs=8)


@pytest.mark.parametrize("env_id", ["MountainCar-v0", "MountainCarContinuous-v0"])
def test_the_car_climbs_from_the_valley_to_the_flag(env_id):
    frames = [draw(env_id, position=position) for position in (-1.1, -math.pi / 6, 0.5)]
    slope, valley, top = (centre(frame, ORANGE) for frame in frames)
    assert slope[0] < valley[0] < top[0]
    assert valley[1] < slope[1] < top[1]
    assert top[0] == pytest.approx(centre(frames[0], GREEN)[0], abs=12)


def cell(frame, cells, row, column):
    side = len(frame) / cells
    return tuple(frame[int((row + 0.5) * side), int((column + 0.5) * side)])


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_every_minatar_channel_shows_in_its_cell(game):
    state, params, observation = blank(f"{game}-MinAtar")
    # These two repeat the aliens' channel, to tell which way they move.
    repeats = {2, 3} if game == "SpaceInvaders" else set()
    shown = sorted(set(range(observation.shape[-1])) - repeats)
    observation[2, shown, shown] = 1
    frame = PAINTERS[f"{game}-MinAtar"][0](state, params, observation)
    colors = {cell(frame, 10, 2, column) for column in shown}
    assert len(colors - {cell(frame, 10, 7, 0)}) == len(shown)


@pytest.mark.parametrize(
    ("env_id", "fields", "cells", "color"),
    [
        ("FourRooms-misc", {"pos": (1, 3)}, 13, ORANGE),
        ("MetaMaze-misc", {"goal": (1, 3)}, 11, GREEN),
        ("FrozenLake-misc", {"position": 7}, 4, ORANGE),
        ("Catch-bsuite", {"ball_y": 1, "ball_x": 3}, 10, PAPER),
    ],
)
def test_grids_follow_the_state(env_id, fields, cells, color):
    state, params, observation = blank(env_id)
    frame = PAINTERS[env_id][0](state.replace(**fields), params, observation)
    assert cell(frame, cells, 1, 3) == color != cell(frame, cells, 3, 1)


@pytest.mark.parametrize(
    ("env_id", "color"), [("DeepSea-bsuite", ORANGE), ("Pong-misc", CYAN), ("Snake-misc", GREEN)]
)
def test_grids_follow_the_observation(env_id, color):
    state, params, observation = blank(env_id)
    observation[(3, 1, 0)[: observation.ndim]] = 1
    frame = PAINTERS[env_id][0](state, params, observation)
    assert cell(frame, len(observation), 3, 1) == color != cell(frame, len(observation), 1, 3)


def test_an_environment_that_cannot_be_drawn_says_so():
    with pytest.raises(InputError, match="MemoryChain-bsuite cannot be drawn"):
        make_env(EnvConfig(id="MemoryChain-bsuite")).check_drawable()


def test_a_gif_reads_back_with_its_frames_and_pace(tmp_path):
    frames = [draw("CartPole-v1", x=x, theta=0.1) for x in (-1, 0, 1)]
    (tmp_path / "a.gif").write_bytes(encode_gif(iter(frames), make_env(EnvConfig()).frame_rate))
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.info["duration"] == 20  # CartPole's step is 0.02 s.
        for image, frame in zip(ImageSequence.Iterator(gif), frames, strict=True):
            assert abs(np.asarray(image.convert("RGB"), int) - frame).max() < 32

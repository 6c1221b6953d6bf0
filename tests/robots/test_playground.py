"""What only Brax's and Playground's tasks have, against the suites' own wrappers."""

import ctypes.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import jaxrl
from jaxrl.config.schema import EnvConfig
from jaxrl.core.collect import model_keys
from jaxrl.envs.jax import rendering
from jaxrl.envs.registry import make_env
from jaxrl.numerics.streams import Purpose, Stream
from tests.small_runs import PPO

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rank_promotion")]


def heavier(model, keys):
    """It also changes, for all observers alike, an array that it does not batch."""
    scales = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=9))(keys)
    model = model.replace(dof_damping=model.dof_damping * 20)
    in_axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=model.body_mass * scales), in_axes


def test_each_observer_has_the_model_that_playgrounds_wrapper_gives_it():
    playground = pytest.importorskip("mujoco_playground")
    own = playground.registry.load("PendulumSwingup", None, {"impl": "jax"})
    keys = jax.random.split(jax.random.PRNGKey(7), 3)
    wrapper = playground.wrapper.BraxDomainRandomizationVmapWrapper
    wrapped = wrapper(own, lambda model: heavier(model, keys))
    env = make_env(
        EnvConfig(id="playground:PendulumSwingup", randomize_model=f"{__name__}:heavier")
    )
    params = env.draw_models(model_keys(Stream(7, Purpose.TRAINING, 3), jnp.arange(3)))
    starts, push = jnp.stack([jax.random.key(0)] * 3), jnp.ones((3, 1))

    @jax.jit
    def both():
        ours = env.step(starts, env.reset(starts, params)[0], push, jnp.ones(3, "i4"), params)
        return ours.view.observation, wrapped.step(wrapped.reset(starts), push).obs

    ours, theirs = both()
    assert_allclose(ours, theirs, atol=1e-6)
    assert len(set(ours[:, -1].tolist())) == 3
    assert not np.isin(model_keys(Stream(7, Purpose.EVALUATION), jnp.arange(3)), keys).any()
    with pytest.raises(jaxrl.InputError, match=r"as env\.randomize_model"):
        make_env(EnvConfig(), wrapped)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"randomize_model": True}, "no randomiser of its own"),
        ({"randomize_model": "operator:getitem"}, r"must take \(model, keys\)"),
        ({"randomize": {"sim_dt": [0.001, 0.01]}}, r"env\.randomize\.sim_dt cannot change"),
    ],
)
def test_bad_input_is_refused(keys, message):
    pytest.importorskip("mujoco_playground")
    with pytest.raises(jaxrl.InputError, match=message):
        make_env(EnvConfig(id="playground:PendulumSwingup", **keys))


def test_a_randomiser_whose_arrays_nothing_reads_is_refused():
    pytest.importorskip("brax")
    keys = {"params": {"backend": "spring"}, "randomize_model": f"{__name__}:heavier"}
    with pytest.raises(jaxrl.InputError, match="never reads the model's body_mass"):
        make_env(EnvConfig(id="brax:inverted_pendulum", **keys))


class Toy:
    """Made from a config, as Playground's tasks are. It blows up, and does not say so."""

    @staticmethod
    def make(scale=1.0):
        from brax.envs.base import Env, State

        class Falling(Env):
            observation_size = action_size = 1
            backend = "none"

            def reset(self, rng):
                zero = jnp.zeros(())
                return State(None, jnp.zeros(1), zero, zero, {"reward_a": zero, "height": zero})

            def step(self, state, action):
                seen = jnp.where(state.obs > 4, jnp.nan, state.obs + 1)
                terms = {"reward_a": jnp.float32(scale), "height": seen[0]}
                return state.replace(obs=seen, reward=jnp.float32(scale), metrics=terms)

        return Falling()


def test_reward_terms_are_logged_with_no_key_and_a_nan_ends_the_episode(tmp_path):
    pytest.importorskip("brax")
    keys = {"total_steps": 64, "env.randomize.scale": [2, 3]}
    rows = jaxrl.fit(PPO, keys, env=Toy.make, run_dir=tmp_path).episodes
    assert list(rows)[-2:] == ["truncated", "info_sum/reward_a"] and set(rows["length"]) == {6}
    assert rows["return"].between(10, 15).all() and rows["return"].nunique() == len(rows)
    assert_allclose(rows["info_sum/reward_a"], rows["return"])


def test_a_playground_task_is_filmed_with_no_display(tmp_path, monkeypatch):
    pytest.importorskip("mujoco_playground")
    for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    keys = {"env": {"id": "playground:PendulumSwingup", "params": {"episode_length": 12}}}
    keys |= {"evaluation.gif": True, "total_steps": 64}
    with monkeypatch.context() as bare:
        bare.setattr(ctypes.util, "find_library", lambda name: None)
        rendering._headless_context.cache_clear()
        with pytest.raises(jaxrl.InputError, match="apt install libegl1"):
            jaxrl.fit(PPO, keys, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    if not (ctypes.util.find_library("EGL") or ctypes.util.find_library("OSMesa")):
        pytest.skip("No library draws without a display.")
    run = jaxrl.fit(PPO, keys, run_dir=tmp_path / "run")
    with Image.open(next((run.path / "media").glob("*.gif"))) as gif:
        # Every other step of 0.02 s.
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((320, 240), 7, 40)

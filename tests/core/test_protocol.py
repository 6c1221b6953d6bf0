"""What the protocol allows a suite."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env


def test_each_observer_may_have_its_own_params():
    env = make_env(EnvConfig(id="Pendulum-v1", params={"g": 5.0}))
    keys, gravity = jnp.stack([jax.random.key(0)] * 2), np.array([0, 8], "f4")
    state, _ = env.reset(keys, {"g": gravity})
    step = env.step(keys, state, np.zeros((2, 1), "f4"), np.ones(2, "i4"), {"g": gravity})
    gained = 1.5 * gravity * np.sin(state.theta) * 0.05
    assert_allclose(step.state.theta_dot - state.theta_dot, gained, atol=1e-6)

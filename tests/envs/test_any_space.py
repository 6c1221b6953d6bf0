"""Whatever the spaces, the environment gets members of one, and the network all of the other."""

from contextlib import closing

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.config.schema import EnvConfig
from jaxrl.drivers.host.actors import to_numpy
from jaxrl.envs.registry import make_env
from jaxrl.numerics import trees

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
IMAGES = st.sampled_from([(5, 6), (3, 6, 6), (6, 6, 3), (1, 5, 7), (2, 5, 6, 3)])
STARTS = st.sampled_from([5, 0, -1, -100])


DTYPES = ["f2", "f4", "f8", "u1", "i1", "u2", "i4", "i8"]


@st.composite
def boxes(draw, shapes, widths, dtypes=DTYPES):
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    if dtype.kind == "f":
        low = draw(st.sampled_from([0.1, 0, -1, 1000, -np.inf]))
        high = max(low, 0) + draw(st.sampled_from([200, 0.7, 255, 0, np.inf]))
    else:
        low = max(draw(STARTS), np.iinfo(dtype).min)
        high = min(low + draw(widths), np.iinfo(dtype).max)
    shape = draw(shapes)
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def nested(box):
    sizes = st.lists(st.integers(1, 4), min_size=1, max_size=3)
    leaves = (
        box
        | st.builds(spaces.Discrete, st.integers(1, 5), start=STARTS)
        | st.builds(spaces.MultiBinary, st.integers(1, 3))
        | st.builds(lambda n, start: spaces.MultiDiscrete(n, start=[start] * len(n)), sizes, STARTS)
    )

    def containers(inner):
        parts = st.lists(inner, min_size=1, max_size=3)
        return parts.map(spaces.Tuple) | parts.map(
            lambda x: spaces.Dict(list(zip("zab", x, strict=False)))
        )

    return st.recursive(leaves, containers, max_leaves=4)


CHOICES, RANGES = st.integers(0, 4), st.sampled_from([2**40, 255, 1, 10, 1000])
ACTIONS, OBSERVATIONS = nested(boxes(SHAPES, CHOICES)), nested(boxes(SHAPES | IMAGES, RANGES))


def neighbours(space, seen):
    """Members that differ from `seen` in one number: as little as can be, or only in high bits."""
    if isinstance(space, spaces.Dict):
        for key in space:
            yield from (seen | {key: other} for other in neighbours(space[key], seen[key]))
    elif isinstance(space, spaces.Tuple):
        for at, part in enumerate(space):
            yield from ((*seen[:at], x, *seen[at + 1 :]) for x in neighbours(part, seen[at]))
    else:
        for place, number in enumerate(np.ravel(seen)[:6]):
            for value in nearby(number, space.dtype):
                other = np.array(seen)
                other.flat[place] = np.array(value).astype(space.dtype)
                other = other[()] if isinstance(space, spaces.Discrete) else other
                if space.contains(other) and np.float32(other.flat[place]) != np.float32(number):
                    yield other


def nearby(number, dtype):
    if dtype.kind != "f":
        return [int(number) + step for step in (1, -1, 2**32, -(2**32))]
    narrow = number if dtype == "f2" else np.float32(number)
    closest = [np.nextafter(narrow, type(narrow)(end)) for end in (np.inf, -np.inf)]
    return closest if number else [1e-7]  # XLA has no numbers below 1e-38.


def observations_of(space):
    space.seed(0)
    first = space.sample()
    return [first, *neighbours(space, first)]


def policy_draws(actions, rows):
    """A function that samples from a policy, and outputs that reach far beyond any bounds."""

    def draw(outputs, noise):
        log_std = actions.reals and actions.reals.initial_log_std(None)
        return actions.for_env(actions.distribution(outputs, None, log_std).sample(noise))

    random = np.random.default_rng(0)
    outputs = random.normal(0, 3, (rows, actions.size)).astype("f4")
    return draw, (outputs, random.random((rows, actions.noise_size), "f4"))


def run(function, *arguments):
    """As a worker runs it, where one can, since that compiles nothing."""
    plain = to_numpy(lambda _, given: function(*given), (), arguments)
    if plain is None:
        return jax.tree.leaves(jax.device_get(jax.jit(function)(*arguments)))
    return plain.bind([])(*jax.tree.leaves(arguments))


def assert_all_differ_from_the_first(features):
    rows = np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(features)])
    assert rows.dtype == np.float32 and np.isfinite(rows).all()
    assert (rows[1:] != rows[0]).any(axis=1).all()


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=10)
@given(data=st.data())
@pytest.mark.slow
def test_in_gymnasium(dtype, data):
    # Beside what is drawn freely, each dtype is sure to come as an image and as an action.
    observation_space = spaces.Tuple(map(data.draw, (OBSERVATIONS, boxes(IMAGES, RANGES, [dtype]))))
    action_space = spaces.Tuple(map(data.draw, (ACTIONS, boxes(SHAPES, CHOICES, [dtype]))))
    shown, received = observations_of(observation_space), []

    class Showing(gymnasium.Env):
        def __init__(self):
            self.observation_space, self.action_space = observation_space, action_space

        def reset(self, *, seed=None, options=None):
            return shown[(seed or 0) % len(shown)], {}

        def step(self, action):
            received.append(action)
            return shown[0], 0.0, True, False, {}

    env = make_env(EnvConfig(workers=0), Showing)
    draw, inputs = policy_draws(env.spaces.actions, len(shown))
    with closing(env.pool(len(shown))) as pool:
        seen = env.view(pool.start(0, np.arange(len(shown)), restarts=True)["now"]).observation
        pool.step(0, run(draw, *inputs))
    assert len(received) > len(shown) and all(map(action_space.contains, received))
    assert_all_differ_from_the_first(run(env.spaces.encode, seen))


@settings(max_examples=10)
@given(observation_space=OBSERVATIONS, action_space=ACTIONS)
def test_in_jax(observation_space, action_space):
    # A JAX environment has no 64-bit numbers to show.
    narrowed = [jax.tree.map(as_jax_has_it, each) for each in observations_of(observation_space)]
    shown = trees.stack([narrowed[0], *(x for x in narrowed[1:] if differ(x, narrowed[0]))])

    class Showing:
        default_params = None

        def __init__(self):
            self.observation_space, self.action_space = observation_space, lambda _: action_space

        def reset_env(self, key, params):
            return trees.take(shown, 0), jnp.int32(0)

        def step_env(self, key, row, action, params):
            seen = jax.tree.map(lambda leaf: jnp.asarray(leaf)[row], shown)
            return seen, row, 0.0, True, {"received": action}

    env, rows = make_env(EnvConfig(), Showing), np.arange(trees.row_count(shown), dtype="i4")
    draw, inputs = policy_draws(env.spaces.actions, len(rows))

    def play(rows, *inputs):
        step = jax.vmap(lambda *given: env.step_one(jax.random.key(0), *given, jnp.int32(1), {}))
        outcome = step(rows, draw(*inputs))
        return env.spaces.encode(outcome.view.observation), outcome.info["received"]

    features, received = jax.device_get(jax.jit(play)(rows, *inputs))
    assert_all_differ_from_the_first(features)
    assert all(is_member(action_space, action) for action in trees.unstack(received))


def as_jax_has_it(leaf):
    return np.asarray(leaf).astype(jax.dtypes.canonicalize_dtype(leaf.dtype))


def differ(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any((np.float32(a) != np.float32(b)).any() for a, b in pairs)


def is_member(space, action):
    """In JAX, real actions and their bounds are float32."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
        return len(action) == len(keys) and all(is_member(space[k], action[k]) for k in keys)
    if space.dtype.kind != "f":
        return space.contains(np.asarray(action))
    inside = (space.low.astype("f4") <= action) & (action <= space.high.astype("f4"))
    return np.shape(action) == space.shape and inside.all()

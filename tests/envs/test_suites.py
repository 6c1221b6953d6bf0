"""Each suite's adapter against the suite's own `reset` and `step`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl
from jaxrl.config.schema import EnvConfig
from jaxrl.envs.registry import make_env
from jaxrl.support.errors import InputError
from tests.small_runs import PPO, exported

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rank_promotion")]


def key(seed):
    return jax.random.key(seed, impl="threefry2x32")


def episodes(env, count, choose=None):
    """For each seed, its first view and every step's action and outcome."""
    actions, random = env.spaces.actions, np.random.default_rng(0)
    for seed in range(count):
        state, view = env.reset_one(key(seed), {})
        first, steps = view, []
        while not steps or not (steps[-1][1].terminated or steps[-1][1].truncated):
            mask = actions.flat_mask(jax.device_get(view.mask))
            action = actions.for_env(actions.random_on_host(random, mask))
            action = np.asarray(action if choose is None else choose(seed, len(steps), action))
            action = action.astype(actions.env_shapes().dtype)
            outcome = env.step_one(key(0), state, action, np.int32(len(steps) + 1), {})
            state, view = outcome[:2]
            steps.append((action, outcome))
        yield seed, first, steps


def assert_same(ours, theirs):
    jax.tree.map(
        lambda a, b: assert_allclose(np.float32(a), np.float32(b), atol=1e-4), ours, theirs
    )


def ending(steps):
    return len(steps), bool(steps[-1][1].terminated), bool(steps[-1][1].truncated)


def allows(mask, action):
    """Jumanji's three layouts, read by their shapes."""
    if action.ndim == 0:
        return mask[action]
    if mask.shape[0] == len(action) and mask.ndim == 2:
        return all(row[choice] for row, choice in zip(mask, action, strict=True))
    return mask[tuple(action)]


@pytest.mark.parametrize(
    ("name", "params", "endings"),
    [
        ("Snake-v1", {"time_limit": 5}, {(5, False, True)}),
        ("Cleaner-v0", {"time_limit": 4}, {(4, False, True)}),  # A mask for each part.
        ("Minesweeper-v0", {}, None),  # A mask over combinations, and no limit.
        ("MultiCVRP-v0", {}, None),  # An integer box.
        ("LevelBasedForaging-v0", {"time_limit": 3}, {(3, False, True)}),  # Several rewards.
    ],
)
def test_jumanji_plays_as_itself_and_its_masks_are_obeyed(name, params, endings):
    own = pytest.importorskip("jumanji").make(name, **params)
    env, found = make_env(EnvConfig(id=f"jumanji:{name}", params=params)), set()
    reset, step, forbidden = jax.jit(own.reset), jax.jit(own.step), 0
    for seed, first, steps in episodes(env, 3):
        state, timestep = reset(jax.random.PRNGKey(seed))
        assert_same(first.observation, timestep.observation)
        for action, outcome in steps:
            mask = np.asarray(timestep.observation.action_mask)
            forbidden += (~mask).sum()
            assert allows(mask, action) and not timestep.last()
            state, timestep = step(state, action)
            assert_same(outcome.view.observation, timestep.observation)
            assert_same(outcome.reward, timestep.reward.sum())
        assert timestep.last() and forbidden
        found.add(ending(steps))
    assert found == endings if endings else {each[1:] for each in found} == {(True, False)}


def test_a_state_may_have_a_field_called_items():
    pytest.importorskip("jumanji")
    assert make_env(EnvConfig(id="jumanji:BinPack-v2")).spaces.actions.size == 40 * 20


def test_a_jumanji_task_that_ends_on_its_last_step_is_terminated():
    jumanji = pytest.importorskip("jumanji")
    env = make_env(EnvConfig(), jumanji.make("Snake-v1", num_rows=2, num_cols=2, time_limit=1))
    found = {
        (bool(first.mask[0]), *ending(steps)) for _, first, steps in episodes(env, 9, lambda *_: 0)
    }
    assert found == {(True, 1, False, True), (False, 1, True, False)}  # Up may be into the wall.


def test_a_jumanji_run_never_plays_a_forbidden_cell_and_is_deployed(tmp_path):
    pytest.importorskip("jumanji")
    steps, changes = [], {"env.id": "jumanji:Minesweeper-v0", "evaluation.episodes": 0}
    run = jaxrl.fit(PPO, changes, run_dir=tmp_path, on_step=steps.append)
    assert all(step.observation.action_mask[tuple(step.action)] for step in steps)
    assert len(steps) == 512 and not all(step.observation.action_mask.all() for step in steps)
    seen = next(step.observation for step in steps if step.index > 2)
    only = seen._replace(action_mask=np.arange(100).reshape(10, 10) == 37)
    assert run.policy(only).tolist() == run.policy(only._asdict()).tolist() == [3, 7]
    inputs = {
        f"observation.{k}": np.asarray(x, "?" if "mask" in k else "i4")[None]
        for k, x in only._asdict().items()
    }
    assert exported(run)(inputs)["action"].tolist() == [[3, 7]]


def test_navix_plays_as_itself_and_no_reset_is_a_step():
    navix, params = pytest.importorskip("navix"), {"max_steps": 5}
    name, to_goal = "Navix-Empty-5x5-v0", [2, 2, 1, 2, 2]
    own = navix.make(name, observation_fn=navix.observations.symbolic_first_person, **params)
    params["observation_fn"] = "symbolic_first_person"
    env, found = make_env(EnvConfig(id=f"navix:{name}", params=params)), []
    reset, step = jax.jit(own.reset), jax.jit(own.step)
    for seed, first, steps in episodes(env, 2, lambda seed, t, x: x if seed else to_goal[t]):
        timestep = reset(key(seed))
        assert_same(first.observation, timestep.observation)
        for action, outcome in steps:
            assert not timestep.is_done()
            timestep = step(timestep, action)
            assert_same(outcome.view.observation, timestep.observation)
            assert outcome.reward == timestep.reward
        found.append((*ending(steps), float(timestep.reward), int(timestep.step_type)))
    assert found == [(5, True, False, 1, 2), (5, False, True, 0, 1)]
    assert env.spaces.observation.scale <= 10  # It declares 255.


def test_navix_has_one_time_limit_whatever_its_own_default(monkeypatch):
    navix, name = pytest.importorskip("navix"), "Navix-Empty-8x8-v0"
    # From version 4, `make` leaves the limit to the task, which takes 4 x height x width.
    monkeypatch.setattr(navix, "make", lambda name, **given: navix.registry()[name](**given))
    assert navix.make(name).max_steps == 256
    ((_, _, steps),) = episodes(make_env(EnvConfig(id=f"navix:{name}")), 1, lambda *_: 0)
    assert ending(steps) == (100, False, True)


def test_playground_plays_as_under_its_own_wrapper_but_from_fresh_starts():
    registry = pytest.importorskip("mujoco_playground").registry
    from brax.envs.wrappers.training import EpisodeWrapper

    params = {"episode_length": 6, "action_repeat": 2}
    own = EpisodeWrapper(registry.load("PendulumSwingup", None, {"impl": "jax"}), **params)
    env, starts = make_env(EnvConfig(id="playground:PendulumSwingup", params=params)), set()
    reset, step, paid = jax.jit(own.reset), jax.jit(own.step), 0
    for seed, first, steps in episodes(env, 12):
        state = reset(key(seed))
        starts.add(float(first.observation[0]))
        for action, outcome in steps:
            assert not state.done
            state = step(state, action)
            assert_same((outcome.view.observation, outcome.reward), (state.obs, state.reward))
            paid += outcome.reward
        assert state.done and state.info["truncation"] and ending(steps) == (3, False, True)
    assert len(starts) == 12 and paid > 0


def test_brax_plays_as_itself_and_a_fall_is_no_time_limit():
    envs, params = pytest.importorskip("brax.envs"), {"backend": "spring"}  # The quickest.
    own = envs.get_environment("inverted_pendulum", **params)
    env = make_env(EnvConfig(id="brax:inverted_pendulum", params=params | {"episode_length": 8}))
    reset, step, found = jax.jit(own.reset), jax.jit(own.step), []
    for seed, first, steps in episodes(env, 2, lambda seed, *_: [seed]):
        state = reset(key(seed))
        assert_same(first.observation, state.obs)
        for action, outcome in steps:
            state = step(state, action)
            ours = outcome.view.observation, outcome.reward, outcome.terminated
            assert_same(ours, (state.obs, state.reward, state.done))
        found.append(ending(steps))
    assert found[0] == (8, False, True) and found[1][0] < 8 and found[1][1:] == (True, False)
    with pytest.raises(InputError, match="AutoResetWrapper is in the way"):
        make_env(EnvConfig(), envs.create("fast"))


def test_brax_repeats_actions_as_its_own_create_does():
    params = {"backend": "spring", "episode_length": 11, "action_repeat": 3}
    own = pytest.importorskip("brax.envs").create("inverted_pendulum", auto_reset=False, **params)
    env = make_env(EnvConfig(id="brax:inverted_pendulum", params=params))
    reset, step, found = jax.jit(own.reset), jax.jit(own.step), []
    for seed, _, steps in episodes(env, 2, lambda seed, *_: [seed]):
        state = reset(jax.random.PRNGKey(seed))
        for action, outcome in steps:
            assert not state.done
            state = step(state, action)
            assert_same((outcome.view.observation, outcome.reward), (state.obs, state.reward))
        assert state.done and state.info["truncation"] == outcome.truncated
        found.append((*ending(steps), float(outcome.reward)))
    assert found[0] == (4, False, True, 3) and found[1][1:3] == (True, False)


@pytest.mark.parametrize(
    ("package", "env_id", "params", "message"),
    [
        ("brax", "brax:hoper", {}, "Did you mean 'hopper'"),
        ("brax", "brax:inverted_pendulum", {"mass": 2}, "env.params: .*mass"),
        ("brax", "brax:fast", {"episode_length": 0}, "episode_length"),
        ("brax", "brax:fast", {"action_repeat": 1.5}, "env.params.action_repeat"),
        ("jumanji", "jumanji:Snake", {}, "Did you mean 'Snake-v1'"),
        ("jumanji", "jumanji:Snake-v1", {"rows": 3}, "env.params: .*rows"),
        ("navix", "navix:Empty-5x5-v0", {}, "Did you mean 'Navix-Empty-5x5-v0'"),
        ("navix", "navix:Navix-Empty-5x5-v0", {"observation_fn": "rbg"}, "Did you mean 'rgb'"),
        ("mujoco_playground", "playground:Cartpole", {}, "Did you mean 'Cartpole"),
        ("mujoco_playground", "playground:PointMass", {"ctrl_td": 1}, "Did you mean 'ctrl_dt'"),
        ("mujoco_playground", "playground:PointMass", {"impl": "c"}, "expected jax or warp"),
    ],
)
def test_bad_input_is_refused(package, env_id, params, message):
    pytest.importorskip(package)
    with pytest.raises(InputError, match=message):
        make_env(EnvConfig(id=env_id, params=params))

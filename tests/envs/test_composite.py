"""Actions with several parts, and their masks."""

import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxrl
from jaxrl.cli.main import main
from jaxrl.envs.actions import describe_actions
from jaxrl.envs.spaces import as_mask
from tests.envs.composite_envs import BEST_ORDER, BOARD, ORDER_MASK
from tests.small_runs import SMALL, exported

MODULE, JAX_MODULE = "tests.envs.composite_envs", "tests.envs.composite_jax_envs"
PAIR = spaces.MultiDiscrete([2, 3])
ALL = set(itertools.product(range(2), range(3)))


def played(space, mask, layout=None):
    """Every action that random play takes, on the device and on the host."""
    mask, random = as_mask(mask), np.random.default_rng(0)
    actions = describe_actions(space, mask, layout)
    uniform = random.random((300, actions.noise_size), "f4")
    draw = jax.vmap(lambda noise: actions.random(noise, actions.flat_mask(mask)))
    on_host = np.stack([actions.random_on_host(random, actions.flat_mask(mask)) for _ in uniform])
    first, second = (
        set(map(tuple, np.column_stack(jax.tree.leaves(actions.for_env(drawn))).tolist()))
        for drawn in (jax.jit(draw)(uniform), on_host)
    )
    assert first == second
    return first


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (PAIR, None, ALL),
        (PAIR, ([0, 1], [1, 0, 1]), {(1, 0), (1, 2)}),
        (PAIR, [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (PAIR, np.array([[1, 0, 0], [0, 1, 1]]), {(0, 0), (1, 1), (1, 2)}),
        (PAIR, [1, 0, 0, 0, 1, 1], {(0, 0), (1, 1), (1, 2)}),
        (spaces.MultiDiscrete([3, 3]), np.array([[0, 1, 0], [1, 0, 1]]), {(1, 0), (1, 2)}),
        (spaces.MultiBinary(3), np.array([[1, 0], [0, 1], [1, 1]]), {(0, 1, 0), (0, 1, 1)}),
        (
            spaces.Box(np.array([4, -1]), np.array([5, 0]), dtype=int),
            None,
            {(4, -1), (4, 0), (5, -1), (5, 0)},
        ),
        (spaces.Tuple(map(spaces.Discrete, (2, 3))), np.eye(2, 3), {(0, 0), (1, 1)}),
        # The mask's axes are in the declared order, and the columns here in sorted order.
        (
            spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(3))]),
            np.eye(2, 3, 1),
            {(1, 0), (2, 1)},
        ),
        (
            spaces.Dict(cell=PAIR, kind=spaces.Discrete(2)),
            {"cell": np.eye(2, 3)},
            {(0, 0, 0), (0, 0, 1), (1, 1, 0), (1, 1, 1)},
        ),
    ],
)
def test_exactly_the_allowed_actions_are_played(space, mask, allowed):
    assert played(space, mask) == allowed


def test_a_mask_with_two_readings_needs_the_key():
    space, mask = spaces.MultiDiscrete([2, 2]), np.array([[0, 1], [1, 0]])
    with pytest.raises(jaxrl.InputError, match=r"env\.mask_layout"):
        played(space, mask)
    assert played(space, mask, "parts") == {(1, 0)}
    assert played(space, mask, "combinations") == {(0, 1), (1, 0)}


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (PAIR, np.ones(4), r"shape \[4\], and the action has \[2, 3\] choices"),
        (PAIR, (np.ones(2), np.ones(2)), r"mask\[1\] has shape \[2\]"),
        (spaces.Dict(a=PAIR), {"b": np.ones(5)}, "a mask for each part"),
        (spaces.Box(0, 1, (2,)), np.ones(2), "only discrete actions can be masked"),
        (spaces.Tuple([spaces.Text(4)]), None, "holds a Text"),
        (spaces.Box(0, 2**40, (1,), int), None, "use a Box of floats"),
    ],
)
def test_what_cannot_be_read_is_refused(space, mask, message):
    with pytest.raises(jaxrl.InputError, match=message):
        describe_actions(space, as_mask(mask))


def test_the_parts_are_independent():
    actions = describe_actions(spaces.Tuple((PAIR, spaces.Box(-9, 9, (1,)))))
    outputs = np.array([[0.1, 0.9, -1, 0, 2, 0.5]], "f4")
    policy = actions.distribution(outputs, None, np.log(np.float32(2)))
    first, second = special.softmax(outputs[0, :2]), special.softmax(outputs[0, 2:5])
    expected = np.log(first[1] * second[0]) + stats.norm.logpdf(3, 0.5 * 9, 2)
    assert_allclose(policy.log_prob(np.array([[1, 0, 3]], "f4")), [expected], 1e-5)
    entropy = stats.entropy(first) + stats.entropy(second) + stats.norm.entropy(0, 2)
    assert_allclose(policy.entropy(), [entropy], 1e-5)


QUICK = SMALL | {"total_steps": 2560, "num_observers": 16, "evaluation": {"episodes": 2}}
PPO = {"name": "ppo", "rollout_steps": 4, "learning_rate": 0.05, "minibatches": 1}


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        (f"{JAX_MODULE}:JaxOrders", {"name": "reinforce", "learning_rate": 0.05}),
        (f"gymnasium:{MODULE}:Orders-v0", PPO),
    ],
)
@pytest.mark.slow
def test_a_dict_of_actions_is_learned_and_deployed(env, algorithm, tmp_path):
    steps, changes = [], {"env": {"id": env, "time_limit": 1}, "algorithm": algorithm}
    on_step = jaxrl.batched(steps.append)
    _, run = jaxrl.sweep(QUICK, changes, seeds=[0, 1], run_dir=tmp_path, on_step=on_step)
    taken = jax.tree.map(lambda *parts: np.concatenate(parts), *(step.action for step in steps))
    assert (set(taken["shelf"][:, 0]), set(taken["rest"][1])) == ({1, 2}, {6, 7})
    assert run.summary["evaluation"]["final"] == pytest.approx(0.8)
    found = run.policy([1.0], mask=ORDER_MASK)
    jax.tree.map(assert_allclose, found, BEST_ORDER)
    masks = {"mask.shelf.0": [1, 1, 0], "mask.shelf.1": [1, 1, 1, 1], "mask.rest.1": [0, 0, 1]}
    inputs = {name: np.array([mask], bool) for name, mask in masks.items()}
    outputs = exported(run)(inputs | {"observation": np.ones((1, 1), "f4")})
    assert (outputs["action.shelf"].tolist(), outputs["action.rest.1"].tolist()) == ([[2, 1]], [7])
    assert main(["evaluate", str(run.path), "--allow-imports", "--episodes", "3"]) == 0
    assert main(["check-env", env, "--fixed-start"]) == 0


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        (f"{JAX_MODULE}:JaxBoard", PPO),
        (f"gymnasium:{MODULE}:Board-v0", PPO | {"name": "pqn"}),
    ],
)
@pytest.mark.slow
def test_a_forbidden_cell_is_never_played(env, algorithm, tmp_path):
    run = jaxrl.fit(QUICK, {"env.id": env, "algorithm": algorithm}, run_dir=tmp_path)
    assert set(run.episodes["return"]) == {0, 1, 3}
    assert run.policy(BOARD).tolist() == [1, 1]
    dtype = "i1" if env.startswith("gymnasium") else bool
    inputs = {
        "observation.open": BOARD["open"],
        "observation.action_mask": BOARD["action_mask"].astype(dtype),
    }
    assert exported(run)(jax.tree.map(lambda x: x[None], inputs))["action"].tolist() == [[1, 1]]


def test_an_algorithm_that_cannot_take_the_space_says_which_can():
    with pytest.raises(jaxrl.InputError, match="Use ppo or reinforce"):
        jaxrl.make(SMALL, {"env.id": f"{JAX_MODULE}:JaxOrders", "algorithm.name": "pqn"})

"""What a GPU needs of the chunk, as far as a CPU can show it."""

import re

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from jaxrl.core.collect import scan_rows
from jaxrl.core.tuning import ACCELERATOR
from jaxrl.numerics import jaxprs
from tests.core.harness import Training, limits, make_program, ruler_training


@pytest.mark.parametrize(
    "keys",
    [
        {"network.dropout": 0.5, "network.hidden": [8], "evaluation.episodes": 4},
        {"algorithm.name": "ppo", "network.kind": "gru", "env.id": "Pendulum-v1"},
        {"algorithm.name": "pqn", "network.kind": "cnn", "env.id": "Catch-bsuite"},
    ],
    ids=["reinforce", "ppo", "pqn"],
)
def test_programs_lower_for_cuda_with_no_host_callback(keys):
    for traced in make_program(keys, members=2, tuning=ACCELERATOR).executables.traced.values():
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "stablehlo" in text
        assert not traced.jaxpr.effects
        for sign in ("callback", "infeed", "outfeed", "lapack"):
            assert sign not in text
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert all("HIGHEST" in product for product in products)  # TF32 is a GPU's default.


@pytest.mark.parametrize("name", ["ppo", "pqn"])
def test_only_the_chunks_own_loop_waits_for_the_host(name):
    """A branch does, and so does each turn of a loop whose length is not known."""
    keys = {"algorithm.name": name, "network.hidden": [16, 16]}
    chunk = make_program(keys, tuning=ACCELERATOR).executables.traced["chunk"]
    assert [name for name in operations(chunk.jaxpr) if name in ("while", "cond")] == ["while"]


def operations(program):
    for equation in jaxprs.opened(program)[0].eqns:
        if jaxprs.called(equation) is None:
            yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from operations(inner)


def test_tensorfloat32_frees_only_the_torso():
    keys = {"network.hidden": [16, 24], "network.dtype": "tensorfloat32", "env.id": "Catch-bsuite"}
    chunk = make_program(keys, tuning=ACCELERATOR).executables.traced["chunk"]
    text = chunk.lower(lowering_platforms=("cuda",)).as_text()
    torso = re.findall(r"dot_general.*tensor<16x24xf32>", text)
    assert torso and not any("HIGHEST" in product for product in torso)


def test_joined_columns_come_back_exactly():
    random = np.random.default_rng(0)
    columns = {
        "whole": np.append(random.integers(-(2**31), 2**31, 22), [-(2**31), 2**31 - 1]).astype(
            "i4"
        ),
        "real": np.append(random.normal(size=21), [np.nan, np.inf, -0.0]).astype("f4"),
        "flag": random.random(24) < 0.5,
        "pixel": np.arange(24, dtype="u1"),
    }
    columns = {name: column.reshape(6, 2, 2) for name, column in columns.items()}
    _, stored = scan_rows(lambda _, row: (None, row), None, columns, 4)
    for name, column in columns.items():
        assert np.asarray(stored[name]).tobytes() == column.tobytes()


def test_the_buffer_alone_is_donated():
    keys = {"algorithm": {"name": "dqn", "buffer_size": 64, "batch_size": 4}, "num_observers": 2}
    driver = Training(make_program(keys)).driver
    (before,) = driver.states
    jax.block_until_ready(driver.chunk(limits(100)))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(before.storage))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(before.with_storage(None)))


def test_steady_training_neither_transfers_implicitly_nor_compiles(whole_episodes, caplog):
    training = ruler_training(whole_episodes).until(100)
    with jax.log_compiles(), jax.transfer_guard("disallow"):
        training.until(1000).evaluate()
        assert training.state.progress.steps[1] >= 1000
        assert not caplog.records
        # Both checks can fail.
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            jax.jit(lambda value: value + 1)(np.ones(3))
        assert caplog.records


def test_no_observation_or_action_leaves_the_device_unless_wanted():
    def report_shapes(transitions):
        keys = {"env.id": "Reacher-misc", "algorithm.name": "ppo", "num_observers": 12}
        _, report = make_program(keys, transitions=transitions).executables.traced["chunk"].out_info
        return {leaf.shape[-2:] for leaf in jax.tree.leaves(report)}

    observations_and_actions = {(12, 8), (12, 2)}
    assert observations_and_actions <= report_shapes(True)
    assert not observations_and_actions & report_shapes(False)

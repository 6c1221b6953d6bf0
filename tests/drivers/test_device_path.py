"""What a GPU needs of the chunk, as far as a CPU can show it."""

import jax
import numpy as np
import pytest

from jaxrl.core.tuning import ACCELERATOR
from tests.core.harness import limits, make_program, ruler_training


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


@pytest.mark.parametrize("program", ["rollouts", "whole_episodes"])
def test_the_state_is_donated(program, request):
    driver = ruler_training(request.getfixturevalue(program)).driver
    before = [leaf for leaf in jax.tree.leaves(driver.states) if leaf.size]
    jax.block_until_ready(driver.chunk(limits(100)))
    assert all(leaf.is_deleted() for leaf in before)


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

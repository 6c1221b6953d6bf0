import jax
import pytest

from jaxrl.drivers import checks
from jaxrl.drivers.checks import check_compiled_memory, check_trainable
from jaxrl.drivers.layout import Layout
from jaxrl.support.errors import InputError
from tests.core.harness import make_agent, make_config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm.name": "pqn", "env.id": "Pendulum-v1"}, "pqn needs discrete actions"),
        ({"algorithm.name": "ppo", "algorithm.minibatches": 3}, "3 must divide the 2048 steps"),
        (
            {"algorithm.name": "ppo", "algorithm.minibatches": 32, "network.kind": "gru"},
            "32 must divide the 16 observers",
        ),
        ({"num_observers": 10**9}, "Lower num_observers or env.time_limit"),
        ({"network.hidden": [10**6, 10**6]}, "Lower network.hidden"),
        ({"logging.info": ["discont"]}, "discount"),
    ],
)
def test_a_run_that_cannot_train_is_refused(keys, message):
    config = make_config(keys)
    with pytest.raises(InputError, match=message):
        check_trainable(make_agent(config), Layout(jax.devices()[:1], 1, config.num_observers))


def test_the_compilers_own_figure_decides_a_close_case(rollouts, monkeypatch):
    rollouts.executables.compile()
    found = rollouts.executables["chunk"].memory_analysis()
    given = rollouts.agent, rollouts.layout, rollouts.executables
    whole = found.argument_size_in_bytes + found.output_size_in_bytes + found.temp_size_in_bytes
    monkeypatch.setattr(checks, "_MARGIN", 1e9)
    monkeypatch.setattr(checks, "free_bytes", lambda _: whole)
    check_compiled_memory(*given)
    monkeypatch.setattr(checks, "free_bytes", lambda _: found.temp_size_in_bytes)
    with pytest.raises(InputError, match="Training would need about"):
        check_compiled_memory(*given)

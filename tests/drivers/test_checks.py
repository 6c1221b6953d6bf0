import jax
import pytest

from jaxrl.drivers.checks import check_trainable
from jaxrl.drivers.layout import Layout
from jaxrl.errors import InputError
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

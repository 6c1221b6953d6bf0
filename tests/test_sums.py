import math

import jax
import numpy as np

from jaxrl.numerics.sums import add_exactly, sum_over_time


def test_small_rewards_survive_beside_large_ones():
    random, steps = np.random.default_rng(0), 100_000
    fees = np.concatenate([[1e6], np.full(steps - 1, -0.03)])
    columns = [np.full(steps, 0.1), fees, np.append(fees[:-1], -1e6), random.normal(0, 99, steps)]
    rewards = np.stack(columns, axis=1).astype("f4")
    exact = np.array([math.fsum(column) for column in rewards.T.tolist()], "f4")

    def one_at_a_time(rewards):
        start = (np.zeros(4, "f4"),) * 2
        return jax.lax.scan(lambda x, term: (add_exactly(*x, term), None), start, rewards)[0][0]

    assert exact[0] == 10_000
    for add in (one_at_a_time, sum_over_time):
        np.testing.assert_allclose(jax.jit(add)(rewards), exact, rtol=2e-6)

"""REINFORCE's sampled gradient against the exact one, through the real rollout and update."""

import functools

import jax
import numpy as np
import pytest

from jaxrl.config.loading import load_config
from jaxrl.numerics import trees
from jaxrl.numerics.packing import unpack
from tests.core.harness import limits, make_program
from tests.tiny_envs import Gamble

LOGITS = np.array([[0.4, -0.2], [-0.5, 0.3]])  # [place, action]
SEEDS = 1500
# So few that a baseline which included an observer's own return would lose a third.
OBSERVERS = 3


def expected_return(logits, place=0, steps=3):
    if not steps:
        return 0
    stay, swap = np.exp(logits[place]) / np.exp(logits[place]).sum()
    after_staying = expected_return(logits, place, steps - 1)
    after_swapping = (1 - Gamble.RISK) * expected_return(logits, 1 - place, steps - 1)
    rewards = Gamble.REWARDS[place]
    return stay * (rewards[0] + after_staying) + swap * (rewards[1] + after_swapping)


def exact_gradient():
    nudges = 1e-5 * np.eye(4).reshape(4, 2, 2)
    slopes = [(expected_return(LOGITS + h) - expected_return(LOGITS - h)) / 2e-5 for h in nudges]
    return np.reshape(slopes, (2, 2))


@functools.cache
def compiled(baseline):
    keys = {"num_observers": OBSERVERS, "algorithm.baseline": baseline}
    program = make_program(keys, Gamble(), members=SEEDS)
    program.executables.compile()
    return program


@functools.cache
def sampled_gradients(baseline, gamma=1.0):
    """One update from the same policy for each seed. With no hidden layer it is a table."""
    program = compiled(baseline)
    config = load_config(program.agent.config, {"algorithm.gamma": gamma})
    driver = program.driver([config.model_copy(update={"seed": seed}) for seed in range(SEEDS)])
    driver.start()
    states = driver.snapshot()
    for state in states:
        state.learner.params["policy_head"]["kernel"][:] = LOGITS
    driver.restore(states)
    jax.block_until_ready(driver.chunk(limits(1, SEEDS)))
    # After one step, Adam's first moment is a tenth of the loss's gradient.
    moment = unpack(trees.stack(driver.snapshot()).learner._optimizer.mu)
    return -10 * moment["policy_head"]["kernel"]


def standard_errors_off(gradients):
    error = gradients.std(axis=0) / np.sqrt(len(gradients))
    return np.abs((gradients.mean(axis=0) - exact_gradient()) / error).max()


@pytest.mark.parametrize("baseline", ["none", "leave_one_out"])
def test_the_sampled_gradient_is_unbiased(baseline):
    assert standard_errors_off(sampled_gradients(baseline)) < 4


def test_the_proof_fails_for_biased_estimators():
    assert standard_errors_off(sampled_gradients("leave_one_out", gamma=0.0)) > 8
    # Subtracting the mean of all the observers comes to exactly this.
    with_own_return = sampled_gradients("leave_one_out") * (OBSERVERS - 1) / OBSERVERS
    assert standard_errors_off(with_own_return) > 8

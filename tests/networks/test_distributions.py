import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxrl.envs.actions import Box
from jaxrl.networks.distributions import Categorical, Gaussian
from jaxrl.numerics.streams import to_uniform

UNIFORM = np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, (20_000, 4)).astype("f4")
LOGITS, MASK = np.log(np.array([[1, 2, 50, 5]], "f4")), np.array([[True, True, False, True]])
EXTREME_BITS = np.array([0, 2**32 - 1], "u4")
CHANCES = np.array([1, 2, 0, 5]) / 8


def test_a_masked_categorical_is_the_one_over_the_allowed_actions():
    policy = Categorical.masked(LOGITS, MASK)
    counts = np.bincount(policy.sample(UNIFORM[:, :1]))
    assert counts[2] == 0
    assert stats.chisquare(counts[MASK[0]], CHANCES[MASK[0]] * len(UNIFORM)).pvalue > 1e-4
    assert policy.mode() == 3
    assert_allclose(np.exp(policy.log_prob(np.arange(4))), CHANCES, 1e-5)
    assert_allclose(policy.entropy(), stats.entropy(CHANCES), 1e-5)


@pytest.mark.parametrize("mask", [MASK, np.eye(1, 4, dtype=bool), np.zeros((1, 4), bool)])
def test_forbidden_actions_get_no_gradient_and_make_no_nan(mask):
    def loss(logits):
        policy = Categorical.masked(logits, mask)
        return (policy.entropy() + policy.log_prob(np.zeros(1, int))).sum()

    value, gradient = jax.device_get(jax.jit(jax.value_and_grad(loss))(LOGITS))
    assert np.isfinite([value, *gradient[0]]).all()
    assert not gradient[~mask].any()


def test_a_gaussian_matches_scipy():
    mean, deviation = np.array([[0, 1, -2, 3.0]]), np.array([[1, 0.1, 2, 5]])
    policy, reference = Gaussian(mean, np.log(deviation)), stats.norm(mean, deviation)
    actions = np.array(policy.sample(Box(np.zeros(1), np.ones(1)).noise(UNIFORM)))
    assert stats.kstest(reference.cdf(actions).ravel(), "uniform").pvalue > 1e-4
    assert_allclose(policy.log_prob(actions), reference.logpdf(actions).sum(-1), 1e-4)
    assert_allclose(policy.entropy(), reference.entropy().sum(), 1e-5)


def test_the_environment_gets_the_clipped_action_and_learning_the_drawn_one():
    policy = Gaussian(np.zeros((1, 1)), np.zeros((1, 1)))
    drawn = policy.sample(np.full((1, 1), 3.0))
    assert Box(np.array([-2.0]), np.array([2.0])).for_env(drawn) == 2
    assert policy.log_prob(drawn)[0] == pytest.approx(-5.419, abs=1e-3)


def test_gaussian_noise_is_finite_for_the_extreme_bits():
    assert np.isfinite(Box(np.zeros(1), np.ones(1)).noise(to_uniform(EXTREME_BITS))).all()


@pytest.mark.parametrize("actions", [3, 40])
def test_no_draw_however_extreme_takes_a_forbidden_action(actions):
    random, rows = np.random.default_rng(0), np.arange(20_000)
    logits = random.normal(0, 3, (len(rows), actions)).astype("f4")
    mask = random.random(logits.shape) < 0.4
    mask[rows, random.integers(actions, size=len(rows))] = True

    @jax.jit
    def sample(logits, mask, bits):
        return Categorical.masked(logits, mask).sample(to_uniform(bits))

    for bits in (*EXTREME_BITS, random.integers(2**32, size=(len(rows), 1), dtype="u4")):
        assert mask[rows, sample(logits, mask, np.broadcast_to(bits, (len(rows), 1)))].all()


def test_sampling_among_many_actions_follows_their_chances():
    chances = np.arange(1, 41) / np.arange(1, 41).sum()
    actions = jax.jit(Categorical.sample)(Categorical(np.log(chances)[None]), UNIFORM[:, :1])
    assert stats.chisquare(np.bincount(actions), chances * len(UNIFORM)).pvalue > 1e-4

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl.numerics import trees
from tests.algorithms.batches import episodes, make_algorithm, table, update

RATIOS = np.array([0.5, 0.5, 1.1, 1.1, 2, 2], "f4")
ADVANTAGES = np.array([1, -1, 1, -1, 1, -1], "f4")


def test_the_loss_clips_only_changes_that_would_pay():
    ppo = make_algorithm(name="ppo", clip=0.2, entropy_weight=0.1, value_weight=0.5)
    batch = episodes(np.zeros(6), log_prob=np.log(0.5 / RATIOS)[:, None])
    steps = trees.merge_leading_axes(batch).replace(
        advantage=ADVANTAGES, target=np.full(6, 3, "f4")
    )

    def losses(params):
        terms = ppo.step_loss(params, steps)
        return terms["policy_loss"], terms

    slopes, terms = jax.jit(jax.jacrev(losses, has_aux=True))(table([0, 0], value=1))
    objective = np.array([0.5, -0.8, 1.1, -1.1, 1.2, -2])
    assert_allclose(terms["loss"], -objective + 0.5 * (3 - 1) ** 2 - 0.1 * np.log(2), 1e-5)
    assert_allclose(terms["kl"], RATIOS - 1 - np.log(RATIOS), 1e-4)
    assert terms["clip_fraction"].tolist() == [1, 1, 0, 0, 1, 1]
    unclipped = np.array([1, 0, 1, 1, 0, 1])
    assert_allclose(slopes["policy_head"]["bias"][:, 0], -unclipped * RATIOS * ADVANTAGES / 2, 1e-5)


@pytest.mark.parametrize("standardize", [False, True])
def test_one_pass_over_one_minibatch_is_a2c(standardize):
    ppo = make_algorithm(
        name="ppo", epochs=1, minibatches=1, gamma=0.5, standardize_advantages=standardize
    )
    ones = np.ones((1, 3), "f4")
    batch = episodes([2], [3], [7], action=[[0, 0, 1]], log_prob=np.log(ones / 2))
    _, metrics = update(ppo, table([0, 0], value=1), batch)
    errors = np.array([1, 2, 6])
    weights = (errors - errors.mean()) / errors.std(ddof=1) if standardize else errors
    # The logits' slopes are opposite, and each head has a bias and a weight on a feature of 1.
    by_logit, by_value = np.mean(weights * [0.5, 0.5, -0.5]), errors.mean()
    assert_allclose(metrics["gradient_norm"], np.sqrt(4 * by_logit**2 + 2 * by_value**2), 1e-5)
    assert_allclose(metrics["value_loss"], np.mean(errors**2), 1e-5)
    assert_allclose([metrics["kl"], metrics["clip_fraction"]], 0, atol=1e-6)

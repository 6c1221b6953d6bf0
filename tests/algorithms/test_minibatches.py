import jax
import numpy as np
import optax
import pytest
from scipy import stats

from jaxrl import Batch
from jaxrl.algorithms.parts.gradients import mean_gradient
from jaxrl.algorithms.parts.minibatches import Minibatches, shuffled
from jaxrl.algorithms.parts.optimizer import Optimizer, OwnOptimizer
from jaxrl.config.algorithms import PPOConfig
from jaxrl.numerics.packing import unpack
from tests.algorithms.batches import context, learner_of

DRAWS = 6000
PARAMS = {"kernel": np.arange(6, dtype="f4").reshape(2, 3), "bias": {"one": np.float32(-1)}}


def assert_uniform(counts):
    assert stats.chisquare(counts).pvalue > 1e-5


# Sorted; the smallest grid; an oblong one; a thin one; and a usual one.
@pytest.mark.parametrize("size", [12, 64, 96, 8 * 67, 1024])
def test_shuffling_is_uniform_in_positions_and_pairs(size):
    keys = jax.random.split(jax.random.key(0), DRAWS)
    orders = np.array(jax.jit(jax.vmap(lambda key: shuffled(key, size)))(keys))
    assert (np.sort(orders) == np.arange(size)).all()
    places = np.argsort(orders)
    for step in (0, 1, size // 2, size - 1):
        assert_uniform(np.bincount(places[:, step], minlength=size))

    # Steps that are neighbours in time, or among observers, are a fixed distance apart.
    quarter = size // 4
    fair = np.where(np.eye(4), quarter - 1, quarter).ravel() / (4 * (size - 1))
    minibatch = places // quarter
    for distance in (1, 2, 8, 11, size // 8, size // 2):
        pairs = np.bincount(4 * minibatch[:, 0] + minibatch[:, distance], minlength=16)
        assert stats.chisquare(pairs, DRAWS * fair).pvalue > 1e-5
        together = minibatch[:, distance:] == minibatch[:, :-distance]
        error = together.mean(axis=1).std() / np.sqrt(DRAWS)
        assert abs(together.mean() - (quarter - 1) / (size - 1)) < 0.003 + 4 * error


def test_each_epoch_sees_every_step_once_in_an_order_of_its_own():
    steps = np.arange(96)

    def note(learner, minibatch):
        count, log = learner.extra
        rows = jax.numpy.stack([minibatch.action, minibatch.target[:, 1]])
        return learner.replace(extra=(count + 1, log.at[count].set(rows))), {"loss": count}

    @jax.jit
    def train(samples):
        start = learner_of(PARAMS).replace(extra=(0, jax.numpy.zeros((12, 2, 24), int)))
        return Minibatches(3, 4, context(), False).train(note, start, samples, jax.random.key(0))

    wide = np.stack([steps, -steps], axis=1)
    learner, metrics = jax.device_get(train(Batch(action=steps, valid=steps >= 0, target=wide)))
    _, log = learner.extra
    assert (log[:, 0] == -log[:, 1]).all(), "A step's fields stay together."
    epochs = log[:, 0].reshape(3, 96)
    assert (np.sort(epochs) == steps).all()
    assert len(np.unique(epochs, axis=0)) == 3
    assert metrics["loss"] == np.arange(12).mean()


@pytest.mark.parametrize("block", [3, 8])
def test_packed_training_is_optax_on_the_plain_tree(block):
    config = PPOConfig(learning_rate=0.1, max_grad_norm=0.5, adam_epsilon=1e-5, schedule="constant")
    x = np.random.default_rng(0).normal(size=(8, 2)).astype("f4")
    samples = Batch(inputs=x, valid=np.arange(8) != 2)

    def step_loss(params, steps):
        found = steps.inputs @ params["kernel"] + params["bias"]["one"].reshape(1, -1)
        return {"loss": (found**2).sum(-1), "first": found[:, 0]}

    def learn(learner, steps):
        gradient, metrics = mean_gradient(step_loss, learner.params, steps, context(block))
        return Optimizer(config, OwnOptimizer(), 0.0).descend(learner, gradient)[0], metrics

    learner, metrics = jax.jit(
        lambda start: Minibatches(4, 1, context(), False).train(learn, start, samples, None)
    )(learner_of(PARAMS))

    def mean_loss(params):
        means = {
            name: term[samples.valid].mean() for name, term in step_loss(params, samples).items()
        }
        return means["loss"], means

    adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1, eps=1e-5))

    def plain_step(carry, _):
        params, state = carry
        gradient, means = jax.grad(mean_loss, has_aux=True)(params)
        change, state = adam.update(gradient, state)
        return (optax.apply_updates(params, change), state), means

    (params, state), means = jax.lax.scan(plain_step, (PARAMS, adam.init(PARAMS)), length=4)
    jax.tree.map(
        lambda found, expected: np.testing.assert_allclose(found, expected, rtol=1e-4),
        (learner.params, unpack(learner._optimizer.nu), metrics),
        (params, state[1][0].nu, jax.tree.map(np.mean, means)),
    )

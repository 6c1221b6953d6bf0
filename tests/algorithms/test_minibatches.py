import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl.algorithms.gradients import Samples
from jaxrl.algorithms.minibatches import shuffled, train_on_minibatches
from tests.algorithms.batches import context

DRAWS = 6000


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

    def note(seen, minibatch):
        count, log = seen
        rows = jax.numpy.stack([minibatch.action, minibatch.target])
        return (count + 1, log.at[count].set(rows)), {"loss": count}

    @jax.jit
    def train(samples):
        start = (0, jax.numpy.zeros((12, 2, 24), int))
        return train_on_minibatches(note, start, samples, context(1), epochs=3, minibatches=4)

    (_, log), metrics = jax.device_get(train(Samples(None, steps, None, steps >= 0, None, -steps)))
    assert (log[:, 0] == -log[:, 1]).all(), "A step's fields stay together."
    epochs = log[:, 0].reshape(3, 96)
    assert (np.sort(epochs) == steps).all()
    assert len(np.unique(epochs, axis=0)) == 3
    assert metrics["loss"] == np.arange(12).mean()

"""Learning must see the very network that acted, and the true value of where each step led."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl import trees
from jaxrl.algorithms.gradients import to_samples
from jaxrl.engine.agent import make_agent
from jaxrl.engine.batching import to_batch, without_padding
from jaxrl.engine.rollout import Stage
from jaxrl.engine.tuning import CPU
from jaxrl.streams import Purpose, Stream
from tests.algorithms.batches import context
from tests.engine.harness import make_config, ruler_training
from tests.networks.user_torsos import Plain, WithDropout, WithMemory
from tests.tiny_envs import Ruler

TICKS, OBSERVERS = 11, 6
KEYS = {
    "algorithm": {"baseline": "value", "rollout_steps": TICKS},
    "env.params": {"length": 2, "endless_share": 0.5, "max_steps_in_episode": 3},
    "normalize.observations": True,
}
GRU = {"kind": "gru", "hidden": [8], "memory": 4}
CASES = {
    "plain torso": ({}, Plain),
    "torso with dropout": ({}, WithDropout),
    "torso with memory": ({"network.shared": True}, WithMemory),
    "gru with dropout": ({"network": GRU | {"dropout": 0.5}}, None),
    "whole episodes": ({"algorithm": {"baseline": "value"}, "network": GRU}, None),
}


def random_like(shapes):
    """Large weights, so that a wrong mask or memory shows."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f4"), shapes)


@pytest.fixture(scope="module", params=CASES)
def played(request):
    keys, torso = CASES[request.param]
    agent = make_agent(make_config(KEYS | keys), Ruler(), torso)
    network, settings = agent.network, trees.take(agent.settings([agent.config]), 0)
    normalizers = jax.tree.map(lambda leaf: leaf + 0.5, agent.initial_normalizers())

    @jax.jit
    def play(params):
        stage = Stage(agent, settings.env, jnp.arange(OBSERVERS), CPU)
        actor, stream = agent.actor(params, normalizers, settings, 0), Stream(0, Purpose.TRAINING)
        if agent.plays_whole_episodes:
            rollout = stage.play_episodes(actor, stream)
        else:
            observers = stage.start(Stream(0, Purpose.FIRST_EPISODES))
            if network.recurrent:  # As if in mid-episode.
                observers = observers._replace(memory=random_like(observers.memory))
            rollout = stage.play_ticks(actor, observers, stream)[1]
        rollout, valid, ticks = without_padding(rollout, agent.plays_whole_episodes)
        batch = to_batch(agent, params, normalizers, rollout, valid, context(ticks, block=16))

        samples = to_samples(network, batch, target=batch.value)
        inputs = samples.inputs
        if network.recurrent:  # A replay must carry the memory itself, or no gradient flows.
            blank = jax.tree.map(jnp.zeros_like, inputs.memory)
            inputs = inputs._replace(memory=trees.select(inputs.fresh, inputs.memory, blank))
        replayed = network.replay(params, inputs)

        steps, following = trees.merge_leading_axes((batch.inputs, rollout.next_percept))
        memory = network.step(params, steps).memory
        return {
            "batch": batch,
            "samples": samples,
            "log_prob": replayed.policy.log_prob(samples.action),
            "value": replayed.value,
            "value_after": network.step(params, agent.inputs(normalizers, following, memory)).value,
            "value_undropped": network.step(params, steps._replace(dropout=None)).value,
        }

    params = random_like(jax.eval_shape(network.init, jax.random.key(0)))
    return agent, jax.device_get(play(params))


def test_replaying_equals_acting(played):
    agent, found = played
    batch, samples, valid = found["batch"], found["samples"], found["samples"].valid
    assert batch.terminated.any()
    assert batch.truncated.any()
    assert np.ptp(samples.log_prob[valid]) > 0.1
    assert_allclose(found["log_prob"][valid], samples.log_prob[valid], atol=1e-5)
    assert_allclose(found["value"][valid], samples.target[valid], atol=1e-5)
    moved = np.abs(found["value_undropped"] - batch.value.ravel())[batch.valid.ravel()].max()
    assert (moved > 0.01) == agent.network.has_dropout


def test_next_values_equal_evaluating_every_next_observation(played):
    agent, found = played
    batch = found["batch"]
    needed = batch.valid & ~batch.terminated
    if agent.network.has_dropout:  # Elsewhere the next step's own mask applies.
        needed[:-1] &= batch.truncated[:-1]
    expected = found["value_after"].reshape(needed.shape)
    assert_allclose(batch.next_value[needed], expected[needed], atol=1e-5)


def test_memory_and_dropout_masks_start_anew(played):
    agent, found = played
    batch = found["batch"]
    starts = (batch.terminated | batch.truncated)[:-1] & batch.valid[1:]
    initial = agent.network.initial_memory(starts.sum())
    jax.tree.map(
        lambda memory, fresh: assert_array_equal(memory[1:][starts], fresh),
        batch.inputs.memory,
        initial,
    )
    if agent.network.has_dropout:
        assert len(np.unique(batch.inputs.dropout)) == TICKS * OBSERVERS


def test_normalisers_stand_still_between_acting_and_learning(rollouts):
    training = ruler_training(rollouts, {"algorithm.learning_rate": 0}, length=10)
    state = training.runner.snapshot()
    state.learner.params["policy_head"]["kernel"][:] = [[1, -1], [-1, 1]]
    training.runner.restore(state)
    assert training.until(64).state.normalizers.observations.seen == 64
    assert_allclose(training.metric("kl"), 0, atol=1e-6)

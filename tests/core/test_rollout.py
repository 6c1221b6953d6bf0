"""Learning must see the very network that acted, and the true value of where each step led."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl.algorithms.parts.gradients import flattened
from jaxrl.core.tuning import CPU
from jaxrl.core.update import Core
from jaxrl.numerics import trees
from jaxrl.numerics.packing import unpack
from jaxrl.numerics.streams import Purpose, Stream
from tests.core.harness import make_agent, make_config, ruler_training
from tests.networks.user_torsos import Plain, WithDropout, WithMemory
from tests.tiny_envs import Ruler

TICKS, OBSERVERS = 11, 6
KEYS = {
    "algorithm": {"baseline": "value", "rollout_steps": TICKS},
    "env.params": {"length": 2, "endless_share": 0.5, "max_steps_in_episode": 3},
    "normalize.observations": True,
    "num_observers": OBSERVERS,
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
    core, numbers = Core(agent, CPU), agent.own_hyperparameters

    @jax.jit
    def play(packed):
        state = core.init(numbers)
        normalizers = jax.tree.map(lambda leaf: leaf + 0.5, state.normalizers)
        now = state.for_acting(numbers)._replace(params=packed, normalizers=normalizers)
        envs, actor = core._collector(numbers), agent.actor(now, "sampled")
        if agent.plays_whole_episodes:
            rollout = envs.play_episodes(actor, Stream(0, Purpose.TRAINING))
        else:
            observers = state.unfinished.observers  # As if in mid-episode.
            observers = observers._replace(memory=random_like(observers.memory))
            rollout = envs.play_ticks(actor, observers, Stream(0, Purpose.TRAINING))[1]
        rollout = core._complete(rollout, state.unfinished.sums)
        algorithm = agent.algorithm(now, block=16)

        def apply(inputs):
            return algorithm.network.apply(unpack(packed), inputs)

        rollout = algorithm.advantages(rollout, lambda inputs: apply(inputs).value, lam=0)
        # The network must carry the memory through an episode itself, or no gradient flows.
        blank = jax.tree.map(jnp.zeros_like, rollout.memory)
        kept = trees.select(rollout.first.at[0].set(True), rollout.memory, blank)
        again = apply(flattened(rollout.replace(memory=kept)))

        steps = trees.merge_leading_axes(rollout)
        inputs = agent.inputs(steps, steps.memory, steps.dropout)
        found = {
            "log_prob": again.policy.log_prob(flattened(rollout).action),
            "value": again.value,
            "value_after": apply(steps.next.replace(memory=apply(inputs).memory)).value,
            "value_undropped": apply(inputs.replace(dropout=None)).value,
        }
        return rollout, jax.tree.map(lambda column: column.reshape(rollout.valid.shape), found)

    return agent, *jax.device_get(play(random_like(agent.param_shapes)))


def test_learning_sees_the_network_that_acted(played):
    agent, rollout, found = played
    valid = rollout.valid
    assert rollout.terminated.any()
    assert rollout.truncated.any()
    assert np.ptp(rollout.log_prob[valid]) > 0.1
    assert_allclose(found["log_prob"][valid], rollout.log_prob[valid], atol=1e-5)
    assert_allclose(found["value"][valid], rollout.value[valid], atol=1e-5)
    moved = np.abs(found["value_undropped"] - rollout.value)[valid].max()
    assert (moved > 0.01) == agent.has_dropout


def test_each_step_holds_the_observation_that_it_led_to(played):
    _, rollout, _ = played
    before, after = rollout.observation[rollout.valid], rollout.next.observation[rollout.valid]
    assert_array_equal(after, before + np.array([0, 1], "f4"))


def test_next_values_equal_evaluating_every_next_observation(played):
    agent, rollout, found = played
    needed = rollout.valid & ~rollout.terminated
    if agent.has_dropout:  # Elsewhere the next step's own mask applies.
        needed[:-1] &= rollout.truncated[:-1]
    expected = rollout.reward + 0.99 * found["value_after"]
    assert_allclose(rollout.target[needed], expected[needed], atol=1e-5)


def test_memory_and_dropout_masks_start_anew(played):
    agent, rollout, _ = played
    starts = (rollout.terminated | rollout.truncated)[:-1] & rollout.valid[1:]
    jax.tree.map(
        lambda memory, fresh: assert_array_equal(memory[1:][starts], fresh),
        rollout.memory,
        agent.initial_memory(starts.sum()),
    )
    if agent.has_dropout:
        assert len(np.unique(rollout.dropout)) == TICKS * OBSERVERS


def test_normalisers_stand_still_between_acting_and_learning(rollouts):
    training = ruler_training(rollouts, {"algorithm.learning_rate": 0}, length=10)
    state = training.state
    state.learner.params["policy_head"]["kernel"][:] = [[1, -1], [-1, 1]]
    training.driver.restore([state])
    assert training.until(64).state.normalizers.observations.seen == 64
    assert_allclose(training.metric("kl"), 0, atol=1e-6)

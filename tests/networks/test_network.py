import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import correlate

from jaxrl import Batch
from jaxrl.config.schema import NetworkConfig
from jaxrl.envs.actions import Discrete
from jaxrl.envs.spaces import Field
from jaxrl.networks.network import Network, Reader
from jaxrl.networks.torsos import Torso
from jaxrl.support.components import Component
from jaxrl.support.errors import InputError
from tests.networks import user_torsos

FLOAT = np.dtype("f4")
VECTOR = Field((4,), FLOAT)


def inputs_of(features, memory, dropout=None):
    return Batch(observation=features, mask=None, memory=memory, dropout=dropout)


def build(fields=VECTOR, value=False, given=None, **keys):
    """A network with random parameters, and five random inputs for it."""
    config, heads = (
        NetworkConfig(**keys),
        {"policy": Discrete(2)} | ({"value": ()} if value else {}),
    )
    row = jax.tree.map(lambda field: jax.ShapeDtypeStruct((1, *field.shape), FLOAT), fields)
    images = [field for field in jax.tree.leaves(fields) if len(field.shape) > 1]
    axes = tuple((image.shape, image.height_axis or 0) for image in images)
    torso = Torso(config, Component("network", config.kind, given), row, height_axes=axes)
    readers = dict.fromkeys(heads, Reader(torso, lambda inputs: inputs.observation))
    network = Network(readers, heads, config.shared, 1.0, len(jax.tree.leaves(fields)[0].shape))
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    params = jax.tree.map(lambda leaf: random.normal(0, 0.3, leaf.shape).astype("f4"), shapes)
    features = jax.tree.map(
        lambda field: random.normal(size=(5, *field.shape)).astype("f4"), fields
    )
    return network, params, inputs_of(features, network.initial_memory(5))


def affine(layer, features):
    return features @ layer["kernel"] + layer["bias"]


def test_the_tutorials_network_is_4_128_2_with_relu_and_dropout():
    network, params, inputs = build(hidden=[128], activation="relu", dropout=0.6)
    (layer,) = params["policy_torso"].values()
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 5 * 128 + 129 * 2
    hidden, step = np.maximum(affine(layer, inputs.observation), 0), jax.jit(network.apply)
    expected = affine(params["policy_head"], hidden)
    assert_allclose(step(params, inputs).policy.logits, expected, atol=1e-5)

    draws = 4000
    bits = np.random.default_rng(0).integers(2**32, size=(draws, 1), dtype="u4")
    repeated = inputs_of(np.tile(inputs.observation[:1], (draws, 1)), {}, bits)
    logits = np.array(step(params, repeated).policy.logits)
    variance = hidden[0] ** 2 @ params["policy_head"]["kernel"] ** 2 * 0.6 / 0.4
    assert_allclose(logits.var(axis=0), variance, rtol=0.15)
    assert_allclose(logits.mean(axis=0), expected[0], atol=4 * np.sqrt(variance.max() / draws))


def test_a_cnn_convolves_grids_and_lets_vectors_past():
    fields = {"grid": Field((5, 4, 2), FLOAT), "speed": Field((3,), FLOAT)}
    network, params, inputs = build(fields, kind="cnn", channels=[3], hidden=[])
    bias, kernel = jax.tree.leaves(params["policy_torso"])
    maps = [
        correlate(inputs.observation["grid"], kernel[None, ..., channel], "valid") + bias[channel]
        for channel in range(3)
    ]
    features = np.hstack(
        [np.tanh(np.concatenate(maps, -1)).reshape(5, -1), inputs.observation["speed"]]
    )
    logits = jax.jit(network.apply)(params, inputs).policy.logits
    assert_allclose(logits, affine(params["policy_head"], features), atol=1e-5)


def test_a_stack_of_frames_is_convolved_over_height_and_width_to_its_last_pixel():
    keys = {"channels": [2], "kernels": [4], "strides": [2], "hidden": []}
    network, params, inputs = build(Field((3, 7, 6, 2), FLOAT, height_axis=1), kind="cnn", **keys)
    bias, kernel = jax.tree.leaves(params["policy_torso"])
    images = inputs.observation.transpose(0, 2, 3, 1, 4).reshape(5, 7, 6, 6)
    images = np.pad(images, [(0, 0), (0, 1), (0, 0), (0, 0)])
    maps = [correlate(images, kernel[None, ..., n], "valid")[:, ::2, ::2] + bias[n] for n in (0, 1)]
    features = np.tanh(np.concatenate(maps, -1)).reshape(5, -1)
    logits = jax.jit(network.apply)(params, inputs).policy.logits
    assert_allclose(logits, affine(params["policy_head"], features), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "keys", "kernels", "features"),
    [
        ((84, 84, 4), {}, [(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64)], 7 * 7 * 64),
        ((10, 10, 4), {}, [(3, 3, 4, 16)], 8 * 8 * 16),
        ((84, 84, 4), {"channels": [16]}, [(3, 3, 4, 16)], 41 * 41 * 16),  # As it was released.
    ],
)
def test_the_layers_suit_the_image_unless_channels_are_given(shape, keys, kernels, features):
    network, params, _ = build(Field(shape, FLOAT), kind="cnn", hidden=[], **keys)
    assert [layer["kernel"].shape for layer in params["policy_torso"].values()] == kernels
    assert network._readers["policy"].torso.width == features


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (10, 5), (84, 84, 4)])
def test_a_cnn_takes_grids_of_any_size(shape):
    network, params, inputs = build(Field(shape, FLOAT), kind="cnn", channels=[2, 2, 2], hidden=[])
    assert 0 < network._readers["policy"].torso.width <= 2 * 16 * 16
    assert jax.eval_shape(network.apply, params, inputs).policy.logits.shape == (5, 2)


@pytest.mark.parametrize("kind", ["mlp", "cnn", "gru"])
def test_bfloat16_is_close_and_stays_inside_the_torso(kind):
    outputs = []
    for dtype in ("float32", "bfloat16"):
        keys = {"kind": kind, "hidden": [8], "memory": 4, "channels": [2], "dtype": dtype}
        network, params, inputs = build(Field((4, 4), FLOAT), value=True, **keys)
        outputs.append(jax.jit(network.apply)(params, inputs))
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    assert {leaf.dtype for leaf in jax.tree.leaves((outputs, shapes))} == {FLOAT}
    assert 0 < np.abs(outputs[0].value - outputs[1].value).max() < 0.05


@pytest.mark.parametrize("shared", [False, True])
def test_the_value_reaches_the_policys_torso_only_if_it_is_shared(shared):
    network, params, inputs = build(value=True, hidden=[3], shared=shared)
    gradient = jax.jit(jax.grad(lambda params: network.apply(params, inputs).value.sum()))(params)
    assert all(leaf.any() == shared for leaf in jax.tree.leaves(gradient["policy_torso"]))


def test_a_torso_may_be_named_or_passed_as_a_class_or_an_instance():
    named = build(kind="tests.networks.user_torsos:Plain")[0]
    passed = [build(given=given)[0] for given in (user_torsos.Plain, user_torsos.Plain())]
    assert [network._readers["policy"].torso.width for network in (named, *passed)] == [8, 8, 8]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kind": "cnn"}, "cnn needs an observation that is a grid"),
        ({"kind": "gruu"}, "no network 'gruu'.*gru"),
        ({"given": dict}, "not a Flax module"),
        ({"given": user_torsos.WithBatchNorm}, "keeps batch_stats"),
        ({"given": user_torsos.AlwaysDropping}, "`train`"),
        ({"given": user_torsos.ForgetsTheBatch}, "a row for each observation"),
    ],
)
def test_a_network_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        build(**keys)

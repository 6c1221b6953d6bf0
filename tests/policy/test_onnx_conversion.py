import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from jaxrl.policy.onnx import to_onnx
from jaxrl.support.errors import InputError


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_agrees(function, make_inputs, tolerance=2e-5):
    """Convert at one batch size, then compare onnxruntime with JAX at others."""
    inputs = make_inputs(7)
    expected = jax.jit(function)(**inputs)
    shapes = {k: jax.ShapeDtypeStruct((2, *v.shape[1:]), v.dtype) for k, v in inputs.items()}
    model = to_onnx(function, shapes, [f"out{index}" for index in range(len(expected))])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for batch in 1, 3, 7:
        found = session.run(None, {name: array[:batch] for name, array in inputs.items()})
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            theirs = np.asarray(theirs)[:batch]
            assert ours.shape == theirs.shape
            assert ours.dtype == theirs.dtype or theirs.dtype == jnp.bfloat16
            np.testing.assert_allclose(
                ours, theirs.astype(ours.dtype), tolerance, tolerance, err_msg=f"output {index}"
            )


def with_random_weights(module, *arguments):
    """Unlike Flax's own initial values, these leave no bias at 0 and no scale at 1."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *arguments)
    return module.bind(jax.tree.map(lambda leaf: 0.3 * noise(*leaf.shape), shapes))


class Policy(nn.Module):
    @nn.compact
    def __call__(self, image, tile, mask, memory):
        image = jnp.clip((image.astype(jnp.float32) / 255 - 0.5) * 4, -1.5, 1.5)
        image = nn.relu(nn.Conv(4, (3, 2), strides=2)(image))
        parts = [image.reshape(image.shape[0], -1), jax.nn.one_hot(tile, 5)]
        features = jnp.concatenate(parts, -1)
        for activation in nn.tanh, nn.gelu, nn.silu, nn.elu:
            features = activation(nn.LayerNorm()(nn.Dense(8)(features)) * 4)
        memory, features = nn.GRUCell(6)(memory, features)
        scores = nn.Dense(3)(features)
        return jnp.where(mask, scores, -1e30).argmax(-1), scores.clip(-0.2, 0.3), memory


def test_a_policy_with_every_built_in_part():
    def make_inputs(batch):
        return {
            "image": (abs(noise(batch, 6, 5, 2)) * 60).astype(np.uint8),
            "tile": np.arange(batch, dtype=np.int32) % 5,
            "mask": noise(batch, 3) > -0.3,
            "memory": noise(batch, 6),
        }

    policy = with_random_weights(Policy(), *make_inputs(1).values())
    assert_agrees(lambda **inputs: policy(**inputs), make_inputs)


LAYERS = {
    "grouped dilated convolution": nn.Conv(4, (2, 2), kernel_dilation=2, feature_group_count=2),
    "circular convolution": nn.Conv(3, (3, 3), padding="CIRCULAR"),
    "attention": nn.MultiHeadDotProductAttention(2),
    "group norm": nn.GroupNorm(2),
    "rms norm": nn.RMSNorm(),
    "rematerialised": nn.remat(nn.Dense)(3),
    "bfloat16": nn.Dense(3, dtype=jnp.bfloat16),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_of_users_modules(name):
    layer = with_random_weights(LAYERS[name], noise(1, 5, 6, 4))
    tolerance = 0.03 if name == "bfloat16" else 2e-5
    assert_agrees(lambda x: (layer(x),), lambda batch: {"x": noise(batch, 5, 6, 4)}, tolerance)


TABLE = jnp.asarray(noise(4, 3))
OPERATIONS = {
    "curves": lambda x, i: (
        nn.softmax(x),
        nn.log_softmax(x),
        nn.softplus(x),
        nn.leaky_relu(x),
        nn.gelu(x, approximate=False),
        jnp.sin(x) - jnp.cos(x) + lax.erf(x) + x**3 + abs(x) ** 0.7 + jnp.sqrt(x * x),
        lax.clamp(-0.5, lax.stop_gradient(x), 0.2),
    ),
    "whole numbers": lambda x, i: (
        jnp.floor(x) + 2 * jnp.ceil(x) + 4 * jnp.sign(x),
        jnp.round(i / 2),
        lax.round(i / 2),
        (3 * x).astype(int),
        i // 3,
        i % 3,
        x % 0.7,
        (i & 5) | (i ^ 2),
    ),
    "logic": lambda x, i: (
        jnp.where(x > 0, x <= 1, ~(x >= -1)),
        (x > 1).any(1) | (x < 1).all(1),
        jnp.isfinite(jnp.log(x)),
        (x > 0).argmax(-1),
        lax.select_n(abs(i) % 3, i, 2 * i, 3 * i),
    ),
    "reductions": lambda x, i: (x.std(1), x.min((1, 2)), x.prod(2), x.argmin(1), x.cumsum(2)),
    "layout": lambda x, i: (
        x[:, 1:3, ::2],
        x[..., -1],
        x[:, ::-1],
        x.swapaxes(1, 2),
        x.reshape(-1, 6).reshape(x.shape[0], 6, 4),
        jnp.stack(jnp.split(x, 2, -1), 1),
        jnp.unstack(x, axis=1)[2],
        jnp.tile(x, (1, 2, 1)),
        jnp.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=3),
        jnp.ones((x.shape[0], 2)),
    ),
    "indexing": lambda x, i: (
        TABLE[i],
        jnp.take(TABLE, i, axis=0),
        x[:, :, jnp.array([4, 0])],
        x[jnp.arange(x.shape[0]), abs(i) % 4],
        jnp.take_along_axis(x[:, 0], abs(i)[:, None] % 6, 1),
    ),
    "pooling": lambda x, i: (
        nn.max_pool(x[..., None], (2, 3), (2, 2), "SAME"),
        nn.avg_pool(x[..., None], (3, 2), (1, 2), "SAME"),
    ),
    "shapes given to NumPy": lambda x, i: (x.clip(np.broadcast_to(-0.5, x.shape), 1), TABLE[i]),
    "unused or constant oddities": lambda x, i: (jnp.sort(x), x + jnp.sort(TABLE)[0, 0])[1:],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_of_users_modules(name):
    indices = np.array([3, -5, 0, 1, 7, -1, 5], np.int32)
    assert_agrees(OPERATIONS[name], lambda batch: {"x": noise(batch, 4, 6), "i": indices[:batch]})


def test_an_operation_without_a_translation_is_named():
    with pytest.raises(InputError, match="'sort'"):
        to_onnx(lambda x: (jnp.sort(x),), {"x": jax.ShapeDtypeStruct((1, 3), "f4")}, ["y"])


def test_an_output_cannot_take_an_inputs_name():
    with pytest.raises(InputError, match="'x'"):
        to_onnx(lambda x: (x,), {"x": jax.ShapeDtypeStruct((1, 3), "f4")}, ["x"])

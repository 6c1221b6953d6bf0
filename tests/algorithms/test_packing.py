import jax
import numpy as np

from jaxrl.numerics.packing import pack, unpack


def test_a_tree_of_mixed_dtypes_comes_back_as_it_was():
    tree = {
        "a": np.arange(6, dtype="f4").reshape(3, 1, 2),
        "b": (np.int32(2**30 + 1), np.zeros((0, 2), "f4"), np.full(2, 0.5, "f2")),
        "c": np.float32(-1),
    }
    packed = pack(tree)
    assert len(jax.tree.leaves(packed)) == 3
    jax.tree.map(
        lambda found, given: np.testing.assert_array_equal(found, given, strict=True),
        unpack(packed),
        tree,
    )

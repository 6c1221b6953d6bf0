import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxrl.core import state as counter

NEAR_A_CARRY = st.builds(
    lambda words, offset: words * 2**31 + offset, st.integers(1, 2**20), st.integers(-3, 3)
)
COUNTS = NEAR_A_CARRY | st.integers(0, 2**63)
add, below, to_float = map(jax.jit, (counter.add_steps, counter.is_below, counter.to_float))


@given(COUNTS, st.integers(0, 2**31 - 1))
@example(2**31 - 1024, 2048)
@example(2**32 - 1, 1)
@example(2**32 - 1, 0)
def test_two_words_count_as_python_does(count, more):
    before, after = counter.to_words([count, count + more])
    high, low = add(before, np.int32(more)).tolist()
    assert high * 2**32 + low == count + more
    assert below(before, after) == (more > 0)
    assert not below(after, before)
    assert float(to_float(before)) == pytest.approx(count, rel=1e-6)

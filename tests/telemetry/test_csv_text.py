import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.telemetry.logbook import format_rows


@given(st.lists(st.tuples(st.integers(0, 2**63 - 1), st.booleans()), min_size=1))
def test_integers_and_flags_are_written_as_python_writes_them(rows):
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    assert format_rows(columns).decode() == "".join(f"{n},{flag:d}\n" for n, flag in rows)


def test_integers_around_each_power_of_ten():
    numbers = [10**power + shift for power in range(19) for shift in (-1, 0, 1)]
    assert format_rows([np.array(numbers)]).decode().split() == [str(n) for n in numbers]


def test_any_float32_reads_back_to_the_same_bits():
    random = np.random.default_rng(0)
    powers = (10.0 ** np.arange(-9, 18)).astype(np.float32)
    values = np.concatenate(
        [
            random.integers(0, 2**32, 30_000, np.uint32).view(np.float32),
            (random.normal(size=50_000) * 10.0 ** random.integers(-8, 9, 50_000)).astype("f4"),
            *(np.nextafter(powers, np.float32(towards)) for towards in (0, np.inf)),
            powers,
        ]
    )
    read = np.array([float(text) for text in format_rows([values]).split()], np.float32)
    assert np.array_equal(np.isnan(read), np.isnan(values))
    assert read[~np.isnan(read)].tobytes() == values[~np.isnan(values)].tobytes()


@pytest.mark.parametrize(
    "text", ["0.0", "-0.0", "500.0", "0.1", "-9.3", "0.00012", "1234.5677", "1e-20", "nan", "-inf"]
)
def test_floats_keep_their_short_spelling(text):
    assert format_rows([np.array([text], np.float32)]) == f"{text}\n".encode()


@given(
    st.lists(
        st.tuples(st.floats(width=32) | st.floats(-1e3, 1e3, width=32), st.integers(0, 10**12)),
        min_size=1,
    )
)
def test_bytes_do_not_depend_on_batching(rows):
    floats, integers = (np.array(column) for column in zip(*rows, strict=True))
    alone = [format_rows([floats[[i]], integers[[i]], floats[[i]]]) for i in range(len(rows))]
    assert format_rows([floats, integers, floats]) == b"".join(alone)

"""A damaged entry in the real compilation cache, met by a process that starts as commands do."""

from tests.cli.test_main import finish, python

COMPILE = """
import warnings
from jaxrl.cli.cache import use_self_mending_cache
use_self_mending_cache()
import jax, numpy
print(jax.jit(lambda x: 2 * x)(numpy.int32(21)))
warnings.warn("of something else")
"""


def test_a_damaged_entry_is_replaced(tmp_path):
    finish(python(tmp_path, "-c", COMPILE))
    (entry,) = (tmp_path / "cache" / "jaxrl" / "xla").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    status, out, err = finish(python(tmp_path, "-c", COMPILE))
    assert (status, out) == (0, "42\n")
    assert "has a damaged entry" in err and "Error reading" not in err
    assert "UserWarning: of something else" in err
    assert entry.stat().st_size > 100

"""What the commands do to start sooner: their caches, and the imports that they put off."""

import os

import pytest

from tests.cli.test_main import finish, python

COMPILE = """
from jaxrl.cli.process import use_compilation_cache
use_compilation_cache()
import jax, numpy
print(jax.jit(lambda x: 2 * x)(numpy.int32(21)))
"""


def test_a_damaged_entry_is_compiled_afresh(tmp_path):
    finish(python(tmp_path, "-c", COMPILE))
    (entry,) = (tmp_path / "cache" / "jaxrl" / "xla").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    status, out, err = finish(python(tmp_path, "-c", COMPILE))
    assert (status, out) == (0, "42\n")
    assert "Error reading persistent compilation cache entry" in err


@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_command_trims_its_own_cache_to_a_gibibyte(tmp_path, is_chosen):
    cache = tmp_path / "cache" / "jaxrl"
    entries = [cache / name for name in ("xla/new", "programs/read", "xla/old", "programs/older")]
    for entry, times in zip(entries, [(9, 9), (8, 1), (5, 5), (4, 4)], strict=True):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.touch()
        os.truncate(entry, 400 * 2**20)  # Sparse, so it takes no room.
        os.utime(entry, times)
    script = "from jaxrl.cli.main import run; run(['presets'])"
    if is_chosen:
        chosen = f"import os; os.environ['JAX_COMPILATION_CACHE_DIR'] = {str(cache / 'xla')!r}"
        script = f"{chosen}; {script}"
    assert finish(python(tmp_path, "-c", script))[0] == 0
    assert [entry.exists() for entry in entries] == [True, True, is_chosen, is_chosen]


DRAW = """
import sys
from jaxrl.support.imports import deferring_unused_imports
with deferring_unused_imports():
    import gymnax, jax
env, params = gymnax.make("Catch-bsuite")
print(sorted({"matplotlib", "seaborn", "pandas"} & set(sys.modules)))
print(type(env.render(env.reset(jax.random.key(0), params)[1], params)[0]).__name__)
"""


def test_gymnax_loads_its_plotting_libraries_only_to_draw(tmp_path):
    assert finish(python(tmp_path, "-c", DRAW))[:2] == (0, "[]\nFigure\n")

"""What the commands do to start sooner: their caches, and the imports that they put off."""

import os
import time

import jax
import psutil
import pytest

from jaxrl.core.update import Recording
from jaxrl.drivers import programs, trace_cache
from jaxrl.drivers.layout import Layout
from tests.cli.test_main import finish, python
from tests.core.harness import make_agent, make_config

COMPILE = """
from jaxrl.cli.process import use_caches
use_caches()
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
    entries = [cache / name for name in ("xla/new", "traces/read", "xla/old", "traces/older")]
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


RECALL = """
import pathlib, jax, numpy, edited
from jaxrl.drivers.trace_cache import TraceCache
given = (numpy.int32(3),)
cache = TraceCache(pathlib.Path("traces"), "work", set())
print(jax.jit(cache.recall("f", edited.f, given))(*given))
"""


@pytest.mark.slow
def test_a_trace_is_reused_only_while_it_is_whole_and_its_code_is_unchanged(tmp_path):
    def write(factor):
        (tmp_path / "edited.py").write_text(f"def f(x): print('traced'); return {factor} * x")

    def run():
        return finish(python(tmp_path, "-B", "-c", RECALL))[1].split()

    write(2)
    written = (tmp_path / "edited.py").stat()
    time.sleep(2.1)  # Code as new as its process is not trusted.
    assert run() == ["traced", "6"]
    (entry,) = (tmp_path / "traces").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-50] + bytes([whole[-50] ^ 1]) + whole[-49:])
    assert run() == ["traced", "6"]
    assert run() == ["6"]
    write(3)  # Of the same size, and with the same date, as `cp -p` might leave it.
    os.utime(tmp_path / "edited.py", ns=(written.st_atime_ns, written.st_mtime_ns))
    assert run() == ["traced", "9"]


def test_no_trace_is_kept_of_a_users_code(tmp_path, monkeypatch):
    def traces_after(keys):
        agent = make_agent(make_config(keys))
        programs.program_for(agent, Layout(jax.devices()[:1], 1, 16), Recording())
        return sorted(file.suffix for file in tmp_path.iterdir())

    monkeypatch.setattr(trace_cache, "folder", tmp_path)
    monkeypatch.setattr(programs, "users_modules", set())
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() + 1)
    assert traces_after({"env.id": "tests.tiny_envs:Ruler"}) == []
    assert traces_after({}) == [".chunk", ".start"]


DRAW = """
import sys
from jaxrl.cli.process import defer_unused_imports
defer_unused_imports()
import gymnax, jax
env, params = gymnax.make("Catch-bsuite")
print(sorted({"matplotlib", "seaborn", "pandas"} & set(sys.modules)))
print(type(env.render(env.reset(jax.random.key(0), params)[1], params)[0]).__name__)
"""


def test_gymnax_loads_its_plotting_libraries_only_to_draw(tmp_path):
    assert finish(python(tmp_path, "-c", DRAW))[:2] == (0, "[]\nFigure\n")

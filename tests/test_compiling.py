"""The cache of compiled programs: what it spares, and that it never serves another program."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.extend.random import define_prng_impl
from jax.interpreters import mlir

import jaxrl
from jaxrl.numerics.compiling import cached_jit
from jaxrl.support import cache
from tests.small_runs import PPO

X = np.array([1.0, 2.0, 4.0], np.float32)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The entries of a cache that starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("jaxrl.numerics.compiling.is_our_choice", lambda _: True)
    return lambda: list(cache.cache_folder(cache.PROGRAMS).iterdir())


@pytest.fixture
def compiled():
    """The names of what JAX has been asked to compile."""
    names = []

    def note(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def with_table(value):
    table = np.zeros(5000, np.float32)
    table[2500] = value  # Where a printed array has its dots.
    return lambda x: jnp.asarray(table)[2499 + x.astype(int)]


def with_primitive(factor):
    scale = Primitive("mul")
    scale.def_abstract_eval(lambda x: x)
    mlir.register_lowering(scale, mlir.lower_fun(lambda x: factor * x, multiple_results=False))
    return scale.bind


def with_generator(bits):
    kind = define_prng_impl(
        key_shape=(1,),
        seed=lambda seed: seed.astype("u4")[None],
        split=None,
        fold_in=None,
        random_bits=lambda key, width, shape: jnp.full(shape, bits, "u4"),
    )
    return lambda x: jax.random.bits(jax.random.wrap_key_data(x[:1].astype("u4"), impl=kind))


def with_callback(factor):
    return lambda x: jax.pure_callback(lambda x: factor * x, x, x)


def with_key(seed):
    key = jax.random.key(seed)
    return lambda x: x * jax.random.uniform(key)


def with_slope(slope):
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda change, _, x: slope * change)
    return jax.grad(lambda x: same(x).sum())


EDITS = {
    "number": lambda n: lambda x: x * (1 + n * 2.0**-23),
    "sign of zero": lambda n: lambda x: jnp.copysign(x, (0.0, -0.0)[n - 1]),
    "table": with_table,
    "order": lambda n: lambda x: jax.lax.sub(*(x, x[::-1])[:: 3 - 2 * n]),
    "results": lambda n: lambda x: (x + 1, x - 1)[:: 3 - 2 * n],
    "parameter": lambda n: lambda x: jax.lax.integer_pow(x, n + 1),
    "loop": lambda n: lambda x: jax.lax.scan(lambda c, x: (c + n * x, c), 0.0, x),
    "key": with_key,
    "derivative": with_slope,
}
OF_OTHER_CODE = {"primitive": with_primitive, "generator": with_generator, "call": with_callback}


@pytest.mark.parametrize("edit", EDITS | OF_OTHER_CODE)
def test_an_edit_is_never_missed(edit, programs):
    make, results = (EDITS | OF_OTHER_CODE)[edit], []
    for version in (1, 2, 1):
        results.append(jax.device_get(cached_jit(make(version))(X)))
        np.testing.assert_equal(results[-1], jax.device_get(jax.jit(make(version))(X)))
    assert str(jax.tree.map(bytes, results[0])) != str(jax.tree.map(bytes, results[1]))
    assert len(programs()) == 2 * (edit in EDITS)


def test_names_are_those_of_this_call(programs):
    for name in "ab":
        assert cached_jit(lambda x, name=name: {name: x["in" + name].sum()})({"in" + name: X}) == {
            name: 7
        }
    assert len(programs()) == 1


def test_a_setting_that_changes_the_lowering_is_told_apart(programs):
    def draw(seed):
        return jax.random.bits(jax.random.key(seed), (3,))

    for is_partitionable in (True, False):
        with jax.threefry_partitionable(is_partitionable):
            np.testing.assert_array_equal(cached_jit(lambda x: draw(x))(3), draw(3))


def test_a_damaged_or_lost_entry_is_made_again(programs, compiled):
    def doubled():
        compiled.clear()
        assert cached_jit(lambda x: 2 * x)(X).tolist() == [2, 4, 8]
        return len(compiled)

    assert (doubled(), doubled()) == (1, 0)
    (entry,) = programs()
    whole = entry.read_bytes()
    for damaged in (whole[:100], whole[:-50] + bytes([whole[-50] ^ 1]) + whole[-49:], b""):
        entry.write_bytes(damaged)
        assert (doubled(), doubled()) == (1, 0)


def test_a_folder_that_the_user_gave_jax_is_the_only_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # So the tests' own is now another.
    cached_jit(lambda x: 3 * x)(X)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_a_decomposition_runs_in_a_process_that_has_compiled_none(tmp_path, monkeypatch):
    script = """
import jax, numpy
from jaxrl.numerics.compiling import cached_jit
before = jax.config.values
print(cached_jit(jax.numpy.linalg.cholesky)(4 * numpy.eye(1, dtype="f4")))
assert jax.config.values == before
"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[2.]]\n"
    assert len(list((tmp_path / "jaxrl" / "programs").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["tests.tiny_envs:Gamble", "gymnasium:CartPole-v1", "brax:inverted_pendulum"]
)
def test_a_second_fit_compiles_nothing(env, tmp_path, compiled, rank_promotion):
    pytest.importorskip("brax" if "brax" in env else "jax")
    keys = {"env.id": env, "total_steps": 64}
    first = jaxrl.fit(PPO, keys, run_dir=tmp_path / "first")
    compiled.clear()
    other = {"seed": 1, "algorithm.learning_rate": 0.5}
    second = jaxrl.fit(PPO, keys | other, run_dir=tmp_path / "second")
    assert compiled == []
    assert [run.metrics["train/learning_rate"][0] for run in (first, second)] == pytest.approx(
        [0.01, 0.5]
    )

"""Compiling a traced program, or loading what an earlier process compiled from the same trace.

Code is traced every time, so an entry cannot be stale. JAX's own cache would not do: turning it
on changes the whole process, and it is asked only after lowering.
"""

import os
import threading
import zlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.sharding import SingleDeviceSharding

from jaxrl.numerics.fingerprint import fingerprint
from jaxrl.support.cache import PROGRAMS, cache_folder, is_our_choice, trim
from jaxrl.support.files import digest, write_file

OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
"""jax 0.10 still has them. They compile sooner, but can halve the speed of training."""
# A program that JAX's cache has loaded does not survive being stored again. This option changes
# nothing but JAX's key, and under that key JAX is never let to write.
_MARK = {"xla_embed_ir_in_executable": False}
_trim_once = cache(trim)


def default_device() -> Any:
    """Where JAX computes now. `jax.default_device` takes a device or a platform's name."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def prepare(traced: Any, options: Mapping[str, Any], device: Any | None) -> Callable[[], Any]:
    """Do what needs the interpreter. The result does the rest, in any thread.

    Only a program whose arguments and results are all on `device` is kept.
    """
    file = device and _entry(traced, options, device)
    if file is None:
        return partial(_compile, traced.lower(), options)
    try:
        stored = zlib.decompress(file.read_bytes())  # It has a checksum.
    except (OSError, zlib.error):
        return partial(_compile_and_store, traced.lower(), options, file)
    _connect_lapack(device)
    return partial(_load, stored, traced, options, device)


def cached_jit(function: Callable[..., Any], options: Mapping[str, Any] = {}) -> Callable[..., Any]:
    """`jax.jit` on the default device, by way of the cache. It is for the host to call."""
    device, programs, compiling = default_device(), dict[Hashable, Any](), threading.Lock()
    here = SingleDeviceSharding(device)
    jitted = jax.jit(function, in_shardings=here, out_shardings=here)

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)
        with compiling:
            if key not in programs:
                programs[key] = prepare(jitted.trace(*arguments), options, device)()
        return programs[key](*arguments)

    return call


def run_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a short trial. Compiling takes far longer than the call, so nothing is optimised."""
    quickly = {"xla_backend_optimization_level": 0, **OLD_EMITTERS}
    return jax.device_get(cached_jit(function, quickly)(*arguments))


def _entry(traced: Any, options: Mapping[str, Any], device: Any) -> Path | None:
    settings = jax.config.values
    if not (
        settings["jax_enable_compilation_cache"]
        and is_our_choice(settings["jax_compilation_cache_dir"])
        and (folder := cache_folder(PROGRAMS))
    ):
        return None
    try:  # A later JAX may have moved these, which must cost only the cache.
        program, _ = fingerprint(traced.jaxpr), _without_jaxs_cache()
        # As in JAX's own key, for a home folder that unlike machines share.
        machine = jaxlib.xla_client.get_topology_for_devices([device]).fingerprint()
    except (ImportError, AttributeError, jax.errors.JaxRuntimeError):
        return None
    if program is None:
        return None
    key = (
        (program, [argument.donated for argument in jax.tree.leaves(traced.args_info)]),
        (jax.__version__, jaxlib.__version__, device.client.platform_version, device.id, machine),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        sorted(options.items()),
        sorted(item for item in settings.items() if "cache" not in item[0]),
    )
    return folder / digest(repr(key).encode())


@cache
def _connect_lapack(device: Any) -> None:
    """JAX does so as it lowers a decomposition. Without it, a loaded one crashes the process."""
    matrix = jax.ShapeDtypeStruct((2, 2), "f4", sharding=SingleDeviceSharding(device))
    jax.jit(jax.lax.linalg.qr).lower(matrix)


def _load(stored: bytes, traced: Any, options: Mapping[str, Any], device: Any) -> Any:
    trees = jax.tree.structure(traced.args_info), jax.tree.structure(traced.out_info)
    try:
        return serialize_executable.deserialize_and_load(stored, *trees, device.client, [device])
    except jax.errors.JaxRuntimeError:
        return _compile(traced.lower(), options)


def _without_jaxs_cache() -> Any:
    """A context in which JAX stores nothing that this thread compiles."""
    from jax._src.config import persistent_cache_min_compile_time_secs

    return persistent_cache_min_compile_time_secs(float("inf"))


def _compile_and_store(lowered: Any, options: Mapping[str, Any], file: Path) -> Any:
    with _without_jaxs_cache():
        compiled = _compile(lowered, {**options, **_MARK})
    # The disk may be full, and JAX does not serialise every program.
    with suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        stored = serialize_executable.serialize(compiled)[0]
        write_file(file, zlib.compress(stored, 1), durable=False)
        _trim_once(PROGRAMS)
    return compiled


def _compile(lowered: Any, options: Mapping[str, Any]) -> Any:
    """Drop any CPU option that this XLA does not know: they only tune speed."""
    try:
        return lowered.compile(dict(options))
    except jax.errors.JaxRuntimeError as error:
        refused = [name for name in options if name in str(error) and name.startswith("xla_cpu")]
        if not refused:
            raise
        return _compile(lowered, {name: options[name] for name in options.keys() - refused})

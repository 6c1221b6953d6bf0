"""Joining the processes of several machines, and the one collective through which they talk."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import InputError

HEARTBEAT_SECONDS = 20
"""JAX ends every process once one has been silent for this long."""

_BLOCK_BYTES = 2048
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Machines:
    coordinator: str
    count: int
    rank: int
    gpu: int | None = None
    """Where several processes see the same GPUs, the one that is this process's."""


def find_machines(
    coordinator: str | None, count: int | None, rank: int | None, environ: Mapping[str, str]
) -> Machines | None:
    """From the command line, and what that leaves out from `srun`. None for a lone process."""
    if count == 1 and not rank:
        return None
    gpu = None
    # Only srun sets a step's variables. A batch script has SLURM_NTASKS, yet is one process.
    tasks = int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS") or 1)
    if tasks > 1 and {"SLURM_STEP_NODELIST", "SLURM_PROCID", "SLURM_JOB_ID"} <= environ.keys():
        port = 20_000 + int(environ["SLURM_JOB_ID"]) % 10_000  # Below those given to clients.
        coordinator = coordinator or f"{_first_node(environ['SLURM_STEP_NODELIST'])}:{port}"
        count = tasks if count is None else count
        rank = int(environ["SLURM_PROCID"]) if rank is None else rank
        shares_node = int(environ.get("SLURM_STEP_NUM_NODES", tasks)) < tasks
        if shares_node and "," in environ.get("CUDA_VISIBLE_DEVICES", ""):
            gpu = int(environ["SLURM_LOCALID"])
    if (coordinator, count, rank) == (None, None, None):
        return None
    if coordinator is None or count is None or rank is None:
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    address = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", coordinator)
    if not address or not 0 < int(address[1]) < 2**16:
        raise InputError(f"--coordinator: {coordinator!r} is not of the form HOST:PORT.")
    if not 0 <= rank < count:
        raise InputError("--process-id must be at least 0, and less than --num-processes.")
    return Machines(coordinator, count, rank, gpu)


def join(machines: Machines) -> None:
    """Wait for the other processes. Call this before importing gymnax, which starts a back end."""
    if machines.rank == 0:
        _check_bindable(machines.coordinator)
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    if "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        # Only process 0 fills the cache, and GPUs that tune kernels together must all compile.
        jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        machines.coordinator,
        machines.count,
        machines.rank,
        local_device_ids=None if machines.gpu is None else [machines.gpu],
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=machines.coordinator,
    )
    exchange(None)  # Connecting has a short timeout, so do it while all are in step.


def exchange(message: Any) -> list[Any]:
    """Every process's message, by rank. All must call this together."""
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(message).encode()
    framed = len(text).to_bytes(_LENGTH_BYTES) + text

    def gather(size: int) -> list[bytes]:
        block = np.frombuffer(framed[:size].ljust(size), np.uint8)
        return [row.tobytes() for row in process_allgather(block)]

    blocks = gather(_BLOCK_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(block[:_LENGTH_BYTES]) for block in blocks]
    if max(ends) > _BLOCK_BYTES:
        blocks = gather(2 ** max(ends).bit_length())  # Few sizes, because each is compiled.
    return [json.loads(block[_LENGTH_BYTES:end]) for block, end in zip(blocks, ends, strict=True)]


def broadcast(tree: Any) -> Any:
    """Process 0's host arrays, bit for bit. The others pass arrays of the same shapes."""
    import jax
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all

    leaves, structure = jax.tree.flatten(tree)
    # It is sent as a sum with zeros, which is exact only for integers.
    data = b"".join(leaf.tobytes() for leaf in leaves)
    words = np.frombuffer(data + bytes(-len(data) % 4), np.uint32)
    received = np.asarray(broadcast_one_to_all(words), np.uint32).view(np.uint8)
    parts = np.split(received, np.cumsum([leaf.nbytes for leaf in leaves]))
    pairs = zip(parts, leaves, strict=False)  # The last part is the padding.
    arrays = [part.copy().view(leaf.dtype).reshape(leaf.shape) for part, leaf in pairs]
    return jax.tree.unflatten(structure, arrays)


def _first_node(nodes: str) -> str:
    """`gpu[03-05,09],cpu1` begins with `gpu03`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _check_bindable(address: str) -> None:
    """JAX crashes where it cannot listen."""
    import socket

    host, _, port = address.rpartition(":")
    try:
        family, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--coordinator: process 0 cannot listen on {address}: {error}.") from None

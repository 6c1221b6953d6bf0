"""Joining the processes of several machines, and the one collective through which they talk."""

import json
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl.support.errors import InputError
from jaxrl.support.messages import say, warn

HEARTBEAT_SECONDS = 20
"""JAX ends every process once one has been silent for this long."""

_JOIN_SECONDS = 300
_BLOCK_BYTES = 2048
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Machines:
    coordinator: str
    count: int
    rank: int
    gpus: tuple[int, ...] | None = None
    """Where several processes see the same GPUs, this one's share of them. None is all."""


def find_machines(
    coordinator: str | None, count: int | None, rank: int | None, environ: Mapping[str, str]
) -> Machines | None:
    """From the command line, and what that leaves out from `srun`. None for a lone process."""
    if count == 1 and not rank:
        return None
    gpus = None
    # Only srun sets a step's variables. A batch script has SLURM_NTASKS, yet is one process.
    tasks = int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS") or 1)
    if tasks > 1 and {"SLURM_STEP_NODELIST", "SLURM_PROCID", "SLURM_JOB_ID"} <= environ.keys():
        if count is None and rank is None and not _runs_in_every_task(environ):
            say(f"Training as one process. To train as {tasks}, start the command with srun.")
        else:
            # One job may run several steps at once. Clients are given ports above this range.
            step = int(environ.get("SLURM_STEP_ID") or 0)
            port = 20_000 + (int(environ["SLURM_JOB_ID"]) + 997 * step) % 10_000
            coordinator = coordinator or f"{_first_node(environ['SLURM_STEP_NODELIST'])}:{port}"
            count = tasks if count is None else count
            rank = int(environ["SLURM_PROCID"]) if rank is None else rank
            gpus = _share_of_gpus(environ, tasks)
    if (coordinator, count, rank) == (None, None, None):
        return None
    if coordinator is None or count is None or rank is None:
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    address = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", coordinator)
    if not address or not 0 < int(address[1]) < 2**16:
        raise InputError(f"--coordinator: {coordinator!r} is not of the form HOST:PORT.")
    if not 0 <= rank < count:
        raise InputError("--process-id must be at least 0, and less than --num-processes.")
    return Machines(coordinator, count, rank, gpus)


def join(machines: Machines) -> None:
    """Wait for the other processes. Call this before importing gymnax, which starts a back end."""
    if machines.rank == 0:
        _check_bindable(machines.coordinator)
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    if "JAX_ENABLE_COMPILATION_CACHE" not in os.environ:
        # Only process 0 fills the cache, and GPUs that tune kernels together must all compile.
        jax.config.update("jax_enable_compilation_cache", False)
    say(f"Process {machines.rank} of {machines.count} is joining at {machines.coordinator}.")
    # JAX's own timeout would abort with a C++ stack trace.
    timer = threading.Timer(_JOIN_SECONDS, _give_up_joining, [machines])
    timer.start()
    try:
        jax.distributed.initialize(
            machines.coordinator,
            machines.count,
            machines.rank,
            local_device_ids=machines.gpus,
            cluster_detection_method="deactivate",
            initialization_timeout=_JOIN_SECONDS + 30,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=machines.coordinator,
        )
    finally:
        timer.cancel()
    exchange(None)  # Connecting has a short timeout, so do it while all are in step.


def exchange(message: Any) -> list[Any]:
    """Every process's message, by rank. All must call this together."""
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(message).encode()
    framed = len(text).to_bytes(_LENGTH_BYTES) + text

    def from_all(size: int) -> list[bytes]:
        block = np.frombuffer(framed[:size].ljust(size), np.uint8)
        return [row.tobytes() for row in process_allgather(block)]

    blocks = from_all(_BLOCK_BYTES)
    ends = [_LENGTH_BYTES + int.from_bytes(block[:_LENGTH_BYTES]) for block in blocks]
    if max(ends) > _BLOCK_BYTES:
        blocks = from_all(2 ** max(ends).bit_length())  # Few sizes, because each is compiled.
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


def _give_up_joining(machines: Machines) -> None:
    say(
        f"error: the {machines.count} processes did not all reach {machines.coordinator} within"
        f" {_JOIN_SECONDS} s. Check that each was started and can reach that address, or add"
        " --num-processes 1 to train alone."
    )
    os._exit(1)  # The main thread is waiting in C++, where no exception can reach it.


def _runs_in_every_task(environ: Mapping[str, str]) -> bool:
    """False where a step's variables are only inherited, and so no other task runs this command.

    That is so in the shell of `srun --pty bash`, and in a batch script submitted from one. An
    `srun` typed there inherits the same variables, so only the task's process can tell.
    """
    if environ["SLURM_PROCID"] != "0":
        return True
    import psutil

    under_pty = "SLURM_PTY_PORT" in environ
    try:
        task = psutil.Process(int(environ["SLURM_TASK_PID"]))
        if under_pty and task.terminal() is not None:
            # An interactive shell gives each command a process group of its own.
            return os.getpgid(task.pid) == os.getpgrp()
        launcher = task.parent()  # Its name is such as "slurmstepd: [1234.batch]".
        return launcher is None or ".batch]" not in " ".join(launcher.cmdline())
    except (KeyError, OSError, psutil.Error):  # A container may hide the task's process.
        return not under_pty


def _share_of_gpus(environ: Mapping[str, str], tasks: int) -> tuple[int, ...] | None:
    """Which of the visible GPUs are this task's, if the node's other tasks see the same ones."""
    # "4(x2),3" is two nodes of four tasks and one of three. All tasks need equal shares.
    layout = re.findall(r"(?<![x\d])\d+", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    nodes = int(environ.get("SLURM_STEP_NUM_NODES", tasks))
    neighbours = max(map(int, layout), default=-(-tasks // nodes))
    on_node = int(environ.get("SLURM_GPUS_ON_NODE") or 0)
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    visible = on_node if listed is None else len(re.findall(r"[^,]+", listed))
    # --gpus-per-task sets one of these, as "2", "a100:2" or "cpu=4,gres/gpu=2".
    tres = re.search(r"gpu[^,]*", environ.get("SLURM_TRES_PER_TASK", ""))
    per_task = re.split("[:=]", environ.get("SLURM_GPUS_PER_TASK") or (tres[0] if tres else ""))[-1]
    has_own = per_task == str(visible) or visible < on_node or (visible == 1 and not on_node)
    if neighbours == 1 or not visible or has_own or environ.get("JAX_PLATFORMS") == "cpu":
        return None
    share, idle = divmod(visible, neighbours)
    if not share:
        # Not --gpus-per-task, which hides a node's GPUs from each other and so can break NCCL.
        raise InputError(
            f"{neighbours} tasks on a node share {visible} GPU{'s' * (visible > 1)}, but each needs"
            f" its own. Ask SLURM for --gpus-per-node={neighbours}, or for fewer tasks."
        )
    first = share * int(environ["SLURM_LOCALID"])
    if idle and not first:
        warn(
            f"{visible} GPUs do not divide among a node's {neighbours} tasks, so {idle} will idle."
        )
    return tuple(range(first, first + share))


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

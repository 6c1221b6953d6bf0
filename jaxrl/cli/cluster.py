"""Running a training command alone, or as one of the processes of several machines."""

import os
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress

from jaxrl.cli.status import leave_at_once, raise_terminated, report_error
from jaxrl.support.messages import say

Command = Callable[[Namespace], int | None]


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "several machines", "Run the same command on each. Under srun, these have defaults."
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="the address at which process 0 listens"
    )
    group.add_argument(
        "--num-processes", type=int, metavar="N", help="how many processes train together"
    )
    group.add_argument(
        "--process-id", type=int, metavar="I", help="this process's number, counted from 0"
    )


def run(command: Command, arguments: Namespace) -> int | None:
    from jaxrl.drivers.cluster.machines import find_machines, join

    options = arguments.coordinator, arguments.num_processes, arguments.process_id
    if (machines := find_machines(*options, os.environ)) is None:
        return command(arguments)
    # Join before reading the config. If process 0 refused it first, the others would wait for good.
    join(machines)
    return _lead(command, arguments) if machines.rank == 0 else _follow(machines.rank)


def _lead(command: Command, arguments: Namespace) -> int:
    signal.signal(signal.SIGTERM, raise_terminated)  # While training, it saves first.
    from jaxrl.drivers.cluster.driver import Leader, leading

    leader = Leader()
    try:
        with leading(leader):
            status = command(arguments) or 0
    except BaseException as error:
        status = report_error(error)  # First, as the others may end this process once they know.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(Exception):
        leader.dismiss(status)
    if not leader.in_step:  # A normal exit would wait for the others.
        leave_at_once(status)
    return _leave_together(status)


def _follow(rank: int) -> int:
    from jaxrl.support.signals import Signals

    with Signals() as signals:
        from jaxrl.drivers.cluster.driver import FollowerProcess

        try:
            return _leave_together(FollowerProcess(signals).follow())
        except KeyboardInterrupt:
            leave_at_once(130)
        except Exception as error:
            say(f"error: process {rank} cannot go on, perhaps as another has died: {error}")
            leave_at_once(1)


def _leave_together(status: int) -> int:
    import jax

    jax.distributed.shutdown()
    return status

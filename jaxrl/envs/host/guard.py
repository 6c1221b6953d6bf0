"""Ending a worker when the trainer ends. One that hangs in a step never sees its pipe close."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import guard; guard()"


def die_with(trainer: int) -> None:
    """Have the kernel, or else a guard process, kill this process once `trainer` ends.

    A thread could not do it, because compiled code that hangs may hold the interpreter.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        # The parent may instead be a launcher, as a virtual environment's python.exe is.
        if os.getppid() == trainer:
            return
    command = [sys.executable, "-P", "-c", _BOOT, str(trainer), str(os.getpid()), *sys.path]
    # With the worker's pipes, it would hide the worker's death from the trainer.
    subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def guard() -> None:
    """Be a process that lasts as long as the worker, and kills it if the trainer ends first."""
    import psutil

    def lives(process: psutil.Process) -> bool:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for number in (signal.SIGINT, signal.SIGTERM):  # These only ask the trainer to save.
        signal.signal(number, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(sys.argv[2]))
        with suppress(psutil.NoSuchProcess):
            trainer = psutil.Process(int(sys.argv[1]))
            while lives(trainer) and lives(worker):
                time.sleep(0.25)
        worker.kill()  # psutil spares a process that has taken over the id.

"""A worker's side of the harness: jobs come as an argument, and answers go to a file."""

import json
import resource
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Figures = dict[str, Any]


def serve(*tasks: Callable[[Job], Figures], packages: tuple[str, ...]) -> None:
    """Give each job to the task that it names."""
    by_name = {task.__name__: task for task in tasks}
    for case, job in json.loads(sys.argv[1]).items():
        try:
            figures = by_name[job["task"]](job)
            figures["device"] = _device()
            figures["versions"] = ", ".join(f"{p} {metadata.version(p)}" for p in packages)
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            figures = {"error": summary, "traceback": traceback.format_exc()}
        with Path(sys.argv[2]).open("a") as answers:
            print(json.dumps([case, figures]), file=answers)


def peak_mib() -> float:
    """The most host memory that this process has held so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10


def _device() -> str:
    return sys.modules["jax"].devices()[0].device_kind if "jax" in sys.modules else "cpu"

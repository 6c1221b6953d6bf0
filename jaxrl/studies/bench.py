"""Sizing a job: train briefly at several numbers of observers, and compare them."""

import multiprocessing
import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config
from jaxrl.runs.reader import StoredRun
from jaxrl.support.components import UserObjects
from jaxrl.support.errors import InputError, TrainingError

if TYPE_CHECKING:
    import pandas as pd

    from jaxrl.training.member import Member

_ENDLESS = 10**15
_HEADINGS = ("Observers", "Compile s", "Steps/s", "GPU busy %", "GPU GiB", "Host GiB")
_WARM_UP_SHARE = 0.25
_MEMORY_WORDS = re.compile("RESOURCE_EXHAUSTED|out of memory|GiB of memory", re.IGNORECASE)


@dataclass(frozen=True)
class Trial:
    """None stands for what was not measured."""

    observers: int
    compile_seconds: float | None = None
    steps_per_second: float | None = None
    gpu_percent: float | None = None
    gpu_gib: float | None = None
    host_gib: float | None = None
    problem: str | None = None
    detail: str = ""
    refused: bool = False
    """It was turned down before training."""


def sized(config: Config, observers: int) -> Config:
    """The config of a trial: it trains until it is stopped, and sends nothing anywhere."""
    changes = {
        "num_observers": observers,
        "total_steps": _ENDLESS,
        "stop_at_return": None,
        "logging.sinks": [name for name in config.logging.sinks if name == "tensorboard"],
        "logging.every_steps": config.logging.every_steps or -(-config.total_steps // 1000),
        "monitor.enabled": True,
        "monitor.interval": 0.2,
        "evaluation.episodes": 0,
        "evaluation.gif": False,
        "checkpoint.every_steps": None,
        "checkpoint.every_seconds": None,
    }
    return load_config(config, changes)


def run_trial(config: Config, seconds: float) -> Trial:
    """Use a fresh process, so that peak memory is the trial's own and its death is only a row."""
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Pipe(duplex=False)
    with TemporaryDirectory(prefix="jaxrl-bench-") as folder, inbox:
        process = context.Process(
            target=_serve, args=(config, seconds, Path(folder) / "run", outbox)
        )
        process.start()
        outbox.close()
        try:
            answer = inbox.recv()
            process.join(timeout=10)
        except EOFError:
            process.join()
            answer = _died(config.num_observers, process.exitcode)
        finally:
            process.kill()
            process.join()
    if isinstance(answer, InputError):
        raise answer
    return answer


def _died(observers: int, status: int | None) -> Trial:
    if status == -getattr(signal, "SIGKILL", 9):
        detail = "It was killed, as the system does when memory runs out."
        return Trial(observers, problem="out of memory", detail=detail)
    return Trial(observers, problem="failed", detail=f"It ended with status {status}.")


def fastest(trials: Sequence[Trial]) -> Trial | None:
    trained = [trial for trial in trials if trial.problem is None]
    return max(trained, key=lambda trial: trial.steps_per_second or 0, default=None)


def table(trials: Sequence[Trial]) -> list[str]:
    lines = [_aligned(_HEADINGS)]
    for trial in trials:
        if trial.problem:
            lines.append(f"{_aligned([f'{trial.observers:,}'])}  {trial.problem}: {trial.detail}")
            continue
        figures = (
            (trial.observers, ","),
            (trial.compile_seconds, ".1f"),
            (trial.steps_per_second, ",.0f"),
            (trial.gpu_percent, ".0f"),
            (trial.gpu_gib, ".2f"),
            (trial.host_gib, ".2f"),
        )
        lines.append(_aligned(["-" if x is None else format(x, form) for x, form in figures]))
    return lines


def _aligned(cells: Sequence[str]) -> str:
    return "  ".join(f"{cell:>11}" for cell in cells)


# One trial: the real training loop, cut off after some steady seconds.


def _serve(config: Config, seconds: float, run_dir: Path, answer: Connection) -> None:
    """Be a process of its own, and answer with a `Trial` or with an `InputError`."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with suppress(OSError):  # If Linux runs out of memory, let it end this process and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            answer.send(_measure(config, seconds, run_dir))
        except InputError as error:
            answer.send(error)


def _measure(config: Config, seconds: float, run_dir: Path) -> Trial:
    import jax

    from jaxrl.drivers.programs import agent_for
    from jaxrl.telemetry.sinks.registry import prepare_sinks
    from jaxrl.training.plan import make_plan
    from jaxrl.training.session import Listener, train
    from jaxrl.training.watching import Stopwatch

    sinks = prepare_sinks(config.logging)
    plan = make_plan(config, "bench", run_dir, sinks=sinks, config_sinks=False)
    stopwatch, window = Stopwatch(), _SteadyWindow(seconds)
    agent = agent_for(config, UserObjects())
    listener = Listener(announce=lambda line: None, on_progress=window.watch)
    try:
        result = train([plan], listener, agent=agent, stopwatch=stopwatch)
        if error := result.error or result.members[0].error:
            raise error
    except (InputError, TrainingError, MemoryError, jax.errors.JaxRuntimeError) as error:
        refused = isinstance(error, InputError)
        problem = "refused" if refused else "failed"
        if isinstance(error, MemoryError) or _MEMORY_WORDS.search(str(error)):
            problem = "out of memory"
        detail = str(error).partition("\n")[0]
        return Trial(config.num_observers, problem=problem, detail=detail, refused=refused)
    if len(window.marks) < 2:
        return Trial(config.num_observers, problem="failed", detail="Training stopped too soon.")
    (began, first), (ended, last) = window.marks
    return Trial(
        config.num_observers,
        stopwatch.seconds["compiling"],
        (last - first) / (ended - began),
        *device_figures(StoredRun(run_dir).system.frame(), began, ended),
    )


class _SteadyWindow:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._warm_at: float | None = None
        self.marks: list[tuple[float, int]] = []
        """The time and the steps at the window's first and latest chunk edges."""

    def watch(self, members: Sequence["Member"]) -> None:
        (member,) = members
        if member.is_over or not member.position.steps:
            return
        seconds = member.time()
        if self._warm_at is None:
            self._warm_at = seconds + _WARM_UP_SHARE * self._seconds
        if seconds >= self._warm_at:
            self.marks[1:] = [(seconds, member.position.steps)]
            member.stop_requested = seconds - self.marks[0][0] >= self._seconds


def device_figures(
    samples: "pd.DataFrame", began: float, ended: float
) -> tuple[float | None, float | None, float | None]:
    """Mean steady utilisation of the GPUs in use, the fullest one's peak, and the host's peak."""
    peaks = samples.filter(regex=r"^gpu/\d+/jax_peak_gib$").max()
    in_use = [key.replace("jax_peak_gib", "utilization_percent") for key in peaks[peaks > 0].index]
    busy = samples[samples["time"].between(began, ended)].filter(items=in_use).mean().mean()
    host = samples.filter(items=["host/process_memory_gib"]).max().max()
    percent, gpu_gib, host_gib = (float(x) if x == x else None for x in (busy, peaks.max(), host))
    return percent, gpu_gib, host_gib
